"""The decision, and each profile against what Paddle, PyTorch and the vendors' kernel tables say."""

import csv
import dataclasses

import pytest
from helpers import BF16, DATA, DERIVED_PROFILES, FP16, FP32, FP64, PROFILES, WITH_BF16

import amp
from amp.policy import vocabulary
from amp.policy.devices import get_profile
from amp.policy.profile_files import builtin_profiles

with (DATA / "op-facts.csv").open() as file:
    FACTS = list(csv.DictReader(file))


@pytest.mark.parametrize("low", [FP16, BF16])
@pytest.mark.parametrize(
    ("op", "inputs", "expected"),
    [  # at O0, OD, O1, O2, and O2 without promotion; l is the low dtype, o the other, s fp32 and d fp64
        ("matmul", "ss", "sllll"),
        ("linear", "lss", "sllll"),
        ("matmul", "oo", "ollll"),
        ("relu", "l", "lslll"),
        ("relu", "s", "ssssl"),
        ("add", "ls", "ssssl"),
        ("add", "lo", "ssssl"),
        ("add", "oo", "osool"),
        ("exp", "l", "lssll"),
        ("layer_norm", "lss", "sssll"),
        ("batch_norm", "lss", "sslll"),
        ("interpolate", "l", "lssss"),
        ("reshape", "s", "sssss"),
        ("reshape", "l", "lllll"),
        ("matmul", "ds", "ddddd"),
    ],
)
def test_levels(op, inputs, expected, low):
    dtypes = {"l": low, "o": BF16 if low == FP16 else FP16, "s": FP32, "d": FP64}
    levels = [("O0", True), ("OD", True), ("O1", True), ("O2", True), ("O2", False)]
    policies = [amp.Policy("gpu", low, level, use_promote=promote) for level, promote in levels]
    decided = [policy.explain(op, *map(dtypes.get, inputs)).dtype for policy in policies]
    assert decided == [dtypes[letter] for letter in expected]


def test_integers_are_never_cast():
    assert amp.Policy().explain("matmul", "int64", "int64").dtype is None


@pytest.mark.parametrize(
    ("winner", "loser"),
    [
        ("linear@enc", "linear"),
        ("*@*", "linear"),
        ("*@enc.0.wo", "linear@enc.*"),
        ("linear@enc.*", "*@enc.*"),
        ("linear", "linear@dec"),
        ("linear", "linear@en"),
        ("linear", "gelu@enc"),
    ],
)
def test_precedence_of_entries(winner, loser):
    def decided(white, black):
        policy = amp.Policy(custom_white_list=[white], custom_black_list=[black])
        return policy.explain("linear", module="enc.0.wo")

    assert (decided(winner, loser).dtype, decided(loser, winner).dtype) == (FP16, FP32)
    assert repr(winner) in decided(winner, loser).reason


@pytest.mark.parametrize("globs", [("enc*", "*.wo"), ("*.wo", "enc*")])
def test_black_wins_a_tie(globs):
    white, black = ([f"linear@{glob}"] for glob in globs)
    assert amp.Policy(None, FP16, "O1", white, black).explain("linear", module="enc.0.wo").dtype == FP32


def test_a_custom_entry_beats_the_lists_but_not_a_missing_kernel():
    assert amp.Policy("xpu3", custom_white_list={"exp"}).explain("exp").dtype == FP16
    decision = amp.Policy("xpu2", custom_white_list={"exp"}).explain("exp")
    assert (decision.dtype, "xpu2 has no float16 kernel" in decision.reason) == (FP32, True)


def test_a_policy_is_a_frozen_value():
    policy = amp.Policy("cuda:1", "half", "o2", ["Matmul_V2"], ["reduce_sum @ head"])
    assert {policy} == {amp.Policy("gpu-ampere", FP16, "O2", {"matmul"}, {"sum@head"})}
    assert dataclasses.replace(policy, level="O1").custom_black_list == {"sum@head"}
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.level = "O1"


def test_the_peers_names_are_aliases():
    for fact in FACTS:
        assert fact["op"] in vocabulary.resolve(fact["torch_name"])
        if fact["paddle_name"] and fact["op"] != "conv1d":  # which Paddle runs as conv2d
            assert fact["op"] in vocabulary.resolve(fact["paddle_name"])
    assert [vocabulary.resolve(name) for name in ("mul", "sum", "addmm")] == [("mul",), ("sum",), ("matmul",)]


def test_the_profiles_and_what_sets_them_apart():
    assert {profile.name for profile in builtin_profiles()} == {*PROFILES, *DERIVED_PROFILES}
    assert [name for name in PROFILES if amp.is_bfloat16_supported(name)] == WITH_BF16
    assert [name for name in PROFILES if get_profile(name).saturates] == ["npu-910"]
    aliases = {"gpu:0": "gpu-ampere", "CUDA": "gpu-ampere", "xpu": "xpu3", "npu": "npu-a2"}
    assert {alias: get_profile(alias).name for alias in aliases} == aliases
    for profile in builtin_profiles():
        described = {"lists", "overflow", *["arithmetic"] * bool(profile.arithmetic)}
        assert described | ({"missing_kernels"} if profile.missing_kernels else set()) <= set(profile.sources)


def expected_list(fact, torch_column):
    paddle, torch = fact["paddle_o1_fp16"], fact.get(torch_column, "")
    if paddle == "white" or torch == "lower_precision_fp":
        return "white"
    if torch_column is None:  # Paddle builds these from black ops
        return "black" if paddle in ("black", "composite") or fact["op"] == "var" else None
    for_accuracy = paddle == "black" and fact["paddle_o2"] != "black"  # its extra black ops are for speed
    return "black" if for_accuracy or torch.startswith("fp32") or torch == "banned" else None


@pytest.mark.parametrize("device", PROFILES[1:])
def test_lists_follow_the_peers(device):
    column = {"gpu": "torch_cuda", "npu": "torch_npu", "xpu": None}[device[:3]]
    white, black = (lists(device)["float16"] for lists in (amp.white_list, amp.black_list))
    for fact in FACTS:
        op = fact["op"]
        listed = "white" if op in white["O1"] else "black" if op in black["O1"] else None
        assert listed == expected_list(fact, column), op
        assert (op in black["O2"]) == (fact["paddle_o2"] == "black"), op


@pytest.mark.parametrize(
    ("device", "dtype", "column"),
    [
        ("xpu2", FP16, "xpu2_fp16"),
        ("xpu3", FP16, "xpu3_fp16"),
        ("xpu3", BF16, "xpu3_bf16"),
        ("npu-910", FP16, "npu_910_fp16"),  # from the dtype tables of CANN 8.1.RC1
        ("npu-a2", FP16, "npu_a2_fp16"),
        ("npu-a2", BF16, "npu_a2_bf16"),
        ("gpu", BF16, None),
    ],
)
def test_an_op_without_a_kernel_falls_back_to_fp32(device, dtype, column):
    policy = amp.Policy(device, dtype, custom_white_list=[fact["op"] for fact in FACTS])
    fallen_back = {fact["op"] for fact in FACTS if policy.explain(fact["op"], dtype).dtype == FP32}
    assert fallen_back == {fact["op"] for fact in FACTS if fact.get(column) in ("no", "absent")}
