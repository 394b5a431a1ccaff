"""`save` and `load`."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from amp.checkpoint import amax_histories, encoding, masters
from amp.checkpoint.fit import is_model, require_fit, with_ties_filled
from amp.frontends.protocol import available, find_frontend, parameters_of, stored_array
from amp.support.files import PathLike
from amp.support.nests import children, dotted, leaves, map_leaves

_RANDOM = "amp.random_state"


class _Part(NamedTuple):
    name: str
    target: Any
    state: Any


def _is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _holds_stateful(nest: Any) -> bool:
    return any(map(_is_stateful, leaves(nest)))


def _require_path(path: object, example: str) -> None:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"expected a path, not {type(path).__name__}; write {example}")


def _state_of(value: Any) -> Any:
    if not _is_stateful(value):
        return value
    if is_model(value):
        _refuse_shards(value.parameters(), "save")
        return masters.exact_state(value)
    return value.state_dict()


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
    plain = map_leaves(_state_of, state)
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

    `into` is a model, or a nest of objects like the one that was saved. Each then loads its state, and a
    training checkpoint restores the random state. If any part does not fit, nothing changes.
    """
    _require_path(path, "load('run.safetensors', into={'model': model})")
    if into is not None and not _holds_stateful(into):
        raise TypeError("into= holds nothing with a load_state_dict(); pass a model or a dict of objects")
    for target in filter(_is_stateful, leaves(into)):
        _refuse_shards(target.parameters() if is_model(target) else parameters_of(target), "load")
    saved = encoding.read(path)
    random = saved.pop(_RANDOM, {}) if isinstance(saved, dict) else {}
    histories = saved.pop(amax_histories.KEY, {}) if isinstance(saved, dict) else {}
    if into is not None:
        with _blaming(path, "into="):
            amax_histories.require_fit(into, histories)
            pairs = masters.pair_with_weights(saved)
            parts = [_made_ready(part, pairs) for part in _parts(into, saved, "")]
        _restore(path, parts, random)
        if random:  # a training checkpoint
            amax_histories.restore(into, histories)
    return saved


def _parts(into: Any, saved: Any, name: str) -> Iterator[_Part]:
    """Each object with a state in the nest `into`, with its part of `saved`."""
    if _is_stateful(into):
        yield _Part(name or type(into).__name__, into, saved)
        return
    held = children(saved)
    for key, item in children(into).items():
        if _holds_stateful(item):
            if key not in held:
                raise ValueError(f"it holds no {key!r}, only {list(held)[:8]}")
            yield from _parts(item, held[key], dotted(name, key))


def _made_ready(part: _Part, pairs: Mapping[int, Any]) -> _Part:
    if is_model(part.target):
        state = masters.with_masters(part.target, with_ties_filled(part.target, part.state), pairs)
    else:
        state = masters.in_table_layout(part.state)
    return part._replace(state=_as_tensors_of(part.target, state))


def _as_tensors_of(target: Any, state: Any) -> Any:
    """The state with its arrays as the target's own tensors, so that weights move between front ends."""
    frontend = find_frontend(target)

    def convert(leaf: Any) -> Any:
        source = find_frontend(leaf)
        if frontend is None or source is None or source is frontend:
            return leaf
        has_no_fp8 = frontend.name == "numpy"
        return frontend.from_numpy(stored_array(leaf, "an entry") if has_no_fp8 else source.to_numpy(leaf))

    return map_leaves(convert, state)


def _restore(path: PathLike, parts: list[_Part], random: Mapping[str, Any]) -> None:
    """Models go last: they are checked in full, while other objects can only be tried and put back."""
    for name, target, state in parts:
        with _blaming(path, name):
            require_fit(target, state)
    with ExitStack() as undo:
        for name, target, state in parts:
            if not is_model(target):
                undo.callback(target.load_state_dict, copy.deepcopy(target.state_dict()))
                with _blaming(path, name):
                    target.load_state_dict(state)
        for frontend in available():
            if frontend.name in random:
                undo.callback(frontend.set_random_state, frontend.random_state())
                with _blaming(path, "the random generators"):
                    frontend.set_random_state(random[frontend.name])
        for _, target, state in parts:
            if is_model(target):
                target.load_state_dict(state)
        undo.pop_all()


@contextmanager
def _blaming(path: PathLike, name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise ValueError(
            f"checkpoint {os.fspath(path)} does not fit {name}, so nothing was loaded: {error}"
        ) from None
