"""What a kernel's source may use beyond plain Python: vectors, buffers and functions of them."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, type_callable

from amp.kernels.native import formats, vector_math
from amp.kernels.native.buffers import (
    ANY_BUFFER,
    FLOAT_BUFFER,
    INT_BUFFER,
    VECTOR,
    Access,
    BufferType,
    choose,
    first_lanes,
    lane_numbers,
)
from amp.kernels.native.host import LANES
from amp.kernels.native.lanes import (
    FLOAT,
    FLOATS,
    INT8,
    INT32,
    INT64,
    Lanes,
    emit_prefetch,
    splat,
)
from amp.support.dtypes import BFLOAT16, FLOAT16, DType

Vector: TypeAlias = Any  # LANES floats
Buffer: TypeAlias = Any  # an array of fp32, fp16, bf16 or bytes
Floats: TypeAlias = Any  # an array of fp32
Ints: TypeAlias = Any  # an array of int64
# As a kernel's last parameter: the task of this launch that last used this scratch, or -1.
Previous: TypeAlias = int

# Stands in for an optional buffer; see `present`.
NOTHING = np.zeros(0, np.int8)
# How `rounded` treats a value: as it is, on fp16's grid, or else without that many mantissa bits.
EXACT = 0
HALF_GRID = 1
BFLOAT_GRID = 16
_DTYPE_GRIDS = {FLOAT16: HALF_GRID, BFLOAT16: BFLOAT_GRID}


def grid_of(stored: DType, dtype: DType) -> int:
    """Return the grid that rounds values stored in one dtype to values of `dtype`."""
    return EXACT if stored == dtype else _DTYPE_GRIDS.get(dtype, EXACT)


def _operand(context: Any, builder: Any, kind: Any, value: Any, as_lanes: bool) -> Any:
    """Wrap an LLVM argument as an `Access`, as `Lanes` or as an int64, for the function that emits IR."""
    if isinstance(kind, BufferType):
        return Access(context, builder, kind, value)
    if kind == VECTOR:
        return Lanes(builder, value)
    if as_lanes:
        return Lanes(builder, splat(builder, context.cast(builder, value, kind, types.float32)))
    return context.cast(builder, value, kind, types.int64)


def define_call(name: Any, result: Callable[[Any], Any], lower: Callable[..., Any]) -> None:
    """Teach Numba the function `name`: its `result` type from its arguments', and how to `lower` it."""

    class Template(AbstractTemplate):  # type: ignore[misc]
        key = name

        def generic(self, kinds: Any, options: Any) -> Any:
            return result(kinds)(*map(types.unliteral, kinds))

    infer_global(name, types.Function(Template))
    lower_builtin(name, types.VarArg(types.Any))(lower)


def _define(name: Any, result: Any, emit: Callable[..., Any], as_lanes: Callable[[int], bool]) -> None:
    """Make calls of `name` in a kernel run `emit`. Unlike `@overload`, this compiles no function."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = enumerate(zip(signature.args, values, strict=True))
        emitted = emit(*[_operand(context, builder, kind, value, as_lanes(i)) for i, (kind, value) in pairs])
        return context.get_dummy_value() if emitted is None else getattr(emitted, "value", emitted)

    define_call(name, lambda kinds: result(kinds[0]) if inspect.isfunction(result) else result, lower)


def ir_function(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make a function that emits IR callable from kernels, with `result` as its Numba type.

    Parameters annotated `Lanes` take numbers too; other numbers arrive as int64."""

    def decorate(emit: Callable[..., Any]) -> Any:
        annotations = [each.annotation for each in inspect.signature(emit).parameters.values()]
        _define(emit, result, emit, lambda position: annotations[position] == "Lanes")
        return emit

    return decorate


def lanewise(formula: Callable[..., Any]) -> Any:
    """Make a formula of vectors and numbers, in NumPy's operators and functions, callable from kernels."""

    def name(*operands: Any) -> None: ...

    _define(name, VECTOR, formula, lambda position: True)
    return name


def _define_operator(symbol: Any, in_place: Any) -> None:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(signature.args, values, strict=True)
        return symbol(*[_operand(context, builder, kind, value, True) for kind, value in pairs]).value

    for each in (symbol, in_place):
        type_callable(each)(lambda context: lambda left, right: VECTOR if VECTOR in (left, right) else None)
        for kinds in ((VECTOR, VECTOR), (VECTOR, types.Number), (types.Number, VECTOR)):
            lower_builtin(each, *kinds)(lower)


