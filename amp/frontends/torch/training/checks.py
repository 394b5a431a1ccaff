"""How each device tells of an overflow, by the table in checks.toml and by its profile."""

from __future__ import annotations

import functools
import tomllib
from pathlib import Path
from typing import NamedTuple

import torch

from amp.frontends.events import no_interception
from amp.frontends.torch import accelerator, private
from amp.frontends.torch.tensors import TORCH_FLOATS
from amp.policy import devices, status
from amp.policy.profile_files import Profile
from amp.policy.status import Register, StatusFlag
from amp.support.blocks import Undos

_TABLE = tomllib.loads(Path(__file__).with_name("checks.toml").read_text("utf-8"))


class FiniteCheck(NamedTuple):
    """A row of the table, as it applies to one device."""

    fused: frozenset[torch.dtype]
    scan: str
    flag: str  # "host", "device" or "register"


def check_of(device: torch.device) -> FiniteCheck:
    """Return the device's check, under the profile of the latest `auto_cast` block."""
    flag = status.latest.get()
    return _check_of(device, flag and flag.profile)


@functools.lru_cache(maxsize=64)
def _check_of(device: torch.device, named: Profile | None) -> FiniteCheck:
    row = _TABLE.get(device.type, _TABLE["other"])
    profiles = [] if device.type == "cpu" else _profiles_of(device, named)
    blind = {TORCH_FLOATS[dtype] for profile in profiles for dtype in profile.blind_finite_check}
    fused = frozenset(getattr(torch, name) for name in row["fused"]) - blind
    return FiniteCheck(fused, row["scan"], "register" if any(x.saturates for x in profiles) else row["flag"])


def _profiles_of(device: torch.device, named: Profile | None) -> list[Profile]:
    """Return the profile of the hardware itself, and the one that was named for it."""
    return [devices.profile_of_location(str(device)), *filter(None, [named])]


def register_of(device: torch.device, named: Profile | None) -> Register | None:
    """Return the status register of an accelerator, or None if it does not saturate."""
    if _check_of(device, named).flag != "register":
        return None
    name = next(each.name for each in _profiles_of(device, named) if each.saturates)
    return Register(name, functools.partial(_read_register, device))


def flag_with_register(device: torch.device) -> StatusFlag | None:
    """Return the latest run's flag, or a new one outside any run, if the device has a status register."""
    if check_of(device).flag != "register":
        return None
    flag = status.latest.get() or StatusFlag()
    flag.register = register_of(device, flag.profile)
    return flag


def start_run(undos: Undos, flag: StatusFlag, named: Profile | None) -> None:
    """Give a run's flag the register of the accelerator in use, cleared of what ran before."""
    flag.profile = named or flag.profile
    if flag.register is None and (device := accelerator.in_use()) is not None:
        flag.register = register_of(device, named)
        if flag.register is not None:
            flag.register.take()
            undos.append(flag.end_forward)


@no_interception
def _read_register(device: torch.device) -> bool:
    with private.without_function_modes(), private.without_function_transforms():
        harmless, found = (torch.zeros(1, dtype=torch.float32, device=device) for _ in range(2))
        private.check_and_unscale_([harmless], found, torch.ones_like(found))
        return bool(found)
