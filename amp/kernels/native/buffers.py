"""How a kernel sees an array: Numba types for a buffer and a vector, and the IR behind a load and a store.

A `Buffer` carries its format at run time, so that one compiled kernel serves every mix of dtypes. The
branch on it is always predicted, and costs less than the seconds that each specialisation would compile for.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from amp.kernels.native import formats
from amp.kernels.native.host import IS_X86, LANES
from amp.kernels.native.lanes import FLOAT, FLOATS, INT8, INT32, INT64, Lanes, splat
from amp.kernels.native.tile import TILE

# Offsets in NumPy's array and dtype structs, which its C API exposes through macros and so cannot move.
# Reading them here saves a microsecond of Python per array and launch.
DATA, _NDIM, _SHAPE, _STRIDES, _DTYPE = (object.__basicsize__ + 8 * word for word in (0, 1, 2, 3, 5))
_DTYPE_CHAR = object.__basicsize__ + 9
_FIELDS = ("address", "format", "shift", "header", "status", "partner", "first", "end")
_NO_PARTNER = INT64(-(1 << 63))
_LOG_SIZES = {formats.FLOAT16.code: 1, formats.BFLOAT16.code: 1, formats.FLOAT32.code: 2}
_STORED = (formats.FLOAT16, formats.FLOAT32, formats.BFLOAT16, formats.BYTE)


class VectorType(types.Type):  # type: ignore[misc]
    pass


class BufferType(types.Type):  # type: ignore[misc]
    pass


VECTOR = VectorType("Vector")
ANY_BUFFER = BufferType("Buffer")
FLOAT_BUFFER = BufferType("Floats")
INT_BUFFER = BufferType("Ints")

register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))
register_model(BufferType)(
    lambda manager, kind: models.StructModel(manager, kind, [(name, types.int64) for name in _FIELDS])
)


def read(builder: Any, address: Any, offset: Any, kind: Any = INT64) -> Any:
    offset = INT64(offset) if isinstance(offset, int) else offset
    return builder.load(builder.inttoptr(builder.add(address, offset), kind.as_pointer()))


def choose(builder: Any, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """Emit an if-else, and return the value of whichever branch is taken."""
    arms = []
    with builder.if_else(condition) as branches:
        for branch, emit in zip(branches, (then, otherwise), strict=True):
            with branch:
                arms.append((emit(), builder.block))
    if arms[0][0] is None:
        return None
    merged = builder.phi(arms[0][0].type)
    for value, block in arms:
        merged.add_incoming(value, block)
    return merged


def _strided_copy(module: Any) -> Any:
    """Return `copy(target, step, source, step, count, log2 size)`.

    It serves ragged ends, so is not inlined."""
    function = cgutils.get_or_insert_function(module, ir.FunctionType(ir.VoidType(), [INT64] * 6), "amp_copy")
    if function.is_declaration:
        function.linkage = "internal"
        if IS_X86:  # the loop around the call then keeps its registers
            function.calling_convention = "preserve_allcc"
        for attribute in ("noinline", "nounwind", "optsize"):
            function.attributes.add(attribute)
        builder = ir.IRBuilder(function.append_basic_block())
        target, target_step, source, source_step, count, shift = function.args
        for log_size in range(3):
            kind = ir.IntType(8 << log_size)
            with (
                builder.if_then(builder.icmp_signed("==", shift, INT64(log_size))),
                cgutils.for_range(builder, count) as loop,
            ):
                value = read(builder, source, builder.mul(loop.index, source_step), kind)
                slot = builder.add(target, builder.mul(loop.index, target_step))
                builder.store(value, builder.inttoptr(slot, kind.as_pointer()))
        builder.ret_void()
    return function


class _Fields:
    """The fields of a buffer as values. Numba's proxy keeps them in memory, which takes far more IR."""

    def __init__(self, builder: Any, whole: Any) -> None:
        vars(self).update(builder=builder, whole=whole)

    def __getattr__(self, name: str) -> Any:
        return self.builder.extract_value(self.whole, _FIELDS.index(name))

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)["whole"] = self.builder.insert_value(self.whole, value, _FIELDS.index(name))


