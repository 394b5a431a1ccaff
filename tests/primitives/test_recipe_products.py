"""A layer's three products under each recipe, on both front ends and on PyTorch's own ops."""

import copy
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import BF16, FP16, FP32, FP64, randn
from layer_runs import RECIPES, WAYS, Layer, assert_same_sums, on, operands, relative_error, run
from numpy.testing import assert_array_equal
from slow_recipes import ALL, E4M3, RULES, Rule, products, rotated
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import amp
from amp.frontends.torch.tensors import from_numpy, to_numpy
from amp.policy import recipes

NEAREST = [name for name in RECIPES if name != "nvfp4"]


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("recipe", NEAREST)
def test_products_follow_the_slow_rules(recipe, way, dtype):
    x, weight, gradient = operands(dtype=dtype)
    bias = randn(len(weight))
    out, by_x, by_weight = products(RULES[recipe], x, weight, gradient)
    found = run(way, recipe, x, weight, gradient, bias)
    assert [each.dtype for each in found] == [dtype, dtype, FP32, FP32]
    assert_same_sums(found, [out + bias.astype(dtype), by_x, by_weight, gradient.astype(FP64).sum(0)], dtype)


@pytest.mark.parametrize("way", WAYS)
def test_nvfp4_follows_the_slow_rules_but_for_its_random_numbers(way, tmp_path):
    shipped = recipes._FOLDER / "nvfp4.toml"
    (tmp_path / "nearest.toml").write_text(shipped.read_text().replace('"stochastic"', '"nearest"'))
    x, weight, gradient = operands()
    expected = products(RULES["nvfp4"], x, weight, gradient, rotated)
    assert_same_sums(run(way, tmp_path / "nearest.toml", x, weight, gradient), expected)


@pytest.mark.parametrize("way", WAYS)
def test_nvfp4_gradients_are_unbiased_and_follow_the_seed(way):
    x, weight, gradient = operands(32, 32, 32)
    of_input, of_weight, _ = RULES["nvfp4"]
    exact = products((of_input, of_weight, lambda g: g.astype(FP64)), x, weight, gradient, rotated)

    def seeded(seed):
        amp.manual_seed(seed)
        torch.manual_seed(seed)
        return run(way, "nvfp4", x, weight, gradient)

    runs = [seeded(seed) for seed in range(64)]
    assert_same_sums(runs[0][:1], exact[:1])
    for index in (1, 2):
        mean = np.mean([each[index].astype(FP64) for each in runs], 0)
        assert relative_error(mean, exact[index]) < relative_error(runs[0][index], exact[index]) / 4
        assert_array_equal(seeded(0)[index], runs[0][index])


def torchao_layer(name, weight):
    from dataclasses import replace

    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    layer = torch.nn.Linear(weight.shape[1], len(weight), bias=False)
    layer.weight.data = from_numpy(weight.copy())
    return convert_to_float8_training(
        layer, config=replace(Float8LinearConfig.from_recipe_name(name), emulate=True)
    )


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["tensorwise", "rowwise"])
def test_float8_products_are_torchaos(name, way):
    """Outside autocast, where torchao's emulation would round the factors to bf16 a second time."""
    x, weight, gradient = operands()
    layer, leaf = torchao_layer(name, weight), from_numpy(x).requires_grad_()
    out = layer(leaf)
    out.backward(from_numpy(gradient))
    theirs = [to_numpy(each) for each in (out, leaf.grad, layer.weight.grad)]
    assert_same_sums(run(way, f"fp8-{name}", x, weight, gradient), theirs)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("recipe", ["fp8-tensorwise", "fp8-rowwise", "mxfp8"])
def test_the_same_bits_as_torchao_where_sums_are_exact(recipe, way):
    """Whole numbers up to 28 all need rounding from 17 on, and give scales that are powers of two."""
    from torchao.prototype.moe_training import mxfp8_linear as mx

    random = np.random.default_rng(0)
    x, weight, gradient = (random.integers(-28, 29, each.shape).astype(BF16) for each in operands())
    leaves = [from_numpy(each).requires_grad_() for each in (x, weight)]
    if recipe == "mxfp8":
        settings = mx.KernelPreference.EMULATED, mx.MXFP8Dim0CastKernelChoice.TORCH
        settings += mx.MXFP8Dim1CastKernelChoice.TORCH, mx.ScaleCalculationMode.RCEIL, False
        out = mx.mx_mm.apply(*leaves, *[torch.float8_e4m3fn] * 3, 32, *settings)
    else:
        layer = torchao_layer(recipe.removeprefix("fp8-"), weight)
        out, leaves[1] = layer(leaves[0]), layer.weight
    out.backward(from_numpy(gradient))
    ours = run(way, recipe, x, weight, gradient)
    for found, theirs in zip(ours, (out, *(leaf.grad for leaf in leaves)), strict=True):
        assert_array_equal(found, to_numpy(theirs))
    assert (ours[0] != (x.astype(FP32) @ weight.astype(FP32).T).astype(BF16)).mean() > 0.5


