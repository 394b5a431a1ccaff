"""`amp tune hf:NAME --inference --save FOLDER`."""

import json
import subprocess
import sys

import numpy as np
import pytest
from hub_folders import add_sentence_files, run, save, torch, transformers
from safetensors.torch import load_file

from amp.cli.hub import verifying

TOKENS = torch.tensor([[4, 9, 7, 6, 12, 1]])
DOWN = "model.layers.0.mlp.down_proj"


def tune(name, folder, *options):
    code, out, _ = run("tune", name, "--inference", "--save", folder, "--json", *options)
    return code, json.loads(out)["saved"]


def loaded(saved):
    exec(saved["load"], names := {})
    return names["model"]


def in_fp32(folder):
    return {
        name for name, each in load_file(folder / "model.safetensors").items() if each.dtype == torch.float32
    }


def llama(folder, **gains):
    name = save("LlamaForCausalLM", folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for layer, gain in gains.items():
        getattr(model.model.layers[0].mlp, layer).weight.data *= gain
    model.save_pretrained(folder)
    return name, model(TOKENS).logits


def is_near(found, exact, tolerance=0.01):
    return (found - exact).norm() < tolerance * exact.norm()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_healthy_model_is_halved_and_needs_no_amp(tmp_path, dtype):
    name, exact = llama(tmp_path / "source")
    code, saved = tune(name, folder := tmp_path / "it's served", "--dtype", dtype)
    assert code == 0 and not saved["needs_amp"] and "import amp" not in saved["load"]
    size, original = ((each / "model.safetensors").stat().st_size for each in (folder, tmp_path / "source"))
    assert saved["bytes"] == size < 0.55 * original and all("norm" in each for each in in_fp32(folder))
    for model in (loaded(saved), transformers.AutoModelForCausalLM.from_pretrained(folder)):
        assert model.dtype == getattr(torch, dtype) and is_near(model(TOKENS).logits, exact)
    assert transformers.AutoTokenizer.from_pretrained(folder).encode("the a") == [4, 5, 1]
    assert len({each.stat().st_mode for each in folder.iterdir()}) == 1
    assert sorted(each.name for each in tmp_path.iterdir()) == ["it's served", "source"]


def test_a_model_that_overflows_keeps_that_layer_in_fp32_and_needs_amp(tmp_path):
    name, exact = llama(tmp_path / "source", up_proj=1e3, down_proj=3e5)
    code, saved = tune(name, folder := tmp_path / "served")
    assert code == 0 and saved["needs_amp"] and list(saved["rejected"]) == ["without amp"]
    assert {each for each in in_fp32(folder) if "norm" not in each} == {f"{DOWN}.weight"}
    assert "# amp.apply(model, 'served/amp_policy.toml')" in (folder / "amp_policy.toml").read_text()
    model = loaded(saved)
    assert (model.lm_head.weight.dtype, model.get_submodule(DOWN).weight.dtype) == (torch.half, torch.float)
    assert is_near(model(TOKENS).logits, exact)
    assert is_near(transformers.AutoModelForCausalLM.from_pretrained(folder)(TOKENS).logits, exact)


@pytest.mark.parametrize(
    "architecture",
    ["T5ForConditionalGeneration", "BertModel", "WhisperForConditionalGeneration", "Wav2Vec2ForCTC"],
)
def test_each_kind_is_saved_with_the_weights_that_it_came_with(tmp_path, architecture):
    code, out, err = run(
        "tune", save(architecture, tmp_path / "source"), "--inference", "--save", tmp_path / "new"
    )
    assert code == 0 and "It does not need amp" in out, out + err
    before, after = (load_file(tmp_path / each / "model.safetensors") for each in ("source", "new"))
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name].to(each.dtype), each) for name, each in after.items())
    assert all(each.dtype == torch.float32 for name, each in after.items() if ".wo." in name)


def test_the_files_of_sentence_transformers_go_along(tmp_path):
    name = save("BertModel", source := tmp_path / "source")
    add_sentence_files(source, Pooling={"pooling_mode": "mean"}, Normalize=None)
    (tmp_path / "empty").mkdir()
    assert tune(name, tmp_path / "empty")[0] == 0
    for file in ("modules.json", "1_Pooling/config.json"):
        assert (tmp_path / "empty" / file).read_bytes() == (source / file).read_bytes()


