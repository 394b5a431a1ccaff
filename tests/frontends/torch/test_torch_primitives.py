"""What amp's kernels return behaves as PyTorch's own results do."""

import contextlib
import io
import math
import os
import tracemalloc

import pytest
import torch
import torch.nn.functional as F
from cpus import ran_on_amp_kernels
from helpers import run_python
from primitive_cases import CASES
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import amp
from amp.frontends.torch.run import masks

pytestmark = pytest.mark.usefixtures("amp_kernels")
every_case = pytest.mark.parametrize("name", CASES)
attend = F.scaled_dot_product_attention


def prepared(name, channels_last=False):
    function, shapes = CASES[name]
    inputs = [torch.randn(shape).half() for shape in shapes]
    if channels_last and inputs[0].ndim == 4:
        inputs[0] = inputs[0].contiguous(memory_format=torch.channels_last)
    return lambda *xs: function(F, lambda array: _constant(array, xs[0]), *xs), [
        x.requires_grad_() for x in inputs
    ]


def _constant(array, like):
    tensor = torch.from_numpy(array)
    return tensor.double() if tensor.is_floating_point() and like.dtype is torch.float64 else tensor


def on_amp_kernels(function, *inputs):
    with amp.auto_cast():
        result = function(*inputs)
    assert ran_on_amp_kernels(result)
    return result


def run_on_amp_kernels(code, **environment):
    """Run `code` in a new process, which chooses amp's kernels on any CPU."""
    start = "from cpus import whose_kernels\n(forced := whose_kernels('amp')).__enter__()\n"
    return run_python(start + code, **environment)


def in_float64(inputs):
    return [x.detach().double().requires_grad_() for x in inputs]


def assert_near(actual, exact, steps=1):
    """Assert that each element is within `steps` fp16 roundings, or fp32's noise in the largest."""
    noise = 1e-5 * steps**2 * exact.abs().max().item()
    torch.testing.assert_close(actual.double(), exact, rtol=steps * 2.0**-11, atol=max(noise, 2.0**-24))


@every_case
@pytest.mark.parametrize("channels_last", [False, True])
def test_values_gradients_and_strides(name, channels_last):
    function, inputs = prepared(name, channels_last)
    result = on_amp_kernels(function, *inputs)
    exact_inputs = in_float64(inputs)
    exact, seed = function(*exact_inputs), torch.randn(result.shape).half()
    assert result.stride() == function(*(x.float() for x in inputs)).stride()
    assert_near(result, exact)
    found = torch.autograd.grad(result, inputs, seed.to(result.dtype))
    for ours, theirs in zip(found, torch.autograd.grad(exact, exact_inputs, seed.double()), strict=True):
        assert_near(ours, theirs)


@every_case
def test_a_result_is_an_ordinary_tensor(name):
    function, inputs = prepared(name)
    result = on_amp_kernels(function, *inputs)
    assert (result._version, result._base) == (0, None)
    result.mul_(2).sum().backward()
    for tensor in (result.detach(), *(x.grad for x in inputs), *(x.detach() for x in inputs)):
        assert tensor.untyped_storage().resizable()
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
        torch.save(tensor, file := io.BytesIO())
        assert torch.equal(torch.load(io.BytesIO(file.getvalue())), tensor.share_memory_())


@every_case
def test_an_operand_written_before_backward_is_noticed(name):
    function, inputs = prepared(name)
    result = on_amp_kernels(function, *inputs)
    with torch.no_grad():
        inputs[0].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@every_case
def test_saved_tensor_hooks_get_all_that_is_kept_and_may_lay_it_out_anew(name):
    function, inputs = prepared(name)

    def reversed_in_memory(tensor):
        order = list(range(tensor.ndim))[::-1]
        return tensor.detach().permute(order).clone(memory_format=torch.contiguous_format).permute(order)

    runs = []
    for hooks in (
        contextlib.nullcontext(),
        torch.autograd.graph.saved_tensors_hooks(reversed_in_memory, lambda x: x),
    ):
        copies = [x.clone() for x in inputs]
        with hooks:
            result = on_amp_kernels(function, *copies)
        for copy in copies if runs else ():
            copy.data.fill_(math.nan)
        runs.append(
            torch.autograd.grad(result, inputs, torch.linspace(-1, 1, result.numel()).view(result.shape))
        )
    for plain, hooked in zip(*runs, strict=True):
        assert_near(hooked, plain.double(), steps=2)


