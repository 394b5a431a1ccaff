"""examples/classification."""

import gzip
import re
import sys

import numpy as np
import pytest
from distributed_jobs import ROOT, launch
from helpers import assert_same_bits, randn
from PIL import Image

import amp

EXAMPLE = ROOT / "examples/classification"
KUNLUN = EXAMPLE / "configs/ResNet50_vd_finetune_kunlun.yaml"
sys.path.append(str(EXAMPLE))

import prepare_fashion_mnist  # noqa: E402
import train  # noqa: E402
import transforms  # noqa: E402
from config import load_config  # noqa: E402
from data import Images, read_file_list  # noqa: E402
from pretrained import load_pretrained  # noqa: E402
from resnet import MODELS  # noqa: E402
from trainer import learning_rate  # noqa: E402


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    """Dark and bright images, in Fashion-MNIST's format and then where the configs look for them."""
    monkeypatch.chdir(tmp_path)
    for prefix, count in (("train", 40), ("t10k", 7)):
        labels = np.arange(count, dtype=np.uint8) % 2
        images = np.random.default_rng(0).integers(100, size=(count, 28, 28), dtype=np.uint8)
        for name, array in (("images-idx3", images + 150 * labels[:, None, None]), ("labels-idx1", labels)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (tmp_path / f"{prefix}-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
    monkeypatch.setattr(sys, "argv", ["prepare", "--source", "."])
    prepare_fashion_mnist.main()
    return tmp_path / "dataset/fashion_mnist"


@pytest.mark.parametrize(
    ("name", "classes", "parameters"),
    [("ResNet18", 1000, 11_689_512), ("ResNet50", 1000, 25_557_032), ("ResNet50_vd", 102, 23_736_262)],
)
def test_published_parameter_counts(name, classes, parameters):
    assert sum(each.size for each in MODELS[name](classes).parameters()) == parameters


def transformers_name(key):
    key = re.sub(
        r"^conv1", "embedder.embedder.convolution", re.sub(r"^bn1", "embedder.embedder.normalization", key)
    )
    key = re.sub(r"^layer(\d)", lambda match: f"encoder.stages.{int(match[1]) - 1}.layers", key)
    key = re.sub(r"conv(\d)", lambda match: f"layer.{int(match[1]) - 1}.convolution", key)
    key = re.sub(r"bn(\d)", lambda match: f"layer.{int(match[1]) - 1}.normalization", key)
    key = key.replace("downsample.0", "shortcut.convolution").replace(
        "downsample.1", "shortcut.normalization"
    )
    return key.replace("fc", "classifier.1") if key.startswith("fc") else f"resnet.{key}"


@pytest.mark.download
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("ResNet18", {"hidden_sizes": [64, 128, 256, 512], "depths": [2] * 4, "layer_type": "basic"}),
        ("ResNet50", {}),
    ],
)
def test_hub_weights_give_the_logits_of_transformers_resnet(name, sizes):
    import torch
    from transformers import ResNetConfig, ResNetForImageClassification

    model, weights = MODELS[name](1000).eval(), f"timm/{name.lower()}.a1_in1k"
    assert load_pretrained(model, weights) == f"loaded {weights}"
    peer = ResNetForImageClassification(ResNetConfig(num_labels=1000, **sizes)).eval()
    peer.load_state_dict(
        {transformers_name(key): torch.tensor(each) for key, each in model.state_dict().items()}
    )
    x = randn(2, 3, 75, 75)
    np.testing.assert_allclose(model(x).numpy(), peer(torch.tensor(x)).logits.detach(), atol=1e-4)


def test_pretrained_weights_from_a_file_keep_a_new_classifier(tmp_path):
    source, model = MODELS["ResNet18"](5), MODELS["ResNet18"](3)
    amp.save(source, tmp_path / "weights.safetensors")
    assert "new classifier" in load_pretrained(model, str(tmp_path / "weights"))
    assert_same_bits(model.conv1.weight.numpy(), source.conv1.weight.numpy())
    with pytest.raises(ValueError, match=r"does not fit ARCHITECTURE\.name"):
        load_pretrained(amp.nn.Sequential({"fc": amp.nn.Linear(1, 1)}), str(tmp_path / "weights"))
    with pytest.raises(FileNotFoundError, match="does not exist"):
        load_pretrained(model, "./pretrained/absent")


