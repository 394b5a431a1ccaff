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
from amp.support import cpus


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
    assert run_python(show, OMP_NUM_THREADS="many").stdout == f"{cpus.usable_cpus()}\n"
    pinned = "import os; os.sched_setaffinity(0, {min(os.sched_getaffinity(0))}); " + show
    assert run_python(pinned, OMP_NUM_THREADS="8").stdout == "1\n"
    with pytest.raises(ValueError, match="from 1"):
        amp.set_num_threads(0)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "9000000 100000"}, 64),
        ("0::/pod/box", {"pod/cpu.max": "250000 100000", "pod/box/cpu.max": "800000 100000"}, 3),
        ("0::/pod/box", {"other/cpu.max": "100000 100000", "pod/box/cpu.max": "1 0"}, 64),
        (
            "3:cpu,cpuacct:/docker/a\n0::/",
            {"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "50000"},
            2,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        (None, {}, 64),
    ],
)
def test_the_thread_count_stays_within_a_container_s_quota(
    membership, files, expected, tmp_path, monkeypatch
):
    from amp.kernels import settings

    for name, text in {**files, **({"membership": membership} if membership else {})}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cpus, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cpus, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert settings._default_threads() == expected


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


def test_a_damaged_file_in_the_cache_is_compiled_again(tmp_path, monkeypatch):
    import numba

    from amp.kernels.native.compiler import compile_native

    def triple(x):
        return 3 * x

    def hits():
        native = compile_native(triple, "triple", 1)
        assert native.ctypes(14) == 42
        return native.cache_hits

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert [hits(), hits()] == [0, 1]
    (path,) = (each for each in tmp_path.rglob("*") if each.is_file())
    whole = path.read_bytes()
    middle = len(whole) // 2
    holed = whole[:middle] + bytes(512) + whole[middle + 512 :]
    for damaged in (b"", whole[:20], whole[:middle], bytes(len(whole)), holed):
        path.write_bytes(damaged)
        assert [hits(), hits()] == [0, 1]
    path.unlink()
    path.mkdir()  # which can be neither read nor replaced
    assert [hits(), hits()] == [0, 0]


FORK_WHILE_LOADING = """
import os, signal, sys, threading, time
import numpy as np, amp
from amp.kernels import settings

busy = threading.Event()
def linger(*_):
    if not busy.is_set():
        busy.set()
        time.sleep(0.3)
class Finder:
    def find_spec(self, name, *_):
        if name == "numba":
            linger()
{trigger}
thread = threading.Thread(target=lambda: amp.sqrt(np.float32([4])))
thread.start()
busy.wait()
if child := os.fork():
    thread.join()
    print(os.waitpid(child, 0)[1], amp.sqrt(np.float32([16])).item())
else:
    signal.alarm(200)
    worker = threading.Thread(target=lambda: print(amp.square(np.float32([3])).item(), flush=True))
    worker.start()
    worker.join()
    os._exit(0)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    "trigger",
    [
        "settings.compile_listeners.append(linger)",
        pytest.param("sys.meta_path.insert(0, Finder())", marks=pytest.mark.slow),
    ],
    ids=["compiles", "imports-numba"],
)
def test_a_child_forked_while_another_thread_loads_a_kernel_runs(trigger, tmp_path):
    result = run_python(FORK_WHILE_LOADING.format(trigger=trigger), NUMBA_CACHE_DIR=str(tmp_path))
    assert result.stdout == "9.0\n0 4.0\n"


def test_bounds_checks_catch_a_kernel_that_overruns():
    code = """
import numpy as np
from amp.kernels.pointwise import elementwise
elementwise._draw_mask(1, 0, np.zeros(20, bool), 20, 0, 0.5)
print("inside")
elementwise._draw_mask(1, 0, np.zeros(20, bool), 21, 0, 0.5)
"""
    result = run_python(code, check=False, NUMBA_BOUNDSCHECK="1")
    assert result.stdout == "inside\n"
    assert "IndexError: the draw_mask kernel went out of bounds" in result.stderr


def choosing(tile):
    """Return code that makes this the tile, before any kernel has read it."""
    return f"""
from amp.kernels.native import tile
tile.TILE = {tile}
tile.TILE_ROWS, tile.TILE_COLUMNS, tile.DOT_ROWS = tile.TILE[1:4]
"""


# The instructions for two bf16 values in a lane, in plain arithmetic, so that any CPU can run the packing
# that goes with them. The marker keeps these kernels apart from real ones in the cache.
PAIRS_IN_FP32 = """
from amp.kernels.native import formats, lanes, tile
host.CPU_NAME = "pairs in fp32"
def narrow(first, second):
    return lanes.shuffle(first.builder, *map(formats.BFLOAT16.narrow, (first, second)), range(32))
def multiply(total, *operands):
    for half in (lambda bits: bits & -65536, lambda bits: bits << 16):
        total = tile.multiply_floats(total, *(half(each.bits()).as_floats() for each in operands))
    return total
""" + choosing("tile.TILES['avx512-bf16']._replace(pairs=tile.Pairs(narrow, multiply))")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prelude", "environment"),
    [
        (choosing("tile.TILES['avx']"), {}),
        ("", {"NUMBA_CPU_NAME": "generic"}),
        (PAIRS_IN_FP32, {}),
    ],
    ids=["avx2-tile", "generic-cpu", "avx512-tile-and-bf16-pairs"],
)
def test_products_are_right_with_the_tiles_of_other_hosts(prelude, environment):
    names = "test_against_oracles.py", "test_convolution_layouts.py", "test_pairs.py"
    tests = [str(pathlib.Path(__file__).with_name(name)) for name in names]
    arguments = [*tests, "-q", "-p", "no:cacheprovider", "-k", "gemm or convolution or attention"]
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
