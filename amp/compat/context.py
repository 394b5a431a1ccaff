"""Paddle's and PyTorch's names for `auto_cast`, its op lists and its queries."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from amp.casting.context import auto_cast
from amp.casting.weights import decorate
from amp.policy import active, devices
from amp.policy.active import Region
from amp.policy.profile_files import Profile
from amp.support.dtypes import BFLOAT16, FLOAT16, FLOAT32, as_float_dtype
from amp.support.files import PathLike

amp_guard = auto_cast
amp_decorate = decorate


class autocast(auto_cast):
    """PyTorch's spelling of `auto_cast`.

    `dtype=None` inherits the enclosing region's, else is bf16 on `"cpu"` and fp16 elsewhere.
    `dtype=float32` widens the ops that would be lowered, as it does on CUDA.
    A weight is cast again whenever it has changed, so `cache_enabled` changes nothing.
    """

    def __init__(
        self, device_type: str, dtype: object = None, enabled: bool = True, cache_enabled: bool | None = None
    ) -> None:
        on_cpu = devices.get_profile(device_type).name == "cpu"
        default = BFLOAT16 if on_cpu else FLOAT16
        self._widens = dtype is not None and as_float_dtype(dtype) == FLOAT32
        super().__init__(
            enabled, dtype=default if dtype is None or self._widens else dtype, device=device_type
        )
        self._inherits_dtype = dtype is None
        if not enabled:
            self.device = None  # off is off on any device, and what is nested inside keeps the outer one

    def _open(self, outer: Region | None) -> Region:
        region = super()._open(outer)
        if self._inherits_dtype and region.policy and outer is not None and outer.policy is not None:
            region.policy = replace(region.policy, dtype=outer.policy.dtype)
        if self._widens and region.policy and region.profile:
            region.policy = active.in_dtype(region.policy, region.profile, FLOAT32)
        return region


def _profile(device: PathLike | None, default: Callable[[], str] = devices.get_device) -> Profile:
    """Return the profile of `device`, else of the current block, else of the default device."""
    if device is not None:
        return devices.get_profile(device)
    region = active.current.get()
    return (region and region.profile) or devices.get_profile(default())


def is_float16_supported(device: PathLike | None = None) -> bool:
    """Return whether the device's profile has fp16. By default that is the machine's accelerator."""
    return FLOAT16 in _profile(device, devices.device_at_hand).dtypes


def is_bfloat16_supported(device: PathLike | None = None) -> bool:
    """Return whether the device's profile has bf16. By default that is the machine's accelerator."""
    return BFLOAT16 in _profile(device, devices.device_at_hand).dtypes


def is_autocast_enabled(device_type: str | None = None) -> bool:
    """Return whether this thread is in a block that casts. The answer is the same for every `device_type`."""
    region = active.current.get()
    return region is not None and region.policy is not None


def get_autocast_dtype(device_type: str | None = None) -> str:
    """Return the name of the active low dtype, and `"float16"` while casting is off, as in Paddle."""
    region = active.current.get()
    return region.policy.dtype.name if region is not None and region.policy is not None else "float16"


def white_list(device: PathLike | None = None) -> dict[str, dict[str, set[str]]]:
    """Return the device's white list as `{dtype: {level: ops}}`."""
    profile = _profile(device)
    return {
        dtype.name: {level: set(profile.white) for level in ("OD", "O1", "O2")} for dtype in profile.dtypes
    }


def black_list(device: PathLike | None = None) -> dict[str, dict[str, set[str]]]:
    """Return the device's black list as `{dtype: {level: ops}}`. OD has none: only white ops leave fp32."""
    profile = _profile(device)
    return {
        dtype.name: {"OD": set(), "O1": set(profile.black), "O2": set(profile.black_at_o2)}
        for dtype in profile.dtypes
    }
