"""`save` and `load`."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from amp.checkpoint import amax_histories, encoding
from amp.checkpoint.fit import is_model, names_by_parameter, require_array_fit, require_fit, with_ties_filled
from amp.frontends import masters
from amp.frontends.protocol import (
    as_optimizer,
    available,
    find_frontend,
    numpy_frontend,
    parameters_of,
    stored_array,
)
from amp.support.files import PathLike
from amp.support.nests import children, dotted, leaves, map_leaves

_RANDOM = "amp.random_state"


class _Part(NamedTuple):
    """One object, array or value of `into`, with its saved state."""

    name: str
    target: Any
    state: Any
    assign: Callable[[Any], None] | None = None  # which puts a value in its place in the nest


def _is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _is_array(value: Any) -> bool:
    return bool(hasattr(value, "shape") and find_frontend(value)) and not isinstance(value, np.generic)


def _viewed(value: Any) -> Any:
    """Return an optimizer as one whose state has PyTorch's layout, and any other value as it is."""
    return value if (view := as_optimizer(value)) is None else view


def _holds_stateful(nest: Any) -> bool:
    return any(map(_is_stateful, leaves(nest)))


def _require_path(path: object, example: str) -> None:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"expected a path, not {type(path).__name__}; write {example}")


def _state_of(resumes: bool, value: Any) -> Any:
    """Return an object's state dict, or any other value as it is.

    A run that `resumes` needs every bit of its weights, whatever their `save_dtype`."""
    if not _is_stateful(value):
        return value
    if not is_model(value):
        return value.state_dict()
    _refuse_shards(value.parameters(), "save")
    state, frontend = value.state_dict(), find_frontend(value)
    named = [*frontend.named_parameters(value), *value.named_buffers()] if resumes and frontend else []
    for name, each in named:
        if name in state and state[name].dtype != each.dtype:
            state[name] = each.detach()
    return state


def _refuse_shards(nest: Any, verb: str) -> None:
    for value in leaves(nest):
        if (frontend := find_frontend(value)) is not None and frontend.is_sharded(value):
            raise TypeError(
                f"amp.{verb} works on one file, and each rank holds only a part of this state. Use "
                f"torch.distributed.checkpoint.{verb}, which takes the scaler too"
            )


def save(state: Any, path: PathLike) -> None:
    """Write a nest of arrays, numbers, models, optimizers and scalers to a safetensors file, atomically.

    A dict that holds an object with a `state_dict()` is a training checkpoint, and gets the random state too.
    """
    _require_path(path, "save({'model': model}, 'run.safetensors')")
    state = map_leaves(_viewed, state)  # which also reads each iterator once
    resumes = any(hasattr(each, "param_groups") for each in leaves(state))
    plain = map_leaves(functools.partial(_state_of, resumes), state)
    _refuse_shards(plain, "save")
    version = 1  # the oldest that holds it
    if isinstance(state, Mapping) and _holds_stateful(state):
        plain[_RANDOM] = {frontend.name: frontend.random_state() for frontend in available()}
        if histories := amax_histories.gather(state):
            plain[amax_histories.KEY] = histories
            version = 2
    encoding.write(plain, path, version)


def load(path: PathLike, into: Any = None) -> Any:
    """Read what `save` wrote, or any safetensors file, and return it.

    `into` is a model, or a nest like the one that was saved. Its objects load their state, its arrays are
    written to, and its other values are replaced. A training checkpoint also restores the random state.
    If any part does not fit, nothing changes.
    """
    _require_path(path, "load('run.safetensors', into={'model': model})")
    if into is not None and not (children(into) or _is_stateful(into) or _is_array(into)):
        raise TypeError("into= holds nothing with a load_state_dict(), and no array; pass a model or a dict")
    for target in filter(_is_stateful, leaves(into)):
        _refuse_shards(target.parameters() if is_model(target) else parameters_of(target), "load")
    saved = encoding.read(path)
    random = saved.pop(_RANDOM, {}) if isinstance(saved, dict) else {}
    histories = saved.pop(amax_histories.KEY, {}) if isinstance(saved, dict) else {}
    if into is not None:
        with _naming_part(path, "into="):
            amax_histories.require_fit(into, histories)
            pairs = masters.pair_with_weights(saved)
            parts = [_made_ready(part, pairs) for part in _parts(into, saved, "")]
        _restore(path, parts, random)
        if random:  # a training checkpoint
            amax_histories.restore(into, histories)
    return saved


