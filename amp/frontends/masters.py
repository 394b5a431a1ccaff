"""What both front ends agree on about master weights: how they are stored, and what is said on loading."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from amp.support.messages import warn

# An optimizer's state dict has its masters in each parameter's state, or in one table by position.
IN_STATE = "master_weight"
IN_TABLE = "master_weights"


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


def require_masters_fit(masters: Mapping[int, Any], parameters: list[Any]) -> None:
    for position, values in masters.items():
        if not 0 <= position < len(parameters) or tuple(parameters[position].shape) != tuple(values.shape):
            raise ValueError(
                f"master weight {position} of shape {tuple(values.shape)} fits no parameter of this "
                "optimizer; load the state into an optimizer of the model that saved it"
            )


def require_ties_kept(
    named: Iterable[tuple[str, Any]], state: Mapping[str, Any], same: Callable[[Any, Any], bool]
) -> None:
    """`named` has a shared parameter under each of its names. Loading would keep only the last entry."""
    first_names: dict[int, str] = {}
    for name, parameter in named:
        if name in state:
            first = first_names.setdefault(id(parameter), name)
            if first != name and not same(state[first], state[name]):
                raise ValueError(
                    f"{first} and {name} are one tied weight in the model, but differ in the state; "
                    "untie them, or make the two entries equal"
                )


def warn_of_overflow(names: list[str], dtype: str) -> None:
    if names:
        warn(
            f"the weights {names[:5]} hold inf or NaN in {dtype}; if they outgrew its range, "
            "name their layers in excluded_layers, or use bfloat16",
            RuntimeWarning,
        )