@pytest.mark.parametrize("recipe", NEAREST)
def test_both_front_ends_give_the_same_bits(recipe):
    x, weight, gradient = operands()
    for ours, theirs in zip(*(run(way, recipe, x, weight, gradient) for way in WAYS[:2]), strict=True):
        assert_array_equal(ours, theirs)


@pytest.mark.parametrize("way", WAYS)
def test_a_users_own_recipe_needs_no_code(way, tmp_path):
    (tmp_path / "mine.toml").write_text("""
        all = { format = "e4m3", group = "row" }
        input_gradient.weight.group = "tensor"
        weight_gradient.format = "none"
    """)
    x, weight, gradient = operands(5, 24, 7)
    row, tensor = Rule(E4M3, 1, ALL, "amax"), Rule(E4M3, ALL, ALL, "amax")
    expected = (
        row(x) @ row(weight).T,
        row(gradient) @ tensor(weight),
        gradient.astype(FP64).T @ x.astype(FP64),
    )
    assert_same_sums(run(way, tmp_path / "mine.toml", x, weight, gradient), expected)


@pytest.mark.parametrize("recipe", ["fp8-tensorwise", "mxfp8"])
def test_every_spelling_of_a_linear_layer_takes_the_recipe(recipe):
    x, weight, gradient = operands()
    expected = products(RULES[recipe], x, weight, gradient)
    zeros = torch.zeros(len(weight))
    spellings = [
        lambda x, w: F.linear(input=x.view(2, 32, -1), weight=w),
        lambda x, w: x.view(2, 32, -1) @ w.T,
        lambda x, w: torch.mm(x, w.T.contiguous()),
        lambda x, w: w.T.__rmatmul__(x),
        lambda x, w: torch.addmm(zeros, x, w.T),
        lambda x, w: torch.addmm(zeros[None], x, w.T, beta=0.5, alpha=2) / 2,
    ]
    for spelling in spellings:
        leaves = [from_numpy(each).requires_grad_() for each in (x, weight)]
        with amp.auto_cast(dtype="bf16", recipe=recipe):
            out = spelling(*leaves).view(gradient.shape)
        out.backward(from_numpy(gradient))
        assert_same_sums([to_numpy(each) for each in (out, *(leaf.grad for leaf in leaves))], expected)
    leaves = [amp.tensor(each, True) for each in (x, weight)]
    with amp.auto_cast(dtype="bf16", recipe=recipe):
        out = (leaves[0].reshape(2, 32, -1) @ leaves[1].T).reshape(gradient.shape)
        plain = np.dot(x, amp.asarray(weight).T)
    out.backward(gradient)
    assert_same_sums([np.asarray(each) for each in (out.detach(), *(leaf.grad for leaf in leaves))], expected)
    assert_same_sums([np.asarray(plain)], expected[:1])


@pytest.mark.parametrize("way", WAYS)
def test_a_shape_that_hardware_refuses_stays_in_16_bits(way):
    events = []
    with amp.observe(events.append), pytest.warns(UserWarning, match="mxfp8") as told:
        refused = run(way, "mxfp8", *operands(48))
    assert "tokens to be a multiple of 32, not 48" in str(told[0].message)
    for ours, plain in zip(refused, run(way, None, *operands(48)), strict=True):
        assert_array_equal(ours, plain)
    decision = next(event.decision for event in events if event.op == "linear")
    assert decision.recipe is None
    assert decision.reason.endswith("not 48, so it stays in 16 bits")
    assert_same_sums(run(way, "mxfp8", *operands()), products(RULES["mxfp8"], *operands()))


def test_bad_shapes_are_reported():
    with amp.auto_cast(recipe="hif8"):
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            F.linear(torch.ones(4, 8), torch.ones(4, 6))
        with pytest.raises(ValueError, match=r"cannot take shapes \(4, 8\) and \(4, 6\)"):
            amp.nn.functional.linear(randn(4, 8), randn(4, 6))
        assert F.linear(torch.ones(0, 8), torch.ones(4, 8)).shape == (0, 4)
        assert F.linear(torch.ones(8), torch.ones(4, 8)).tolist() == [8] * 4


@pytest.mark.parametrize("way", WAYS[1:])
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_tape_keeps_a_byte_for_each_input_value(recipe, way):
    x, layer, kept = torch.randn(256, 128, requires_grad=True), torch.nn.Linear(128, 64), []
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda each: kept.append(each) or each, lambda each: each
    )
    with on(way), amp.auto_cast(recipe=recipe), hooks:
        layer(x)
    sizes = [each.untyped_storage().nbytes() for each in kept if each.data_ptr() != layer.weight.data_ptr()]
    assert max(sizes) == x.numel()
    assert sum(sizes) <= x.numel() * (1.125 if way == "torch" else 1.25)


