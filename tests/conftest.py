import importlib
import os
import sys
import warnings

import pytest
from adapters import ADAPTERS, AcceleratorAdapter
from helpers import ROOT
from hypothesis import HealthCheck, settings

import amp
from amp.policy import status

# No deadline: the first example of a test may have to compile a kernel.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

if int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")) > 1:
    os.environ.setdefault(
        "OMP_WAIT_POLICY", "passive"
    )  # PyTorch's threads would spin on the other worker's core


# For the programs that tests start.
os.environ["PYTHONPATH"] = os.pathsep.join(
    [str(ROOT / "tests" / "fixtures"), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
)


def pytest_addoption(parser):
    parser.addoption(
        "--accelerator",
        choices=["mock", "cuda"],
        help="Run the conformance suite, and the tests for an accelerator, on this one. Run nothing else.",
    )


def pytest_configure(config):
    if config.getoption("accelerator") == "mock":  # which changes PyTorch for the whole process
        importlib.import_module("mock_accelerator")


def pytest_collection_modifyitems(config, items):
    device = config.getoption("accelerator")

    def is_wanted(item):
        marks = {mark.name for mark in item.iter_markers()}
        if "gpu" in marks:
            return device != "mock"
        if "mock" in marks:
            return device == "mock"
        if "accelerator" in item.fixturenames or "accelerator" in marks:
            return device is not None and "preview" not in marks
        return device is None

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """On an older PyTorch, skip a test of a feature that amp refuses there. test_releases.py tests that."""
    try:
        return (yield)
    except Exception as error:
        features = sys.modules.get("amp.frontends.torch.features")
        cause = error if features and sys.modules["torch"].__version__ < "2.13" else None
        while cause is not None and not isinstance(cause, features.MissingFeatureError):
            cause = cause.__context__
        if cause is not None:
            pytest.skip(str(cause))
        raise


@pytest.fixture(params=["numpy", "torch"])
def frontend(request):
    return request.param


@pytest.fixture(params=[*ADAPTERS, pytest.param("accelerator", marks=pytest.mark.accelerator)])
def end(request):
    """Run the test on each front end, or on the accelerator, and return its adapter."""
    if request.param == "accelerator":
        warnings.filterwarnings("ignore", "the tensors are on")  # of tests that name each profile in turn
        return AcceleratorAdapter(str(request.getfixturevalue("accelerator")))
    return ADAPTERS[request.param]()


@pytest.fixture
def accelerator(request):
    """Return the device that `--accelerator` names."""
    return importlib.import_module("torch").device(request.config.getoption("accelerator"), 0)


@pytest.fixture
def saturating(end):
    """On an accelerator, make it a real chip that saturates. Only the mock can be one."""
    if end.location == "cpu":
        yield
        return
    if (mock := sys.modules.get("mock_accelerator")) is None:
        pytest.skip("this accelerator does not saturate")
    with mock.imitating(mock.Chip(saturates=True)):
        yield


@pytest.fixture(autouse=True)
def default_settings(monkeypatch):
    monkeypatch.delenv("AMP_DEVICE", raising=False)
    status.latest.set(None)
    amp.manual_seed(0)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
    threads = amp.get_num_threads()
    yield
    amp.set_device(None)
    amp.set_num_threads(threads)


@pytest.fixture
def amp_kernels():
    """Give PyTorch's tensors to amp's kernels, also on a CPU where PyTorch's own would be chosen."""
    from cpus import whose_kernels

    with whose_kernels("amp"):
        yield


@pytest.fixture(params=["amp", "pytorch"])
def either_kernels(request):
    """Run the test on amp's kernels and on PyTorch's, whatever the CPU, and return whose they are."""
    from cpus import whose_kernels

    with whose_kernels(request.param):
        yield request.param


@pytest.fixture
def process_group(monkeypatch):
    import torch.distributed as dist

    from amp.distributed.store import LOOPBACK, interface_variables

    for name, value in interface_variables(LOOPBACK).items():
        monkeypatch.setenv(name, value)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()
