"""`amp probe` finds out which chip the mock has been made."""

import json
import tomllib

import pytest
import torch

import amp
from amp.cli import main
from amp.policy.devices import get_profile
from amp.policy.profile_files import builtin_profiles
from amp.probing import worker

pytestmark = pytest.mark.mock

INVENTED = {
    "bf16 only": """
        dtypes = ["bfloat16"]
        flushed_subnormals = ["bfloat16", "float32"]
        blind_finite_check = ["float32"]
        lists = { white = ["linear", "matmul", "gelu", "dot"], black = ["softmax", "tanh", "conv3d", "var"] }
        missing_kernels = { bfloat16 = ["erf", "conv1d", "cumsum"] }
        missing_backward_kernels = { bfloat16 = ["interpolate", "conv_transpose", "sqrt"] }
        arithmetic = { matmul = { float32 = "bfloat16" }, conv = { float32 = "hf32", bfloat16 = "exact" } }
    """,
    "saturating": """
        extends = "xpu3"
        overflow = "saturate"
        flushed_subnormals = ["float16"]
        lists.white = { remove = ["einsum"], add = ["rnn"] }
        lists.black = { remove = ["mean"], add = ["silu"] }
        missing_backward_kernels = { float16 = ["sin", "attention"] }
        arithmetic = { matmul = { float32 = "exact", float16 = "int16" }, conv = { float32 = "float16" } }
    """,
}


def facts_of(profile):
    """Return what a probe can find of a profile, as the arguments of a `Chip`."""
    dtypes = sorted(each.name for each in profile.dtypes)

    def by_dtype(table):
        return {x.name: sorted(ops) for x, ops in table.items() if ops and x.name in dtypes}

    return {
        "dtypes": dtypes,
        "saturates": profile.saturates,
        "flushes": sorted(each.name for each in profile.flushed_subnormals),
        "blind": sorted(each.name for each in profile.blind_finite_check),
        "arithmetic": {f"{kind} {dtype.name}": mode for (kind, dtype), mode in profile.arithmetic.items()},
        "white": sorted(profile.white),
        "black": sorted(profile.black),
        "missing": by_dtype(profile.missing_kernels),
        "missing_backward": by_dtype(profile.missing_backward_kernels),
    }


@pytest.fixture
def probe(monkeypatch, capsys, tmp_path):
    """Return a function that probes a chip, and gives what was printed and the profile that was written."""
    from mock_accelerator import Chip

    def run(*arguments, **facts):
        for name, value in Chip(**facts).as_environment().items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        with pytest.raises(SystemExit) as ended:
            main(["probe", "-o", str(tmp_path / "measured.toml"), *arguments])
        printed = capsys.readouterr()
        assert not ended.value.code, printed.err
        return printed.out, get_profile(tmp_path / "measured.toml")

    return run


def distinct_profiles():
    """Group the built-in profiles. Some differ only by their recipes, which a probe leaves alone."""
    groups = {}
    for profile in builtin_profiles():
        groups.setdefault(json.dumps(facts_of(profile), sort_keys=True), []).append(profile.name)
    return [pytest.param(names[0], id=" ".join(names)) for names in groups.values()]


@pytest.mark.parametrize("name", [*distinct_profiles(), *INVENTED])
def test_the_probe_recovers_the_profile_that_the_chip_follows(probe, name, tmp_path):
    if name in INVENTED:
        (path := tmp_path / "invented.toml").write_text(INVENTED[name])
    facts = facts_of(get_profile(path if name in INVENTED else name))
    printed, measured = probe("--json", **facts)
    assert facts_of(measured) == facts
    found = json.loads(printed)
    assert found["profile"] == "pytorch" and not found["failures"]
    assert bool(found["differences"]) == (name != "pytorch")
    assert all(measured.sources[topic].startswith("Measured on Mock 1") for topic in ("lists", "arithmetic"))
    entries = [line for line in measured.path.read_text().splitlines() if line.startswith('    "')]
    assert all(" # " in line for line in entries)


def test_bad_kernels_are_recorded_and_a_crash_ends_nothing(probe, accelerator):
    name = 'Mock "[2]" \x1b[31m🚀'
    printed, measured = probe("mock:0", name=name, aborts=["gelu"], slow=["conv3d"], inaccurate=["silu"])
    assert "\x1b" not in printed + measured.path.read_text()
    assert "it crashed: the process ended: Aborted" in " ".join(printed.split())
    policy = amp.Policy(measured.path)
    assert policy.explain("gelu", "float16").rule == "kernel" and facts_of(measured)["missing"] == {
        "float16": ["gelu"]
    }
    assert "conv3d" not in measured.white and "conv2d" in measured.white and "silu" in measured.black
    text = measured.path.read_text()
    assert '"conv3d", # in 16 bits it has 0.' in text and '"silu", # its fp16 kernel is 25.0% off' in text
    assert tomllib.loads(text)["description"].startswith(name) and "ctc_loss" in printed


@pytest.mark.filterwarnings("error")
def test_a_chosen_profile_keeps_its_black_entries_and_the_new_one_fits_the_chip(probe, accelerator):
    from mock_accelerator import Chip, imitating

    printed, measured = probe("--profile", "gpu-hopper", saturates=True, dtypes=["float16"])
    assert measured.black >= get_profile("gpu-hopper").black and measured.recipes
    assert any("mean" in line and "keeps it" in line for line in printed.splitlines())
    layer = torch.nn.Linear(1, 1).to(accelerator)
    scaler, optimizer = amp.GradScaler(), torch.optim.SGD(layer.parameters(), fused=True)
    with imitating(Chip(saturates=True)):
        with amp.auto_cast(device=measured.path):
            loss = layer(torch.ones(1, 1, device=accelerator)).sum()
        scaler.scale(loss).backward()
        assert layer.weight.grad.item() == 65504 and not scaler.unscale_(optimizer)


def test_a_kernel_that_hangs_is_given_up(monkeypatch):
    from mock_accelerator import Chip

    monkeypatch.setenv(*next(iter(Chip(hangs=["tanh"]).as_environment().items())))
    with worker.Worker() as process:
        assert process.ask("ops", "measure", "mock:0", "bfloat16", "tanh").kernels == "both"
        with monkeypatch.context() as briefly, pytest.raises(worker.Crash, match="no end in 1 s"):
            briefly.setattr(worker, "MOST_SECONDS", 1)
            process.ask("ops", "measure", "mock:0", "float16", "tanh")
        assert process.ask("ops", "measure", "mock:0", "float16", "exp").kernels == "both"
