"""A policy's choice of layers, as torchao and Megatron take it."""

import fnmatch

import pytest
import torch
import transformers
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from torchao_runs import module_of

import amp
from amp.export import to_megatron, to_torchao
from amp.export.layers import is_quantised, rules_of
from amp.export.megatron import as_yaml

CHOICE = {
    "keep_16bit": {"*@lm_head", "linear@model.layers.0", "linear@*.1.mlp.down_proj"},
    "custom_black_list": {"linear@model.layers.2.mlp"},
    "custom_white_list": {"linear@model.layers.2.mlp.down_proj"},
}


def llama(mlp=64):
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=mlp, num_hidden_layers=3, num_attention_heads=2
    )
    return transformers.LlamaForCausalLM(config)


def quantised_by_amp(model, policy):
    events = []
    with amp.observe(events.append), amp.auto_cast(policy=policy):
        model(torch.zeros(1, 32, dtype=torch.long))
    return {event.module for event in events if event.decision.recipe}


@pytest.mark.filterwarnings("ignore:.*stays? in 16 bits")
@pytest.mark.parametrize(("mlp", "count"), [(64, 11), (40, 8)])
@pytest.mark.parametrize("recipe", ["fp8-tensorwise", "fp8-rowwise", "mxfp8"])
def test_torchao_converts_exactly_the_layers_that_amp_quantises(recipe, mlp, count):
    model, policy = llama(mlp), amp.Policy(recipe=recipe, **CHOICE)
    expected, exported = quantised_by_amp(model, policy), to_torchao(policy)
    assert len(expected) == count
    assert {path for path, each in model.named_modules() if exported.module_filter_fn(each, path)} == expected
    assert module_of(exported.source)["convert"](model) is model
    converted = {
        path: each
        for path, each in model.named_modules()
        if isinstance(each, torch.nn.Linear) and type(each) is not torch.nn.Linear
    }
    assert converted.keys() == expected
    if recipe != "mxfp8":
        granularity = next(iter(converted.values())).config.cast_config_input.scaling_granularity.value
        assert granularity == {"fp8-rowwise": "axiswise", "fp8-tensorwise": "tensorwise"}[recipe]
    assert any("stays in fp32" in note for note in exported.notes)


def test_a_stale_path_stops_the_conversion_and_stays_text():
    glob = "head\"'), print(1) #\n\\ é 🙂 $rules {x}"
    exported = module_of(to_torchao(amp.Policy(recipe="fp8-rowwise", keep_16bit={f"*@{glob}"})).source)
    assert exported["RULES"] == [(glob, False), ("*", True)]
    with pytest.raises(ValueError, match="no module matches"):
        exported["convert"](llama())


@pytest.mark.parametrize("vocabulary", [50, 64])
def test_layers_that_torchao_cannot_convert_are_not_passed_over_in_silence(vocabulary):
    config = transformers.GPT2Config(vocab_size=vocabulary, n_embd=32, n_layer=1, n_head=2)
    convert = module_of(to_torchao(amp.Policy(recipe="fp8-rowwise")).source)["convert"]
    head_fits = vocabulary % 16 == 0
    with (
        pytest.warns(match="Conv1D layers stay") if head_fits else pytest.raises(ValueError, match="no layer")
    ):
        convert(transformers.GPT2LMHeadModel(config))