for _name in ("add", "sub", "mul", "truediv"):
    _define_operator(getattr(operator, _name), getattr(operator, f"i{_name}"))


@ir_function(types.int64)
def shape(buffer: Access, axis: Any) -> Any:
    return buffer.shape(axis)


@ir_function(types.int64)
def stride(buffer: Access, axis: Any) -> Any:
    return buffer.stride(axis)


@ir_function(types.boolean)
def present(buffer: Access) -> Any:
    """Return whether an optional buffer was given, and is not `NOTHING`."""
    return buffer.builder.icmp_signed("!=", buffer.fields.format, INT64(ord(NOTHING.dtype.char)))


@ir_function(ANY_BUFFER)
def in_pairs(buffer: Access, other: Access) -> Any:
    """Return the buffer, marked so that packing pairs its values with `other`'s, if that is `present`."""
    return buffer.paired_with(other, present(other))


@ir_function(types.boolean)
def has_partner(buffer: Access) -> Any:
    return buffer.has_partner()


@ir_function(ANY_BUFFER)
def partner(buffer: Access) -> Any:
    return buffer.partner()


@ir_function(types.boolean)
def holds_float32(buffer: Access) -> Any:
    return buffer.holds(formats.FLOAT32)


@ir_function(types.boolean)
def holds_floats(buffer: Access) -> Any:
    """Return whether the buffer holds floats of any width, and not bytes."""
    return buffer.builder.icmp_signed("!=", buffer.shift, INT64(0))


@ir_function(types.boolean)
def saturates(buffer: Access) -> Any:
    return buffer.builder.icmp_signed("!=", buffer.fields.status, INT64(0))


@ir_function(FLOAT_BUFFER)
def as_floats(buffer: Access) -> Any:
    """Return a buffer that `holds_float32` as `Floats`."""
    return buffer


@ir_function(ANY_BUFFER)
def as_buffer(floats: Access) -> Any:
    return floats


@ir_function(lambda buffer: buffer)
def at(buffer: Access, index: Any) -> Any:
    """Return the same buffer, starting at `index`."""
    buffer.fields.address = buffer.builder.add(buffer.fields.address, buffer.to_bytes(index))
    return buffer


@ir_function(lambda buffer: types.int64 if buffer == INT_BUFFER else types.float32)
def get(buffer: Access, index: Any) -> Any:
    """Return one element of `Ints` or `Floats`."""
    buffer.check(index)
    return buffer.builder.load(buffer.pointer(index, INT64 if buffer.kind == INT_BUFFER else FLOAT))


@ir_function(types.none)
def set_first(buffer: Access, index: Any, x: Lanes) -> None:
    """Write the first lane to one element of `Floats`."""
    buffer.check(index)
    buffer.builder.store(buffer.builder.extract_element(x.value, INT32(0)), buffer.pointer(index, FLOAT))


@ir_function(ANY_BUFFER)
def buffer_at(table: Access, index: Any) -> Any:
    """Return the array whose `id` stands in the table."""
    return Access.of_array(table.context, table.builder, ANY_BUFFER, get(table, index), INT64(0))


@ir_function(VECTOR)
def load(buffer: Access, index: Any, count: Any = None, step: Any = None) -> Lanes:
    """Return up to `count` elements, `step` apart, widened to fp32. The other lanes are zero."""
    return buffer.load(index, count, step or INT64(1))


@ir_function(types.none)
def put(buffer: Access, index: Any, x: Lanes, count: Any = None, step: Any = None) -> None:
    """Round and write up to `count` lanes, with IEEE overflow on every device."""
    buffer.store(index, x, count, step or INT64(1))


@ir_function(types.none)
def store(buffer: Access, index: Any, x: Lanes, count: Any, step: Any = None) -> None:
    """Write the result of an op as `put` does, except that a saturating device clamps and flags it."""
    is_half, is_bfloat = buffer.holds(formats.FLOAT16), buffer.holds(formats.BFLOAT16)
    put(buffer, index, buffer.saturated(x, count, is_half, is_bfloat), count, step)


