"""Several modules as one model, and images and sound as outputs."""

import types

import numpy as np
import pytest

import amp

torch = pytest.importorskip("torch")
GPU = amp.Policy("gpu")
HOLDERS = {
    "dict": (lambda a, b: {"train": a, "second": b}, "second"),
    "list": (lambda a, b: [a, b], "1"),
    "object": (lambda a, b: types.SimpleNamespace(first=a, steps=3, parts={"second": b}), "parts.second"),
}


@pytest.fixture(params=["numpy", "torch"])
def twins(request):
    """Two models with the same paths, of which the second overflows, and a batch."""
    nn, tensor = (amp.nn, amp.tensor) if request.param == "numpy" else (torch.nn, torch.tensor)
    first, second = (nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 16)) for _ in range(2))
    weight = np.random.default_rng(0).uniform(-6e4, 6e4, (16, 16)).astype(np.float32)
    second.load_state_dict({"0.weight": tensor(weight)}, strict=False)
    return first, second, tensor(np.random.default_rng(1).normal(size=(32, 16)).astype(np.float32))


@pytest.mark.parametrize("kind", HOLDERS)
def test_paths_start_with_the_key_in_every_tool(twins, kind):
    (first, second, x), (hold, key) = twins, HOLDERS[kind]
    group = hold(first, second)

    def loss_fn(given, batch):
        assert given is group
        return ((second(first(batch)) - batch) ** 2).mean()

    exact = pytest.approx(loss_fn(group, x).item(), rel=2e-3)
    assert amp.diagnose(group, loss_fn, [x], policy=GPU).culprit.module == f"{key}.0"
    policy = amp.tune(group, loss_fn, [x], policy=GPU).policy
    assert policy.custom_black_list == {f"linear@{key}.0"}
    with amp.auto_cast(policy=policy, model=group):
        assert loss_fn(group, x).item() == exact
    with pytest.warns(amp.OverflowWarning, match=f"linear@{key}.0"):
        assert amp.watch(group, loss_fn, policy=GPU, cure=True)(x).item() == exact

    assert amp.apply(group, policy) is group
    assert "float16" in str(first[0](x).dtype) and "float32" in str(second[0](x).dtype)
    assert loss_fn(group, x).item() == exact and amp.diagnose(group, loss_fn, [x]).ok
    amp.apply(group, None)
    assert "float32" in str(first(x).dtype)


@pytest.mark.parametrize("tool", [lambda x: amp.apply(x, GPU), lambda x: amp.diagnose(x, print, [1])])
def test_an_object_with_no_module_is_refused(tool):
    with pytest.raises(TypeError, match="or an object that holds them"):
        tool(types.SimpleNamespace(name="none"))


@pytest.mark.parametrize("medium", ["image", "sound"])
def test_harm_that_shows_only_in_an_image_or_a_sound_is_found(medium):
    """The values lie around 1000, where fp16 keeps halves, and only what varies is shown."""
    image = pytest.importorskip("PIL.Image")
    model = torch.nn.Linear(16, 16)

    def render(model, x):
        values = (model(x).float() - model.bias).clamp(-1, 1).numpy()
        if medium == "sound":
            return 16_000, (values.ravel() * 30_000).astype(np.int16)
        return types.SimpleNamespace(images=[image.fromarray((127 * values + 128).astype(np.uint8))])

    subject = model, render, [torch.randn(16, 16)]
    assert amp.diagnose(*subject, policy=GPU, inference=True).ok
    model.bias.data += 1000
    assert not amp.diagnose(*subject, policy=GPU, inference=True).ok


@pytest.mark.slow
def test_a_diffusers_pipeline_is_cured_by_its_images():
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = diffusers.UNet2DModel(8, block_out_channels=(16,), layers_per_block=1, norm_num_groups=4, **blocks)
    unet.down_blocks[0].resnets[0].conv1.weight.data *= 3e5
    pipeline = diffusers.DDIMPipeline(unet.eval(), diffusers.DDIMScheduler(10))
    pipeline.set_progress_bar_config(disable=True)

    def draw(pipeline, seed):
        return pipeline(generator=torch.Generator().manual_seed(seed), num_inference_steps=2).images

    exact, timesteps = np.array(draw(pipeline, 5)[0], float), pipeline.scheduler.timesteps
    result = amp.tune(pipeline, draw, [0, 1], policy=GPU, inference=True)
    assert result.ok and result.before.culprit.module == "unet.down_blocks.0.resnets.0.conv1"
    assert pipeline.scheduler.timesteps is timesteps and "DDIMPipeline" in str(result)
    with pytest.warns(RuntimeWarning) as caught:  # NumPy's too, as the pipeline makes pixels of NaN
        watched = amp.watch(pipeline, draw, policy=GPU, cure=True)(5)
    assert "conv2d@unet.down_blocks.0" in str(caught[-1].message)
    assert np.abs(np.array(watched[0], float) - exact).max() <= 2
    amp.apply(pipeline, result.policy)
    assert np.abs(np.array(draw(pipeline, 5)[0], float) - exact).max() <= 2
