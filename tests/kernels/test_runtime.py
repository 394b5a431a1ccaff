"""The thread pool, the compile cache, the bounds checks and other hosts' tiles."""

import os
import pathlib
import subprocess
import sys

import pytest
from amp_models import MODELS
from helpers import assert_same_bits, run_python
from workloads import batch

import amp
import amp.nn.functional as F


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", MODELS)
def test_results_do_not_depend_on_the_thread_count(name, dtype):
    x, y = batch(name, 0.125)
    results = []
    for threads in (1, 2, 5):
        amp.set_num_threads(threads)
        amp.manual_seed(0)
        model = MODELS[name]()
        with amp.auto_cast(dtype=dtype):
            loss = F.cross_entropy(model(x), y)
        loss.backward()
        amp.optim.AdamW(model.parameters()).step()
        results.append([loss.numpy(), *(each.numpy() for p in model.parameters() for each in (p, p.grad))])
    for other in results[1:]:
        for actual, expected in zip(other, results[0], strict=True):
            assert_same_bits(actual, expected)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_thread_count_follows_affinity_and_the_environment():
    show = "import amp; print(amp.get_num_threads())"
    assert run_python(show, OMP_NUM_THREADS="1").stdout == "1\n"
    assert run_python(show, OMP_NUM_THREADS="many").stdout == f"{len(os.sched_getaffinity(0))}\n"
    pinned = "import os; os.sched_setaffinity(0, {min(os.sched_getaffinity(0))}); " + show
    assert run_python(pinned, OMP_NUM_THREADS="8").stdout == "1\n"
    with pytest.raises(ValueError, match="from 1"):
        amp.set_num_threads(0)


def test_importing_amp_loads_neither_torch_nor_numba():
    assert (
        run_python(
            "import sys, amp; amp.nn, amp.GradScaler(); print({'torch', 'numba'} & set(sys.modules))"
        ).stdout
        == "set()\n"
    )


def test_a_launch_leaves_the_threads_of_pytorch_alone():
    code = """
import numpy as np, torch, amp
torch.set_num_threads(1)
amp.set_num_threads(2)
amp.cast(np.ones(1 << 20, np.float32), "float16")
print(torch.get_num_threads())
"""
    assert run_python(code).stdout == "1\n"


def test_a_warm_cache_compiles_nothing(tmp_path):
    code = """
import numba, numpy as np, amp
with numba.core.event.install_recorder("numba:run_pass") as passes:
    assert amp.exp(np.zeros(1 << 16, np.float16)).min() == 1
print(bool(passes.buffer))
"""
    assert [run_python(code, NUMBA_CACHE_DIR=str(tmp_path)).stdout for _ in range(2)] == ["True\n", "False\n"]


def test_bounds_checks_catch_a_kernel_that_overruns():
    code = """
import numpy as np
from amp.kernels import pointwise
pointwise._draw_mask(1, 0, np.zeros(20, bool), 20, 0, 0.5)
print("inside")
pointwise._draw_mask(1, 0, np.zeros(20, bool), 21, 0, 0.5)
"""
    result = run_python(code, check=False, NUMBA_BOUNDSCHECK="1")
    assert result.stdout == "inside\n"
    assert "IndexError: the draw_mask kernel went out of bounds" in result.stderr


@pytest.mark.parametrize(
    ("width", "registers", "tile"), [(8, 16, (6, 16)), (16, 32, (6, 64)), (4, 32, (6, 16)), (4, 16, (2, 16))]
)
def test_the_tile_follows_the_vector_unit(width, registers, tile):
    from amp.kernels.native.host import register_tile

    assert register_tile(width, registers) == tile


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prelude", "environment"),
    [
        ("host.TILE_ROWS, host.TILE_COLUMNS = host.register_tile(16, 32)", {}),
        ("host.TILE_ROWS, host.TILE_COLUMNS = host.register_tile(8, 16)", {}),
        ("", {"NUMBA_CPU_NAME": "generic"}),
    ],
    ids=["avx512-tile", "avx2-tile", "generic-cpu"],
)
def test_products_are_right_with_the_tiles_of_other_hosts(prelude, environment):
    tests = str(pathlib.Path(__file__).with_name("test_against_oracles.py"))
    arguments = [tests, "-q", "-p", "no:cacheprovider", "-k", "gemm or convolution or attention"]
    code = f"import pytest\nfrom amp.kernels.native import host\n{prelude}\n"
    code += f"raise SystemExit(pytest.main({arguments!r}))"
    env = {**os.environ, "NUMBA_BOUNDSCHECK": "1", **environment}
    result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]


def test_kernels_cached_by_different_processes_stay_apart(tmp_path):
    def results(*names):
        code = f"import amp; print([getattr(amp, name)(4.0).item() for name in {names}])"
        return run_python(code, NUMBA_CACHE_DIR=str(tmp_path)).stdout.strip()

    assert [results("sqrt"), results("square"), results("sqrt", "square")] == [
        "[2.0]",
        "[16.0]",
        "[2.0, 16.0]",
    ]
