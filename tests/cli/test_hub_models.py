"""`hf:NAME`, on tiny models in local folders."""

import json
import shlex

import numpy as np
import pytest

import amp
from amp.cli import hub, main

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
Image = pytest.importorskip("PIL.Image")

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
BERT = transformers.BertConfig(**SIZES, intermediate_size=32)
VIT = transformers.ViTConfig(**SIZES, intermediate_size=32, image_size=16, patch_size=8)
T5 = transformers.T5Config(
    vocab_size=64, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0
)
MODELS = {
    "LlamaForCausalLM": transformers.LlamaConfig(**SIZES, intermediate_size=32),
    "T5ForConditionalGeneration": T5,
    "BertForMaskedLM": BERT,
    "BertForSequenceClassification": BERT,
    "BertForTokenClassification": BERT,
    "BertModel": BERT,
    "ViTForImageClassification": VIT,
    "BertForMultipleChoice": BERT,
}


def save(architecture, folder):
    torch.manual_seed(0)
    getattr(transformers, architecture)(MODELS[architecture]).save_pretrained(folder)
    if "Image" in architecture:
        settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
        (folder / "preprocessor_config.json").write_text(json.dumps(settings))
        return f"hf:{folder}"
    words = [
        "<pad>",
        "</s>",
        "<unk>",
        "<mask>",
        *["the", "a", "to", "and", "on", "of", "is", "in", "it", "for", "that", ".", ",", ":", "?"],
    ]
    table = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "<unk>"))
    table.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    table.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    special = dict(zip(("pad_token", "eos_token", "unk_token", "mask_token"), words, strict=False))
    transformers.PreTrainedTokenizerFast(tokenizer_object=table, **special).save_pretrained(folder)
    return f"hf:{folder}"


@pytest.fixture
def run(capsys):
    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main([str(each) for each in arguments])
        return exit.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("device", "is_previewed"), [(None, False), ("pytorch", False), ("npu-910", True), ("cpu", True)]
)
def test_a_model_runs_on_the_accelerator_unless_only_the_cpu_can_preview(
    accelerator, tmp_path, run, device, is_previewed
):
    name = save("LlamaForCausalLM", tmp_path)
    model, _, batches, optimizer = hub.load(
        name.removeprefix("hf:"), hub.HubOptions(trains=True, profiles=(device,))
    )
    tensors = [*model.parameters(), *batches[0].values(), *optimizer.param_groups[0]["params"]]
    assert {each.device.type for each in tensors} == {"cpu" if is_previewed else accelerator.type}
    code, out, err = run("diagnose", name, *(["--device", device] if device else []))
    assert code == 0 and "only the lists" not in out + err


def test_a_model_stays_on_the_cpu_under_a_profile_that_extends_the_cpus(accelerator, tmp_path):
    (path := tmp_path / "laptop.toml").write_text('extends = "cpu"')
    name = save("LlamaForCausalLM", tmp_path).removeprefix("hf:")
    model, *_ = hub.load(name, hub.HubOptions(profiles=(str(path),)))
    assert {each.device.type for each in model.parameters()} == {"cpu"}


@pytest.fixture
def images(tmp_path):
    (tmp_path / "images" / "cats").mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(256, size=(20, 30, 4), dtype=np.uint8)
    for name, mode in (("a.JPG", "RGB"), ("cats/b.png", "RGBA"), ("c.png", "L")):
        Image.fromarray(pixels).convert(mode).save(tmp_path / "images" / name)
    for clutter in ("._a.jpg", "labels.txt"):
        (tmp_path / "images" / clutter).write_text("no image")
    return tmp_path / "images"


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("architecture", list(MODELS)[:-1])
def test_each_task_is_diagnosed_with_no_script(run, tmp_path, images, architecture, inference):
    options = ["--inference"] * inference + ["--images", images] * ("Image" in architecture)
    code, out, err = run("diagnose", save(architecture, tmp_path / "model"), "--json", *options)
    assert code == 0, out + err
    (report,) = json.loads(out)["reports"]
    assert 0 < report["output_error" if inference else "gradient_error"] < 0.01
    assert report["low_precision_share"] > 0.9 and (report["top_token_agreement"] is None) != inference


def test_steps_fine_tune_a_copy(run, tmp_path):
    code, out, _ = run("diagnose", save("LlamaForCausalLM", tmp_path), "--steps", "4", "--json")
    first, *_, last = json.loads(out)["reports"][0]["batches"]
    assert (code, first["step"], last["step"]) == (0, 0, 4) and "rate of 0.001" not in out


