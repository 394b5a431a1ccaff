"""Reading the master weights in a stored optimizer state. Its model's state then holds their roundings."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from amp import kernels
from amp.frontends.protocol import frontend_of, stored_array
from amp.support.dtypes import FLOAT32, LOW, NDArray

# Such a state has its masters in each parameter's state, or in one table by position.
IN_STATE = "master_weight"
IN_TABLE = "master_weights"
_WAITING = "amp_stored_master"  # on a parameter, since its model may be loaded after its optimizer


def split_masters(optimizer_state: Mapping[str, Any]) -> tuple[dict[str, Any], dict[int, Any]]:
    """An optimizer's state dict of either layout without its masters, and the masters by position."""
    masters = {int(position): values for position, values in optimizer_state.get(IN_TABLE, {}).items()}
    rest = {key: value for key, value in optimizer_state.items() if key != IN_TABLE}
    if isinstance(rest.get("state"), Mapping):
        states = rest["state"] = dict(rest["state"])
        keys = (key for group in rest.get("param_groups", ()) for key in group["params"])
        for position, key in enumerate(keys):
            if isinstance(states.get(key), Mapping) and IN_STATE in states[key]:
                states[key] = dict(states[key])
                masters[position] = states[key].pop(IN_STATE)
                if not states[key]:
                    del states[key]
    return rest, dict(sorted(masters.items()))


def rounds_to(master: NDArray, weight: NDArray) -> bool:
    """Whether the weight is the master, rounded to either 16-bit format."""
    exact, rounded = master.reshape(-1), weight.reshape(-1)
    return master.shape == weight.shape and any(
        all(
            (kernels.cast(kernels.cast(exact[part], dtype), weight.dtype) == rounded[part]).all()
            for part in (slice(16), slice(None))  # a few values tell most weights apart
        )
        for dtype in LOW
    )


def restore_masters(masters: Mapping[int, Any], parameters: list[Any]) -> None:
    """Give each fp32 parameter its master, if it holds that one's rounding now or loads it before a step."""
    for position, values in masters.items():
        if not 0 <= position < len(parameters) or tuple(parameters[position].shape) != tuple(values.shape):
            raise ValueError(
                f"master weight {position} of shape {tuple(values.shape)} fits no parameter of this "
                "optimizer; load the state into an optimizer of the model that saved it"
            )
    for position, values in masters.items():
        frontend = frontend_of(parameter := parameters[position])
        if frontend.dtype(parameter) == FLOAT32 and hasattr(parameter, "__dict__"):
            vars(parameter)[_WAITING] = master = frontend.from_numpy(stored_array(values, IN_STATE).copy())
            if rounds_to(frontend.to_numpy(master), frontend.to_numpy(parameter)):
                parameter.detach().copy_(master)


def with_master(parameter: Any, values: Any) -> Any:
    """Return what the parameter should load in place of `values`."""
    master = getattr(parameter, _WAITING, None)
    is_rounding = master is not None and rounds_to(*(stored_array(each, "it") for each in (master, values)))
    return master if is_rounding else values


def forget_masters(parameters: list[Any]) -> None:
    for parameter in parameters:
        getattr(parameter, "__dict__", {}).pop(_WAITING, None)
