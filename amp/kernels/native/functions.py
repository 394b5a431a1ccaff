"""Python functions that kernels call. Their annotations give the types of their parameters."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from amp.kernels.native.buffers import ANY_BUFFER, FLOAT_BUFFER, INT_BUFFER, VECTOR, BufferType
from amp.kernels.native.compiler import announce, compile_native, compile_to_ir, symbol
from amp.kernels.native.lanes import INT64, call
from amp.kernels.native.language import define_call

Body = TypeVar("Body", bound=Callable[..., Any])

_TYPES = {
    "Buffer": ANY_BUFFER,
    "Floats": FLOAT_BUFFER,
    "Ints": INT_BUFFER,
    "Vector": VECTOR,
    "bool": types.boolean,
    "int": types.int64,
    "float": types.float64,
    "Previous": types.int64,
}


def _full_name(body: Callable[..., Any]) -> str:
    return f"{body.__module__}.{body.__name__}"


class KernelFunction:
    """A function that is compiled to IR on first use, and then linked into each caller."""

    def __init__(self, body: Callable[..., Any], name: str = "", *, always_inline: bool = False) -> None:
        self.body = body
        self.name = name or _full_name(body)
        self.always_inline = always_inline
        self.annotations = [each.annotation for each in inspect.signature(body).parameters.values()]
        self.parameters = [_TYPES[annotation] for annotation in self.annotations]

    @functools.cached_property
    def compiled(self) -> Any:
        return compile_to_ir(self.body, self.name, self.parameters, self.always_inline)

    def converted(self, context: Any, builder: Any, kinds: Sequence[Any], values: Sequence[Any]) -> list[Any]:
        """Return the arguments in the parameters' types.

        Buffers all have one layout, so only numbers change."""
        return [
            value if isinstance(wanted, BufferType) else context.cast(builder, value, kind, wanted)
            for kind, value, wanted in zip(kinds, values, self.parameters, strict=True)
        ]

    def emit_call(self, context: Any, builder: Any, arguments: Sequence[Any]) -> tuple[Any, Any]:
        """Emit a call, and return Numba's status of it and its result."""
        context.add_linking_libs([self.compiled.library])
        status, result = context.call_internal_no_propagate(
            builder, self.compiled.fndesc, self.compiled.signature, arguments
        )
        return status, result


def inline(body: Body, always: bool = False) -> Body:
    """Compile a helper into each kernel that calls it."""
    function = KernelFunction(body, always_inline=always)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arguments = function.converted(context, builder, signature.args, values)
        status, result = function.emit_call(context, builder, arguments)
        with cgutils.if_unlikely(builder, status.is_error):
            context.call_conv.return_status_propagate(builder, status)
        return result

    define_call(body, lambda kinds: function.compiled.signature.return_type, lower)
    return body


class Routine(KernelFunction):
    """A function compiled to machine code once, for all its callers. Its arguments lie on the stack."""

    def __init__(self, body: Callable[..., None]) -> None:
        super().__init__(body)
        _ROUTINES[self.name] = self

    def record(self, context: Any) -> Any:
        return ir.LiteralStructType([context.get_value_type(kind) for kind in self.parameters])

    @functools.cached_property
    def native(self) -> Any:
        name = self.name

        def entry(arguments: int) -> int:
            return _unpack_and_call(name, arguments)  # type: ignore[no-any-return]

        native = compile_native(entry, f"{name}_entry", 1)
        binding.add_symbol(symbol(name), native.address)
        return native

    def lower(self, context: Any, builder: Any, signature: Any, values: Any) -> Any:
        record = cgutils.alloca_once(builder, self.record(context))
        for position, value in enumerate(self.converted(context, builder, signature.args, values)):
            builder.store(value, cgutils.gep_inbounds(builder, record, 0, position))
        failed = call(builder, symbol(self.name), INT64, builder.ptrtoint(record, INT64))
        with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, failed)):
            context.call_conv.return_user_exc(builder, IndexError, ("out of bounds",))
        return context.get_dummy_value()


_ROUTINES: dict[str, Routine] = {}


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _unpack_and_call(context: Any, name: Any, arguments: Any) -> Any:
    if not isinstance(name, types.StringLiteral):
        return None
    function = _ROUTINES[name.literal_value]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        announce(function.body.__name__)
        record = builder.load(builder.inttoptr(values[1], function.record(context).as_pointer()))
        arguments = [builder.extract_value(record, position) for position in range(len(function.parameters))]
        return builder.zext(function.emit_call(context, builder, arguments)[0].is_error, INT64)

    return types.int64(name, arguments), generate


def routine(body: Body) -> Body:
    """Compile a large helper that returns nothing once: inlining it would take seconds for each kernel."""
    define_call(body, lambda kinds: types.none, Routine(body).lower)
    return body


def load_routines(bodies: Sequence[Callable[..., None]]) -> list[Any]:
    """Load the routines' machine code. Callers find them by name, so they must be loaded first."""
    return [_ROUTINES[_full_name(body)].native for body in bodies]
