"""Kernels over many arrays in one launch: the finite check, unscaling, and the optimizer updates."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from amp.kernels.layout import is_dense
from amp.kernels.native.host import LANES
from amp.kernels.native.kernel import Launch, kernel
from amp.kernels.native.language import (
    NOTHING,
    Floats,
    Ints,
    as_floats,
    at,
    buffer_at,
    full,
    get,
    has_nan,
    holds_float32,
    lanewise,
    load,
    present,
    put,
    set_first,
)
from amp.kernels.pointwise.elementwise import copy, copy_into
from amp.kernels.pointwise.formulas import Formula
from amp.kernels.updates import stochastic
from amp.kernels.updates.formulas import ARRAYS, STEPS
from amp.support.dtypes import CASTABLE, FLOAT32, FLOAT64, NDArray

_CHUNK = 1 << 15
_size = operator.attrgetter("size")
# x * 0 is a zero unless x is inf or NaN. Collecting its bits takes one cycle, where a sum would take three.
_with_bits_of = lanewise(lambda seen, zero_or_nan: (seen.bits() | zero_or_nan.bits()).as_floats())


@functools.lru_cache(maxsize=64)
def _chunks(sizes: tuple[int, ...]) -> NDArray:
    """Return a row of (array, start, stop) for each task."""
    chunk = _CHUNK * (1 + sum(sizes) // (64 * _CHUNK))
    rows = [
        (i, start, min(size, start + chunk))
        for i, size in enumerate(sizes)
        for start in range(0, size, chunk)
    ]
    return np.array(rows, np.int64).reshape(-1, 3)


def _table(arrays: Sequence[NDArray]) -> NDArray:
    return np.fromiter(map(id, arrays), np.int64, len(arrays))


@contextmanager
def _staged(arrays: Sequence[NDArray], usable: Sequence[bool]) -> Iterator[list[NDArray]]:
    """Yield the arrays with a contiguous copy in place of each that is not usable, and write those back."""
    staged = [array if ready else copy(array) for array, ready in zip(arrays, usable, strict=True)]
    yield staged
    for array, stand_in in zip(arrays, staged, strict=True):
        if stand_in is not array and array.flags.writeable:
            copy_into(array, stand_in)


@kernel
def _check_and_scale(
    task: int, scratch: Floats, chunks: Ints, arrays: Ints, bad: Floats, write: int, factor: float
) -> None:
    x = buffer_at(arrays, get(chunks, 3 * task))
    stop = get(chunks, 3 * task + 2)
    start = get(chunks, 3 * task + 1)
    seen = full(0.0)
    if holds_float32(x):  # the usual gradient: whole vectors, with nothing to check
        while start + LANES <= stop:
            value = load(as_floats(x), start)
            if write:
                value *= factor
                put(as_floats(x), start, value)
            seen = _with_bits_of(seen, value * 0.0)
            start = start + LANES
    for i in range(start, stop, LANES):
        value = load(x, i, stop - i)
        if write:
            put(x, i, value * factor, stop - i)
            value = load(x, i, stop - i)  # rounding may be what overflows
        seen = _with_bits_of(seen, value * 0.0)
    if has_nan(seen):
        set_first(bad, 0, 1.0)


def _scan(arrays: Sequence[NDArray], factor: float | None) -> bool:
    """Multiply the dense arrays by `factor`, if there is one, and return whether all values are finite."""
    chunks = _chunks(tuple(map(_size, arrays)))
    bad = np.zeros(1, FLOAT32)
    _check_and_scale(len(chunks), 0, chunks, _table(arrays), bad, factor is not None, factor or 0.0)
    return not bad.item()


def all_finite(arrays: Sequence[NDArray]) -> bool:
    """Return whether no array holds an inf or a NaN, in one pass over them all."""
    fast = [array if is_dense(array) else copy(array) for array in arrays if array.dtype in CASTABLE]
    return _scan(fast, None) and all(
        np.isfinite(array).all() for array in arrays if array.dtype not in CASTABLE
    )


def scale_in_place(arrays: Sequence[NDArray], factor: float) -> bool:
    """Multiply in fp32, or in float64 where that is the dtype. Returns whether what was stored is finite."""
    fast = [array for array in arrays if array.dtype in CASTABLE]
    if all(map(is_dense, fast)):
        finite = _scan(fast, factor)
    else:
        with _staged(fast, [is_dense(array) for array in fast]) as staged:
            finite = _scan(staged, factor)
    for array in arrays if len(fast) < len(arrays) else ():
        if array.dtype not in CASTABLE:
            with np.errstate(all="ignore"):
                finite &= bool(np.isfinite(np.multiply(array, factor, out=array)).all())
    return finite


class ParameterUpdate(NamedTuple):
    """One parameter's share of an optimizer step."""

    weight: NDArray
    gradient: NDArray
    state: tuple[NDArray, ...]
    settings: tuple[float, ...]  # the step function's last arguments
    keys: tuple[int, ...] = ()  # of the random bits, if the weight and its moments are rounded at random


