"""The elementwise kernel, for any formula, strides and broadcasting; and the casts and copies built on it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from amp.kernels import memory, settings
from amp.kernels.layout import ceil_div, dense_strides, memory_order
from amp.kernels.native.buffers import VECTOR, Access, choose
from amp.kernels.native.functions import KernelFunction, inline
from amp.kernels.native.host import LANES
from amp.kernels.native.kernel import Constants, Kernel, Launch, kernel
from amp.kernels.native.lanes import FLOATS, INT64, Lanes
from amp.kernels.native.language import (
    NOTHING,
    Buffer,
    Floats,
    Ints,
    at,
    at_least,
    full,
    get,
    ir_function,
    load,
    prefetch,
    put,
    shape,
    store,
    uniform,
)
from amp.kernels.pointwise.formulas import FORMULAS, parameters
from amp.support.dtypes import CASTABLE, FLOAT32, FLOAT64, LARGEST, DType, NDArray

# Elements in a task: enough to hide the hand-off, few enough to balance the threads.
TASK_SIZE = 1 << 14
_OPERANDS = 4
_AHEAD = 512  # elements: the hardware's prefetcher stops at each page
_BOOL = np.dtype(np.bool_)
_LOADABLE = CASTABLE | {_BOOL, np.dtype(np.uint8)}
_PADDING = [(NOTHING,) * (_OPERANDS - count) for count in range(_OPERANDS + 1)]
# The one axis of contiguous operands, by a bit for each of them that is a scalar.
_FLAT = [
    np.array([[1 << 62, 1, *(1 - (scalars >> i & 1) for i in range(_OPERANDS))]], np.int64)
    for scalars in range(1 << _OPERANDS)
]
_kernels: dict[str, Launch] = {}
_FORMULA_TYPE = ir.FunctionType(FLOATS, [FLOATS] * _OPERANDS)


@functools.partial(inline, always=True)
def _offsets(axes: Ints, row: int, column: int) -> tuple[int, int, int, int, int]:
    """Return a position's offset in the output and each operand.

    `axes` has rows of a length and 5 strides."""
    out = a = b = c = d = 0
    index = column
    for axis in range(shape(axes, 0)):
        entry = at(axes, 6 * axis)
        if axis:
            row, index = divmod(row, get(entry, 0))
        out += index * get(entry, 1)
        a += index * get(entry, 2)
        b += index * get(entry, 3)
        c += index * get(entry, 4)
        d += index * get(entry, 5)
    return out, a, b, c, d


@ir_function(VECTOR)
def _evaluate(formula: Any, x: Lanes, y: Lanes, z: Lanes, w: Lanes) -> Any:
    function = x.builder.inttoptr(formula, _FORMULA_TYPE.as_pointer())
    return x.builder.call(function, [each.value for each in (x, y, z, w)])


@ir_function(types.none)
def _write(out: Access, index: Any, value: Lanes, count: Any, step: Any, computes: Any) -> None:
    """Write a result, which a saturating device clamps if it was computed and not only moved."""
    where = out, index, value, count, step
    is_computed = out.builder.icmp_signed("!=", computes, INT64(0))
    choose(out.builder, is_computed, lambda: store(*where), lambda: put(*where))


def _apply_formula(
    task: int, scratch: Floats, axes: Ints, out: Buffer, a: Buffer, b: Buffer, c: Buffer, d: Buffer,
    size: int, span: int, formula: int, arity: int, computes: int,
) -> None:  # fmt: skip
    width, out_step = get(axes, 0), get(axes, 1)
    a_step = get(axes, 2)
    b_step = get(axes, 3)
    c_step = get(axes, 4)
    d_step = get(axes, 5)
    in_runs = out_step == 1 and 0 <= a_step | b_step | c_step | d_step <= 1
    position = task * span
    end = min(size, (task + 1) * span)
    while position < end:
        row, column = divmod(position, width)
        count = min(width - column, end - position)
        position += count
        out_at, a_at, b_at, c_at, d_at = _offsets(axes, row, column)
        x = y = z = w = full(0.0)
        start = 0
        while start < count:  # an operand that is constant along the row loads once
            if a_step or not start:
                x = load(a, a_at + start * a_step, count - start, a_step)
            if arity > 1 and (b_step or not start):
                y = load(b, b_at + start * b_step, count - start, b_step)
            if arity > 2 and (c_step or not start):
                z = load(c, c_at + start * c_step, count - start, c_step)
            if arity > 3 and (d_step or not start):
                w = load(d, d_at + start * d_step, count - start, d_step)
            value = _evaluate(formula, x, y, z, w)
            _write(out, out_at + start * out_step, value, count - start, out_step, computes)
            start += LANES
            while in_runs and start + LANES <= count:  # whole vectors, with nothing to check
                if a_step:
                    prefetch(a, a_at + start + _AHEAD)
                    x = load(a, a_at + start)
                if arity > 1 and b_step:
                    prefetch(b, b_at + start + _AHEAD)
                    y = load(b, b_at + start)
                if arity > 2 and c_step:
                    z = load(c, c_at + start)
                if arity > 3 and d_step:
                    w = load(d, d_at + start)
                _write(out, out_at + start, _evaluate(formula, x, y, z, w), LANES, 1, computes)
                start += LANES


# Numba types the loop once for all formulas, and LLVM inlines each into a copy of it.
_LOOP = KernelFunction(_apply_formula, always_inline=True)


def _emit_formula(name: str, caller: Any) -> list[Any]:
    """Emit a function for the named formula, and return the last three arguments of `_apply_formula`."""
    formula, computes = FORMULAS[name]
    arity = len(parameters(formula))
    function = ir.Function(caller.module, _FORMULA_TYPE, caller.module.get_unique_name("formula"))
    function.linkage = "internal"
    function.attributes.add("alwaysinline")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(formula(*(Lanes(builder, each) for each in function.args[:arity])).value)
    return [caller.ptrtoint(function, INT64), INT64(arity), INT64(int(computes))]


def _build(name: str) -> Launch:
    """Create the kernel of the named formula, and return its launch function."""
    constants = Constants(3, functools.partial(_emit_formula, name))
    return _kernels.setdefault(name, Kernel(_LOOP, name, streaming=True, constants=constants).launch)


Layout = tuple[tuple[int, ...], tuple[int, ...], int]  # shape, strides and item size


class _Walk(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    axes: NDArray
    size: int
    span: int
    tasks: int


def _span(size: int) -> int:
    """Return the elements in a task. Long runs suit the prefetcher, so tasks grow with the array."""
    return TASK_SIZE * (1 + size // (8 * TASK_SIZE)) if size < 1 << 23 else 1 << 20


@functools.lru_cache(maxsize=1024)  # NumPy makes an array for each shape
def broadcast_shape(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape that these broadcast to, or raise an error that names them."""
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(str(each) for each in shapes if each)
        raise ValueError(
            f"shapes {listed} do not broadcast; from the right, sizes must match or be 1"
        ) from None