def test_a_saved_encoder_is_cured_in_generate_too(tmp_path):
    name = save("T5ForConditionalGeneration", source := tmp_path / "source")
    original = transformers.AutoModelForSeq2SeqLM.from_pretrained(source)
    original.encoder.block[0].layer[0].SelfAttention.o.weight.data *= 1e6
    original.save_pretrained(source)
    code, saved = tune(name, tmp_path / "served", "--text", "the of and\tto a")
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    found, exact = (torch.cat(each.generate(TOKENS, **options).logits) for each in (loaded(saved), original))
    assert code == 0 and saved["needs_amp"] and is_near(found, exact)


def test_weights_that_16_bits_can_store_but_not_add_are_loaded_in_fp32(tmp_path):
    name = save("BertForMaskedLM", source := tmp_path / "source")
    original = transformers.AutoModelForMaskedLM.from_pretrained(source)
    original.bert.embeddings.position_embeddings.weight.data.fill_(256)
    original.save_pretrained(source)
    code, saved = tune(name, tmp_path / "served")
    assert (code, len(saved["rejected"])) == (0, 2) and (model := loaded(saved)).dtype == torch.float32
    assert is_near(model(TOKENS).logits, original(TOKENS).logits)


def test_nothing_is_written_if_no_way_of_loading_passes(tmp_path):
    """The policy never rounds an embedding, and this one keeps all that it knows below fp16's last digit."""
    name = save("BertForMaskedLM", source := tmp_path / "source")
    model = transformers.AutoModelForMaskedLM.from_pretrained(source)
    model.bert.embeddings.position_embeddings.weight.data += 300
    model.save_pretrained(source)
    code, saved = tune(name, tmp_path / "served")
    assert (code, saved["ok"], len(saved["rejected"])) == (1, False, 3) and list(tmp_path.iterdir()) == [
        source
    ]


def test_nothing_is_written_if_no_policy_is_verified(tmp_path):
    name = save("LlamaForCausalLM", tmp_path / "source")
    code, out, _ = run("tune", name, "--inference", "--save", tmp_path / "served", "--level", "O0")
    assert code == 1 and "no policy was verified" in out and len(list(tmp_path.iterdir())) == 1


def test_a_failure_on_the_way_leaves_nothing(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(verifying, "judge", fail)
    code, _, err = run(
        "tune", save("BertModel", tmp_path / "source"), "--inference", "--save", tmp_path / "new"
    )
    assert code == 2 and "No space left" in err and len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model.py:build --inference --save new", "needs hf:NAME"),
        ("hf:./source --save new", "add --inference"),
        ("hf:./source --inference --save new --recipe fp8-rowwise --device gpu-hopper", "takes no recipe"),
        ("hf:./source --inference --save source", "overwrites nothing"),
        ("hf:./source --inference --save link", "overwrites nothing"),
        ("hf:./source --inference --save source/config.json", "overwrites nothing"),
        ("hf:./source --inference --save no/new", "create it first"),
        ("hf:./source --inference --save new -o new", "another output"),
    ],
)
def test_what_cannot_be_saved_is_refused_before_the_model_is_loaded(
    tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / "config.json").write_text("not a model")
    (tmp_path / "link").symlink_to("source")
    code, out, err = run("tune", *arguments.split())
    assert (code, out) == (2, "") and message in err and len(list(tmp_path.rglob("*"))) == 3


PROMPTS = [
    "Translate English to French: The train leaves in ten minutes.",
    "What is the capital of Italy?",
    "Is this review positive or negative? I would never buy this kettle again.",
    "Summarize: The council voted on Tuesday to build a new bridge, which will open in two years.",
    "Answer yes or no: Can a fish ride a bicycle?",
    "Translate English to German: My sister has two cats.",
    "Which is heavier, a horse or a mouse?",
    "Write a sentence about the sea.",
    "Fix the grammar: He go to school every days.",
    "Name a fruit that is yellow.",
]


@pytest.mark.download
def test_flan_t5_is_saved_at_three_fifths_of_its_size_and_generates_the_same_text(tmp_path):
    name = "google/flan-t5-small"
    code, saved = tune(f"hf:{name}", tmp_path)
    original = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype="float32")
    size = sum(each.stat().st_size for each in tmp_path.iterdir())
    assert code == 0 and size <= 0.6 * 4 * original.num_parameters()

    inputs = f"tokenizer({PROMPTS}, padding=True, return_tensors='pt')"
    texts = f"tokenizer.batch_decode(model.generate(**{inputs}, max_new_tokens=24), skip_special_tokens=True)"
    program = f"{saved['load']}\nimport json\nprint(json.dumps({texts}))"
    served = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    exact = eval(texts, {"model": original, "tokenizer": transformers.AutoTokenizer.from_pretrained(name)})
    assert np.sum(np.array(json.loads(served.stdout)) == np.array(exact)) >= 9