def test_overrides_are_parsed_and_never_evaluated():
    overrides = [
        *("use_xpu=false", "epochs=3", "memory_budget=1.5GiB", "AMP.custom_black_list=[relu]"),
        *("VALID.transforms.3.NormalizeImage.scale=1./128.", "model_save_dir=__import__('os').abort()"),
    ]
    config = load_config(KUNLUN, overrides)
    assert (config["use_xpu"], config["epochs"], config["memory_budget"]) == (False, 3, 3 << 29)
    assert config["AMP"]["custom_black_list"] == ["relu"]
    assert config["model_save_dir"] == "__import__('os').abort()"
    assert [config[name]["transforms"][3].settings["scale"] for name in ("TRAIN", "VALID")] == [
        1 / 255,
        1 / 128,
    ]
    assert config["OPTIMIZER"]["regularizer"]["factor"] == 1e-6


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("TRAIN.batchsize=4", "did you mean 'TRAIN.batch_size'"),
        ("epochs", "key=value"),
        ("epochs=1.5", "epochs: must be a whole number"),
        ("epochs.a=1", "has no keys"),
        ("use_gpu=True", "use_gpu and use_xpu are both true"),
        ("TRAIN.transforms.9.a=1", "from 0 to 4"),
        ("TRAIN.transforms=[Crop]", "did you mean 'CropImage'"),
        ("classes_num=", "classes_num is missing"),
        ("image_shape=[!!python/name:os.abort ]", "not valid YAML"),
        ("AMP={level: O1, level: O2}", "appears twice"),
    ],
)
def test_a_bad_setting_is_named(override, words):
    with pytest.raises(ValueError, match=words):
        load_config(KUNLUN, [override])


@pytest.mark.parametrize(
    ("key", "typed", "expected"),
    [
        *[("model_save_dir", name, name) for name in ("2024_01", "1.10", "007", "no", "2024-01-05", "12:30")],
        ("epochs", "010", 10),
        ("epochs", "0x10", 16),
        ("epochs", "1_000", 1000),
        ("validate", "off", False),
        ("model_save_dir", "~", "output"),
    ],
)
def test_a_value_in_the_file_is_read_as_typed(key, typed, expected, tmp_path):
    text, count = re.subn(rf"(?m)^{key}:.*", f"{key}: {typed}", KUNLUN.read_text())
    assert count == 1
    (tmp_path / "config.yaml").write_text(text)
    assert load_config(tmp_path / "config.yaml")[key] == expected


@pytest.mark.parametrize("typed", ["300_000_000", "3.0e+8", "0x11E1A300", "300 MB", "0.3gb"])
def test_a_memory_budget_may_be_any_number(typed):
    assert load_config(KUNLUN, [f"memory_budget={typed}"])["memory_budget"] == 300_000_000


def test_merges_of_merges_do_not_multiply():
    nested = "{level: O2, dtype: bfloat16}"
    for depth in range(40):
        nested = f"{{<<: [&m{depth} {nested}, *m{depth}], level: OD}}"
    settings = load_config(KUNLUN, [f"AMP={nested}"])["AMP"]
    assert (settings["level"], settings["dtype"]) == ("OD", "bfloat16")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows_read_the_same(dataset, encoding):
    def resaved(path, text):
        path.write_bytes(("\n" + text).replace("\n", " \r\n\r\n").encode(encoding))
        return path

    assert load_config(resaved(dataset / "config.yaml", KUNLUN.read_text())) == load_config(KUNLUN)
    text = (dataset / "val_list.txt").read_text().replace("/", "\\").replace(" ", "\t")
    expected = [(dataset / f"val/{index:05}.png", index % 2) for index in range(7)]
    assert read_file_list(resaved(dataset / "list.txt", text), dataset, 2) == expected


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("gone.png 0", "gone.png does not exist"),
        ("val/00000.png 2", "class 2"),
        ("val/00000.png", "a class number"),
    ],
)
def test_a_bad_line_is_named(dataset, line, words):
    (dataset / "list.txt").write_text(f"val/00000.png 0\n\n{line}\n")
    with pytest.raises((ValueError, FileNotFoundError), match=f"line 3: .*{words}"):
        read_file_list(dataset / "list.txt", dataset, 2)


