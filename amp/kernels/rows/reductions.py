"""Sums and extremes over any axes, accumulated in fp32."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import numpy as np

from amp.kernels import memory
from amp.kernels.layout import ceil_div, is_dense, memory_order
from amp.kernels.native.host import LANES
from amp.kernels.native.kernel import Launch, streaming_kernel
from amp.kernels.native.language import (
    Buffer,
    Floats,
    at,
    full,
    grid_of,
    head,
    lanewise,
    load,
    put,
    rounded,
    shape,
    store,
)
from amp.kernels.pointwise.elementwise import TASK_SIZE, contiguous, elementwise
from amp.kernels.pointwise.formulas import Formula
from amp.support.dtypes import CASTABLE, FLOAT32, FLOAT64, DType, NDArray

# Longer axes are reduced in pieces and then again, which also keeps the rounding error near log n.
_LONGEST_RUN = 1 << 12
_MOST_ROWS = 128
_MOST_COLUMNS = 1024
_NARROW = 128
_MOST_SUMMED_ROWS = 4096
_LARGEST_COPY = 1 << 20  # elements of a strided view that are gathered at a time
# Each kind: what it does to a value, how it combines two, its neutral value, and the kind that finishes it.
_KINDS: dict[str, tuple[Formula, Formula, float, str]] = {
    "sum": (lambda x: x, lambda a, b: a + b, 0.0, "sum"),
    "sum_of_squares": (lambda x: x * x, lambda a, b: a + b, 0.0, "sum"),
    "max": (lambda x: x, np.maximum, -math.inf, "max"),
    "min": (lambda x: x, np.minimum, math.inf, "min"),
    "peak": (abs, np.maximum, 0.0, "peak"),
}


def _build(kind: str) -> Launch:
    prepare, combine, neutral, _ = _KINDS[kind]
    include = lanewise(lambda total, x: combine(total, prepare(x)))
    finish = lanewise(lambda total: total.fold(combine))

    def body(task: int, scratch: Floats, x: Buffer, out: Floats, piece: int, units: int) -> None:
        """Reduce `units` pieces of `x`, which is (outer, length, inner), to (outer, pieces, inner)."""
        length = shape(x, 1)
        inner = shape(x, 2)
        pieces = shape(out, 1)
        strips = -(-inner // _MOST_COLUMNS)
        for unit in range(task * units, min((task + 1) * units, shape(x, 0) * pieces * strips)):
            slot, strip = divmod(unit, strips)
            outer, part = divmod(slot, pieces)
            count = min(piece, length - part * piece)
            left = strip * _MOST_COLUMNS
            source = at(x, (outer * length + part * piece) * inner + left)
            if inner == 1:
                total = full(neutral)
                for i in range(0, count, LANES):
                    total = include(total, head(load(source, i, count - i), count - i, neutral))
                put(out, slot, finish(total), 1)
                continue
            width = min(_MOST_COLUMNS, inner - left)
            for j in range(0, width, LANES):
                put(scratch, j, neutral)
            for i in range(count):
                for j in range(0, width, LANES):
                    put(scratch, j, include(load(scratch, j), load(source, i * inner + j, width - j)))
            for j in range(0, width, LANES):
                put(out, slot * inner + left + j, load(scratch, j), width - j)

    return streaming_kernel(body, f"reduce_{kind}")


_KERNELS = {kind: _build(kind) for kind in _KINDS}


def _reduce_middle(kind: str, x: NDArray) -> NDArray:
    """Reduce the middle axis of a contiguous (outer, length, inner) array."""
    outer, length, inner = x.shape
    piece = _LONGEST_RUN if inner == 1 else _MOST_ROWS
    out = memory.empty((outer, max(1, ceil_div(length, piece)), inner), FLOAT32)
    units = ceil_div(TASK_SIZE, max(1, min(piece, length) * min(inner, _MOST_COLUMNS)))
    tasks = ceil_div(outer * out.shape[1] * ceil_div(inner, _MOST_COLUMNS), units)
    _KERNELS[kind](tasks, _MOST_COLUMNS, x, out, piece, units)
    return out if out.shape[1] == 1 else _reduce_middle(_KINDS[kind][3], out)


@functools.lru_cache(maxsize=256)
def _plan(lengths: tuple[int, ...], strides: tuple[int, ...], axes: tuple[int, ...]) -> tuple[Any, ...]:
    """Plan a reduction as passes of `_reduce_middle`.

    Returns the axes in memory order; a pass as (outer, length, inner) for each run of neighbouring reduced
    axes; the shape that is left; and the order that restores the axes."""
    order = memory_order(strides)
    left = [lengths[axis] for axis in order]
    passes = []
    start = 0
    for reduced, run in itertools.groupby(order, axes.__contains__):
        stop = start + len(list(run))
        if reduced:
            passes.append((math.prod(left[:start]), math.prod(left[start:stop]), math.prod(left[stop:])))
            left[start:stop] = [1] * (stop - start)
        start = stop
    return order, passes or [(1, 1, math.prod(left))], left, [order.index(axis) for axis in range(len(order))]


def _reduce_broadcast(kind: str, x: NDArray, axes: tuple[int, ...], repeated: list[int]) -> NDArray:
    """Reduce a broadcast array, reading its values once however often the `repeated` axes show them."""
    first = x[tuple(slice(1 if axis in repeated else None) for axis in range(x.ndim))]
    result = reduce(kind, first, axes)
    copies = math.prod(x.shape[axis] for axis in repeated if axis in axes) if _KINDS[kind][3] == "sum" else 1
    kept = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
    return elementwise("mul", result.dtype, np.broadcast_to(result, kept), float(copies))


def _reduce_by_halves(kind: str, x: NDArray, axes: tuple[int, ...]) -> NDArray:
    """Reduce each half by itself. Kernels need a dense copy, and a sliding-window view can be very large."""
    axis = next(axis for axis in memory_order(x.strides) if x.shape[axis] > 1)
    halves = np.concatenate([reduce(kind, half, axes) for half in np.array_split(x, 2, axis)], axis)
    return reduce(_KINDS[kind][3], halves, (axis,)) if axis in axes else halves


def reduce(kind: str, x: NDArray, axes: tuple[int, ...]) -> NDArray:
    """Reduce over distinct non-negative `axes`, which are kept with length 1, in fp32 or float64."""
    if not x.flags.c_contiguous:
        if repeated := [axis for axis in range(x.ndim) if x.strides[axis] == 0 and x.shape[axis] > 1]:
            return _reduce_broadcast(kind, x, axes, repeated)
        if x.size > _LARGEST_COPY and not is_dense(x):
            return _reduce_by_halves(kind, x, axes)
    if x.dtype not in CASTABLE:
        prepare, _, neutral, last = _KINDS[kind]
        ufunc: Any = {"sum": np.add, "min": np.minimum}.get(last, np.maximum)
        with np.errstate(all="ignore"):
            return np.asarray(
                ufunc.reduce(prepare(x.astype(FLOAT64, copy=False)), axes, keepdims=True, initial=neutral)
            )
    order, passes, kept, back = _plan(x.shape, x.strides, axes)
    x = contiguous(x.transpose(order))
    for folded in passes:
        x = _reduce_middle(kind, x.reshape(folded))
        kind = _KINDS[kind][3]
    return x.reshape(kept).transpose(back)


def reduce_all(kind: str, x: NDArray) -> NDArray:
    """Reduce over every axis, to an array of no axes."""
    return reduce(kind, x, tuple(range(x.ndim))).reshape(())


def peak(x: NDArray) -> NDArray:
    """Return the largest magnitude, which is NaN if any value is."""
    return reduce_all("peak", x)


@streaming_kernel
def _column_sums(task: int, scratch: Floats, x: Buffer, out: Buffer, grid: int) -> None:
    rows, columns = shape(x, 0), shape(x, 1)
    for j in range(task * _NARROW, min(columns, (task + 1) * _NARROW), LANES):
        put(scratch, j % _NARROW, 0.0)
    for top in range(0, rows, 16):
        for j in range(task * _NARROW, min(columns, (task + 1) * _NARROW), LANES):
            total = full(0.0)
            for row in range(top, min(rows, top + 16)):
                total += load(x, row * columns + j, columns - j)
            put(scratch, j % _NARROW, load(scratch, j % _NARROW) + total)
    for j in range(task * _NARROW, min(columns, (task + 1) * _NARROW), LANES):
        store(out, j, rounded(out, load(scratch, j % _NARROW), grid, 0.0), columns - j)


def bias_gradient(x: NDArray, dtype: DType, stored: DType) -> NDArray:
    """Sum over all axes but the last, and round to `dtype`. Usual shapes take one launch to `stored`."""
    if x.ndim != 2 or len(x) > _MOST_SUMMED_ROWS or x.dtype not in CASTABLE or not x.flags.c_contiguous:
        return sum_to(x, x.shape[-1:], dtype)
    out = memory.empty(x.shape[1:], stored)
    _column_sums(ceil_div(len(out), _NARROW), _NARROW, x, out, grid_of(stored, dtype))
    return out


def sum_to(x: NDArray, target: tuple[int, ...], dtype: DType) -> NDArray:
    """Undo a broadcast from the shape `target`, rounding once to `dtype`."""
    extra = x.ndim - len(target)
    axes = tuple(axis for axis in range(x.ndim) if axis < extra or target[axis - extra] != x.shape[axis])
    return elementwise("round", dtype, (reduce("sum", x, axes) if axes else x).reshape(target))
