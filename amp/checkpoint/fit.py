"""Checks that a saved state fits an object. PyTorch would notice half-way through a load, or not at all."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from amp.frontends.protocol import find_frontend, frontend_of, parameters_of, same_values
from amp.frontends.weights import require_ties_kept

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "sum")


def is_model(target: Any) -> bool:
    return hasattr(target, "named_parameters")


def names_by_parameter(model: Any) -> list[list[str]]:
    """Return the names of each parameter. A tied weight has several."""
    frontend = find_frontend(model)
    names: dict[int, list[str]] = {}
    for name, parameter in () if frontend is None else frontend.named_parameters(model):
        names.setdefault(id(parameter), []).append(name)
    return list(names.values())


def with_ties_filled(model: Any, state: Any) -> Any:
    """Return the state with each tied weight under all its names. safetensors and transformers store one."""
    if not isinstance(state, Mapping):
        return state
    filled = dict(state)
    for names in names_by_parameter(model):
        if stored := [name for name in names if name in state]:
            filled.update({name: state[stored[0]] for name in names if name not in state})
    return filled


def require_fit(target: Any, state: Any) -> None:
    if not isinstance(state, Mapping):
        raise ValueError(f"expected a state dict, and found {type(state).__name__}")
    if is_model(target):
        _require_model_fit(target.state_dict(), state)
        if (frontend := find_frontend(target)) is not None:
            require_ties_kept(frontend.named_parameters(target), state, same_values)
    elif hasattr(target, "param_groups"):
        _require_optimizer_fit(target, state)


def require_array_fit(name: str, target: Any, saved: Any) -> None:
    """Raise unless the saved array can be written into the target: by shape, kind of dtype and access."""
    _require_shape(name, target, saved)
    if isinstance(target, np.ndarray) and not target.flags.writeable:
        raise ValueError("the array is read-only")
    is_float = [frontend_of(each).dtype(each).kind not in "biu" for each in (target, saved)]
    if is_float == [False, True]:
        raise ValueError(f"it holds {saved.dtype}, which does not fit {target.dtype}")


def _require_shape(key: str, expected: Any, found: Any) -> None:
    needed, stored = (tuple(each.shape) if hasattr(each, "shape") else None for each in (expected, found))
    if stored != needed:
        raise ValueError(f"{key} has shape {stored} in the file, but needs {needed}")


def _require_model_fit(own: Mapping[str, Any], state: Mapping[str, Any]) -> None:
    missing = [key for key in own if key not in state]
    extra = [key for key in state if key not in own]
    if nested := [key for key in extra if isinstance(state[key], Mapping)]:
        raise ValueError(
            f"the file holds the parts {nested[:8]}; name one, as in into={{{nested[0]!r}: ...}}"
        )
    if missing or extra:
        raise ValueError(f"the file lacks {missing[:5]}, and the model lacks {extra[:5]}")
    for key, expected in own.items():
        _require_shape(key, expected, state[key])


def _require_optimizer_fit(optimizer: Any, state: Mapping[str, Any]) -> None:
    if "param_groups" not in state or "state" not in state:
        raise ValueError("the saved state is not that of an optimizer")
    # Switches such as `foreach` come and go between releases; numbers tell one algorithm from another.
    defaults = getattr(optimizer, "defaults", {})
    settings = {key for key, value in defaults.items() if type(value) in (int, float, tuple)}
    for group in state["param_groups"]:
        if missing := sorted(settings - group.keys()):
            raise ValueError(f"the state lacks {missing}, so it is not that of {type(optimizer).__name__}")
    keys = [key for group in state["param_groups"] for key in group["params"]]
    parameters = parameters_of(optimizer)
    if len(keys) != len(parameters):
        raise ValueError(f"the state has {len(keys)} parameters, but the optimizer has {len(parameters)}")
    for key, parameter in zip(keys, parameters, strict=True):
        for name, moment in state["state"].get(key, {}).items():
            if name in _MOMENTS and moment is not None:
                _require_shape(f"{name} of parameter {key}", parameter, moment)