@every_case
def test_second_derivatives_and_batched_gradients(name):
    function, inputs = prepared(name)
    result = on_amp_kernels(function, *inputs)
    exact_inputs, seeds = in_float64(inputs), torch.randn(2, *result.shape).half()
    direction = torch.randn_like(inputs[0])
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        runs = []
        for output, xs in ((result, inputs), (function(*exact_inputs), exact_inputs)):
            own = seeds.to(output.dtype, copy=True).requires_grad_()
            (batched,) = torch.autograd.grad(output, xs[0], own, retain_graph=True, is_grads_batched=True)
            (slope,) = torch.autograd.grad(output, xs[0], own[0], create_graph=True)
            curvature = torch.autograd.grad(
                slope, [own, *xs[:2]], direction.to(slope.dtype), materialize_grads=True
            )
            runs.append([batched, *curvature])
    for ours, exact in zip(*runs, strict=True):
        assert_near(ours, exact, steps=2)


def test_no_operand_is_copied():
    x, weight = torch.randn(64, 512).half().requires_grad_(), torch.randn(512, 512, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        result = on_amp_kernels(F.linear, x, weight)
        result.backward(result.detach())
    sizes = sorted(
        event.self_cpu_memory_usage for event in profile.events() if event.self_cpu_memory_usage > 0
    )
    assert sizes == [result.nbytes, x.nbytes, weight.nbytes]


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize("disguise", [lambda x: x.as_subclass(Subclass), lambda x: torch._neg_view(-x)])
def test_other_kinds_of_tensor_go_to_pytorch(disguise):
    x = torch.randn(5, 5).half().requires_grad_()
    with amp.auto_cast():
        result = disguise(x) @ x
    assert "Primitives" not in result.grad_fn.name()
    assert_near(result.as_subclass(torch.Tensor), x.double() @ x.double())


def test_a_dispatch_mode_sees_the_products():
    x = torch.randn(4, 4, requires_grad=True)
    earlier = on_amp_kernels(torch.matmul, x, x)
    with FlopCounterMode(display=False) as counter:
        with amp.auto_cast():
            x @ x
        assert counter.get_total_flops() == 128
        earlier.sum().backward()
        assert counter.get_total_flops() >= 3 * 128


def test_the_switch(monkeypatch):
    x = torch.ones(2, 2, requires_grad=True)
    for value, node in (("", "PrimitivesBackward"), ("0", "EmulatedBackward"), ("1", "PrimitivesBackward")):
        monkeypatch.setenv("AMP_TORCH_KERNELS", value)
        with amp.auto_cast():
            assert (x @ x).grad_fn.name() == node
    monkeypatch.setenv("AMP_TORCH_KERNELS", "off")
    with pytest.raises(ValueError, match="must be 1 for amp's CPU kernels or 0"), amp.auto_cast():
        pass
    assert (x @ x).dtype == torch.float32


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda x: F.linear(x, x[:, :3]), RuntimeError),
        (lambda x: torch.bmm(x[None], x.expand(2, 4, 4)), RuntimeError),
        (lambda x: x @ x.long(), RuntimeError),
        (lambda x: F.conv2d(x[None, None], x.expand(1, 2, 4, 4)), RuntimeError),
        (lambda x: F.layer_norm(x, (3,)), RuntimeError),
        (lambda x: F.batch_norm(x[:1], None, None, training=True), ValueError),
        (lambda x: F.cross_entropy(x, torch.tensor([0, 1, 2, 4])), IndexError),
        (lambda x: F.max_pool2d(x[None, None], 5), RuntimeError),
    ],
)
def test_bad_operands_raise_what_pytorch_raises(call, error):
    with pytest.raises(error):
        call(torch.ones(4, 4))
    with pytest.raises(error), amp.auto_cast():
        call(torch.ones(4, 4).half())