@ir_function(VECTOR)
def rounded(buffer: Access, x: Lanes, grid: Any, peak: Lanes) -> Lanes:
    """Round `x`, still in fp32, to a coarser grid, and then to int16 steps of `peak` unless that is zero."""
    builder = buffer.builder
    is_half, is_bfloat = (builder.icmp_signed("==", grid, INT64(each)) for each in (HALF_GRID, BFLOAT_GRID))

    def on_grid() -> Any:
        clamped = buffer.saturated(x, INT64(1 << 30), is_half, is_bfloat)
        return choose(
            builder,
            is_half,
            lambda: formats.FLOAT16.widen(builder, formats.FLOAT16.narrow(clamped)).value,
            lambda: formats.keep_mantissa(clamped, x.wrap(splat(builder, builder.trunc(grid, INT32)))).value,
        )

    coarse = x.wrap(choose(builder, builder.icmp_signed("==", grid, INT64(EXACT)), lambda: x.value, on_grid))
    unquantised = builder.fcmp_ordered("==", builder.extract_element(peak.value, INT32(0)), FLOAT(0))
    return x.wrap(
        choose(builder, unquantised, lambda: coarse.value, lambda: formats.quantise(coarse, peak).value)
    )


def _emit_prefetch(buffer: Access, index: Any, locality: int) -> None:
    builder = buffer.builder
    address = builder.inttoptr(builder.add(buffer.fields.address, buffer.to_bytes(index)), INT8.as_pointer())
    emit_prefetch(builder, address, locality)


@ir_function(types.none)
def prefetch(buffer: Access, index: Any) -> None:
    """Ask for the cache line of an element, which may lie outside the array."""
    _emit_prefetch(buffer, index, 3)


@ir_function(types.none)
def prefetch_far(buffer: Access, index: Any) -> None:
    """Ask for a cache line that is not wanted soon, and so not in the first-level cache."""
    _emit_prefetch(buffer, index, 1)


@ir_function(types.int64)
def elements_per_line(buffer: Access) -> Any:
    return buffer.builder.lshr(INT64(64), buffer.shift)


@ir_function(VECTOR)
def head(x: Lanes, count: Any, fill: Lanes) -> Lanes:
    """Return the first `count` lanes of `x`, and `fill` in the others."""
    return first_lanes(x, count, fill)


@ir_function(VECTOR)
def uniform(like: Lanes, index: Any, key: Any) -> Lanes:
    """Return numbers in [0, 1) that depend only on the 64-bit key and each lane's position from `index`."""
    builder = like.builder

    def word(value: Any, shift: int) -> Lanes:
        return like.wrap(splat(builder, builder.trunc(builder.lshr(value, INT64(shift)), INT32)))

    bits = vector_math.scramble((lane_numbers(builder) + word(index, 0)) ^ word(key, 0))
    return (vector_math.scramble(bits + word(key, 32) + word(index, 32)) >> 8).to_floats() * 2.0**-24


at_least = lanewise(lambda x, threshold: np.where(x >= threshold, 1.0, 0.0))


@ir_function(VECTOR)
def load_bits(bits: Access, index: Any) -> Lanes:
    """Return the bits of a byte array from the `index`-th on, as 0 or 1. It reads four bytes."""
    builder = bits.builder
    byte = bits.builder.lshr(index, INT64(3))
    bits.check(byte, builder.add(byte, INT64(3)))
    word = builder.load(bits.pointer(byte, INT8, INT32), align=1)
    word = builder.lshr(word, builder.trunc(builder.and_(index, INT64(7)), INT32))
    return ((Lanes(builder, splat(builder, word)) >> lane_numbers(builder)) & 1).to_floats()


@ir_function(VECTOR)
def gather(buffer: Access, index: Any, step: Any) -> Lanes:
    """Return a vector of `Floats` that lie `step` apart. Single loads beat the gather instruction on AMD."""
    builder = buffer.builder
    vector = ir.Constant(FLOATS, None)
    for lane in range(LANES):
        value = get(buffer, builder.add(index, builder.mul(step, INT64(lane))))
        vector = builder.insert_element(vector, value, INT32(lane))
    return Lanes(builder, vector)


@ir_function(types.boolean)
def has_nan(x: Lanes) -> Any:
    return (x != x).any()


full = lanewise(lambda x: x)
pair = lanewise(formats.pair)
total = lanewise(lambda x: x.fold(operator.add))
largest = lanewise(lambda x: x.fold(np.maximum))
sqrt = lanewise(np.sqrt)
log = lanewise(np.log)
exp_nonpositive = lanewise(vector_math.exp_nonpositive)
larger = lanewise(lambda a, b: np.where(a > b, a, b))  # one instruction, where a NaN shows up some other way
