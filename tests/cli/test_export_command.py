"""`amp export` to the targets that take a recipe."""

import runpy

import pytest
import torch
import yaml

import amp
from amp.cli import main


def export(folder, target, name, kept="lm_head"):
    amp.Policy(dtype="bf16", recipe="mxfp8", keep_16bit={f"*@{kept}"}).save(folder / "policy.toml")
    with pytest.raises(SystemExit) as stop:
        main(["export", str(folder / "policy.toml"), "--to", target, "-o", str(folder / name)])
    return stop.value.code


def test_torchao_gets_a_module_with_its_filter(tmp_path):
    assert export(tmp_path, "torchao", "low_bit.py") == 0
    chosen = runpy.run_path(str(tmp_path / "low_bit.py"))["module_filter_fn"]
    assert [chosen(torch.nn.Linear(32, 32, bias=False), path) for path in ("body", "lm_head")] == [
        True,
        False,
    ]


def test_megatron_gets_its_file_and_a_note_with_the_flags(tmp_path, capsys):
    assert export(tmp_path, "megatron", "precision.yaml") == 0
    assert set(yaml.safe_load((tmp_path / "precision.yaml").read_text())) == {"configs", "matchers"}
    assert "--fp8-recipe mxfp8" in capsys.readouterr().err


def test_any_text_in_a_path_reaches_the_target(tmp_path):
    path = "decoder.layers.0.🙂 é\u2028头"
    assert export(tmp_path, "megatron", "precision.yaml", path) == 0
    matchers = yaml.safe_load((tmp_path / "precision.yaml").read_text("ascii"))["matchers"]
    assert next(iter(matchers.values()))["pattern"] == path
    assert export(tmp_path, "torchao", "low_bit.py", path) == 0
    assert runpy.run_path(str(tmp_path / "low_bit.py"))["RULES"][0] == (path, False)


@pytest.mark.parametrize("target", ["paddle", "ascend"])
def test_targets_without_recipes_refuse_one(tmp_path, capsys, target):
    assert export(tmp_path, target, "lists.json") == 2
    assert "mxfp8" in capsys.readouterr().err
