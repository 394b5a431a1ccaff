"""The exported module, run by torchao's kernels on a real GPU."""

import pytest
import torch
from torchao_runs import (
    assert_steps_agree,
    converted,
    emulation_config,
    model_and_batch,
    quantised_paths,
    step,
)

import amp

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*stays? in 16 bits")]
RECIPES = ["fp8-tensorwise", "fp8-rowwise", "mxfp8"]
DEVICE = "cuda"


def on_this_gpu(model, recipe):
    """Convert with torchao's kernels. MXFP8 has them from Blackwell on, and is emulated before."""
    pytest.importorskip("torchao")
    capability = torch.cuda.get_device_capability()
    if capability < (8, 9):
        pytest.skip("needs a GPU with fp8")
    low = converted(
        model, recipe, emulation_config(recipe) if recipe == "mxfp8" and capability < (10,) else None
    )
    assert len(quantised_paths(low)) >= 6
    return low


@pytest.mark.parametrize("name", ["bert", "vit", "qwen"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_any_number_of_tokens_trains_as_in_fp32(recipe, name):
    model, batch = model_and_batch(name, device=DEVICE)
    low = on_this_gpu(model, recipe)
    for _ in range(2):
        assert_steps_agree(step(low, batch, torch.autocast(DEVICE, torch.bfloat16)), step(model, batch))
        for each in (low, model):
            torch.optim.SGD(each.parameters(), 0.01).step()


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_step_is_near_that_of_amps_own_recipe(recipe):
    """amp's recipe runs on the CPU, which emulates every one."""
    model, batch = model_and_batch("qwen", tokens=(2, 32))
    expected = step(model, batch, amp.auto_cast(dtype="bfloat16", recipe=recipe))
    model, batch = model_and_batch("qwen", tokens=(2, 32), device=DEVICE)
    actual = step(on_this_gpu(model, recipe), batch, torch.autocast(DEVICE, torch.bfloat16))
    assert_steps_agree([each.cpu() for each in actual], expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_converted_model_runs_under_amps_own_block(recipe, dtype):
    model, batch = model_and_batch("bert", device=DEVICE)
    assert_steps_agree(
        step(on_this_gpu(model, recipe), batch, amp.auto_cast(dtype=dtype)), step(model, batch)
    )
