"""The exported file, read and matched by Megatron itself. It needs `pip install megatron-core`."""

import types

import pytest

import amp
from amp.export.megatron import as_yaml

matching = pytest.importorskip("megatron.core.quantization.utils")
engine = pytest.importorskip("megatron.core.extensions.transformer_engine")
fp8 = pytest.importorskip("megatron.core.fp8_utils")

LAYERS = ["self_attention.linear_qkv", "self_attention.linear_proj", "mlp.linear_fc1", "mlp.linear_fc2"]


def loaded(folder, **policy):
    settings = amp.export.to_megatron(amp.Policy(dtype="bf16", **policy)).settings
    (folder / "precision.yaml").write_text(as_yaml(settings))
    return matching.load_quantization_recipe(str(folder / "precision.yaml"))


def is_quantised(recipe, path, by_flags=True):
    config = engine.TEQuantizationParams.parse_from_config(matching.get_quant_config_or_none(path, recipe))
    return engine._get_should_context_be_quantized_params(config, True, by_flags)


@pytest.mark.parametrize("first_and_last", [False, True])
@pytest.mark.parametrize("name", ["fp8-tensorwise", "fp8-delayed", "fp8-blockwise", "mxfp8", "nvfp4"])
def test_megatron_keeps_what_the_policy_and_its_own_flags_keep(name, first_and_last, tmp_path):
    recipe = loaded(tmp_path, recipe=name, keep_16bit={"*@lm_head", "linear@model.layers.1.mlp.down_proj"})
    flags = types.SimpleNamespace(
        num_layers=12,
        first_last_layers_bf16=first_and_last,
        num_layers_at_start_in_bf16=1,
        num_layers_at_end_in_bf16=1,
    )
    kept = {
        (block, layer)
        for block in range(12)
        for layer in LAYERS
        if not is_quantised(
            recipe, f"decoder.layers.{block}.{layer}", not fp8.is_first_last_bf16_layer(flags, block)
        )
    }
    by_flags = {(block, layer) for block in (0, 11) for layer in LAYERS if first_and_last}
    assert kept == {(1, "mlp.linear_fc2"), *by_flags}
    assert not is_quantised(recipe, "output_layer")


def test_megatron_matches_a_path_with_an_emoji(tmp_path):
    recipe = loaded(tmp_path, recipe="mxfp8", keep_16bit={"*@decoder.layers.0.🙂"})
    assert [is_quantised(recipe, f"decoder.layers.0.{name}.linear_fc1") for name in "🙂🙃"] == [False, True]
