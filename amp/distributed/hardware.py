"""The kinds of device that ranks can use, and how many of each this process sees."""

from __future__ import annotations

import importlib
from typing import Any, NamedTuple


class Kind(NamedTuple):
    variables: tuple[str, ...]  # they narrow what a process sees; the first that is set counts
    backend: str = "gloo"
    package: str | None = None  # PyTorch, or its plug-in for these devices
    device_type: str = ""
    needs: str = ""
    must_ascend: bool = False  # the runtime sees no device if the variable's ids are in another order


KINDS = {
    "gpu": Kind(
        ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
        backend="nccl",
        package="torch",
        device_type="cuda",
        needs="an NVIDIA GPU and a CUDA build of torch (see pytorch.org)",
    ),
    "xpu": Kind(("XPU_VISIBLE_DEVICES",)),  # Kunlun; PyTorch's xpu is Intel's GPU
    "npu": Kind(
        ("ASCEND_RT_VISIBLE_DEVICES",),
        backend="hccl",
        package="torch_npu",
        device_type="npu",
        needs="an Ascend NPU, Huawei's CANN toolkit and pip install torch_npu",
        must_ascend=True,
    ),
}
KIND_OF_BACKEND = {kind.backend: name for name, kind in KINDS.items() if kind.package}


def module(kind: str) -> Any:
    """Return PyTorch's module for these devices, such as `torch.cuda`, or None if it is not installed."""
    if kind not in KINDS or (package := KINDS[kind].package) is None:
        return None
    try:
        return getattr(importlib.import_module(package), KINDS[kind].device_type)
    except ImportError:
        return None


def count(kind: str) -> int:
    """Return how many devices this process sees. Unlike `is_available()`, this leaves CUDA fit to fork."""
    return int(devices.device_count()) if (devices := module(kind)) else 0


def best_backend(kind: str) -> str:
    """Return the devices' own backend, or Gloo if PyTorch was built without it, as it is on Windows."""
    if not count(kind):
        return "gloo"
    backend = KINDS[kind].backend
    return backend if importlib.import_module("torch.distributed").is_backend_available(backend) else "gloo"


def require_backend(backend: str) -> None:
    if (kind := KIND_OF_BACKEND.get(backend)) and best_backend(kind) != backend:
        raise ValueError(f"the {backend} backend needs {KINDS[kind].needs}; on a CPU, use gloo")