@functools.lru_cache(maxsize=1024)
def _walk(itemsize: int, out_strides: tuple[int, ...] | None, *layouts: Layout) -> _Walk:
    """Plan a walk over the axes in the output's memory order, merged where every operand allows it."""
    full = broadcast_shape(*(layout[0] for layout in layouts))
    steps = [
        [0] * (len(full) - len(own))
        + [stride // size * (length > 1) for length, stride in zip(own, strides, strict=True)]
        for own, strides, size in layouts
    ]
    if out_strides is None:  # the layout of the first operand that is not broadcast, so NHWC stays NHWC
        whole = (
            own for own in steps if all(step or length == 1 for step, length in zip(own, full, strict=True))
        )
        out_strides = dense_strides(full, memory_order(next(whole, [0] * len(full))), itemsize)
    steps = [
        [stride // itemsize for stride in out_strides],
        *steps,
        *[[0] * len(full)] * (_OPERANDS - len(steps)),
    ]
    axes: list[list[int]] = []
    for axis in reversed(memory_order(out_strides)):
        strides = [own[axis] for own in steps]
        if axes and strides == [stride * axes[-1][0] for stride in axes[-1][1:]]:
            axes[-1][0] *= full[axis]
        elif full[axis] != 1:
            axes.append([full[axis], *strides])
    size = math.prod(full)
    span = _span(size)
    return _Walk(full, out_strides, np.array(axes or [[1] * 6], np.int64), size, span, ceil_div(size, span))


@functools.lru_cache(maxsize=256)
def constant(values: Any) -> NDArray:
    """Return a number, or nested tuples of them, in fp32. A replay needs the same array each time."""
    return np.array(values, FLOAT32)


def _loadable(operand: Any) -> NDArray:
    """Return the operand as an array of a dtype that kernels can load."""
    if type(operand) is np.ndarray and operand.dtype in _LOADABLE:
        return operand
    if type(operand) in (float, int) and abs(operand) <= LARGEST[FLOAT32]:
        return constant(operand) if operand else np.array(operand, FLOAT32)  # the cache has one zero only
    with np.errstate(over="ignore"):
        return np.asarray(operand, FLOAT32)


def elementwise(name: str, dtype: DType, *operands: Any, out: NDArray | None = None) -> NDArray:
    """Return the named formula of arrays and numbers, computed in fp32 and rounded once to `dtype`.

    `out` must have the broadcast shape, and may be an operand but no other view of one."""
    if dtype not in CASTABLE:
        return _in_numpy(name, dtype, operands, out)
    lengths: tuple[int, ...] = ()
    flat = out is None
    scalars = 0
    for position, each in enumerate(operands):
        if type(each) is not np.ndarray or each.dtype not in _LOADABLE:
            operands = (*operands[:position], each := _loadable(each), *operands[position + 1 :])
        if not each.ndim:
            scalars |= 1 << position
        elif flat:
            flat = each.flags.c_contiguous and lengths in ((), each.shape)
            lengths = each.shape
    if flat:  # the usual case, which needs no table of axes
        out = memory.empty(lengths, dtype)
        launch = _kernels.get(name) or _build(name)
        span = _span(size := out.size)
        launch(-(-size // span), 0, _FLAT[scalars], out, *operands, *_PADDING[len(operands)], size, span)
        return out
    layouts = [(each.shape, each.strides, each.itemsize) for each in operands]
    walk = _walk(dtype.itemsize, None if out is None else out.strides, *layouts)
    if out is None:
        out = memory.empty(walk.shape, dtype, walk.strides)
    elif out.shape != walk.shape:
        raise ValueError(f"a result of shape {walk.shape} does not fit an array of shape {out.shape}")
    launch = _kernels.get(name) or _build(name)
    launch(walk.tasks, 0, walk.axes, out, *operands, *_PADDING[len(operands)], walk.size, walk.span)
    return out


def prepare_elementwise(name: str, dtype: DType, *examples: Any) -> Callable[..., NDArray]:
    """Return `elementwise` as a function of numbers, and of arrays that are laid out like the examples."""
    layouts = [(each.shape, each.strides, each.itemsize) for each in map(_loadable, examples)]
    full, strides, axes, size, span, tasks = _walk(dtype.itemsize, None, *layouts)
    launch, rest = _kernels.get(name) or _build(name), (*_PADDING[len(examples)], size, span)
    numbers = [position for position, each in enumerate(examples) if not isinstance(each, np.ndarray)]

    def run(*given: Any) -> NDArray:
        operands = list(given)
        for position in numbers:
            operands[position] = _loadable(given[position])
        out = memory.empty(full, dtype, strides)
        launch(tasks, 0, axes, out, *operands, *rest)
        return out

    return run


def _in_numpy(name: str, dtype: DType, operands: tuple[Any, ...], out: NDArray | None) -> NDArray:
    """Evaluate the named formula in NumPy, for float64 and the integers."""
    arrays = [np.asarray(operand, dtype) for operand in operands]
    full = broadcast_shape(*(array.shape for array in arrays))
    if out is None:
        out = np.empty(full, dtype)
    with np.errstate(all="ignore"):
        out[...] = FORMULAS[name][0](*arrays)
    return out


def _odd_float32(x: NDArray) -> NDArray:
    """Round float64 to odd in fp32, so that rounding again to 16 bits gives what rounding once would."""
    with np.errstate(over="ignore", invalid="ignore"):
        near = x.astype(FLOAT32)
        inexact = np.isfinite(x) & (near != x)
        bits = near.view(np.uint32) - (inexact & (np.abs(near) > np.abs(x))).astype(np.uint32)
    return np.asarray(bits | inexact.astype(np.uint32)).view(FLOAT32)


def cast(x: NDArray, dtype: DType) -> NDArray:
    """Return `x` in `dtype`, rounded to nearest even, or `x` itself if it has that dtype.

    A saturating device clamps a narrowing."""
    if x.dtype == dtype:
        return x
    if dtype not in CASTABLE:
        return (cast(x, FLOAT32) if x.dtype in CASTABLE else x).astype(dtype)
    if dtype != FLOAT32 and x.dtype not in _LOADABLE:
        x = _odd_float32(x.astype(FLOAT64))
    return elementwise("copy" if dtype == FLOAT32 else "round", dtype, x)


def copy_into(out: NDArray, x: NDArray) -> NDArray:
    """Write `x`, broadcast, to `out`."""
    if out.dtype not in CASTABLE or x.dtype not in _LOADABLE:
        settings.note_host_work()
        out[...] = cast(x, out.dtype)
        return out
    return elementwise(
        "copy", out.dtype, x if x.shape == out.shape else np.broadcast_to(x, out.shape), out=out
    )


def copy(x: NDArray, dtype: DType | None = None) -> NDArray:
    """Return a new C-contiguous copy."""
    return copy_into(memory.empty(x.shape, dtype or x.dtype), x)


def contiguous(x: NDArray) -> NDArray:
    """Return `x` itself if it is in C order, or else such a copy."""
    return x if x.flags.c_contiguous else copy(x)


def reshape(x: NDArray, new_shape: tuple[int, ...]) -> NDArray:
    """Return a reshaped view where NumPy can make one, and otherwise a copy by the threaded kernel."""
    if x.flags.c_contiguous or x.dtype not in _LOADABLE:
        return x.reshape(new_shape)
    try:
        return x.reshape(new_shape, copy=False)
    except ValueError:
        return copy(x).reshape(new_shape)


@kernel
def _draw_mask(task: int, scratch: Floats, mask: Buffer, size: int, key: int, probability: float) -> None:
    for i in range(task * TASK_SIZE, min(size, (task + 1) * TASK_SIZE), LANES):
        put(mask, i, at_least(uniform(0.0, i, key), probability), size - i)


def keep_mask(mask_shape: tuple[int, ...], probability: float, key: int) -> NDArray:
    """Return a mask that is False with `probability`.

    A key always gives the same, so backward can redraw it."""
    mask = memory.empty(mask_shape, _BOOL)
    _draw_mask(ceil_div(mask.size, TASK_SIZE), 0, mask, mask.size, key, probability)
    return mask
