"""The exported module, run by torchao on a CPU."""

import copy

import pytest
import torch
from torch import nn
from torchao.prototype.moe_training import mxfp8_linear
from torchao.prototype.moe_training.nvfp4_training import nvfp4_linear
from torchao.quantization import quantize_
from torchao_runs import (
    assert_steps_agree,
    converted,
    emulation_config,
    error,
    model_and_batch,
    module_of,
    quantised_paths,
    step,
)

import amp

RECIPES = ["fp8-tensorwise", "fp8-rowwise", "mxfp8"]
pytestmark = pytest.mark.filterwarnings("ignore:.*stays? in 16 bits")


@pytest.mark.parametrize("name", ["bert", "vit", "qwen"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_step_is_near_fp32s_with_biases_tied_weights_and_awkward_sizes(recipe, name):
    model, batch = model_and_batch(name)
    low = converted(model, recipe, emulation_config(recipe))
    fitting = {
        path
        for path, each in model.named_modules()
        if isinstance(each, nn.Linear) and not {each.in_features, each.out_features} & {10, 100}
    }
    assert quantised_paths(low) == fitting
    assert dict(low.named_parameters()).keys() == dict(model.named_parameters()).keys()  # ties hold
    actual = step(low, batch, torch.autocast("cpu", torch.bfloat16))
    assert_steps_agree(actual, step(model, batch))
    assert not torch.equal(actual[0], step(model, batch, torch.autocast("cpu", torch.bfloat16))[0])


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_converted_model_runs_under_amps_own_block(recipe):
    model, batch = model_and_batch("qwen")
    low = converted(model, recipe, emulation_config(recipe))
    assert_steps_agree(step(low, batch, amp.auto_cast(dtype="bfloat16")), step(model, batch))


@pytest.fixture
def kernels(monkeypatch):
    """Stand in for torchao's GPU kernels, and refuse what they refuse."""
    mx_product, nvfp4_product = mxfp8_linear.mx_mm.apply, nvfp4_linear.nvfp4_mm_triton.apply

    def mx(x, weight, *settings):
        assert x.dtype == weight.dtype == torch.bfloat16  # as triton_to_mxfp8_dim0 does
        return mx_product(x, weight, *settings)

    def nvfp4(x, weight, bias, *settings):
        with pytest.raises(NotImplementedError):  # torchao's own check of the sizes comes before this
            nvfp4_product(x, weight, bias, *settings)
        product = x.bfloat16() @ weight.bfloat16().T
        return product if bias is None else product + bias

    def no_kernel(*_, **__):
        raise NotImplementedError

    monkeypatch.setattr(mxfp8_linear.mx_mm, "apply", mx)
    monkeypatch.setattr(nvfp4_linear.nvfp4_mm_triton, "apply", nvfp4)
    monkeypatch.setattr(nvfp4_linear, "triton_rht_amax", no_kernel)


@pytest.mark.parametrize("shape", [(), (0,), (1,), (128,), (4, 32), (3, 197)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("recipe", [*RECIPES, "nvfp4"])
def test_values_that_every_format_holds_give_exact_results_for_any_tokens(recipe, dtype, shape, kernels):
    layer = nn.Linear(128, 256, dtype=torch.float64)
    layer.weight.data = torch.randint(-1, 2, (256, 128)).double()
    layer.bias.data.fill_(100)
    x = torch.randint(-1, 2, (*shape, 128)).double()
    gradient = torch.randint(-1, 2, (*shape, 256)).double()
    config = None if recipe == "nvfp4" else emulation_config(recipe)
    low = converted(copy.deepcopy(layer).to(dtype), recipe, config)
    results = []
    for each, own in ((layer, torch.float64), (low, dtype)):
        given = x.to(own).clone().requires_grad_()
        output = each(given)
        output.backward(gradient.to(own))
        results.append([output, given.grad, each.weight.grad, each.bias.grad])
    for expected, actual in zip(*results, strict=True):
        torch.testing.assert_close(actual, expected.to(dtype), rtol=0, atol=0)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_converted_layer_rounds_as_amps_recipe_does(recipe):
    layer, x = nn.Linear(576, 96).bfloat16(), torch.randn(64, 576).bfloat16()
    with amp.auto_cast(dtype="bfloat16", recipe=recipe):
        expected = layer(x)
    assert error(converted(layer, recipe, emulation_config(recipe))(x), expected) < 2**-8
    assert error(layer(x), expected) > 2**-6


def test_nvfp4_converts_only_the_widths_that_torchao_takes_and_names_the_rest(kernels):
    model = nn.Sequential(nn.Linear(576, 128), nn.Linear(128, 256), nn.Linear(256, 576))
    with pytest.warns(match="multiple of 128.*2 of them, such as '0'"):
        low = converted(model, "nvfp4")
    assert quantised_paths(low) == {"1"}
    assert low(torch.ones(4, 32, 576)).shape == (4, 32, 576)
    assert {"1._sr_seed", "1._rht_sign_vector"} <= low.state_dict().keys()
    with pytest.raises(ValueError, match=r"no layer.*multiple of 128.*another recipe"):
        converted(model[:1], "nvfp4")
    assert "multiple of 128" in " ".join(amp.export.to_torchao(amp.Policy(recipe="nvfp4")).notes)


def test_the_bare_filter_gives_torchao_no_bias_to_drop():
    model = nn.Sequential(nn.Linear(32, 32, bias=False), nn.Linear(32, 32))
    nn.init.constant_(model[1].bias, 100)
    chosen = amp.export.to_torchao(amp.Policy(recipe="mxfp8")).module_filter_fn
    with pytest.warns(match="layers with a bias stay in 16 bits"):
        quantize_(model, emulation_config("mxfp8"), filter_fn=chosen)
    assert type(model[0].weight) is not nn.Parameter
    assert model(torch.zeros(32, 32)).eq(100).all()


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("recipe", RECIPES)
def test_layers_that_compute_something_else_are_left_out_openly(recipe):
    model = nn.ModuleDict({name: nn.Linear(32, 32) for name in ("plain", "normed", "patched")})
    model.update({"own": Doubling(32, 32), "attention": nn.MultiheadAttention(32, 2)})
    nn.utils.parametrizations.weight_norm(model["normed"])
    model["patched"].forward = torch.neg
    with pytest.warns(match="stay in 16 bits") as caught:
        assert quantised_paths(converted(model, recipe)) == {"plain"}
    said = " ".join(str(each.message) for each in caught)
    assert all(repr(path) in said for path in ("normed", "patched", "own", "attention.out_proj"))


@pytest.mark.parametrize("recipe", RECIPES)
def test_hooks_shared_layers_and_an_earlier_optimizer_still_hold(recipe):
    layer, calls = nn.Linear(32, 32), []
    model = nn.Sequential(layer, layer)
    layer.register_forward_hook(lambda module, *_: calls.append(type(module).__name__))
    optimizer, before = torch.optim.SGD(model.parameters(), 0.5), layer.bias.detach().clone()
    convert = module_of(amp.export.to_torchao(amp.Policy(recipe=recipe)).source)["convert"]
    convert(model, emulation_config(recipe))(torch.randn(5, 32)).sum().backward()
    optimizer.step()
    assert calls == ["QuantisedLinear"] * 2
    torch.testing.assert_close(model[1].bias, before - 0.5 * model[0].bias.grad)


def test_a_converted_layer_compiles_as_one_graph():
    low = converted(nn.Linear(32, 64), "fp8-tensorwise", emulation_config("fp8-tensorwise"))
    x = torch.randn(3, 7, 32)
    assert torch.equal(torch.compile(low, backend="eager", fullgraph=True)(x), low(x))