def test_texts_are_padded_to_what_a_recipe_takes(run, tmp_path):
    options = "--recipe", "mxfp8", "--dtype", "bfloat16", "--text", "the of and", "--json"
    (report,) = json.loads(run("diagnose", save("LlamaForCausalLM", tmp_path), *options)[1])["reports"]
    assert report["recipe_share"] > 0.7 and len(report["layers"]) == 8


def test_a_model_that_overflows_is_cured(run, tmp_path):
    name = save("LlamaForCausalLM", tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for layer, gain in ((model.model.layers[0].mlp.up_proj, 1e3), (model.model.layers[0].mlp.down_proj, 3e5)):
        layer.weight.data *= gain
    model.save_pretrained(tmp_path)
    code, out, _ = run("tune", name, "--inference", "--text", "the of and to", "--json")
    assert (code, list(json.loads(out)["reasons"])) == (0, ["linear@model.layers.0.mlp.down_proj"])


@pytest.mark.filterwarnings("error:.*matched no op")
@pytest.mark.parametrize("part", ["layer.1.DenseReluDense.wo", "layer.0.SelfAttention.o"])
def test_a_tuned_encoder_is_cured_in_generate_too(run, tmp_path, part):
    """There it is the outermost module, so its paths lack the prefix that they have in the whole model."""
    name = save("T5ForConditionalGeneration", tmp_path)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    model.encoder.block[0].get_submodule(part).weight.data *= 1e6
    model.save_pretrained(tmp_path)
    assert run("tune", name, "--inference", "-o", tmp_path / "policy.toml")[0] == 0
    policy = amp.Policy.load(tmp_path / "policy.toml")
    assert policy.explain("linear", module="decoder.block.0.layer.0.SelfAttention.o").dtype == np.float16

    def logits():
        options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(torch.tensor([[4, 5, 6, 1]]), **options).logits[0]

    exact = logits()
    with amp.auto_cast(policy=policy):
        assert (logits() - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_texts_come_from_options_and_from_files_as_people_save_them(tmp_path, encoding):
    folder = save("T5ForConditionalGeneration", tmp_path).removeprefix("hf:")
    (tmp_path / "my samples.txt").write_bytes("the a\tof to on\r\n\r\n is in \r\n".encode(encoding))
    _, _, (batch,), _ = hub.load(folder, hub.HubOptions(texts=(str(tmp_path / "my samples.txt"), "it for")))
    assert batch["input_ids"].tolist() == [[4, 5, 1], [10, 11, 1], [12, 13, 1]]
    assert batch["labels"][0, :4].tolist() == [9, 6, 8, 1]


def test_code_that_comes_with_a_model_runs_only_on_request(run, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path / "cache")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    code, _, err = run("diagnose", f"hf:{tmp_path}")
    assert code == 2 and "--trust-remote-code" in err and not (tmp_path / "ran").exists()
    run("diagnose", f"hf:{tmp_path}", "--trust-remote-code")
    assert (tmp_path / "ran").exists()


def test_pickled_weights_are_not_opened(run, tmp_path):
    name = save("BertForMaskedLM", tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    code, _, err = run("diagnose", name)
    assert code == 2 and "safetensors weights" in err


def test_what_cannot_be_done_shows_the_script_to_write(run, tmp_path):
    for name, cause in (
        (save("BertForMultipleChoice", tmp_path / "it's"), "no samples for a BertForMultipleChoice"),
        (f"hf:{tmp_path}", "not a folder with a config.json"),
        ("hf:./no/such/folder", "cannot load its configuration"),
    ):
        code, out, err = run("tune", name)
        assert (code, out) == (2, "") and cause in err and "Traceback" not in err
        script = {}
        exec(err[err.index("import transformers") :], script)
        assert callable(script["build"])


@pytest.mark.parametrize(
    ("architecture", "options", "message"),
    [
        ("ViTForImageClassification", "", "pass --images FOLDER"),
        ("ViTForImageClassification", "--images .", "holds no images"),
        ("BertModel", "--images .", "use --text"),
        ("BertModel", "--text sampels.txt", "sampels.txt does not exist"),
        ("BertModel", "--text ' '", "holds no text"),
    ],
)
def test_bad_samples_are_named(run, tmp_path, monkeypatch, architecture, options, message):
    monkeypatch.chdir(tmp_path)
    code, _, err = run("diagnose", save(architecture, tmp_path), *shlex.split(options))
    assert code == 2 and message in err
