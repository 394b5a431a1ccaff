"""A policy's loss scale: in the value, in its file, and in what starts from it."""

import math
import pickle
from dataclasses import replace

import pytest
from helpers import DATA

import amp
from amp.cli.options import PolicyOptions

SAMPLE = DATA / "format-3" / "policy.toml"


def test_a_policy_of_format_3_opens_whole():
    made = amp.Policy(
        "gpu-hopper",
        custom_black_list={"gelu"},
        recipe="fp8-tensorwise",
        keep_16bit={"*@lm_head"},
        loss_scale=2**20,
    )
    assert vars(amp.Policy.load(SAMPLE)) == vars(made)


def test_the_scale_travels_with_a_policy_and_does_not_tell_two_apart():
    policy = amp.Policy(loss_scale=1024)
    assert (policy, hash(policy)) == (amp.Policy(), hash(amp.Policy()))
    assert replace(policy, level="O2").loss_scale == pickle.loads(pickle.dumps(policy)).loss_scale == 1024
    assert "loss_scale=1024.0" in repr(policy)
    assert "loss_scale" not in repr(amp.Policy())


def test_a_pickle_without_a_scale_opens():
    policy = amp.Policy(level="O2")
    del vars(policy)["loss_scale"]
    assert replace(pickle.loads(pickle.dumps(policy)), level="O1").loss_scale is None


@pytest.mark.parametrize("scale", [0, -1, True, "8", math.inf, math.nan, 1e39])
def test_what_no_scaler_starts_from_is_refused(scale):
    with pytest.raises(ValueError, match="loss_scale must be"):
        amp.Policy(loss_scale=scale)


@pytest.mark.parametrize(
    ("settings", "version"),
    [({}, 1), ({"recipe": "mxfp8"}, 2), ({"loss_scale": 1}, 3), ({"loss_scale": 0.1}, 3)],
)
def test_a_file_has_the_oldest_version_that_holds_it(tmp_path, settings, version):
    policy, path = amp.Policy(**settings), tmp_path / "policy.toml"
    policy.save(path)
    assert path.read_text().startswith(f"format_version = {version}\n")
    assert vars(amp.Policy.load(path)) == vars(policy)


@pytest.mark.parametrize(("dtype", "scale"), [(None, 2**20), ("fp16", 2**20), ("bfloat16", None)])
def test_options_keep_the_scale_of_a_file_unless_they_change_its_dtype(dtype, scale):
    assert PolicyOptions(SAMPLE, dtype, level="O2").on(None).loss_scale == scale


def test_a_scaler_starts_from_the_policys_scale():
    assert amp.GradScaler(policy=SAMPLE).get_scale() == 2**20
    assert amp.GradScaler("cpu", policy=amp.Policy(loss_scale=0.5)).get_init_loss_scaling() == 0.5
    assert amp.GradScaler(policy=amp.Policy()).get_scale() == 65536
    assert amp.GradScaler(init_scale=8, policy=None).get_scale() == 8
    with pytest.raises(TypeError, match="both policy and init_scale"):
        amp.GradScaler(8.0, policy=amp.Policy())


@pytest.mark.parametrize(
    ("dtype", "scale", "settings", "expected"),
    [
        ("float16", 512, None, (512, True)),
        ("float16", 0.5, None, (0.5, True)),
        ("float16", 512, {"growth_interval": 5}, (512, True)),
        ("float16", 512, {"init_loss_scaling": 8}, (8, True)),
        ("float16", 512, {"max_scale": 64}, (64, True)),
        ("bfloat16", 512, None, (512, True)),
        ("bfloat16", 1, None, (1, False)),
        ("bfloat16", None, None, (1, False)),
    ],
)
def test_a_trainer_starts_from_the_policys_scale_unless_it_is_given_one(dtype, scale, settings, expected):
    pytest.importorskip("torch")
    from amp.integrations.common import TrainerScaler

    scaler = TrainerScaler(amp.Policy(dtype=dtype, loss_scale=scale), settings)
    assert (scaler.get_scale(), scaler.is_use_dynamic_loss_scaling()) == expected


@pytest.mark.parametrize(
    ("target", "said"),
    [
        ("paddle", "GradScaler(init_loss_scaling=1048576.0)"),
        ("megatron", "--fp16 --initial-loss-scale 1048576.0"),
        ("ascend", None),
    ],
)
def test_an_export_passes_the_scale_on_in_its_notes(target, said):
    export, policy = getattr(amp.export, f"to_{target}"), amp.Policy.load(SAMPLE)
    scaled, plain = export(policy, widen=True), export(replace(policy, loss_scale=None), widen=True)
    assert scaled.settings == plain.settings
    assert [said in note for note in scaled.notes if note not in plain.notes] == ([True] if said else [])
