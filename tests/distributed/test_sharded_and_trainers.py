"""FSDP2 and the trainers on two real ranks."""

import pytest
import ranks_sharded
import ranks_trainers
import torch
from distributed_jobs import SCRIPTS, assert_passed, checks_in, launch

import amp

pytestmark = pytest.mark.slow


def job(tmp_path_factory, script):
    folder = tmp_path_factory.mktemp("job")
    return folder, launch(folder, "--nproc_per_node=2", "--backend=gloo", SCRIPTS / script)[1]


@pytest.fixture(scope="module")
def sharded_job(tmp_path_factory):
    return job(tmp_path_factory, "ranks_sharded.py")


@pytest.fixture(scope="module")
def trainers_job(tmp_path_factory):
    return job(tmp_path_factory, "ranks_trainers.py")


@pytest.mark.parametrize("name", checks_in(vars(ranks_sharded)))
def test_sharded(sharded_job, name):
    assert_passed(*sharded_job, name)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_sharded_checkpoint_resumes_on_one_rank(sharded_job, level):
    folder = sharded_job[0]
    run = ranks_sharded.resume(
        ranks_sharded.new_run(ranks_sharded.build(1)), folder / f"sharded-{level}", no_dist=True
    )
    amp.decorate(run[0], level=level)
    history = ranks_sharded.train(run, range(ranks_sharded.STOP, ranks_sharded.STEPS), slice(None), level)
    expected, oracle = amp.load(folder / f"sharded-{level}.safetensors"), ranks_sharded.build()
    torch.nn.utils.vector_to_parameters(expected["weights"], oracle.parameters())
    with amp.master_weights(run[0]):
        ranks_sharded.assert_follows(history, run[0], expected["history"], oracle, 2.0**-10)


@pytest.mark.parametrize("name", checks_in(vars(ranks_trainers)))
def test_trainers(trainers_job, name):
    assert_passed(*trainers_job, name)
