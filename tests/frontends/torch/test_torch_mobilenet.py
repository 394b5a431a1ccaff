"""MobileNetV2 as transformers defines it. Untrained, its whole gradient is no measure of any arithmetic."""

import contextlib
import re

import pytest
import torch
import torch.nn.functional as F
from architectures import build
from gradient_errors import Passes
from safetensors.torch import load_file

NAME = "MobileNetV2ForImageClassification"
each_setting = pytest.mark.parametrize(
    "settings", [{"device": "gpu", "dtype": "float16"}, {"dtype": "bfloat16"}], ids=["gpu", "cpu"]
)


@pytest.mark.slow
def test_untrained_it_is_chaotic_in_fp32_and_vanishes_without_batch_statistics():
    model, batch = build(NAME)
    images = batch["pixel_values"]
    assert model.eval().mobilenet_v2(images).pooler_output.abs().max() < 1e-20

    def gradient(images):
        passes = Passes(model.train(), lambda x: model(x, labels=batch["labels"]).loss, lambda: images)
        return passes.run(0, contextlib.nullcontext())["whole gradient"]

    exact = gradient(images)  # and then with each pixel moved by at most 0.05%
    assert (gradient(images.half().float()) - exact).norm() > 0.1 * exact.norm()


@pytest.mark.slow
@each_setting
def test_untrained_each_stage_is_as_near_to_fp32_as_under_autocast(settings):
    """Each gets the activations that reach it in fp32, so that errors do not compound over 52 layers."""
    model, batch = build(NAME)
    body, x = model.mobilenet_v2, batch["pixel_values"]
    for index, stage in enumerate([body.conv_stem, *body.layer, body.conv_1x1]):
        y = stage(x).detach()
        passes = Passes(
            stage,
            lambda target, stage=stage, x=x: F.mse_loss(stage(x).float(), target),
            lambda y=y: torch.randn_like(y),
        )
        assert not passes.too_far_from_fp32(**settings), index
        x = y


def pretrained():
    """Return transformers' model with timm's ImageNet weights. Their layers come in the same order."""
    transformers, hub = pytest.importorskip("transformers"), pytest.importorskip("huggingface_hub")
    try:
        weights = load_file(hub.hf_hub_download("timm/mobilenetv2_100.ra_in1k", "model.safetensors"))
    except (hub.errors.LocalEntryNotFoundError, hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"the hub does not serve the weights: {error}")
    layers = [
        "conv_stem",
        "bn1",
        "blocks.0.0.conv_dw",
        "blocks.0.0.bn1",
        "blocks.0.0.conv_pw",
        "blocks.0.0.bn2",
    ]
    for stage in sorted({found[0] for key in weights if (found := re.match(r"blocks\.[1-6]\.\d", key))}):
        layers += [f"{stage}.{name}" for name in ("conv_pw", "bn1", "conv_dw", "bn2", "conv_pwl", "bn3")]
    layers += ["conv_head", "bn2", "classifier"]
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False, layer_norm_eps=1e-5)
    model = transformers.MobileNetV2ForImageClassification(config)
    ours = [module for module in model.modules() if hasattr(module, "weight")]
    for module, layer in zip(ours, layers, strict=True):
        module.load_state_dict({key: weights[f"{layer}.{key}"] for key in module.state_dict()})
    return model.eval()


def textures():
    octaves = [torch.randn(2, 3, side, side) for side in (2, 4, 8, 16, 32, 64, 96)]
    return sum(F.interpolate(each, size=96, mode="bilinear") for each in octaves) / 2


@pytest.mark.download
@each_setting
def test_pretrained_it_is_as_near_to_fp32_as_under_autocast(settings):
    model = pretrained()
    passes = Passes(model, lambda images: model(images, labels=torch.arange(2)).loss, textures)
    assert not passes.too_far_from_fp32(**settings)
