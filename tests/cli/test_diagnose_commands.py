import json
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from helpers import ROOT

import amp
from amp.cli import main

EXAMPLE = ROOT / "examples" / "broken_model.py"
BROKEN = f"{EXAMPLE}:build"
NAME = '<img src=x onerror="alert(1)">[bold]\x1b[2J'
ODD_NAMES = f"""
import numpy as np
from amp import nn
print("loading")

def build():
    model = nn.Sequential({{{NAME!r}: nn.Linear(4, 4), "norm": nn.LayerNorm(4), "head": nn.Linear(4, 1)}})
    return model, lambda model, x: model(x).mean(), (x for x in [np.full((2, 4), 1e6, np.float32)])

def short():
    return 1, 2

def criterion():
    return nn.Linear(4, 4), nn.functional.cross_entropy, [np.ones((2, 4), np.float32)]

def uncalled():
    return nn.Linear, *build()[1:]

def doubles():
    return *build()[:2], [np.ones((2, 4))] * 3

def failing():
    raise KeyError("weights")

def late():
    import amp
    model, x = nn.Linear(1, 1), np.linspace(-1, 1, 64, dtype=np.float32)[:, None]
    model.load_state_dict({{"weight": amp.tensor([[0.0]]), "bias": amp.tensor([950.0])}})
    optimizer = amp.optim.Adam(model.parameters(), lr=1.0)
    return model, lambda model, x: nn.functional.mse_loss(model(x), 1000 + x), [x], optimizer
"""


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("odd.py").write_text(ODD_NAMES)

    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(arguments)
        return exit.value.code, *capsys.readouterr()

    return run


def test_steps_train_with_the_functions_optimizer(run):
    assert run("diagnose", "odd.py:late", "--dtype", "bfloat16")[0] == 0
    code, output, _ = run("diagnose", "odd.py:late", "--dtype", "bfloat16", "--steps", "200", "--json")
    (report,) = json.loads(output)["reports"]
    assert (code, report["steps"]) == (1, 200) and report["findings"][0]["step"] > 0
    assert run("tune", "odd.py:late", "--dtype", "bfloat16", "--steps", "200")[0] == 1


@pytest.mark.parametrize(
    ("function", "status", "message"),
    [("criterion", 2, "not (output, target)"), ("uncalled", 2, "an instance"), ("doubles", 1, "got float64")],
)
def test_a_newcomers_mistake_is_named_once(run, function, status, message):
    code, _, errors = run("diagnose", f"odd.py:{function}")
    assert (code, errors.count(message)) == (status, 1)


def test_from_a_nan_to_a_policy_file_that_passes(run):
    code, out, _ = run("diagnose", BROKEN)
    assert (
        code == 1
        and out.startswith("Overflow in the forward pass, at the op linear in the module features")
        and "broken_model.py:" in out
    )
    code, out, _ = run("tune", BROKEN, "-o", "policy.toml", "--json", "--html", "tuned.html")
    result = json.loads(out)
    assert code == 0 and amp.Policy.load("policy.toml").custom_black_list == {"linear@features"}
    assert '"linear@features", # overflows: reaches' in Path("policy.toml").read_text()
    assert "Verified" in Path("tuned.html").read_text()
    assert (
        run("diagnose", BROKEN, "--policy", "policy.toml", "--loss-scale", str(result["loss_scale"]))[0] == 0
    )


def test_devices_are_compared(run):
    devices = "--device", "gpu", "--device", "npu-910"
    code, out, _ = run("diagnose", BROKEN, *devices)
    assert code == 1 and [line.split()[0] for line in out.splitlines() if "Overflow" in line] == [
        "gpu-ampere",
        "npu-910",
    ]
    reports = json.loads(run("diagnose", "odd.py:build", *devices, "--json")[1])["reports"]
    assert [each["culprit"]["module"] for each in reports] == [NAME, NAME]
    assert reports[0]["gradient_error"] is None


def test_a_cure_can_be_pasted_from_a_narrow_terminal(run, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "80")
    out = run("diagnose", BROKEN, "--device", "gpu", "--device", "npu-910")[1]
    assert out.count("add 'linear@features' to custom_black_list") == 2


def test_a_policy_for_a_target_is_exported_as_it_is(run):
    code, out, _ = run("tune", BROKEN, "--target", "paddle", "-o", "paddle.toml")
    assert code == 1 and "--dtype bfloat16" in out and not Path("paddle.toml").exists()
    assert run("tune", BROKEN, "--target", "paddle", "--dtype", "bfloat16", "-o", "paddle.toml")[0] == 0
    assert run("export", "paddle.toml", "--to", "paddle")[0] == 0
    run("tune", BROKEN, "-o", "scoped.toml")
    assert "mixed precision is off: 99." in run("export", "scoped.toml", "--to", "paddle", "--widen")[2]


def test_a_failed_search_keeps_the_old_policy_file(run):
    Path("policy.toml").write_text("mine")
    code, out, err = run("tune", BROKEN, "-o", "policy.toml", "--device", "npu-910", "--tolerance", "1e-7")
    assert code == 1 and "No policy meets" in out and "not written" in err
    assert Path("policy.toml").read_text() == "mine"


@pytest.mark.parametrize("command", ["diagnose", "tune"])
def test_names_stay_text(run, command):
    _, out, _ = run(command, "odd.py:build", "--html", "page.html")
    assert "\x1b" not in out and "<img src=x" in out and "bold]" in out
    tags, text, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *(name for name, _ in attributes)])
    parser.handle_data = text.append
    parser.feed(Path("page.html").read_text())
    assert not {"img", "script", "link", "src", "href", "onerror"} & set(tags)
    assert '<img src=x onerror="alert(1)">[bold]' in "".join(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_saved_on_windows_reads_the_same(run, encoding):
    source = EXAMPLE.read_text() + "assert ord('é') == 0xE9\n"
    Path("saved.py").write_text(f"#\n{source}", encoding="utf-8")
    expected = run("diagnose", "saved.py:build")[1]
    first_line = "# coding: cp1252" if encoding == "cp1252" else "#"
    Path("saved.py").write_text(f"{first_line}\n{source}", encoding=encoding, newline="\r\n")
    assert run("diagnose", "saved.py:build")[1] == expected and "saved.py:" in expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["odd.py"], "name that, as in model.py:build"),
        (["odd.py:not a name"], "FILE.py:FUNCTION"),
        (["missing.py:build"], "no file missing.py"),
        (["odd.py:biuld"], "did you mean 'build'"),
        (["odd.py:short"], "must return (model, loss_fn, batches), not a tuple of 2"),
        (["odd.py:failing"], "odd.py, line 23: KeyError"),
        (["odd.py:build", "--black", "linear@nowhere"], "matches no module"),
        (["odd.py:build", "--html", "no/page.html"], "folder does not exist"),
        (["odd.py:build", "--html", "odd.py"], "is the model's file"),
    ],
)
@pytest.mark.parametrize("command", ["diagnose", "tune"])
def test_bad_input_exits_2_with_its_cause(run, command, arguments, message):
    code, out, err = run(command, *arguments)
    assert (code, out) == (2, "") and message in err and "Traceback" not in err
