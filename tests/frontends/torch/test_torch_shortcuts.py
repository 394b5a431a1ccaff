"""A call that amp has seen before runs little Python or none, and still gets the right answer."""

import contextlib
import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from fake_cuda_steps import conv_net, cuda_autocast, llama, normed_mlp, on_fake_cuda
from helpers import on_new_thread
from primitive_cases import CASES
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import amp
from amp.frontends.torch.intercept.shortcuts import table_of

PACKAGE = str(Path(amp.__file__).parent)
HALF, BFLOAT = torch.float16, torch.bfloat16
OF_FAKE_TENSORS = "_subclasses", "_stats.py", "_compile.py"
WARM_UP = 3  # calls after which a primitive is replayed


def python_calls(function):
    """Return the file of each Python function that a warm call runs, but for a fake tensor's own work."""
    files, hidden = [], []

    def note(frame, event, _):
        if event == "call" and not hidden:
            if any(part in frame.f_code.co_filename for part in OF_FAKE_TENSORS):
                hidden.append(frame)
            else:
                files.append(frame.f_code.co_filename)
        elif event == "return" and hidden and hidden[0] is frame:
            hidden.clear()

    for _ in range(WARM_UP):
        function()
    gc.collect()
    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
    return files


def calls_of_amp(function):
    return sum(file.startswith(PACKAGE) for file in python_calls(function))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "op",
    [
        lambda x, h: (x.shape, h.dtype, x.size(0), h.device, x.is_contiguous()),
        lambda x, h: (x.view(-1), h.transpose(0, 1), h.unsqueeze(0), h.reshape(2, -1)),
        lambda x, h: (x + x, x * 2.0, x.pow(2), x.mean(-1, keepdim=True), torch.rsqrt(x)),
        lambda x, h: (h + h, -h, torch.cat((h, h), dim=-1), h.float(), x.to(HALF)),
    ],
    ids=["attributes", "views", "fp32", "16 bits"],
)
def test_an_op_that_needs_no_cast_runs_no_python(op, device):
    with FakeTensorMode() if device == "cuda" else contextlib.nullcontext():
        x, h = (torch.ones(4, 4, dtype=dtype, device=device) for dtype in (torch.float32, HALF))
        with amp.auto_cast():
            assert (x + x).dtype is torch.float32 and calls_of_amp(lambda: op(x, h)) == 0


@pytest.mark.parametrize("trains", [False, True])
def test_a_product_reaches_its_kernel_in_a_few_calls(trains, amp_kernels):
    x, weight = torch.ones(4, 8), nn.Parameter(torch.ones(8, 8), trains)
    with amp.auto_cast():
        assert 0 < calls_of_amp(lambda: F.linear(x, weight)) <= 6


@pytest.mark.parametrize("build", [llama, normed_mlp, conv_net])
def test_an_eager_step_on_an_accelerator_makes_few_more_python_calls_than_under_autocast(build, monkeypatch):
    # While a decorated model of another test is alive, every call of a module runs amp's hooks.
    monkeypatch.setattr("amp.frontends.torch.training.modules._markers", {})
    model, x = build()
    with FakeTensorMode():
        model, x = on_fake_cuda(model).eval(), torch.empty(x.shape, dtype=x.dtype, device="cuda")
        labels, counts = torch.zeros(4, dtype=torch.long, device="cuda"), []
        for block in (amp.auto_cast(), cuda_autocast()):
            with block:
                counts.append(len(python_calls(lambda: F.cross_entropy(model(x), labels))))
    assert counts[0] <= 2 * counts[1], counts


def results_and_gradients(name, seed):
    function, shapes = CASES[name]
    torch.manual_seed(seed)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    with amp.auto_cast(dtype="bfloat16", level="O2"):
        result = function(F, torch.from_numpy, *inputs)
        with torch.no_grad():
            untaped = function(F, torch.from_numpy, *inputs)
    return result, untaped, *torch.autograd.grad(result, inputs, torch.randn_like(result))


@pytest.mark.parametrize("name", CASES)
def test_a_replay_on_new_values_gives_the_bits_of_a_first_call(name, amp_kernels):
    expected = on_new_thread(results_and_gradients, name, 100)
    earlier = [results_and_gradients(name, seed) for seed in range(WARM_UP + 1)]
    copies = [[each.clone() for each in results] for results in earlier]
    found = results_and_gradients(name, 100)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)
    torch.testing.assert_close(earlier, copies, rtol=0, atol=0)


def test_a_replay_draws_a_new_mask_and_moves_running_statistics(amp_kernels):
    def run(block):
        torch.manual_seed(0)
        norm, masks = nn.BatchNorm1d(6), []
        for _ in range(WARM_UP + 3):
            x = torch.randn(32, 6).half().float().requires_grad_()
            with block:
                masks.append(F.dropout(x, 0.5) != 0)
                norm(x if isinstance(block, contextlib.nullcontext) else x.half())
        return masks, norm.running_mean, norm.running_var

    torch.testing.assert_close(run(amp.auto_cast()), run(contextlib.nullcontext()))


def test_a_replay_counts_the_labels_of_each_call_and_refuses_a_bad_one(amp_kernels):
    logits = torch.randn(4, 5, requires_grad=True)
    for labels in [[0, 1, 2, 3]] * WARM_UP + [[4, -100, -100, 0], [-100] * 4]:
        with amp.auto_cast():
            loss = F.cross_entropy(logits, torch.tensor(labels))
        torch.testing.assert_close(loss, F.cross_entropy(logits, torch.tensor(labels)), equal_nan=True)
    with amp.auto_cast(), pytest.raises(IndexError):
        F.cross_entropy(logits, torch.tensor([0, 1, 2, 5]))


