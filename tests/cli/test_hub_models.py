"""`hf:NAME`, on tiny models in local folders."""

import json
import re
import shlex

import numpy as np
import pytest
from hub_folders import MODELS, run, save, torch, transformers

import amp
from amp.cli import hub
from amp.cli.hub import samples

Image = pytest.importorskip("PIL.Image")


@pytest.mark.parametrize(
    ("device", "is_previewed"), [(None, False), ("pytorch", False), ("npu-910", True), ("cpu", True)]
)
def test_a_model_runs_on_the_accelerator_unless_only_the_cpu_can_preview(
    accelerator, tmp_path, device, is_previewed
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
def test_each_task_is_diagnosed_with_no_script(tmp_path, images, architecture, inference):
    options = ["--inference"] * inference + ["--images", images] * ("ViT" in architecture)
    code, out, err = run("diagnose", save(architecture, tmp_path / "model"), "--json", *options)
    assert code == 0, out + err
    (report,) = json.loads(out)["reports"]
    assert 0 < report["output_error" if inference else "gradient_error"] < 0.01
    has_logits = inference and not architecture.endswith("Model")  # a backbone is served with no head
    assert report["low_precision_share"] > 0.9 and (report["top_token_agreement"] is not None) == has_logits


def test_steps_fine_tune_a_copy(tmp_path):
    code, out, _ = run("diagnose", save("LlamaForCausalLM", tmp_path), "--steps", "4", "--json")
    first, *_, last = json.loads(out)["reports"][0]["batches"]
    assert (code, first["step"], last["step"]) == (0, 0, 4) and "rate of 0.001" not in out


def test_texts_are_padded_to_what_a_recipe_takes(tmp_path):
    options = "--recipe", "mxfp8", "--dtype", "bfloat16", "--text", "the of and", "--json"
    (report,) = json.loads(run("diagnose", save("LlamaForCausalLM", tmp_path), *options)[1])["reports"]
    assert report["recipe_share"] > 0.7 and len(report["layers"]) == 8


def test_a_model_that_overflows_is_cured(tmp_path):
    name = save("LlamaForCausalLM", tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for layer, gain in ((model.model.layers[0].mlp.up_proj, 1e3), (model.model.layers[0].mlp.down_proj, 3e5)):
        layer.weight.data *= gain
    model.save_pretrained(tmp_path)
    code, out, _ = run("tune", name, "--inference", "--text", "the of and to", "--json")
    assert (code, list(json.loads(out)["reasons"])) == (0, ["linear@model.layers.0.mlp.down_proj"])


@pytest.mark.filterwarnings("error:.*matched no op")
@pytest.mark.parametrize("part", ["layer.1.DenseReluDense.wo", "layer.0.SelfAttention.o"])
def test_a_tuned_encoder_is_cured_in_generate_too(tmp_path, part):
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


def test_code_that_comes_with_a_model_runs_only_on_request(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path / "cache")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    code, _, err = run("diagnose", f"hf:{tmp_path}")
    assert code == 2 and "--trust-remote-code" in err and not (tmp_path / "ran").exists()
    run("diagnose", f"hf:{tmp_path}", "--trust-remote-code")
    assert (tmp_path / "ran").exists()


def test_pickled_weights_are_not_opened(tmp_path):
    name = save("BertForMaskedLM", tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    code, _, err = run("diagnose", name)
    assert code == 2 and "safetensors weights" in err


def test_what_cannot_be_loaded_is_named_with_no_script_that_would_fail_too(tmp_path):
    for name, cause in (
        (f"hf:{tmp_path}", "not a folder with a config.json"),
        ("hf:./no/such/folder", "cannot load its configuration"),
    ):
        code, out, err = run("tune", name)
        assert (code, out) == (2, "") and cause in err and "Traceback" not in err and "def build" not in err


@pytest.mark.parametrize("inference", [False, True])
def test_the_script_of_a_refusal_runs_once_its_one_line_is_filled_in(tmp_path, monkeypatch, inference):
    monkeypatch.setitem(MODELS, "BertForQuestionAnswering", MODELS["BertModel"])
    options, path = ["--inference"] * inference, tmp_path / "model.py"
    code, _, err = run("diagnose", save("BertForQuestionAnswering", tmp_path / "it's"), *options)
    assert code == 2 and "no samples for a BertForQuestionAnswering" in err
    path.write_text(script := err[err.index("import transformers") :])
    code, _, err = run("diagnose", f"{path}:build", *options)
    assert code == 2 and "fill in the line above" in err

    example = re.search(r"# (dict\(.*)", script)[1]
    spans = "start_positions=torch.tensor([0]), end_positions=torch.tensor([1])"
    filled = script.replace("None  # FILL IN", example.replace("labels=labels", spans))
    path.write_text(f"import torch\n{filled}")
    code, out, err = run("diagnose", f"{path}:build", *options)
    assert code == 0, out + err


@pytest.mark.parametrize(
    ("architecture", "options", "message"),
    [
        ("ViTForImageClassification", "", "pass --images FOLDER"),
        ("ViTForImageClassification", "--images .", "holds no images"),
        ("BertModel", "--images .", "use --text"),
        ("BertModel", "--text sampels.txt", "sampels.txt does not exist"),
        ("BertModel", "--text 'My Documents/samples.txt'", "My Documents/samples.txt does not exist"),
        ("BertModel", "--audio .", "use --text in place of --audio"),
        ("Wav2Vec2ForCTC", "--text hello", "use --audio in place of --text"),
        ("Wav2Vec2ForCTC", "--audio .", "holds no recordings"),
        ("Wav2Vec2ForCTC", "--audio nowhere", "--audio nowhere is not a folder"),
        ("BertModel", "--text ' '", "holds no text"),
    ],
)
def test_bad_samples_are_named(tmp_path, monkeypatch, architecture, options, message):
    monkeypatch.chdir(tmp_path)
    code, _, err = run("diagnose", save(architecture, tmp_path), *shlex.split(options))
    assert code == 2 and message in err


@pytest.mark.parametrize(
    "path",
    [
        "My Documents/samples.txt",
        "my samples.TXT",
        "Copy of samples (2).csv",
        "My Documents/samples.parquet",
        "My Documents/",
        "~/My Documents/samples",
        "~/notes to read in the morning.txt",
        "./samples",
        "../a b/samples",
        "/no such/folder/samples",
        "$HOME/samples",
        "here/samples",
        "here too",
        r"C:\Users\Ann Lee\My Documents\samples.txt",
        r"C:\data\samples",
        r"My Documents\samples",
        r"\\server\share\samples",
        r"My\ Documents/samples.txt",
        '"My Documents/samples.txt"',
        "samples.txt ",
    ],
)
def test_a_path_that_names_no_file_is_not_the_sample(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    for folder in ("here", "here too"):
        (tmp_path / folder).mkdir()
    with pytest.raises(OSError, match=r"text file .* (does not exist|is a folder)"):
        samples.texts(hub.HubOptions(texts=(path,)), None)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "sentence",
    [
        "Hello",
        "and/or",
        "Open 24/7",
        "Either he/she goes, or we do.",
        "It costs 3.50",
        "~5 people came",
        "The file is in docs/notes.txt.",
        "/usr/bin is where the programs live",
        "// a comment",
        r"Solve \frac{a}{b} = 2",
        r"Windows keeps it in C:\Users",
        "See https://example.com",
        "I like Node.js",
        "die Frage\tthe answer.txt?",
        "word " * 2000 + "end",
    ],
    ids=lambda text: text[:30],
)
def test_a_sentence_is_the_sample(sentence):
    assert samples.texts(hub.HubOptions(texts=(sentence,)), None) == [sentence]


@pytest.mark.parametrize("sentence", ["Save it as notes.txt", "Please open the file docs/notes.md"])
def test_a_sentence_that_ends_in_a_files_name_is_the_sample_with_a_warning(sentence):
    with pytest.warns(UserWarning, match="reads like a sentence"):
        assert samples.texts(hub.HubOptions(texts=(sentence,)), None) == [sentence]


def test_a_file_under_the_home_folder_is_read(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "my samples").write_text("one\ntwo")
    assert samples.texts(hub.HubOptions(texts=("~/my samples",)), None) == ["one", "two"]
