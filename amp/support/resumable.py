"""Decorating a function with a context, so that it also holds when a generator or coroutine resumes."""

from __future__ import annotations

import contextvars
import functools
import inspect
import types
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def is_resumable(function: Callable[..., Any]) -> bool:
    """Return whether the function is a generator or a coroutine, whose body runs after the call returns."""
    kinds = inspect.isgeneratorfunction, inspect.isasyncgenfunction, inspect.iscoroutinefunction
    return any(is_kind(function) for is_kind in kinds)


def _drive(
    generator: Generator[Any, Any, Any], context: AbstractContextManager[Any]
) -> Generator[Any, Any, Any]:
    """Run the generator in context variables of its own, so that nothing leaks to its caller at a `yield`."""
    private = contextvars.copy_context()

    def body() -> Generator[Any, Any, Any]:
        with context:
            return (yield from generator)

    inner = body()
    resume: Callable[[Any], Any] = inner.send
    message: Any = None
    while True:
        try:
            item = private.run(resume, message)
        except StopIteration as stop:
            return stop.value
        try:
            resume, message = inner.send, (yield item)
        except BaseException as error:
            resume, message = inner.throw, error


def wrap(
    function: Function,
    context: AbstractContextManager[Any],
    entrance: Callable[[], AbstractContextManager[Any]] | None = None,
) -> Function:
    """Return a function that runs inside `context`.

    A plain function enters `entrance()` instead, if given."""

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        return (yield from _drive(function(*args, **kwargs), context))

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        with context:  # a task has context variables of its own
            return await function(*args, **kwargs)

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner = function(*args, **kwargs)
        resume, message = inner.asend, None
        while True:
            try:
                with context:
                    item = await resume(message)
            except StopAsyncIteration:
                return
            try:
                resume, message = inner.asend, (yield item)
            except BaseException as error:
                resume, message = inner.athrow, error

    def plain(*args: Any, **kwargs: Any) -> Any:
        with context if entrance is None else entrance():
            return function(*args, **kwargs)

    if not callable(function) or isinstance(function, type | types.ModuleType):
        raise TypeError(f"only a function can be decorated, not {function!r}; decorate its forward method")
    wrapper: Callable[..., Any] = plain
    if inspect.isgeneratorfunction(function):
        wrapper = generator
    elif inspect.isasyncgenfunction(function):
        wrapper = async_generator
    elif inspect.iscoroutinefunction(function):
        wrapper = coroutine
    return cast(Function, functools.wraps(function)(wrapper))
