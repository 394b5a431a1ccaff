"""Machine code that finds what to run for a call, so that a call with nothing to cast runs no Python.

It knows nothing of PyTorch: it walks the tables that it is given, and calls what they hold. LLVM builds it at
import, from calls of CPython's C API.

A *reader* gives the facts about values of one type. It is a tuple of chains, and each chain gives one fact:
its steps are applied in turn. A step is the name of an attribute, or `(function, *more)` for a call of
`function(value, *more)`. A *probe* is a function of no arguments, which gives a fact about the state.

A *signature* is the bytes of some facts. Numbers and tuples stand in it by value, all else by its hash. So
a fact must be a string, or an object such as a dtype whose hash tells it from all others of its type.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from llvmlite import binding, ir

Reader = tuple[tuple[str | tuple[Any, ...], ...], ...] | str
Probes = tuple[Callable[[], Any], ...]

AS_IT_IS: Reader = ((),)
BY_ITEMS: Reader = "by items"  # for a sequence
UNKNOWN: Reader = "unknown"  # a call with such a value has no signature

_MOST_WORDS, _MOST_OWNED, _LONGEST_STEP = 512, 16, 2
_WORD, _INT, _VOID = ir.IntType(64), ir.IntType(32), ir.VoidType()
_NULL, _ONE = _WORD(0), _WORD(1)
_TAKES_TUPLE, _TAKES_KEYWORDS = 1, 2  # METH_VARARGS and METH_KEYWORDS
# In words: where an object has its type, and a tuple its length and its items. The C API's macros fix these.
_TYPE, _LENGTH, _ITEMS = object.__basicsize__ // 8 - 1, object.__basicsize__ // 8, tuple.__basicsize__ // 8
_kept: list[Any] = []  # all that the machine code points to, and the code itself


class Readers(dict[type, Reader]):
    """The reader of each type, which a function chooses when the type is first met."""

    def __init__(self, choose: Callable[[type], Reader]) -> None:
        self._choose = choose

    def __missing__(self, kind: type) -> Reader:
        return self.setdefault(kind, self._choose(kind))


def _constant(value: object) -> Any:
    _kept.append(value)
    return _WORD(id(value))


class _Function:
    """Emits one function of words, which returns NULL if it fails.

    A *stack* is an array of words whose first counts the others."""

    def __init__(self, module: Any, name: str, arity: int) -> None:
        self.function = ir.Function(module, ir.FunctionType(_WORD, [_WORD] * arity), name)
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self.arguments = self.function.args

    def call_address(self, address: Any, *arguments: Any, returns: Any = _WORD) -> Any:
        kind = ir.FunctionType(returns, [_WORD] * len(arguments)).as_pointer()
        return self.builder.call(self.builder.inttoptr(_WORD(address), kind), arguments)

    def api(self, name: str, *arguments: Any, returns: Any = _WORD) -> Any:
        address = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value
        return self.call_address(address, *arguments, returns=returns)

    def call(self, callee: _Function, *arguments: Any) -> Any:
        return self.builder.call(callee.function, arguments)

    def hold(self, reference: Any) -> Any:
        self.api("Py_IncRef", reference, returns=_VOID)
        return reference

    def release(self, reference: Any) -> None:
        self.api("Py_DecRef", reference, returns=_VOID)

    def where(self, left: Any, relation: str, right: Any) -> Any:
        return self.builder.if_then(self.builder.icmp_signed(relation, left, right))

    def checked(self, result: Any) -> Any:
        with self.where(result, "==", _NULL):
            self.builder.ret(_NULL)
        return result

    def slot(self, address: Any, index: Any) -> Any:
        words = self.builder.inttoptr(address, _WORD.as_pointer())
        return self.builder.gep(words, [_WORD(index) if isinstance(index, int) else index])

    def word(self, address: Any, index: Any) -> Any:
        return self.builder.load(self.slot(address, index))

    def where_is(self, value: Any, kind: type, relation: str = "==") -> Any:
        return self.where(self.word(value, _TYPE), relation, _constant(kind))

    def stack(self, words: int) -> Any:
        with self.builder.goto_block(self.function.entry_basic_block):
            self.builder.position_at_start(self.function.entry_basic_block)
            memory = self.builder.alloca(_WORD, 1 + words)
        self.builder.store(_NULL, memory)
        return self.builder.ptrtoint(memory, _WORD)

    def push(self, stack: Any, word: Any) -> Any:
        count = self.builder.add(self.word(stack, 0), _ONE)
        with self.where(count, ">", _WORD(_MOST_WORDS)):
            self.builder.ret(_NULL)
        self.builder.store(count, self.slot(stack, 0))
        self.builder.store(word, self.slot(stack, count))
        return word

    @contextmanager
    def each(self, items: Any, length: int = _LENGTH, first: int = _ITEMS) -> Iterator[Any]:
        """Emit a loop over a tuple, or with other offsets over a stack, and yield the item."""
        builder = self.builder
        end, before = builder.add(self.word(items, length), _WORD(first)), builder.block
        test, body, after = (self.function.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        index = builder.phi(_WORD)
        index.add_incoming(_WORD(first), before)
        builder.cbranch(builder.icmp_signed("<", index, end), body, after)
        builder.position_at_end(body)
        yield self.word(items, index)
        index.add_incoming(builder.add(index, _ONE), builder.block)
        builder.branch(test)
        builder.position_at_end(after)

    def consume(self, reference: Any, callee: _Function, *arguments: Any) -> None:
        """Emit `callee(reference, *arguments)` for a new reference, and release that."""
        result = self.call(callee, self.checked(reference), *arguments)
        self.release(reference)
        self.checked(result)


def _emit_noting(module: Any) -> _Function:
    """Emit `note(fact, words)`, which pushes a fact on a stack."""
    code = _Function(module, "note", 2)
    builder, (fact, words) = code.builder, code.arguments
    for kind in (bool, type(None)):
        with code.where_is(fact, kind):
            code.push(words, fact)
            builder.ret(_ONE)
    with code.where_is(fact, int):  # the hashes of -1 and -2 are equal
        code.push(words, code.api("PyLong_AsUnsignedLongLongMask", fact))
        builder.ret(_ONE)
    with code.where_is(fact, float):
        code.push(words, builder.bitcast(code.api("PyFloat_AsDouble", fact, returns=ir.DoubleType()), _WORD))
        builder.ret(_ONE)
    is_tuple = code.api("PyType_IsSubtype", code.word(fact, _TYPE), _constant(tuple), returns=_INT)
    with code.where(is_tuple, "!=", _INT(0)):
        code.push(words, code.word(fact, _LENGTH))
        with code.each(fact) as item:
            code.checked(code.call(code, item, words))
        builder.ret(_ONE)
    with code.where(code.push(words, code.api("PyObject_Hash", fact)), "==", _WORD(-1)):
        builder.ret(_NULL)
    builder.ret(_ONE)
    return code


def _emit_reading(module: Any, note: _Function) -> _Function:
    """Emit `read(values, readers, words)`, which pushes the type and the facts of each value in a tuple."""
    code = _Function(module, "read", 3)
    builder, (values, readers, words) = code.builder, code.arguments
    given = code.stack(_LONGEST_STEP)  # the value so far, and what else a step passes
    code.push(words, code.word(values, _LENGTH))
    with code.each(values) as value:
        kind = code.push(words, code.word(value, _TYPE))
        code.release(reader := code.checked(code.api("PyObject_GetItem", readers, kind)))
        with code.where(reader, "==", _constant(UNKNOWN)):
            builder.ret(_NULL)
        with code.where(reader, "==", _constant(BY_ITEMS)):
            code.consume(code.api("PySequence_Tuple", value), code, readers, words)
        with code.where_is(reader, tuple), code.each(reader) as chain:
            builder.store(code.hold(value), code.slot(given, 0))
            with code.each(chain) as step:
                so_far = code.word(given, 0)
                with code.where_is(step, str):
                    builder.store(code.api("PyObject_GetAttr", so_far, step), code.slot(given, 0))
                with code.where_is(step, tuple):
                    count = code.word(step, _LENGTH)
                    builder.store(code.word(step, builder.add(count, _WORD(_ITEMS - 1))), code.slot(given, 1))
                    result = code.api("PyObject_Vectorcall", code.word(step, _ITEMS), given, count, _NULL)
                    builder.store(result, code.slot(given, 0))
                code.release(so_far)
                code.checked(code.word(given, 0))
            code.consume(code.word(given, 0), note, words)
    builder.ret(_ONE)
    return code


def _emit_signing(module: Any) -> _Function:
    """Emit `sign(readers, probes, args, kwargs)`, which returns a signature. `kwargs` may be NULL.

    If there is none it fails with no exception set."""
    note = _emit_noting(module)
    read = _emit_reading(module, note)
    code = _Function(module, "sign", 4)
    builder, (readers, probes, args, kwargs) = code.builder, code.arguments
    words = code.stack(_MOST_WORDS)
    with code.each(probes) as probe:
        code.consume(code.api("PyObject_CallNoArgs", probe), note, words)
    code.consume(code.api("PySequence_Tuple", args), read, readers, words)
    with code.where(kwargs, "!=", _NULL), code.where(code.api("PyDict_Size", kwargs), ">", _NULL):
        code.consume(code.api("PySequence_Tuple", kwargs), note, words)
        values = code.checked(code.api("PyDict_Values", kwargs))
        as_tuple = code.api("PyList_AsTuple", values)
        code.release(values)
        code.consume(as_tuple, read, readers, words)
    size = builder.mul(code.word(words, 0), _WORD(8))
    builder.ret(code.api("PyBytes_FromStringAndSize", builder.add(words, _WORD(8)), size))
    return code


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def _compile(entry: _Function, flags: int) -> tuple[Any, Any]:
    """Compile the function's module. Return the function's definition for Python, and the engine."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(opt=0, jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(entry.function.module)), machine)
    engine.finalize_object()
    name = entry.function.name
    definition = _MethodDefinition(name.encode(), engine.get_function_address(name), flags, None)
    _kept.extend((engine, definition))
    return ctypes.byref(definition), engine


