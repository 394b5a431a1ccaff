"""`save` and `load`."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Mapping
from typing import Any

from amp.checkpoint import encoding
from amp.frontends.protocol import available, find_frontend
from amp.scaling.ledger import parameters_of
from amp.support.files import PathLike
from amp.support.nests import map_leaves

_RANDOM = "amp.random_state"


def _is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def save(state: Any, path: PathLike) -> None:
    """Write a nest of arrays, numbers, models, optimizers and scalers to a safetensors file, atomically.

    A dict that holds an object with a `state_dict()` is a training checkpoint, and gets the random state too.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"the path comes second: save({{'model': model}}, 'run.safetensors'), not {type(path).__name__}"
        )
    plain = map_leaves(lambda leaf: leaf.state_dict() if _is_stateful(leaf) else leaf, state)
    if isinstance(state, Mapping) and any(_targets(state, plain, "")):
        plain[_RANDOM] = {frontend.name: frontend.random_state() for frontend in available()}
    encoding.write(plain, path)


def _targets(into: Any, saved: Any, name: str) -> Iterator[tuple[str, Any, Any]]:
    """Each object with a state in the nest `into`, with its name and its part of `saved`."""
    if _is_stateful(into):
        yield name or type(into).__name__, into, saved
    elif isinstance(into, Mapping | list | tuple):
        for key, item in into.items() if isinstance(into, Mapping) else enumerate(into):
            held = (
                list(saved)
                if isinstance(saved, Mapping)
                else range(len(saved))
                if isinstance(saved, list | tuple)
                else []
            )
            if key in held:
                yield from _targets(item, saved[key], f"{name}.{key}" if name else str(key))
            elif _is_stateful(item) or isinstance(item, Mapping | list | tuple):
                raise ValueError(f"it holds no {key!r}, only {list(held)[:8]}")


def _for(target: Any, state: Any) -> Any:
    """The state with its arrays as the target's own tensors, so that weights move between front ends."""
    frontend = find_frontend(target)

    def convert(leaf: Any) -> Any:
        source = find_frontend(leaf)
        return (
            leaf
            if frontend is None or source in (None, frontend)
            else frontend.from_numpy(source.to_numpy(leaf))
        )  # type: ignore[union-attr]

    return map_leaves(convert, state)


def _require_fit(target: Any, state: Any) -> None:
    """What PyTorch would only notice half-way through a load, or not at all."""
    if not isinstance(state, Mapping):
        raise ValueError(f"expected a state dict, and found {type(state).__name__}")
    if hasattr(target, "named_parameters"):
        own = target.state_dict()
        if differing := sorted(own.keys() ^ state.keys(), key=str):
            raise ValueError(f"only one of the model and the file has {differing[:5]}")
        pairs = [(key, own[key], state[key]) for key in own]
    else:
        keys = [key for group in state.get("param_groups", ()) for key in group["params"]]
        saved = zip(parameters_of(target), (state["state"].get(key, {}) for key in keys), strict=False)
        pairs = [
            (key, each, entry[key])
            for each, entry in saved
            for key in ("exp_avg", "momentum_buffer")
            if entry.get(key) is not None
        ]
    for key, expected, found in pairs:
        if getattr(expected, "shape", None) != getattr(found, "shape", None):
            raise ValueError(
                f"{key} has shape {tuple(getattr(found, 'shape', ()))} in the file, but needs {tuple(expected.shape)}"
            )


def load(path: PathLike, into: Any = None) -> Any:
    """Read what `save` wrote, or any safetensors file, and return it.

    `into` is a model, or a nest of objects like the one that was saved. Each then loads its state, and a
    training checkpoint restores the random state. If any part does not fit, nothing changes.
    """
    saved = encoding.read(path)
    random = saved.pop(_RANDOM, {}) if isinstance(saved, dict) else {}
    if into is None:
        return saved
    name, undo = "", []
    generators = [(frontend, frontend.random_state()) for frontend in available() if frontend.name in random]
    try:
        targets = [(each, target, _for(target, state)) for each, target, state in _targets(into, saved, "")]
        if not targets:
            raise TypeError("into= holds nothing with a load_state_dict(); pass a model or a dict of objects")
        for name, target, state in targets:  # noqa: B007
            _require_fit(target, state)
        # Models go last. They were checked in full, while the others can only be tried and put back.
        for name, target, state in targets:  # noqa: B007
            if not hasattr(target, "named_parameters"):
                undo.append((target, copy.deepcopy(target.state_dict())))
                target.load_state_dict(state)
        for frontend, _ in generators:
            frontend.set_random_state(random[frontend.name])
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        for target, state in reversed(undo):
            target.load_state_dict(state)
        for frontend, state in generators:
            frontend.set_random_state(state)
        raise ValueError(
            f"checkpoint {os.fspath(path)} does not fit{f' {name}' * bool(name)}, so nothing was loaded: {error}"
        ) from None
    for _, target, state in targets:
        if hasattr(target, "named_parameters"):
            target.load_state_dict(state)
    return saved