@pytest.mark.parametrize("p", [0.0, 0.3])
@pytest.mark.parametrize("heads", [(6, 6), (2, 2), (1, 1), (2, 3)])
@pytest.mark.parametrize("masking", ["causal", "padding", "learned"])
def test_attention_with_grouped_queries_masks_and_dropout(masking, heads, p):
    shapes = [
        (2, 6, 53, 16),
        (2, heads[0], 53, 16),
        (2, heads[1], 53, 16),
        *[(6, 53, 53)] * (masking == "learned"),
    ]
    inputs = [torch.randn(shape).half().requires_grad_() for shape in shapes]
    options = {"attn_mask": torch.rand(2, 1, 1, 53) < 0.7} if masking == "padding" else {}
    seed, runs = torch.randn(shapes[0]).half(), []
    for xs in (inputs, in_float64(inputs)):
        torch.manual_seed(1)
        with amp.auto_cast(xs is inputs):
            result = attend(*xs, dropout_p=p, is_causal=masking == "causal", enable_gqa=True, **options)
        runs.append([result, *torch.autograd.grad(result, xs, seed.to(result.dtype)), torch.rand(3).double()])
    assert ran_on_amp_kernels(runs[0][0])
    for ours, exact in zip(*runs, strict=True):
        assert_near(ours, exact)


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("heads", [(6, 6), (2, 2), (2, 3)])
@pytest.mark.parametrize("masking", ["none", "causal", "padding", "added"])
def test_attention_of_few_queries_to_part_of_a_cache(masking, heads, queries):
    q = torch.randn(2, queries, 6, 40).half().transpose(1, 2)
    k, v = (torch.randn(2, count, 300, 40).half()[:, :, :77] for count in heads)
    mask = {"padding": torch.rand(2, 1, 1, 77) < 0.7, "added": torch.randn(6, queries, 77).half()}.get(
        masking
    )
    options = {"is_causal": masking == "causal", "enable_gqa": True}
    with amp.auto_cast():
        result = attend(q, k, v, mask, **options)
    exact_mask = mask.double() if masking == "added" else mask
    assert_near(result, attend(q.double(), k.double(), v.double(), exact_mask, **options))


def test_attention_with_dropout_never_holds_the_score_matrix():
    q, scores = torch.randn(1, 1, 4096, 8).half().requires_grad_(), 4096 * 4096
    with torch.profiler.profile(profile_memory=True) as profile:
        result = on_amp_kernels(lambda: attend(q, q, q, dropout_p=0.1))
        result.sum().backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) < scores
    ours = amp.tensor(q.detach().numpy(), requires_grad=True)
    amp.memory.release_buffers()
    tracemalloc.start()
    amp.nn.functional.scaled_dot_product_attention(ours, ours, ours, dropout_p=0.1).sum().backward()
    assert tracemalloc.get_traced_memory()[1] + amp.kernels.memory.POOL.peak < 2 * scores
    tracemalloc.stop()


@pytest.mark.parametrize("spent", [0, 1, 311, 623, 624])
@pytest.mark.parametrize("size", [7, 4096, 4 * 1248, 100_003])
def test_dropout_draws_what_pytorch_draws_and_leaves_the_generator_where_it_does(size, spent):
    x, runs = torch.ones(size, 2).half().T.requires_grad_(), []
    for enable in (False, True):
        torch.manual_seed(2)
        torch.rand(spent)
        with amp.auto_cast(enable):
            result = F.dropout(x if enable else x.float(), 0.1)
        assert ran_on_amp_kernels(result) == enable
        runs.append([result != 0, torch.get_rng_state()])
    torch.testing.assert_close(*runs)


def test_masks_are_right_where_pytorch_draws_in_another_way(monkeypatch):
    monkeypatch.setattr(masks, "_vectors_agree", lambda: False)
    test_dropout_draws_what_pytorch_draws_and_leaves_the_generator_where_it_does(5000, 1)
    test_attention_with_grouped_queries_masks_and_dropout("causal", (2, 2), 0.3)


def test_unscaling_counts_as_a_write():
    gradient = torch.full((40,), 8.0)
    amp.check_finite_and_unscale([gradient], 4.0)
    assert gradient._version > 0 and gradient.eq(2).all()