def test_a_replay_tells_operands_apart_that_were_one_tensor(amp_kernels):
    x, other = torch.randn(2, 16, 16).half()
    with amp.auto_cast():
        for _ in range(WARM_UP):
            x @ x
        found = x @ other
    torch.testing.assert_close(found, (x.double() @ other.double()).half())


def test_threads_replay_the_same_call_at_once(amp_kernels):
    x = torch.ones(64, 64)

    def is_right(value):
        with amp.auto_cast():
            return all(F.linear(x * value, x).eq(64 * value).all() for _ in range(200))

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(is_right, (1, 2, 3)))


def test_the_same_call_follows_each_block_that_it_is_in():
    x = torch.ones(4, 4)
    blocks = {
        contextlib.nullcontext: HALF,
        lambda: amp.auto_cast(dtype="bfloat16"): BFLOAT,
        lambda: amp.auto_cast(False): torch.float32,
        lambda: amp.auto_cast(custom_black_list={"matmul"}): torch.float32,
        lambda: torch.autocast("cpu", enabled=False): torch.float32,
        lambda: torch.autocast("cpu", BFLOAT): BFLOAT,
    }
    with amp.auto_cast():
        for make, dtype in [*blocks.items()] * WARM_UP:
            with make():
                assert (x @ x).dtype is dtype


def test_the_same_call_follows_the_module_that_makes_it():
    model, x, seen = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.ones(2, 4).half(), []
    for layer in model:
        layer.register_forward_hook(lambda _, __, result: seen.append(result.dtype))
    for _ in range(WARM_UP):
        with amp.auto_cast(custom_black_list={"linear@1"}):
            model(x)
    assert seen == [HALF, torch.float32] * WARM_UP


def test_a_weight_that_becomes_a_master_inside_a_block_is_read_as_one(monkeypatch):
    monkeypatch.setattr("amp.frontends.torch.training.modules._has_ever_marked", False)
    table_of.cache_clear()  # as in a process that has had no masters
    layer, h = nn.Linear(4, 4), torch.ones(4, 4).half()
    with amp.auto_cast(level="O2"):
        for _ in range(WARM_UP):
            assert (h * layer.weight.T).dtype is torch.float32
        amp.decorate(layer, level="O2")
        assert (h * layer.weight.T).dtype is HALF


def test_an_observer_sees_a_call_that_has_a_shortcut():
    x, seen = torch.ones(4), []
    with amp.auto_cast():
        for _ in range(WARM_UP):
            x + x
        with amp.observe(lambda event: seen.append(event.op)):
            x + x
    assert seen == ["add"]


def test_a_second_derivative_goes_through_the_cast_of_an_activation(amp_kernels):
    leaf, weight = (torch.randint(-2, 3, (4, 4)).float().requires_grad_() for _ in range(2))

    def penalty_gradients(block):
        with block:
            result = F.linear(leaf * 2, weight)
        (slope,) = torch.autograd.grad(result.float().square().sum() / 16, weight, create_graph=True)
        return torch.autograd.grad(slope.sum(), (leaf, weight))

    for _ in range(WARM_UP + 1):
        found = penalty_gradients(amp.auto_cast())
        torch.testing.assert_close(found, penalty_gradients(contextlib.nullcontext()), rtol=0, atol=0)


def test_calls_keep_no_reference_to_their_arguments(amp_kernels):
    def call_all(x, number):
        x.shape, x.view(-1), x * number, torch.cat([x, x], dim=0), F.linear(x, weight=x), F.gelu(x.half())
        with contextlib.suppress(RuntimeError):
            x.view(5)

    x, number = torch.ones(4, 4), float("2.5")
    with amp.auto_cast():
        counts = []
        for _ in range(2):
            for _ in range(50):
                call_all(x, number)
            gc.collect()
            counts.append([sys.getrefcount(each) for each in (x, number, x.dtype, torch.cat)])
        gone = weakref.ref(x)
        del x
        assert counts[0] == counts[1] and gone() is None


def test_a_call_where_autocast_is_off_settles_nothing_for_a_lookup_elsewhere():
    table, same_row = torch.ones(3, 2, dtype=BFLOAT, requires_grad=True), torch.zeros(1000, dtype=torch.long)
    with amp.auto_cast(dtype="bfloat16", custom_black_list={"erf"}):  # a policy with no shortcuts yet
        with torch.autocast("cpu", enabled=False):
            table[same_row]
        table[same_row].backward(torch.ones(1000, 2, dtype=BFLOAT))
    assert table.grad[0].tolist() == [1000, 1000]  # a sum in bf16 stops at 256


@pytest.mark.filterwarnings("ignore:.*saturat")
def test_a_call_where_autocast_is_off_settles_nothing_for_a_saturating_cast_elsewhere():
    x = torch.full((2,), 1e6)
    with amp.auto_cast(device="npu-910", custom_black_list={"erf"}):
        with torch.autocast("cpu", enabled=False):
            assert x.half().isinf().all()
        assert x.half().tolist() == [65504, 65504]


def test_a_view_of_a_master_is_read_as_one_after_its_model_is_gone():
    layer, h = nn.Linear(4, 4), torch.ones(4, 4).half()
    amp.decorate(layer, level="O2")
    weight = layer.weight
    del layer
    gc.collect()
    with amp.auto_cast(level="O2", custom_black_list={"erf"}):
        for _ in range(WARM_UP):
            assert (h * torch.ones(4, 4, requires_grad=True).T).dtype is torch.float32
        assert (h * weight.T).dtype is HALF
