"""Delayed scaling's histories in a training checkpoint: by each model's key, then by parameter."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from amp.checkpoint.fit import is_model
from amp.formats.recipes import ROLES
from amp.frontends.protocol import find_frontend
from amp.primitives.histories import find_history, history_of
from amp.support.nests import children, dotted

KEY = "amp.amax_histories"


def _models(nest: Any, name: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each model's key in the nest, and its parameters, named as if no wrapper were there."""
    if is_model(nest):
        frontend = find_frontend(nest)
        yield name, dict((nest if frontend is None else frontend.unwrap(nest)).named_parameters())
    else:
        for key, item in children(nest).items():
            yield from _models(item, dotted(name, key))


def gather(state: Any) -> dict[str, Any]:
    """Return the histories of the models in the nest. Only training under delayed scaling leaves any."""
    gathered: dict[str, Any] = {}
    for model, parameters in _models(state):
        for name, parameter in parameters.items():
            if (history := find_history(parameter)) is not None and history.amaxes:
                gathered.setdefault(model, {})[name] = dict(history.amaxes)
    return gathered


def require_fit(into: Any, saved: Mapping[str, Any]) -> None:
    """Raise if a saved history is damaged, or belongs to no parameter of the models in `into`."""
    for model, parameters in _models(into):
        for name, amaxes in saved.get(model, {}).items():
            if name not in parameters:
                raise ValueError(f"it holds an amax history for {name!r}, which the model lacks")
            if any(
                role not in ROLES or np.ndim(each) != 1 or not np.isfinite(each).all()
                for role, each in amaxes.items()
            ):
                raise ValueError(f"the amax history of {name!r} is damaged")


def restore(into: Any, saved: Mapping[str, Any]) -> None:
    """Give the parameters their saved histories. One with none starts afresh, as its weights have changed."""
    for model, parameters in _models(into):
        for name, parameter in parameters.items():
            amaxes = saved.get(model, {}).get(name, {})
            if amaxes or find_history(parameter) is not None:
                history_of(parameter).amaxes = {role: np.array(amaxes[role], np.float32) for role in amaxes}