@pytest.mark.parametrize("recipe", RECIPES)
def test_numpys_tape_does_too(recipe):
    from amp.frontends.numpy.tape import saved_arrays

    x, layer = amp.tensor(randn(256, 128), True) * 2, amp.nn.Linear(128, 64)
    with amp.auto_cast(recipe=recipe):
        kept = saved_arrays(layer(x)._node.backward)
    own = [each for each in kept if not np.shares_memory(each, layer.weight.numpy())]
    assert x.size <= sum(each.nbytes for each in own) <= x.size * 1.125


@pytest.mark.parametrize("special", [np.inf, np.nan])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_no_cast_hides_an_inf(recipe, way, special):
    clean = operands(32, 32, 32, FP16)
    for position, reached in enumerate([(0, 2), (0, 1), (1, 2)]):
        x, weight, gradient = spoilt = copy.deepcopy(clean)
        layer = Layer(way, weight)
        assert all(np.isfinite(each).all() for each in layer.step(recipe, x, gradient))
        spoilt[position][3, 5] = special
        found = (Layer(way, weight) if position == 1 else layer).step(recipe, x, gradient)
        assert tuple(index for index, each in enumerate(found) if not np.isfinite(each).all()) == reached


@pytest.mark.parametrize("way", WAYS)
def test_observers_get_the_counts_of_each_pass(way):
    x, weight, gradient = (np.ones((16, 16), dtype) for dtype in (BF16, FP32, BF16))
    layer, events = Layer(way, weight), []
    layer.step("fp8-delayed", x, gradient)
    x[0, :3], gradient[1, :5] = 2, 1e-12
    with amp.observe(events.append):
        layer.step("fp8-delayed", x, gradient)
    forward, backward = (event for event in events if event.op == "linear")
    assert forward.decision.recipe.name == backward.decision.recipe.name == "fp8-delayed"
    assert forward.counts == {"input": (512, 6, 0), "weight": (256, 0, 0)}  # the input serves two products
    assert backward.counts == {"gradient": (256, 0, 5), "weight": (256, 0, 0)}


@pytest.mark.parametrize("recipe", ["fp8-delayed", "nvfp4"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_changes_nothing(recipe, reentrant):
    def gradients(call):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Tanh(), torch.nn.Linear(32, 16))
        for size in (1, 3):
            with amp.auto_cast(dtype="bf16", recipe=recipe):
                loss = call(model, (size * torch.randn(16, 32)).requires_grad_()).square().sum()
            state = torch.get_rng_state()
            loss.backward()
            torch.set_rng_state(state)
        return [each.grad for each in model.parameters()]

    recomputed = gradients(lambda model, x: checkpoint(model, x, use_reentrant=reentrant))
    assert all(map(torch.equal, recomputed, gradients(lambda model, x: model(x))))


def test_backward_can_leave_the_kernels():
    x, weight, gradient = operands()
    leaves = [from_numpy(each).requires_grad_() for each in (x, weight)]
    with amp.auto_cast(dtype="bf16", recipe="mxfp8"):
        out = F.linear(*leaves)
    with FlopCounterMode(display=False) as counter:
        out.backward(from_numpy(gradient))
    assert counter.get_total_flops() == 4 * x.size * len(weight)
    assert_same_sums(
        [to_numpy(leaf.grad) for leaf in leaves], products(RULES["mxfp8"], x, weight, gradient)[1:]
    )


def test_a_second_derivative_and_function_transforms_are_refused():
    x, layer = torch.randn(32, 32, requires_grad=True), torch.nn.Linear(32, 32)
    with amp.auto_cast(recipe="mxfp8"), pytest.raises(RuntimeError, match="keep_16bit"):
        torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    with amp.auto_cast(recipe="mxfp8"), pytest.raises(RuntimeError, match=r"vmap.*keep_16bit"):
        torch.vmap(layer)(x[None])


def test_weights_that_no_recipe_covers_are_reported():
    experts, x = torch.nn.Parameter(torch.ones(2, 32, 32)), torch.ones(2, 32, 32)
    with amp.auto_cast(recipe="mxfp8"):
        F.linear(x, experts[0])
        with warnings.catch_warnings(action="error"):
            torch.bmm(x, x)  # as attention's scores are
        with pytest.warns(UserWarning, match="mxfp8 does not cover bmm"):
            torch.bmm(x, experts.mT)
        with pytest.warns(UserWarning, match="mxfp8 does not cover matmul"):
            x @ experts


@pytest.mark.filterwarnings("ignore")
def test_a_bound_model_keeps_its_recipe_when_compiled_or_exported():
    model, x = (
        torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(inplace=True)),
        torch.randn(2, 16, 32),
    )
    with amp.auto_cast(dtype="bf16", recipe="mxfp8"):
        expected = model(x).detach()
    amp.apply(model, amp.Policy(dtype="bf16", recipe="mxfp8"))
    for form in (torch.compile(model, backend="eager"), torch.export.export(model, (x,)).module()):
        assert_same_sums([to_numpy(form(x))], [to_numpy(expected)])