class Access:
    """Emits the reads and writes of one buffer. Indices and strides count elements."""

    stored: formats.Float32 | None = None  # the format, where `known_as` has made it a constant

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any = None) -> None:
        self.context = context
        self.builder = builder
        self.kind = kind
        self.fields = _Fields(builder, value or ir.Constant(context.get_value_type(kind), None))

    @classmethod
    def of_array(cls, context: Any, builder: Any, kind: Any, header: Any, status: Any) -> Access:
        """Return the buffer of the NumPy array whose `id` is `header`."""
        self = cls(context, builder, kind)
        fields = self.fields
        fields.header, fields.status, fields.address = header, status, read(builder, header, DATA)
        fields.format = builder.zext(read(builder, read(builder, header, _DTYPE), _DTYPE_CHAR, INT8), INT64)
        shift = INT64(0)
        for code, log_size in _LOG_SIZES.items():
            shift = builder.select(
                builder.icmp_signed("==", fields.format, INT64(code)), INT64(log_size), shift
            )
        fields.shift, fields.partner = shift, _NO_PARTNER
        if numba.config.BOUNDSCHECK:
            self._find_bounds()
        return self

    def known_as(self, code: int, *, saturates: bool = True) -> Access:
        """Return the same buffer with its format as a constant, so that LLVM drops the branches on it."""
        known = Access(self.context, self.builder, self.kind, self.value)
        known.fields.format, known.fields.shift = INT64(code), INT64(_LOG_SIZES.get(code, 0))
        known.stored = next((each for each in _STORED if each.code == code), None)
        if not saturates:
            known.fields.status = INT64(0)
        return known

    def paired_with(self, other: Access, is_there: Any) -> Access:
        """Record the distance to `other`, which has the same format and strides, and return this buffer."""
        builder = self.builder
        own = self.fields
        theirs = other.fields
        own.partner = builder.select(is_there, builder.sub(theirs.address, own.address), _NO_PARTNER)
        for bound, beyond in (("first", "<"), ("end", ">")) if numba.config.BOUNDSCHECK else ():
            near, far = getattr(own, bound), getattr(theirs, bound)
            widens = builder.and_(is_there, builder.icmp_unsigned(beyond, far, near))
            setattr(own, bound, builder.select(widens, far, near))
        return self

    def has_partner(self) -> Any:
        if TILE.pairs is None:
            return cgutils.false_bit
        return self.builder.icmp_signed("!=", self.fields.partner, _NO_PARTNER)

    def partner(self) -> Access:
        other = Access(self.context, self.builder, self.kind, self.value)
        other.stored = self.stored
        other.fields.address = self.builder.add(self.fields.address, self.fields.partner)
        return other

    def _find_bounds(self) -> None:
        builder, fields = self.builder, self.fields
        first = cgutils.alloca_once_value(builder, fields.address)
        end = cgutils.alloca_once_value(builder, builder.add(fields.address, self.to_bytes(INT64(1))))
        with cgutils.for_range(builder, self.ndim()) as axis:
            reach = self.to_bytes(
                builder.mul(builder.sub(self.shape(axis.index), INT64(1)), self.stride(axis.index))
            )
            backwards = builder.icmp_signed("<", reach, INT64(0))
            builder.store(builder.add(builder.load(first), builder.select(backwards, reach, INT64(0))), first)
            builder.store(builder.add(builder.load(end), builder.select(backwards, INT64(0), reach)), end)
        fields.first, fields.end = builder.load(first), builder.load(end)

    @property
    def value(self) -> Any:
        return self.fields.whole

    @property
    def shift(self) -> Any:
        return self.fields.shift if self.kind == ANY_BUFFER else INT64(2 if self.kind == FLOAT_BUFFER else 3)

    def to_bytes(self, count: Any) -> Any:
        return self.builder.shl(count, self.shift)

    def holds(self, stored: formats.Float32) -> Any:
        return self.builder.icmp_signed("==", self.fields.format, INT64(stored.code))

    def ndim(self) -> Any:
        return self.builder.sext(read(self.builder, self.fields.header, _NDIM, INT32), INT64)

    def _per_axis(self, table: int, axis: Any) -> Any:
        return read(
            self.builder, read(self.builder, self.fields.header, table), self.builder.mul(axis, INT64(8))
        )

    def shape(self, axis: Any) -> Any:
        return self._per_axis(_SHAPE, axis)

    def stride(self, axis: Any) -> Any:
        return self.builder.ashr(self._per_axis(_STRIDES, axis), self.shift)

    def check(self, *indices: Any) -> None:
        """Under NUMBA_BOUNDSCHECK, raise unless the elements lie inside the array."""
        builder = self.builder
        for index in indices if numba.config.BOUNDSCHECK else ():
            address = builder.add(self.fields.address, self.to_bytes(index))
            below = builder.icmp_unsigned("<", address, self.fields.first)
            with builder.if_then(builder.or_(below, builder.icmp_unsigned(">=", address, self.fields.end))):
                self.context.call_conv.return_user_exc(builder, IndexError, ("out of bounds",))

    def pointer(self, index: Any, element: Any, kind: Any = None) -> Any:
        slot = self.builder.gep(self.builder.inttoptr(self.fields.address, element.as_pointer()), [index])
        return slot if kind is None else self.builder.bitcast(slot, kind.as_pointer())

    def _by_format(self, emit: Callable[[formats.Float32], Any], start: int = 0) -> Any:
        """Emit a branch for each format that the buffer may hold, and return the value of the one taken."""
        if self.kind == FLOAT_BUFFER:
            return emit(formats.FLOAT32)
        if self.stored is not None:  # LLVM would drop the other branches, but takes its time over them
            return emit(self.stored)
        stored = _STORED[start]
        if start == len(_STORED) - 1:
            return emit(stored)
        return choose(
            self.builder, self.holds(stored), lambda: emit(stored), lambda: self._by_format(emit, start + 1)
        )

    @contextmanager
    def _located(self, index: Any, count: Any, stride: Any, *, writing: bool) -> Iterator[Any]:
        """Yield the address of a whole vector: the array's own, or a stack copy if ragged or strided."""
        builder = self.builder
        address = builder.add(self.fields.address, self.to_bytes(index))
        if count is None:
            self.check(index, builder.add(index, INT64(LANES - 1)))
            yield address
            return
        short = builder.icmp_signed("<", count, INT64(LANES))
        count = builder.select(short, count, INT64(LANES))
        with builder.if_then(builder.icmp_signed(">", count, INT64(0))):
            self.check(index, builder.add(index, builder.mul(builder.sub(count, INT64(1)), stride)))
        staged = builder.or_(short, builder.icmp_signed("!=", stride, INT64(1)))
        with builder.goto_entry_block():
            stage = builder.alloca(FLOATS)
        here = [builder.ptrtoint(stage, INT64), self.to_bytes(INT64(1))]
        there = [address, self.to_bytes(stride)]
        if not writing:
            with builder.if_then(staged, likely=False):
                builder.store(ir.Constant(FLOATS, None), stage)
                builder.call(_strided_copy(builder.module), [*here, *there, count, self.shift])
        yield builder.select(staged, here[0], address)
        if writing:
            with builder.if_then(staged, likely=False):
                builder.call(_strided_copy(builder.module), [*there, *here, count, self.shift])

    def load(self, index: Any, count: Any = None, stride: Any = None) -> Lanes:
        builder = self.builder
        with self._located(index, count, stride, writing=False) as address:

            def widened(stored: formats.Float32) -> Any:
                raw = builder.load(builder.inttoptr(address, stored.stored.as_pointer()), align=1)
                return stored.widen(builder, raw).value

            return Lanes(builder, self._by_format(widened))

    def store(self, index: Any, x: Lanes, count: Any = None, stride: Any = None) -> None:
        builder = self.builder
        with self._located(index, count, stride, writing=True) as address:

            def write(stored: formats.Float32) -> None:
                builder.store(
                    stored.narrow(x), builder.inttoptr(address, stored.stored.as_pointer()), align=1
                )

            self._by_format(write)

    def saturated(self, x: Lanes, count: Any, is_half: Any, is_bfloat: Any) -> Lanes:
        """Return `x` as a saturating device would store it, if this launch has a status flag to raise."""
        builder = self.builder

        def by_format(half: float, bfloat: float, single: float) -> Lanes:
            wide = builder.select(is_bfloat, FLOAT(bfloat), FLOAT(single))
            return x.wrap(splat(builder, builder.select(is_half, FLOAT(half), wide)))

        def clamped() -> Any:
            largest = by_format(formats.FLOAT16.largest, formats.BFLOAT16.largest, formats.FLOAT32.largest)
            limit = by_format(65520.0, formats.BFLOAT16.largest + 2.0**119, float("inf"))
            result, overflowed = formats.saturate(first_lanes(x, count, 0.0), largest, limit)
            with builder.if_then(overflowed, likely=False):
                builder.store(INT64(1), builder.inttoptr(self.fields.status, INT64.as_pointer()))
            return result.value

        return x.wrap(
            choose(builder, builder.icmp_signed("==", self.fields.status, INT64(0)), lambda: x.value, clamped)
        )


def lane_numbers(builder: Any) -> Lanes:
    return Lanes(builder, ir.Constant(ir.VectorType(INT32, LANES), list(range(LANES))))


def first_lanes(x: Lanes, count: Any, fill: Any) -> Lanes:
    """Return `x` with `fill` in every lane from `count` on."""
    builder = x.builder

    def masked() -> Any:
        return (
            (lane_numbers(builder) < x.wrap(splat(builder, builder.trunc(count, INT32))))
            .select(x, fill)
            .value
        )

    return x.wrap(choose(builder, builder.icmp_signed(">=", count, INT64(LANES)), lambda: x.value, masked))
