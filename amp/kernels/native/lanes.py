"""`Lanes`: a vector in LLVM IR that answers to NumPy's operators and functions.

A formula written for arrays therefore emits vector code when it is called on `Lanes`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from amp.kernels.native.host import LANES

VOID = ir.VoidType()
FLOAT = ir.FloatType()
INT8, INT16, INT32, INT64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOATS = ir.VectorType(FLOAT, LANES)
INTS = ir.VectorType(INT32, LANES)

# Filled by vector_math, whose functions are themselves written on Lanes.
FUNCTIONS: dict[Any, Callable[..., Lanes]] = {}


def shuffle(builder: Any, first: Any, second: Any, order: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT32, len(order)), list(order)))


def splat(builder: Any, scalar: Any) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), None)
    return shuffle(builder, builder.insert_element(empty, scalar, INT32(0)), empty, [0] * LANES)


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def emit_prefetch(builder: Any, pointer: Any, locality: int = 3) -> None:
    """Emit a request for a cache line: for all levels of the cache, or with less `locality` for fewer."""
    address = builder.bitcast(pointer, INT8.as_pointer())
    call(builder, "llvm.prefetch.p0", VOID, address, INT32(0), INT32(locality), INT32(1))


def _binary(on_floats: str, on_ints: str, *, swapped: bool = False) -> Callable[[Lanes, Any], Lanes]:
    def method(self: Lanes, other: Any) -> Lanes:
        left, right = self.value, self.like(other).value
        if swapped:
            left, right = right, left
        if self.value.type == FLOATS:
            return self.wrap(getattr(self.builder, on_floats)(left, right, flags=("contract",)))
        return self.wrap(getattr(self.builder, on_ints)(left, right))

    return method


def _comparison(symbol: str) -> Callable[[Lanes, Any], Lanes]:
    def method(self: Lanes, other: Any) -> Lanes:
        compare = self.builder.icmp_signed
        if self.value.type == FLOATS:
            compare = self.builder.fcmp_unordered if symbol == "!=" else self.builder.fcmp_ordered
        return self.wrap(compare(symbol, self.value, self.like(other).value))

    return method


class Lanes:
    """A vector of floats, 32-bit integers or truth values, by the type of `value`."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder = builder
        self.value = value

    def wrap(self, value: Any) -> Lanes:
        return Lanes(self.builder, value)

    def like(self, other: Any, vector: Any = None) -> Lanes:
        """Return `other` as `Lanes`. A number becomes a constant of this type, or of the type `vector`."""
        if isinstance(other, Lanes):
            return other
        vector = vector or self.value.type
        return self.wrap(ir.Constant(vector, [float(other) if vector == FLOATS else other] * LANES))

    __add__ = __radd__ = _binary("fadd", "add")
    __mul__ = __rmul__ = _binary("fmul", "mul")
    __sub__ = _binary("fsub", "sub")
    __rsub__ = _binary("fsub", "sub", swapped=True)
    __truediv__ = _binary("fdiv", "")
    __rtruediv__ = _binary("fdiv", "", swapped=True)
    __and__ = _binary("", "and_")
    __or__ = _binary("", "or_")
    __xor__ = _binary("", "xor")
    __lshift__ = _binary("", "shl")
    __rshift__ = _binary("", "lshr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]

    def __neg__(self) -> Lanes:
        return self.wrap(self.builder.fneg(self.value))

    def __abs__(self) -> Lanes:
        return self.intrinsic("fabs")

    def intrinsic(self, name: str, *others: Any) -> Lanes:
        values = [self.value, *(self.like(other).value for other in others)]
        return self.wrap(call(self.builder, f"llvm.{name}.v{LANES}f32", FLOATS, *values))

    def bits(self) -> Lanes:
        return self.wrap(self.builder.bitcast(self.value, INTS))

    def as_floats(self) -> Lanes:
        """Return the floats that have these integers as their bits."""
        return self.wrap(self.builder.bitcast(self.value, FLOATS))

    def to_floats(self) -> Lanes:
        return self.wrap(self.builder.sitofp(self.value, FLOATS))

    def select(self, if_true: Any, if_false: Any) -> Lanes:
        vector = next((each.value.type for each in (if_true, if_false) if isinstance(each, Lanes)), FLOATS)
        choices = self.like(if_true, vector).value, self.like(if_false, vector).value
        return self.wrap(self.builder.select(self.value, *choices))

    def any(self) -> Any:
        packed = ir.IntType(LANES)
        return self.builder.icmp_unsigned("!=", self.builder.bitcast(self.value, packed), packed(0))

    def fold(self, combine: Callable[[Lanes, Lanes], Lanes]) -> Lanes:
        """Return a vector with the combination of all lanes, taken pairwise, in every lane."""
        total = self
        distance = LANES // 2
        while distance:
            swapped = shuffle(self.builder, total.value, total.value, [i ^ distance for i in range(LANES)])
            total = combine(total, self.wrap(swapped))
            distance = distance // 2
        return total

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any) -> Lanes:
        return FUNCTIONS[ufunc](*map(self.like, inputs))

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> Lanes:
        return FUNCTIONS[function](*inputs)


FUNCTIONS.update(
    {
        np.where: Lanes.select,
        np.multiply: operator.mul,
        np.sqrt: lambda x: x.intrinsic("sqrt"),
        np.copysign: lambda x, sign: x.intrinsic("copysign", sign),
        np.maximum: lambda a, b: ((a > b) | (a != a)).select(a, b),
        np.minimum: lambda a, b: ((a < b) | (a != a)).select(a, b),
    }
)
