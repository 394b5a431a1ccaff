"""Reading checkpoints whose optimizer state holds the master weights, and whose model holds them rounded."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from amp import kernels
from amp.frontends.protocol import find_frontend, frontend_of, same_values, stored_array
from amp.support.dtypes import CASTABLE, FLOAT32, LOW, NDArray
from amp.support.nests import children

# The two layouts: a master in each parameter's state, or one table of masters by position.
IN_STATE = "master_weight"
IN_TABLE = "master_weights"
_PENDING_MASTER = "amp_stored_master"  # an attribute of a parameter, whose model may be loaded last


def split_masters(optimizer_state: Mapping[str, Any]) -> tuple[dict[str, Any], dict[int, Any]]:
    """Return an optimizer's state dict without its masters, and the masters by position."""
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
    """Return whether the weight is the master, rounded to either 16-bit format."""
    exact, rounded = master.reshape(-1), weight.reshape(-1)
    return master.shape == weight.shape and any(
        all(
            (kernels.cast(kernels.cast(exact[part], dtype), weight.dtype) == rounded[part]).all()
            for part in (slice(16), slice(None))  # a few values tell most weights apart
        )
        for dtype in LOW
    )


def restore_masters(masters: Mapping[int, Any], parameters: list[Any]) -> None:
    """Give each fp32 parameter its master, if it holds that master's rounding.

    The master is also kept until the next step, in case the model's state is loaded after the optimizer's."""
    for position, values in masters.items():
        if not 0 <= position < len(parameters) or tuple(parameters[position].shape) != tuple(values.shape):
            raise ValueError(
                f"master weight {position} of shape {tuple(values.shape)} fits no parameter of this "
                "optimizer; load the state into an optimizer of the model that saved it"
            )
    for position, values in masters.items():
        frontend = frontend_of(parameter := parameters[position])
        if frontend.dtype(parameter) == FLOAT32 and hasattr(parameter, "__dict__"):
            vars(parameter)[_PENDING_MASTER] = master = frontend.from_numpy(
                stored_array(values, IN_STATE).copy()
            )
            if rounds_to(frontend.to_numpy(master), frontend.to_numpy(parameter)):
                parameter.detach().copy_(master)


def with_master(parameter: Any, values: Any) -> Any:
    """Return the parameter's pending master if `values` is its rounding, and else `values`."""
    master = getattr(parameter, _PENDING_MASTER, None)
    is_rounding = master is not None and rounds_to(*(stored_array(each, "it") for each in (master, values)))
    return master if is_rounding else values


def forget_masters(parameters: list[Any]) -> None:
    """Drop the pending masters that `restore_masters` left on the parameters."""
    for parameter in parameters:
        getattr(parameter, "__dict__", {}).pop(_PENDING_MASTER, None)


def _is_optimizer_state(value: Any) -> bool:
    return isinstance(value, Mapping) and "param_groups" in value and "state" in value


def _optimizer_states_and_leaves(nest: Any) -> Iterator[Any]:
    """Yield each optimizer's state dict whole, and every other value of the nest."""
    if isinstance(nest, list | tuple | Mapping) and not _is_optimizer_state(nest):
        for item in children(nest).values():
            yield from _optimizer_states_and_leaves(item)
    else:
        yield nest


def _float_array(value: Any) -> NDArray | None:
    """Return an fp32 or 16-bit tensor as an array, and None for any other value."""
    frontend = find_frontend(value)
    return frontend.to_numpy(value) if frontend and frontend.dtype(value) in CASTABLE else None


def pair_with_weights(saved: Any) -> dict[int, Any]:
    """Return the masters in a loaded file's optimizers, keyed by the id of the weight that each belongs to.

    An optimizer has no names, so a master belongs to the first weight left that equals or rounds it."""
    entries = list(_optimizer_states_and_leaves(saved))
    states = filter(_is_optimizer_state, entries)
    unpaired = {id(each): each for state in states for each in split_masters(state)[1].values()}
    weights = [
        (id(each), array) for each in entries if unpaired and (array := _float_array(each)) is not None
    ]
    pairs: dict[int, Any] = {}
    for matches in (np.array_equal, rounds_to):
        for master in list(unpaired.values()):
            values = stored_array(master, "a master weight")
            for key, array in weights:
                if key not in pairs and matches(values, array):
                    pairs[key] = unpaired.pop(id(master))
                    break
    return pairs


def with_masters(ties: list[list[str]], state: Any, pairs: Mapping[int, Any]) -> Any:
    """Return a model's saved state with each paired weight replaced by its master.

    `ties` has the names of each parameter."""
    if not pairs or not isinstance(state, Mapping):
        return state
    exact = dict(state)
    for names in ties:
        tied = [name for name in names if name in state]
        weight = next((state[name] for name in tied if id(state[name]) in pairs), None)
        if weight is not None:
            exact.update({name: pairs[id(weight)] for name in tied if same_values(state[name], weight)})
    return exact