def _build(step: Formula, name: str) -> Launch:
    """Create the kernel that applies an optimizer's step and rounds to nearest."""
    # The compiler merges what the three traces have in common.
    new_weight, new_first, new_second = (lanewise(lambda *x, i=i: step(*x)[i]) for i in range(3))

    def body(task: int, scratch: Floats, chunks: Ints, arrays: Ints, settings: Floats) -> None:
        index, stop = get(chunks, 3 * task), get(chunks, 3 * task + 2)
        own = at(arrays, ARRAYS * index)
        weight = buffer_at(own, 0)
        gradient = buffer_at(own, 1)
        first, second = buffer_at(own, 2), buffer_at(own, 3)
        given = stochastic.settings_of(settings, index)
        for i in range(get(chunks, 3 * task + 1), stop, LANES):
            n = stop - i
            w, g = load(weight, i, n), load(gradient, i, n)
            m = load(first, i, n) if present(first) else full(0.0)
            v = load(second, i, n) if present(second) else full(0.0)
            w, m, v = (
                new_weight(w, g, m, v, *given),
                new_first(w, g, m, v, *given),
                new_second(w, g, m, v, *given),
            )
            put(weight, i, w, n)
            if present(first):
                put(first, i, m, n)
            if present(second):
                put(second, i, v, n)

    return kernel(body, name)


_LAUNCHES = {name: _build(step, name) for name, step in STEPS.items()}
_STOCHASTIC_LAUNCHES = {name: stochastic.build(step, name) for name, step in STEPS.items()}


def _launch(launch: Launch, updates: Sequence[ParameterUpdate], *more: NDArray) -> None:
    arrays = [
        array
        for weight, gradient, state, *_ in updates
        for array in (weight, gradient, *state, NOTHING, NOTHING)[:ARRAYS]
    ]
    chunks = _chunks(tuple([update.weight.size for update in updates]))
    settings = np.array([update.settings for update in updates], FLOAT32)
    with _staged(arrays, [array.flags.c_contiguous for array in arrays]) as staged:
        launch(len(chunks), 0, chunks, _table(staged), settings, *more)


def apply_updates(optimizer: str, updates: Sequence[ParameterUpdate]) -> None:
    """Take one step of `"adam"` or `"sgd"` for all parameters, in place."""
    if nearest := [update for update in updates if update.weight.dtype != FLOAT64 and not update.keys]:
        _launch(_LAUNCHES[optimizer], nearest)
    if random := [update for update in updates if update.keys]:
        _launch(
            _STOCHASTIC_LAUNCHES[optimizer], random, np.array([update.keys for update in random], np.int64)
        )
    for weight, gradient, state, settings, _ in updates:
        if weight.dtype == FLOAT64:
            results = STEPS[optimizer](weight, gradient, *(*state, 0.0, 0.0)[:2], *settings)
            for target, result in zip((weight, *state), results, strict=False):
                target[...] = result
