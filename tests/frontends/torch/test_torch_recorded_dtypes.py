"""Output dtypes under `gpu`, against a recording of PyTorch's CUDA autocast."""

import json
from contextlib import nullcontext

import pytest
import torch
from helpers import DATA
from torch._subclasses import FakeTensorMode
from torch_recorded_calls import CALLS

import amp

RECORDED = json.loads((DATA / "torch-cuda-autocast.json").read_text())["cases"]
PLACES = ["cpu", "fake cuda", pytest.param("cuda", marks=pytest.mark.gpu)]

# The differences that docs/migrating.md lists.
ALWAYS_FP32 = ("torch.mean(", "F.binary_cross_entropy(")


def expected(call, recorded, a, b):
    if call.startswith(ALWAYS_FP32):
        return "float64" if a == "float64" else "float32"
    if recorded.startswith("error"):  # PyTorch refuses to promote the other 16-bit dtype
        return a if a == b else "float32"
    return recorded


def test_every_recorded_call_is_in_the_table():
    assert list(CALLS) == [case["call"] for case in RECORDED]
    assert len(CALLS) == 105


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("low", ["float16", "bfloat16"])
def test_output_dtypes_match_the_recording(low, place):
    other = "bfloat16" if low == "float16" else "float16"
    inputs = {
        "fp32": ("float32", "float32"),
        "low": (low, low),
        "low_fp32": (low, "float32"),
        "fp32_low": ("float32", low),
        "other_low": (other, other),
        "fp64": ("float64", "float64"),
    }
    device = place.split()[-1]

    def maker(dtype, fill):
        return lambda *shape: torch.full(shape, fill, dtype=getattr(torch, dtype), device=device)

    wrong = []
    fake = FakeTensorMode() if place == "fake cuda" else nullcontext()
    # On CUDA the profile must come from the tensors.
    context = amp.auto_cast(dtype=low, device="gpu" if place == "cpu" else None)
    with fake, pytest.warns(UserWarning, match="float64"), context:
        for case in RECORDED:
            for column, recorded in case[low].items():
                a, b = inputs[column]
                if "out=" in case["call"] and a != b and place != "fake cuda":
                    continue  # never cast, and a real kernel refuses mixed dtypes
                try:
                    result = CALLS[case["call"]](maker(a, 0.5), maker(b, 0.5), maker("int64", 0))
                    got = str(result.dtype).removeprefix("torch.")
                except RuntimeError as error:
                    got = str(error)[:80]
                if got != expected(case["call"], recorded, a, b):
                    wrong.append((case["call"], column, recorded[:30], got))
    assert wrong == []


def test_intel_gpus_do_not_get_the_kunlun_profile():
    from amp.policy.active import Region

    assert Region(amp.Policy(), None).caster("xpu").profile.source == "pytorch"
    with FakeTensorMode(), amp.auto_cast():
        assert torch.softmax(torch.empty(4, dtype=torch.half, device="cuda"), 0).dtype == torch.float32
        assert torch.softmax(torch.empty(4, dtype=torch.half), 0).dtype == torch.float16


@pytest.mark.parametrize("device", ["gpu", "xpu2", "npu-910"])
def test_an_accelerator_runs_its_own_16_bit_kernel_and_nothing_else(device):
    from torch.utils._python_dispatch import TorchDispatchMode

    seen = []

    class Kernels(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                seen.append((func.__name__.partition(".")[0], result.dtype))
            return result

    with FakeTensorMode():
        x = torch.empty(4, 4, device="cuda")
        with Kernels(), amp.auto_cast(device=device):
            torch.mm(x, x)
    assert seen == [("_to_copy", torch.half), ("_to_copy", torch.half), ("mm", torch.half)]