@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="counts Linux's threads")
def test_kernels_use_pytorchs_threads_and_a_forked_child_does_not_wait_for_them():
    code = """
import os, threading, torch, amp
threads = lambda: len(os.listdir("/proc/self/task"))
x = torch.randn(400, 400, dtype=torch.float16)
def product():
    with amp.auto_cast():
        return x @ x
torch.set_num_threads(1)
product()  # loads Numba, whose imports start threads of their own
before = threads()
alone = product()
assert threads() == before and threading.active_count() == 1
torch.set_num_threads(3)
x.float().exp()
before = threads()
assert torch.equal(product(), alone) and threads() == before
if (child := os.fork()) == 0:
    os._exit(product().numpy().tobytes() != alone.numpy().tobytes())
print(os.waitpid(child, 0)[1])
"""
    assert run_on_amp_kernels(code).stdout == "0\n"


def test_a_cold_start_says_what_it_is_doing(tmp_path):
    code = "import torch, amp\nwith amp.auto_cast(): torch.nn.functional.gelu(torch.ones(3).half())"
    first, second = (run_on_amp_kernels(code, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2))
    assert "compiling kernels" in first.stderr
    assert (first.stdout, second.stderr) == ("", "")


@every_case
def test_vmap_over_a_backward_pass(name):
    function, inputs = prepared(name)
    result = on_amp_kernels(function, *inputs)
    seeds = torch.randn(2, *result.shape).to(result.dtype)

    def pull_back(seed):
        return torch.autograd.grad(result, inputs[0], seed, retain_graph=True)[0]

    assert_near(torch.vmap(pull_back)(seeds), torch.stack(list(map(pull_back, seeds))).double(), steps=2)


@pytest.mark.parametrize("options", [{}, {"create_graph": True}, {"is_grads_batched": True}])
def test_dropout_passes_back_through_its_own_mask(options):
    x = torch.ones(6, 8).T.requires_grad_()
    result = on_amp_kernels(F.dropout, x, 0.75)
    seed = torch.ones(1, 8, 6) if "is_grads_batched" in options else torch.ones(8, 6)
    assert torch.equal(torch.autograd.grad(result, x, seed, **options)[0].view_as(x), result)


def test_attention_draws_no_mask_for_an_axis_of_the_values_alone():
    inputs, runs = [torch.randn(batch, 3, 5, 8).half() for batch in (1, 1, 2)], []
    for xs in (inputs, in_float64(inputs)):
        torch.manual_seed(1)
        with amp.auto_cast(xs is inputs):
            runs.append(attend(*xs, dropout_p=0.3))
    assert_near(*runs)


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_weights_gradient_saturates_in_16_bits(create_graph):
    weight = torch.ones(1, 1, requires_grad=True)
    with amp.auto_cast(device="npu-910"):
        result = F.linear(torch.full((4, 1), 3e4), weight)
    assert ran_on_amp_kernels(result)
    assert torch.autograd.grad(result, weight, torch.ones_like(result), create_graph=create_graph)[0] == 65504


@pytest.mark.parametrize(
    "watched", ["forward", "backward", "selectively", pytest.param("to debug", marks=pytest.mark.slow)]
)
def test_a_checkpoint_whose_passes_are_watched_differently(watched):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Linear(8, 8))
    x, options = torch.randn(4, 8, requires_grad=True), {"debug": watched == "to debug"}
    if watched == "selectively":
        options["context_fn"] = lambda: create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])
    counting = {watched: FlopCounterMode(display=False)}
    with counting.get("forward", contextlib.nullcontext()), amp.auto_cast():
        result = checkpoint(model, x, use_reentrant=False, **options)
    with counting.get("backward", contextlib.nullcontext()):
        result.sum().backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(model(x).sum(), x)[0], rtol=0, atol=2e-3)


@pytest.mark.parametrize("backend", ["MATH", "FLASH_ATTENTION"])
@pytest.mark.parametrize(
    "call",
    [lambda x: attend(x, x, x), lambda x: F.rms_norm(x, (8,)), F.gelu, F.silu, F.dropout, lambda x: x @ x.mT],
)
def test_strides_follow_pytorch_from_unusual_layouts(call, backend):
    for x in (torch.randn(2, 5, 3, 8).transpose(1, 2), torch.randn(1, 5, 3, 8).transpose(1, 2)):
        with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)):
            expected = call(x.expand(2, 3, 5, 8)).stride()
            with amp.auto_cast():
                assert call(x.half().expand(2, 3, 5, 8)).stride() == expected
