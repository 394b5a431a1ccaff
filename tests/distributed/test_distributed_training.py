"""Two real ranks. One job runs all the checks of a `ranks_*` file, and each is reported as a test."""

import pytest
import ranks_numpy
import ranks_torch
from distributed_jobs import ROOT, SCRIPTS, assert_passed, checks_in, launch


@pytest.fixture(scope="module", params=["gloo", "mpi"])
def numpy_job(request, tmp_path_factory):
    folder, backend = tmp_path_factory.mktemp("job"), request.param
    return folder, *launch(
        folder, "--nproc_per_node=2", f"--backend={backend}", SCRIPTS / "ranks_numpy.py", backend
    )


@pytest.fixture(scope="module")
def torch_job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    return folder, *launch(folder, "--nproc_per_node=2", "--backend=gloo", SCRIPTS / "ranks_torch.py")


@pytest.mark.parametrize("name", checks_in(vars(ranks_numpy)))
def test_numpy_front_end(numpy_job, name):
    assert_passed(numpy_job[0], numpy_job[2], name)


def test_numpy_job_ends_cleanly(numpy_job):
    complaints = [line for line in numpy_job[2].splitlines() if not line.startswith("amp: compiling")]
    # With no name server, PyTorch's store says this of every connection.
    complaints = [line for line in complaints if "hostname of the client socket" not in line]
    assert (numpy_job[1], complaints) == (0, [])


@pytest.mark.parametrize("name", checks_in(vars(ranks_torch)))
def test_pytorch_ddp(torch_job, name):
    assert_passed(torch_job[0], torch_job[2], name)


def test_the_example_skips_one_step_on_both_ranks(tmp_path):
    code, output = launch(tmp_path, "--nproc_per_node", 2, ROOT / "examples" / "data_parallel.py")
    assert code == 0, output
    for rank in (0, 1):
        lines = (tmp_path / "log" / f"workerlog.{rank}").read_text().splitlines()
        skips = [line for line in lines if "skipped" in line]
        assert skips == [f"step 10: rank {rank} skipped it; the loss scale is now 512"]
        losses = [float(line.split()[-1]) for line in lines if "mean loss" in line]
        assert losses[-1] < losses[0] / 2
        assert "the ranks' weights are identical" in lines


def test_pytorch_job_ends_cleanly(torch_job):
    assert torch_job[1] == 0, torch_job[2]
