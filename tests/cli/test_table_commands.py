"""`amp devices` and `amp ops`."""

import json

import pytest
from helpers import DATA, DERIVED_PROFILES, PROFILES, WITH_BF16
from rich.console import Console

from amp.cli import main, terminal
from amp.kernels import settings
from amp.policy.devices import get_profile

DISTINCT = ["cpu", "gpu-ampere", "mps", "npu-a2", "pytorch", "xpu2", "xpu3"]


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        captured = capsys.readouterr()
        assert stop.value.code == status, captured.err
        if status:
            return captured.err
        return json.loads(captured.out) if "--json" in arguments else captured.out

    return run


def row_of(table, first):
    return next(line.split() for line in table.splitlines() if line.split()[:1] == [first])


def test_devices_lists_every_profile_and_says_that_they_are_emulated(command):
    table = command("devices")
    assert [line.split()[0] for line in table.splitlines() if "saturate" in line] == ["npu-910"]
    assert "profile is an emulation" in table
    described = {each["name"]: each for each in command("devices", "--json")}
    assert set(described) == {*PROFILES, *DERIVED_PROFILES}
    assert described["npu-a2"]["arithmetic"] == {"fp32 conv": "hf32"}
    assert described["gpu-ada"]["recipes"] == ["fp8-tensorwise", "fp8-delayed", "fp8-rowwise"]
    assert row_of(table, "nvfp4")[1] == "gpu-blackwell"
    assert "Not emulated: Hopper's short accumulator" in command("devices", "gpu-hopper")


def test_one_device_comes_with_its_sources_and_file(command):
    table = command("devices", "XPU")
    assert all(word in table for word in ("Sourced:", "Inferred:", "xpu3.toml"))


def test_ops_compares_the_devices(command):
    table = command("ops")
    assert row_of(table, "op")[1:] == DISTINCT
    assert row_of(table, "einsum")[1:] == ["white"] * 5 + ["lacks"] * 2
    assert row_of(table, "softmax")[1:] == ["input"] + ["black"] * 6
    assert "npu-a2 stands for npu-910, npu-950 too" in table
    assert set(command("ops", "mm", "--dtype", "bf16", "--json")["matmul"]) == {*WITH_BF16, *DERIVED_PROFILES}


def test_ops_shows_only_the_differences(command):
    devices = "--device", "gpu", "--device", "pytorch"
    assert set(command("ops", "--diff", *devices, "--json")) == {"atanh", "mean", "tanhshrink"}
    assert row_of(command("ops", "--diff", *devices), "mean")[1:] == ["black", "input"]
    assert "No op differs" in command("ops", "--diff", "--device", "gpu", "--device", "gpu-hopper")
    assert "linear" not in command("ops", "--diff", "--json")
    assert "two devices" in command("ops", "--diff", "--device", "gpu", status=2)


def test_ops_shows_what_takes_a_recipe(command):
    table = command("ops", "mm", "linear", "conv2d", "--recipe", "nvfp4", "--keep-16bit", "mm", "--json")
    assert list(table["linear"]) == ["cpu", "gpu-blackwell", "mps", "pytorch"]
    assert [row["cpu"]["recipe"] for row in table.values()] == [None, "nvfp4", None]
    assert row_of(command("ops", "--recipe", "hif8"), "linear")[1:] == ["hif8"] * 4
    assert "gpu-ada lacks" in command("ops", "--recipe", "hif8", "--device", "gpu-ada", status=2)


def test_no_name_is_folded_in_80_columns(command, monkeypatch):
    ops = command("ops", "--json")
    monkeypatch.setattr(terminal, "console", lambda: Console(width=80))
    table = command("ops")
    assert row_of(table, "op")[1:] == DISTINCT
    assert all(len(row_of(table, op)) == 1 + len(DISTINCT) for op in ops)


def test_the_compiling_line_goes_when_the_work_moves_on():
    with terminal.progress() as bars:
        work = bars.add_task("work")
        settings.compile_listeners[-1]("gelu")
        assert [task.visible for task in bars.tasks] == [True, True]
        bars.update(work, advance=1)
        assert [task.visible for task in bars.tasks] == [False, True]


def test_ops_gives_reasons_and_options_override_the_policy_file(command):
    assert "xpu2 has no float16 kernel" in command("ops", "einsum", "--device", "xpu2")
    file = DATA / "format-1" / "policy.toml"
    table = command(
        "ops", "gelu", "linear", "--policy", file, "--white", "gelu", "--module", "lm_head", "--json"
    )
    assert [row["example"]["dtype"] for row in table.values()] == ["float32", "float32"]
    table = command("ops", "gelu", "--policy", file, "--white", "gelu,exp", "--json")
    assert table["gelu"]["example"]["dtype"] == "bfloat16"


def test_an_edited_copy_is_compared_with_the_profile_whose_name_it_kept(command, tmp_path):
    copy = tmp_path / "mine.toml"
    copy.write_text(get_profile("xpu2").path.read_text().replace('"einsum", "erf"', '"erf"'))
    row = command("ops", "einsum", "--device", "xpu2", "--device", copy, "--json")["einsum"]
    assert [cell["dtype"] for cell in row.values()] == ["float32", "float16"]


def test_a_profiles_text_cannot_drive_the_terminal(command, tmp_path):
    path = tmp_path / "odd.toml"
    path.write_text('name = "[red]\\u001b[2J"\ndtypes = ["fp16"]')
    for output in (command("devices", path), command("ops", "--device", path)):
        assert ("[red]\\x1b[2J" in output, "\x1b" in output) == (True, False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("devices xpu4", "unknown device 'xpu4'; did you mean"),
        ("export policy.toml --to onnx", "amp.export.to_onnx("),
        ("ops geluu", "did you mean 'gelu'"),
        ("ops --level O3", "unknown level 'O3'"),
        ("ops --device npu-910 --dtype bf16", "npu-910 has no bfloat16"),
        ("ops --white exp --black exp", "both"),
        ("ops --policy absent.toml", "absent.toml does not exist"),
    ],
)
def test_bad_input_exits_2_without_a_traceback(command, arguments, message):
    error = command(*arguments.split(), status=2)
    assert (message in error, len(error.splitlines())) == (True, 1)
