"""Choosing a device's profile: by name, by where the data lives, or as the process's default."""

from __future__ import annotations

import functools
import os
import sys
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from amp.policy import documents, profile_files
from amp.policy.profile_files import Profile, builtin_profile, builtin_profiles, profile_named
from amp.support.files import PathLike

_chosen: str | None = None


def get_profile(device: PathLike | Profile) -> Profile:
    """Return the profile for a name (`"npu"`, `"gpu:0"`, a `torch.device`) or for the path of its file."""
    if isinstance(device, Profile):
        return device
    if isinstance(device, os.PathLike) or documents.is_path(str(device)):
        path = Path(device).expanduser().resolve()
        return profile_files.read_profile(path, str(path))
    if type(device).__module__ == "torch":
        return profile_of_location(str(device))
    return profile_named(device)


def profile_of_location(location: str) -> Profile:
    """Return the profile for data on a PyTorch device. PyTorch's `xpu` is Intel's GPU, never Kunlun's."""
    kind = location.partition(":")[0]
    if kind == "cpu":
        return builtin_profile("cpu")
    candidates = [profile for profile in builtin_profiles() if profile.hardware.device_type == kind]
    if not candidates:
        return _unknown_device(kind)
    if (identity := identify(location)) is None:
        return profile_named(kind)
    matching = (profile for profile in candidates if _matches(profile, identity[1]))
    return next(matching, None) or _unknown_device(identity[0])


def _matches(profile: Profile, mark: str) -> bool:
    return any(fnmatchcase(mark.lower(), pattern.lower()) for pattern in profile.hardware.patterns)


def numerics_left_out(profile: Profile, location: str) -> str | None:
    """Return a sentence on the profile's numerics that an accelerator's tensors do not get, if any.

    Only a CPU emulates them. An accelerator computes in its own way."""
    kind = location.partition(":")[0]
    if kind in ("cpu", "meta") or (identity := identify(location)) is None:
        return None
    if profile.hardware.device_type == kind and _matches(profile, identity[1]):
        return None
    own = profile_of_location(location)
    modes = sorted({mode for key, mode in profile.arithmetic.items() if own.arithmetic.get(key) != mode})
    if profile.hardware.device_type == kind:  # as "gpu" names any card, with or without TF32
        modes = [each for each in modes if each not in ("tf32", "hf32")]
    left_out = [
        *["saturation"] * (profile.saturates and not own.saturates),
        *["flushing of subnormals"] * bool(profile.flushed_subnormals - own.flushed_subnormals),
        *(f"{mode} products" for mode in modes),
    ]
    if not left_out:
        return None
    return (
        f"the tensors are on {identity[0]}, so only the lists of {profile.name} apply, and not its "
        f"{' or '.join(left_out)}. Move the model to the CPU to preview those"
    )


def identify(location: str) -> tuple[str, str] | None:
    """Return a device's name and the text that profiles match, or None if this machine has no such device."""
    torch, kind = sys.modules.get("torch"), location.partition(":")[0]
    backend = getattr(torch, kind, None)
    if torch is None or backend is None or not backend.is_available():
        return None
    if not hasattr(backend, "get_device_name"):
        return kind, kind
    index = int(location.partition(":")[2] or backend.current_device())
    name = str(backend.get_device_name(index))
    if kind != "cuda" or torch.version.hip:  # AMD's GPUs answer as CUDA's, with capabilities of their own
        return name, name
    return name, "{}.{}".format(*backend.get_device_capability(index))


@functools.cache
def _unknown_device(name: str) -> Profile:
    return replace(builtin_profile(profile_files.UNKNOWN_DEVICE), name=f"{name} (PyTorch's lists)")


def set_device(device: PathLike | None) -> None:
    """Choose the process's default device. None goes back to `AMP_DEVICE`, else to where the data lives."""
    global _chosen
    _chosen = None if device is None else get_profile(device).source


def chosen_device() -> str | None:
    """Return the device from `set_device`, else from `AMP_DEVICE`. None leaves the choice to the data."""
    if _chosen is not None:
        return _chosen
    if not (name := os.environ.get("AMP_DEVICE", "").strip()):
        return None
    try:
        return get_profile(name).source
    except (ValueError, OSError) as error:
        raise type(error)(f"AMP_DEVICE: {error}") from None


def device_at_hand() -> str:
    """Return the chosen device, or else the profile of PyTorch's accelerator, or else the CPU."""
    accelerator = getattr(sys.modules.get("torch"), "accelerator", None)
    location = (accelerator and accelerator.current_accelerator(True)) or "cpu"
    return chosen_device() or profile_of_location(str(location)).source


def get_device() -> str:
    """Return the default device for data on the CPU."""
    return chosen_device() or "cpu"
