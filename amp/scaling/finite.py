"""`check_finite` and `check_finite_and_unscale`, as each device would answer."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from amp.frontends.protocol import by_frontend
from amp.policy import active, devices, status
from amp.scaling.ranks import any_rank
from amp.support.files import PathLike
from amp.support.nests import leaves
from amp.support.scales import as_scale


def status_is_clean(device: PathLike | None) -> bool:
    """Return False if the device saturates and this thread's or task's latest `auto_cast` run overflowed."""
    region, flag = active.current.get(), status.latest.get()
    if device is None and flag is not None and flag.register is not None:
        return not flag.read()
    if device is None and (flag is None or not flag.raised):
        return True
    if device is not None:
        profile = devices.get_profile(device)
    else:
        profile = (region and region.profile) or devices.get_profile(devices.get_device())
    return not (profile.saturates and flag is not None and flag.read())


def unscale_all(tensors: Iterable[Any], scale: float) -> bool:
    """Divide the tensors by the scale in place, and return whether all the results are finite."""
    finite = [frontend.unscale(group, 1.0 / scale) for frontend, group in by_frontend(tensors).items()]
    return all(finite)


def refuse_underflow(tensors: Iterable[Any], scale: float) -> None:
    """Raise if unscaling would lose values of a gradient that must stay in fp16. bf16 has fp32's range."""
    limits = np.finfo(np.float16)
    for frontend, group in by_frontend(tensors).items():
        for values in frontend.stuck_in_float16(group) if scale > 1 else ():
            exact = np.abs(values.astype(np.float32)) / scale
            small = exact[(exact > 0) & (exact < limits.smallest_normal)]
            if np.any(np.abs(small.astype(np.float16) - small) > small * limits.eps):
                raise ValueError(
                    f"unscaling this float16 gradient in place would lose values as small as "
                    f"{small.min():.1e}, which the scale was there to save. Pass gradient.float(), "
                    "gradient.astype(np.float32), or amp.asarray(gradient), which widens as it is unscaled"
                )


def check_finite(arrays: Any, *, device: PathLike | None = None) -> bool:
    """Return whether every value in an array, a tensor or a nest of them is finite.

    On a device that saturates, the status flag of the latest `auto_cast` run must be clear too."""
    clean = status_is_clean(device)
    values = [np.asarray(leaf) if isinstance(leaf, int | float) else leaf for leaf in leaves(arrays)]
    finite = all(frontend.all_finite(group) for frontend, group in by_frontend(values).items())
    return not any_rank([not (finite and clean)], values)[0]


def check_finite_and_unscale(arrays: Any, scale: float, *, device: PathLike | None = None) -> bool:
    """Divide by `scale` in place, in fp32, and return `check_finite` of the stored result.

    An fp16 value that would underflow is refused before anything is written."""
    factor = as_scale(scale, "scale")
    clean = status_is_clean(device)
    values = list(leaves(arrays))
    refuse_underflow(values, factor)
    return not any_rank([not (unscale_all(values, factor) and clean)], values)[0]