GLOBS = ["", "@*", "@a", "@a.b", "@*.b", "@a.*", "@c"]
ENTRIES = st.sets(
    st.sampled_from([op + glob for op in ("linear", "*", "gelu") for glob in GLOBS]), max_size=3
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(ENTRIES, ENTRIES, ENTRIES)
def test_the_rules_decide_as_the_policy_does(white, black, kept):
    black -= {"*"}
    policy = amp.Policy(
        None, "bf16", "O1", white - black - {"*"}, black, recipe="hif8", keep_16bit=kept - black - {"*"}
    )
    for path in ("a", "a.b", "a.b.c", "a.c", "c.b", "d"):
        assert is_quantised(rules_of(policy), path) == bool(policy.explain("linear", module=path).recipe)


def in_megatron(translation, path):
    """As Megatron reads the file: YAML, in which the first matcher to match picks the config."""
    file = yaml.safe_load(as_yaml(translation.settings))
    matcher = next(each for each in file["matchers"].values() if fnmatch.fnmatch(path, each["pattern"]))
    assert (matcher["enabled"], matcher["type"]) == (True, "glob")
    config = file["configs"][matcher["config"]]
    assert config["transformer_engine_config_type"] == "TEQuantizationParams"
    return config["training_recipe"]


def left_in_16_bits(translation, blocks=12):
    layers = ["self_attention.linear_qkv", "self_attention.linear_proj", "mlp.linear_fc1", "mlp.linear_fc2"]
    paths = [f"{block}.{layer}" for block in range(blocks) for layer in layers]
    return {
        path.replace("self_attention.linear_", "").replace("mlp.linear_", "")
        for path in paths
        if not in_megatron(translation, f"decoder.layers.{path}")
    }


def test_megatron_gets_its_own_names_for_a_llamas_layers():
    translation = to_megatron(amp.Policy(dtype="bf16", recipe="mxfp8", **CHOICE))
    assert left_in_16_bits(translation) == {"0.qkv", "0.proj", "0.fc1", "0.fc2", "1.fc2", "2.fc1"}
    assert in_megatron(translation, "decoder.layers.5.mlp.linear_fc1")["fp8_quantization_recipe"] == "mxfp8"
    assert "--bf16 --fp8-format e4m3 --fp8-recipe mxfp8" in translation.notes[0]


@pytest.mark.parametrize(
    ("kept", "expected"),
    [
        (set(), set()),
        ({"linear@*.o_proj"}, {"0.proj", "1.proj"}),
        ({"matmul@transformer.h.1.mlp"}, {"1.fc1", "1.fc2"}),
        ({"*@decoder.layers.0.mlp", "linear@*.1.*.linear_qkv"}, {"0.fc1", "0.fc2", "1.qkv"}),
    ],
)
def test_other_paths(kept, expected):
    assert left_in_16_bits(to_megatron(amp.Policy(recipe="fp8-delayed", keep_16bit=kept)), 2) == expected


def test_layers_that_megatron_fuses_are_split_only_by_widening():
    policy = amp.Policy(dtype="bf16", recipe="nvfp4", keep_16bit={"linear@model.layers.3.self_attn.k_proj"})
    with pytest.raises(ValueError, match=r"one self_attention\.linear_qkv.*blocks 3.*--widen"):
        to_megatron(policy)
    translation = to_megatron(policy, widen=True)
    assert left_in_16_bits(translation) == {"3.qkv"}
    assert all(words in " ".join(translation.notes) for words in ("widened", "lm_head stays", "pipeline"))


@pytest.mark.parametrize(
    ("recipe", "kept", "is_quantised", "note"),
    [
        ("mxfp8", set(), True, "lm_head stays in 16 bits unless you add --fp8-output-proj"),
        ("mxfp8", {"*@lm_head"}, False, None),
        ("mxfp8", {"*@output_layer"}, False, None),
        ("mxfp8", {"*@decoder.layers.0"}, True, "output_layer stays in 16 bits unless"),
        ("fp8-tensorwise", {"*@decoder.layers.0"}, True, "does not take this recipe"),
    ],
)
def test_megatrons_output_layer_follows_the_policys_head(recipe, kept, is_quantised, note):
    translation = to_megatron(amp.Policy(recipe=recipe, keep_16bit=kept))
    assert bool(in_megatron(translation, "output_layer")) == is_quantised
    on_head = [each for each in translation.notes if "stays in 16 bits" in each]
    assert [note in each for each in on_head] == ([True] if note else [])


@pytest.mark.parametrize("recipe", ["fp8-tensorwise", "fp8-delayed", "fp8-blockwise", "mxfp8", "nvfp4"])
def test_blocks_that_megatrons_own_flags_keep_in_bf16_are_not_overridden(recipe):
    translation = to_megatron(amp.Policy(dtype="bf16", recipe=recipe))
    config = in_megatron(translation, "decoder.layers.0.mlp.linear_fc1")
    assert config
    assert not config.get("override_nonquantized_autocast")


def test_the_order_of_matchers_survives_a_writer_that_sorts_keys():
    kept = {f"*@model.layers.{block}" for block in range(3)}
    settings = to_megatron(amp.Policy(recipe="mxfp8", keep_16bit=kept)).settings
    assert len(settings["matchers"]) > 10
    assert list(yaml.safe_load(yaml.safe_dump(settings))["matchers"]) == list(settings["matchers"])


@given(st.text() | st.text('🙂\\ud83d\x7f\x85\u2028\ufeff\uffff"/: #\t'))
def test_any_text_survives_pyyaml(text):
    written = as_yaml({"pattern": text})
    assert written.isascii()
    assert yaml.safe_load(written) == {"pattern": text}


@pytest.mark.parametrize(
    ("export", "policy", "message"),
    [
        (to_torchao, {}, "quantises nothing"),
        (to_torchao, {"recipe": "hif8"}, "torchao has no recipe like hif8; use one of fp8-rowwise"),
        (to_megatron, {"recipe": "fp8-rowwise"}, "Megatron has no recipe like fp8-rowwise"),
        (to_megatron, {"recipe": "nvfp4"}, "bfloat16 only"),
        (to_megatron, {"recipe": "mxfp8", "keep_16bit": {"*@encoder.block.0"}}, "write Megatron's own"),
    ],
)
def test_what_cannot_be_exported_is_refused(export, policy, message):
    with pytest.raises(ValueError, match=message):
        export(amp.Policy(**policy))