def _from_api(name: str, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(ctypes.py_object)((name, ctypes.pythonapi))(*arguments)


def _make_signature() -> tuple[Any, int]:
    """Return the function `signature`, and the address of `sign`."""
    sign = _emit_signing(module := ir.Module())
    code = _Function(module, "signature", 2)
    result = code.call(sign, *(code.word(code.arguments[1], _ITEMS + index) for index in range(4)))
    with code.where(result, "==", _NULL), code.where(code.api("PyErr_Occurred"), "==", _NULL):
        code.builder.ret(code.hold(_constant(None)))
    code.builder.ret(result)
    definition, engine = _compile(code, _TAKES_TUPLE)
    return _from_api("PyCFunction_NewEx", definition, None, None), engine.get_function_address("sign")


# `signature(readers, probes, args, kwargs)` gives that of the state and the arguments, or None if none fits.
signature: Callable[[Readers, Probes, Sequence[Any], dict[str, Any]], bytes | None]
signature, _SIGN = _make_signature()


def make_lookup(
    owner: type, otherwise: str, always: set[Any], tables: tuple[ContextVar[Any], str],
    defaults: Mapping[ContextVar[Any], object],
) -> Any:  # fmt: skip
    """Return a method `(function, types, args, kwargs=None)` for the class `owner`, which runs a call.

    A function in `always` is simply called. Any other is looked up in the table that `tables` names, as an
    attribute of a context variable's value, provided that the variables in `defaults` have those values:

        table[function] is (readers, {the arguments' signature: entry})
        an entry is an action, or (probes, {the state's signature: action})
        an action is (what to call with the arguments, a class to enter first or None)

    What has no action goes to the method named `otherwise`. A class that is entered is never left, so it
    must undo itself when it is destroyed."""
    code = _Function(module := ir.Module(), "lookup", 4)
    builder, (own, given, keywords, owned) = code.builder, code.arguments
    none = _constant(None)
    give_up = code.function.append_basic_block()

    def give_up_where(left: Any, relation: str, right: Any) -> None:
        with code.where(left, relation, right):
            builder.branch(give_up)

    def new(reference: Any) -> Any:
        give_up_where(reference, "==", _NULL)
        return code.push(owned, reference)

    def found(table: Any, key: Any) -> Any:
        return new(code.hold(code.api("PyDict_GetItemWithError", table, key)))  # a thread may clear the table

    def value_of(variable: ContextVar[Any]) -> Any:
        code.release(value := code.checked(code.api("PyObject_CallNoArgs", _constant(variable.get))))
        return value

    count = code.word(given, _LENGTH)
    give_up_where(keywords, "!=", _NULL)
    give_up_where(count, "<", _WORD(3))
    function, args = code.word(given, _ITEMS), code.word(given, _ITEMS + 2)
    give_up_where(code.word(args, _TYPE), "!=", _constant(tuple))
    last = code.word(given, builder.add(count, _WORD(_ITEMS - 1)))
    kwargs = builder.select(builder.icmp_signed("==", code.word(last, _TYPE), _constant(dict)), last, _NULL)
    is_plain = code.api("PySet_Contains", _constant(always), function, returns=_INT)
    give_up_where(is_plain, "<", _INT(0))
    with code.where(is_plain, ">", _INT(0)):
        builder.ret(code.api("PyObject_Call", function, args, kwargs))

    for variable, default in defaults.items():
        give_up_where(value_of(variable), "!=", _constant(default))
    give_up_where(holder := value_of(tables[0]), "==", none)
    give_up_where(table := new(code.api("PyObject_GetAttr", holder, _constant(tables[1]))), "==", none)
    row = found(table, function)
    key = new(code.call_address(_SIGN, code.word(row, _ITEMS), _constant(()), args, kwargs))
    entry = found(code.word(row, _ITEMS + 1), key)
    with code.where_is(by_state := code.word(entry, _ITEMS + 1), dict):
        found(by_state, new(code.call_address(_SIGN, _NULL, code.word(entry, _ITEMS), _constant(()), _NULL)))
    action = code.word(owned, code.word(owned, 0))
    with code.where(guard := code.word(action, _ITEMS + 1), "!=", none):
        enter = code.api(
            "PyObject_GetAttr", new(code.api("PyObject_CallNoArgs", guard)), _constant("__enter__")
        )
        new(code.api("PyObject_CallNoArgs", new(enter)))
    builder.ret(code.api("PyObject_Call", code.word(action, _ITEMS), args, kwargs))

    builder.position_at_end(give_up)
    with code.where(code.api("PyErr_Occurred"), "!=", _NULL):
        builder.ret(_NULL)
    method = code.push(owned, code.checked(code.api("PyObject_GetAttr", own, _constant(otherwise))))
    builder.ret(code.api("PyObject_Call", method, given, keywords))

    outer = _Function(module, "__torch_function__", 3)
    result = outer.call(code, *outer.arguments, stack := outer.stack(_MOST_OWNED))
    with outer.each(stack, length=0, first=1) as reference:
        outer.release(reference)
    outer.builder.ret(result)
    definition, _ = _compile(outer, _TAKES_TUPLE | _TAKES_KEYWORDS)
    return _from_api("PyDescr_NewMethod", ctypes.py_object(owner), definition)
