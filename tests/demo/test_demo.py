import json

import pytest

from amp.cli import main


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["demo", *map(str, arguments)])
    return stop.value.code, *capsys.readouterr()


def test_a_short_run_learns_and_obeys_the_lists(capsys, tmp_path):
    (tmp_path / "policy.toml").write_text('dtype = "bf16"\ncustom_black_list = ["linear@head"]\n')
    options = (
        "--device",
        "gpu",
        "--policy",
        tmp_path / "policy.toml",
        "--black",
        "gelu",
        "--white",
        "layer_norm,add",
    )
    code, out, _ = run(capsys, "--steps", 20, "--json", *options)
    report = json.loads(out)
    assert (code, report["device"], report["emulated"], report["skipped_steps"]) == (0, "gpu-ampere", True, 0)
    assert report["held_out_loss"] < 3.5  # a uniform guess gets 5.5
    assert report["op_counts"] == {
        "bfloat16": {"linear": 8, "add": 5, "layer_norm": 5, "attention": 2},
        "float32": {"embedding": 2, "gelu": 2, "linear": 1, "cross_entropy": 1},
    }


def test_a_short_run_under_a_recipe_says_that_it_is_emulated(capsys):
    options = "--recipe", "mxfp8", "--keep-16bit", "*@head"
    report = json.loads(run(capsys, "--steps", 20, "--json", *options)[1])
    assert (report["recipe"], report["emulated"], report["held_out_loss"] < 3.5) == ("mxfp8", True, True)
    assert (report["op_counts"]["mxfp8"], report["op_counts"]["float16"]["linear"]) == ({"linear": 8}, 1)


def test_a_text_reads_the_same_however_it_was_saved(capsys, tmp_path):
    text, losses = "Größe is German for size.\n" * 20, set()
    for encoding, newline in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]:
        (tmp_path / "text").write_text(text, encoding, newline=newline)
        losses.add(
            json.loads(run(capsys, "--text", tmp_path / "text", "--steps", 1, "--json")[1])["held_out_loss"]
        )
    assert len(losses) == 1
    assert "held-out loss" in run(capsys, "--text", tmp_path / "text", "--steps", 1)[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device", "xpu4"], "did you mean 'xpu"),
        (["--dtype", "float15"], "did you mean 'float16'"),
        (["--recipe", "mxfp9"], "did you mean 'mxfp8'"),
        (["--recipe", "mxfp8", "--device", "gpu-hopper"], "gpu-hopper lacks the recipe mxfp8"),
        (["--keep-16bit", "*@head"], "add --recipe"),
        (["--level", "O3"], "O2"),
        (["--black", "geluu"], "did you mean 'gelu'"),
        (["--black", "gelu", "--white", "gelu"], "both"),
        (["--device", "xpu2", "--dtype", "bf16"], "xpu2 has no bfloat16"),
        (["--text", "missing.txt"], "missing.txt does not exist"),
        (["--text", "empty.txt"], "is empty"),
        (["--text", "short.txt"], "too short"),
        (["--policy", "short.txt"], "not valid TOML"),
    ],
)
def test_bad_input_exits_2_with_one_message(capsys, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").write_text("")
    (tmp_path / "short.txt").write_text("Too few words.")
    code, out, err = run(capsys, *arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [[], ["--device", "npu-910", "--level", "O2"], ["--device", "xpu", "--dtype", "bf16"]],
    ids=" ".join,
)
def test_the_default_run_beats_a_bigram_table_and_tracks_fp32(capsys, options):
    report = json.loads(run(capsys, "--json", *options)[1])
    assert report["held_out_loss"] < 2.0
    assert report["held_out_loss"] == pytest.approx(report["fp32"]["held_out_loss"], rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["fp8-delayed", "mxfp8", "hif8"])
def test_an_8_bit_recipe_tracks_fp32(capsys, recipe):
    assert abs(json.loads(run(capsys, "--json", "--recipe", recipe)[1])["loss_gap"]) < 0.02
