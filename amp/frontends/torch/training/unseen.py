"""The toolkit's own ops are neither cast nor observed."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from amp.frontends.events import observers
from amp.policy import active

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def unseen(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """It runs in a copy of the context, so there is nothing to put back that Ctrl-C could leave undone."""

    def hidden(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        observers.set(())
        active.current.set(None)
        return function(*args, **kwargs)

    @functools.wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return contextvars.copy_context().run(hidden, *args, **kwargs)

    return run
