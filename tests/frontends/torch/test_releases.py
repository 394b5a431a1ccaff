"""A name that PyTorch lacks stops only the feature that needs it, and no patch outlives its block."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torch._dynamo
import torch._functorch.config
from helpers import run_python
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp
from amp.frontends.events import observe

EAGER_USES = {"eager", "kernels", "checkpoint", "scaler", "observer"}
# For a name of each feature: the uses that must be refused without it, and those that may be.
REFUSED = {
    "INTERCEPTION": (EAGER_USES, {"decorate", "master_grad"}),
    "CHECKPOINTS": ({"checkpoint"}, set()),
    "KERNELS": (set(), {"kernels"}),
    "OBSERVERS": (set(), {"observer"}),
    "SCALER": (set(), {"scaler", "observer"}),
    "WEIGHTS": ({"decorate", "master_grad"}, set()),
    "WIDE_GRADIENTS": ({"master_grad"}, set()),
    "WEIGHT_CASTS": (set(), set()),
    "NATIVE_PRODUCTS": (set(), set()),
    "ONNX": (set(), set()),
    "SCRIPTS": (set(), set()),
    "COMPILER": ({"compile"}, set()),
}


def test_a_missing_name_refuses_only_its_own_feature():
    path = str(Path(__file__).with_name("hidden_names.py"))
    results = json.loads(run_python(f"import runpy; runpy.run_path({path!r}, run_name='__main__')").stdout)
    _, refused_anyway = results.pop("")
    assert set(refused_anyway) <= ({"master_grad", "compile"} if torch.__version__ < "2.13" else set())
    assert {key.split()[0] for key in results} == set(REFUSED)
    for key, (name, refusals) in results.items():
        features = [REFUSED[each.split()[0]] for each in results if each.split()[1] == name]
        must, may = (set().union(*uses) for uses in zip(*features, strict=True))
        assert must <= set(refusals) <= must | may | set(refused_anyway), key
        for use in set(refusals) - set(refused_anyway):
            assert name.replace(":", ".") in refusals[use] and torch.__version__ in refusals[use], key


def test_eager_use_does_not_import_the_compiler():
    run_python("""
import sys, torch, amp
layer = amp.decorate(torch.nn.TransformerEncoderLayer(8, 2, 8), level="O2")
with amp.auto_cast(level="O2"):
    loss = layer(torch.ones(2, 3, 8)).sum()
amp.GradScaler().scale(loss).backward()
assert "torch._dynamo" not in sys.modules
""")


def test_a_compiler_that_is_first_imported_inside_a_block_is_patched_for_that_block():
    run_python("""
import sys, torch, amp
graphs = []
backend = lambda graph, _: graphs.append(graph) or graph
with amp.auto_cast(device="npu-910"):
    square = torch.compile(lambda x: x @ x, backend=backend, fullgraph=True)
    assert square(torch.full((1, 1), 300.0)).item() == 65504 and not graphs
assert square(torch.full((1, 1), 300.0)).item() == 90000 and len(graphs) == 1
assert torch._dynamo.eval_frame._callback_from_stance.__module__.startswith("torch.")
assert not [each for each in sys.meta_path if type(each).__module__.startswith("amp.")]
""")


def test_an_observed_backward_pass_stays_on_the_thread_that_has_the_observers():
    """An accelerator's would run on another thread, to which PyTorch 2.9 hands no context."""
    x, may_leave = torch.ones(2, requires_grad=True), []
    x.register_hook(lambda _: may_leave.append(torch._C._is_multithreading_enabled()))
    with amp.auto_cast():
        x.sum().backward()
        with observe(lambda event: None):
            x.sum().backward()
    assert may_leave == [True, False]


def changes_to_pytorch():
    """Return every attribute of PyTorch's modules and classes that holds amp's code, and all other state."""
    owners = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == "torch"]
    members = [each for module in owners for each in list(vars(module).values())]
    owners += [each for each in members if issubclass(type(each), type)]
    package = str(Path(amp.__file__).parent)
    found = {
        f"{owner.__name__}.{name}"
        for owner in owners
        for name, value in list(vars(owner).items())
        if (type(value) is type(changes_to_pytorch) and value.__code__.co_filename.startswith(package))
        or (issubclass(type(value), type) and value.__module__.startswith("amp."))
    }
    hooks = [len(each) for name, each in vars(nn.modules.module).items() if name.startswith("_global_f")]
    flags = [(torch.is_autocast_enabled(each), torch.get_autocast_dtype(each)) for each in ("cpu", "cuda")]
    modes = torch._C._len_torch_function_stack()
    return found, hooks, flags, modes, torch._functorch.config.backward_pass_autocast


def assign(x):
    result = torch.zeros(2, 2)
    result[0] = (x @ x)[0]
    return result


def with_own_block(x):
    with amp.auto_cast():
        return assign(x)


def failing(x):
    with amp.auto_cast():
        return x @ x[:1]


def eagerly(x):
    with observe(lambda event: None), amp.auto_cast():
        assert "torch.utils.checkpoint.CheckpointFunction" in changes_to_pytorch()[0]
        loss = checkpoint(assign, x, use_reentrant=False).sum()
    loss.backward()


def compiling_in_a_block(x):
    with amp.auto_cast():
        torch.compile(assign, backend="aot_eager")(x).sum().backward()


def failing_to_compile(x):
    with pytest.raises(RuntimeError):
        torch.compile(failing, backend="eager", fullgraph=True)(x)


@pytest.mark.parametrize(
    "use",
    [
        eagerly,
        compiling_in_a_block,
        lambda x: torch.compile(with_own_block, backend="aot_eager", fullgraph=True)(x),
        failing_to_compile,
    ],
)
def test_no_patch_outlives_its_block(use):
    torch.compiler.reset()
    before = changes_to_pytorch()
    use(torch.ones(2, 2, requires_grad=True))
    assert changes_to_pytorch() == before and not before[0]
