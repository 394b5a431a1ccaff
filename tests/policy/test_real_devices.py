"""Which profile a real device gets, with PyTorch's answers mocked, and what the profiles say of kernels."""

from types import SimpleNamespace

import pytest
import torch
from helpers import BF16, FP16, FP32

import amp
from amp.export import to_ascend
from amp.policy.devices import get_profile, profile_of_location


def backend(*devices):
    return SimpleNamespace(
        is_available=lambda: True,
        current_device=lambda: 0,
        get_device_name=lambda index: devices[index][0],
        get_device_capability=lambda index: devices[index][1],
    )


@pytest.mark.parametrize(
    ("capability", "expected"),
    [
        ((6, 1), "Card (PyTorch's lists)"),
        ((7, 5), "gpu-volta"),
        ((8, 0), "gpu-ampere"),
        ((8, 7), "gpu-ampere"),
        ((8, 9), "gpu-ada"),
        ((9, 0), "gpu-hopper"),
        ((10, 3), "gpu-blackwell"),
        ((12, 0), "gpu-blackwell"),
        ((13, 0), "Card (PyTorch's lists)"),
    ],
)
def test_a_gpu_goes_by_its_capability(monkeypatch, capability, expected):
    monkeypatch.setattr(torch, "cuda", backend(("First", (7, 0)), ("Card", capability)))
    assert get_profile(torch.device("cuda", 1)).name == expected
    assert profile_of_location("cuda").name == "gpu-volta"
    assert get_profile("cuda:1").name == "gpu-ampere"  # a name is a profile's, whatever is installed


def test_amds_gpus_are_not_taken_for_hoppers(monkeypatch):
    monkeypatch.setattr(torch, "cuda", backend(("AMD Instinct MI300X", (9, 4))))
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert profile_of_location("cuda:0").name == "AMD Instinct MI300X (PyTorch's lists)"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Ascend910B", "npu-910"),
        ("Ascend910PremiumA", "npu-910"),
        ("Ascend910B2C", "npu-a2"),
        ("Ascend910_9391", "npu-a2"),
        ("Ascend950PR_9599", "npu-950"),
        ("Ascend310P3", "Ascend310P3 (PyTorch's lists)"),
    ],
)
def test_an_ascend_chip_goes_by_its_name(monkeypatch, name, expected):
    monkeypatch.setattr(torch, "npu", backend((name, None)), raising=False)
    assert profile_of_location("npu:0").name == expected


def test_any_other_device_gets_pytorchs_lists():
    assert get_profile(torch.device("mps")).black == get_profile("pytorch").black | {"batch_norm"}
    profile = get_profile(torch.device("xla"))
    assert (profile.name, profile.source) == ("xla (PyTorch's lists)", "pytorch")
    assert get_profile("xla:0") is get_profile("pytorch")
    policy = amp.Policy("pytorch")
    assert [policy.explain(op, FP16).dtype for op in ("linear", "sum", "mean")] == [FP16, FP32, FP16]


@pytest.mark.parametrize(
    ("device", "dtype", "ops", "expected"),
    [
        ("npu-a2", FP16, "attention", FP16),
        ("npu-a2", BF16, "attention sub relu", BF16),
        ("xpu3", BF16, "gelu sigmoid tanh gather", BF16),
        ("gpu", FP16, "cdist pdist ctc_loss", FP32),
        ("gpu-hopper", BF16, "cdist pdist ctc_loss", FP32),
    ],
)
def test_kernels_that_a_device_has_or_lacks(device, dtype, ops, expected):
    policy = amp.Policy(device, dtype, "O2")
    assert {policy.explain(op, dtype).dtype for op in ops.split()} == {expected}


def test_cann_gets_attention_as_white_and_both_names_of_softplus():
    settings = to_ascend(amp.Policy("npu")).settings
    assert "FlashAttentionScore" in settings["white-list"]["to-add"]
    assert {"Softplus", "SoftplusV2"} <= set(settings["black-list"]["to-add"])


@pytest.mark.parametrize(
    ("kind", "name", "expected"),
    [
        ("cuda", "H100", ("norm", "device")),
        ("mps", "M3", ("isfinite", "host")),
        ("xpu", "Arc", ("isfinite", "device")),
        ("npu", "Ascend910B3", ("isfinite", "host")),
        ("npu", "Ascend910A", ("isfinite", "register")),
    ],
)
def test_each_kind_of_device_gets_its_finite_check(monkeypatch, kind, name, expected):
    from amp.frontends.torch.training import checks

    class Device(str):  # PyTorch knows no "npu" without torch_npu
        type = kind

    monkeypatch.setattr(torch, kind, backend((name, (9, 0))), raising=False)
    check = checks._check_of.__wrapped__(Device(f"{kind}:0"), None)
    assert (check.scan, check.flag) == expected and torch.bfloat16 not in check.fused
    assert (torch.float16 in check.fused) == (kind != "mps")


@pytest.mark.parametrize(("capability", "has_bf16"), [((7, 5), False), ((8, 0), True)])
def test_bf16_is_said_to_be_supported_only_where_the_card_has_it(monkeypatch, capability, has_bf16):
    monkeypatch.setattr(torch, "cuda", backend(("Card", capability)))
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_: torch.device("cuda"))
    assert amp.is_bfloat16_supported() is has_bf16 and amp.is_bfloat16_supported("cpu")