def _parts(into: Any, saved: Any, name: str) -> Iterator[_Part]:
    """Yield each object, array and other value in the nest `into`, with its part of `saved`."""
    if _is_stateful(into) or _is_array(into):
        yield _Part(name or type(into).__name__, into, saved)
        return
    held = children(saved)
    for key, item in children(into).items():
        if key not in held:
            raise ValueError(f"it holds no {dotted(name, key)!r}, only {list(held)[:8]}")
        if any(_is_stateful(each) or _is_array(each) for each in leaves(item)):
            yield from _parts(item, held[key], dotted(name, key))
        elif hasattr(into, "__setitem__"):
            yield _Part(dotted(name, key), None, held[key], functools.partial(into.__setitem__, key))
        elif item != held[key]:
            raise ValueError(f"{dotted(name, key)} is in a tuple, where it cannot be replaced; use a list")


def _made_ready(part: _Part, pairs: Mapping[int, Any]) -> _Part:
    """Return the part with its state in the form that its target loads: ties filled, masters put in."""
    name, target, state, assign = part
    if is_model(target):
        state = masters.with_masters(names_by_parameter(target), with_ties_filled(target, state), pairs)
    elif _is_array(target):
        require_array_fit(name, target, state)
        assign = functools.partial(_write, target)
    elif hasattr(target, "param_groups") and (frontend := find_frontend(target)):
        frontend.prepare_optimizer(target)
    is_by_position = isinstance(state, Mapping) and "param_groups" in state
    return _Part(name, _viewed(target) if is_by_position else target, _as_tensors_of(target, state), assign)


def _write(target: Any, values: Any) -> None:
    if isinstance(target, np.ndarray):
        target[...] = stored_array(values, "an entry")
    else:
        target.detach().copy_(values)


def _as_tensors_of(target: Any, state: Any) -> Any:
    """Return the state with its arrays as the target's own tensors, so weights move between front ends."""
    frontend = find_frontend(target)

    def convert(leaf: Any) -> Any:
        source = find_frontend(leaf)
        if frontend is None or source is None or source is frontend:
            return leaf
        has_no_fp8 = frontend is numpy_frontend()
        return frontend.from_numpy(stored_array(leaf, "an entry") if has_no_fp8 else source.to_numpy(leaf))

    return map_leaves(convert, state)


def _state_for_undoing(target: Any) -> Any:
    """Return a copy of the target's state. An optimizer's may fill a device, so it goes to the host."""
    state = target.state_dict()
    tensors = leaves(state) if hasattr(target, "param_groups") else ()
    on_device = (each for each in tensors if not getattr(each, "is_cpu", True))
    return copy.deepcopy(state, {id(each): each.cpu() for each in on_device})


def _restore(path: PathLike, parts: list[_Part], random: Mapping[str, Any]) -> None:
    """Load every part, or none.

    Models go last: they are checked in full, while other objects can only be tried and put back."""
    objects = [part[:3] for part in parts if part.assign is None]
    for name, target, state in objects:
        with _naming_part(path, name):
            require_fit(target, state)
    with ExitStack() as undo:
        for name, target, state in objects:
            if not is_model(target):
                undo.callback(target.load_state_dict, _state_for_undoing(target))
                with _naming_part(path, name):
                    target.load_state_dict(state)
        for frontend in available():
            if frontend.name in random:
                undo.callback(frontend.set_random_state, frontend.random_state())
                with _naming_part(path, "the random generators"):
                    frontend.set_random_state(random[frontend.name])
        for _, target, state, assign in parts:
            if assign is not None:
                assign(state)
            elif is_model(target):
                (find_frontend(target) or numpy_frontend()).load_weights(target, state)
        undo.pop_all()


@contextmanager
def _naming_part(path: PathLike, name: str) -> Iterator[None]:
    """Turn an error in the block into one that names the checkpoint and the part that does not fit."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise ValueError(
            f"checkpoint {os.fspath(path)} does not fit {name}, so nothing was loaded: {error}"
        ) from None