def test_ranks_share_out_the_batches_of_one_process(dataset):
    images = Images(load_config(KUNLUN)["TRAIN"], 2, [3, 64, 64])
    for whole, *parts in zip(
        images.shuffled(1, 0, 1), images.shuffled(1, 0, 2), images.shuffled(1, 1, 2), strict=True
    ):
        assert_same_bits(np.concatenate([x for x, _ in parts]), whole[0])
    assert sum(len(labels) for rank in range(3) for _, labels in images.in_order(rank, 3)) == 40
    (dataset / "train/00000.png").write_text("no image")
    with pytest.raises(ValueError, match=r"cannot read the image .*00000\.png"):
        next(images.in_order(0, 1))


def test_transforms_crop_the_centre_and_normalise():
    pixels = np.arange(3 * 5 * 3, dtype=np.uint8).reshape(3, 5, 3)
    normalise = {"scale": "1/2", "mean": [1, 2, 3], "std": [2, 2, 2]}
    steps = transforms.pipeline([{"CropImage": {"size": 3}}, {"NormalizeImage": normalise}, "ToCHWImage"])
    expected = ((pixels[:, 1:4] / 2 - [1, 2, 3]) / 2).transpose(2, 0, 1)
    np.testing.assert_array_equal(transforms.apply(steps, Image.fromarray(pixels), None), expected)


def test_the_schedule_warms_up_and_then_follows_a_cosine():
    settings = {"function": "Cosine", "params": {"lr": 4, "warmup_epoch": 1}}
    rates = [learning_rate(settings, step, 2, 3) for step in range(6)]
    assert rates == pytest.approx([2, 4, 4, 2 + 2**0.5, 2, 2 - 2**0.5])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*budget")
def test_a_resumed_run_under_a_memory_budget_ends_bit_identical(dataset, monkeypatch, capsys):
    shared = ["ARCHITECTURE.name=ResNet18", "AMP.level=O2", "accumulate_steps=2"]
    train.train(load_config(KUNLUN, [*shared, "model_save_dir=whole"]))
    run_epoch = train._train_epoch
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(train, "_train_epoch", lambda *args: sys.exit() if args[-1] == 2 else run_epoch(*args))
        train.train(load_config(KUNLUN, shared))
    last = "output/ResNet18/last.safetensors"
    train.train(load_config(KUNLUN, [*shared, f"checkpoints={last}", "memory_budget=1MB"]))
    whole, resumed = amp.load("whole/ResNet18/last.safetensors"), amp.load(last)
    for key, expected in whole["model"].items():
        assert_same_bits(resumed["model"][key], expected)
    final = re.findall(r"epoch 2 (valid .*)", capsys.readouterr().out)[-1]
    train.evaluate(load_config(KUNLUN, [*shared, "mode=valid", f"checkpoints={last}"]))
    assert final in capsys.readouterr().out


@pytest.mark.slow
def test_the_kunlun_command_trains(dataset, tmp_path):
    overrides = "-o", "is_distributed=False", "-o", "use_gpu=False", "-o", "use_xpu=True"
    code, output = launch(
        tmp_path, "--xpus=0,1", "--log_dir", "log", EXAMPLE / "train.py", "-c", KUNLUN, *overrides
    )
    assert code == 0, output
    assert "23,736,262 parameters, fp16 O1, 2 CPU rank(s), emulating xpu3" in output
    first, second = map(float, re.findall(r"train loss (\S+)", output))
    assert second < first
    assert "on 7 images" in (tmp_path / "log/workerlog.1").read_text()
