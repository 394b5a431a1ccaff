"""`auto_cast` inside code that `torch.compile` traces. It is imported by the first such trace."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from amp.casting import binding, context
from amp.casting.context import auto_cast
from amp.frontends.torch import private
from amp.frontends.torch.compiled import dynamo, planning, setting
from amp.frontends.torch.compiled.calls import intercepted_by
from amp.frontends.torch.features import COMPILER, INTERCEPTION
from amp.frontends.torch.intercept import compiler, flags
from amp.frontends.torch.intercept.mode import Interceptor
from amp.frontends.torch.run.zero_copy import read_switch
from amp.frontends.torch.tensors import TORCH_FLOATS


class DeferredBlock:
    """Stands in for an `auto_cast` while it is traced. It holds the block, or its class and arguments."""

    def __init__(self, block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.block = block
        self.args = args
        self.kwargs = kwargs
        self.entered: AbstractContextManager[Any] = nullcontext()

    def __enter__(self) -> DeferredBlock:
        if torch.compiler.is_dynamo_compiling():
            self.entered = _traced(self.block, *self.args, **self.kwargs)
        else:  # after a graph break
            self.entered = _built(self.block, *self.args, **self.kwargs)
        self.entered.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self.entered.__exit__(*error)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def decorated(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return decorated


def _built(block: Any, /, *args: Any, **kwargs: Any) -> auto_cast:
    """Return the block itself, or a new one if `block` is its class."""
    return block(*args, **kwargs) if isinstance(block, type) else block  # type: ignore[no-any-return]


@planning.constant
def _require_support() -> None:
    """Raise if this PyTorch lacks something that tracing a block needs."""
    INTERCEPTION.require()
    COMPILER.require()


@planning.constant
def _open(setting_number: int, block: Any, /, *args: Any, **kwargs: Any) -> tuple[bool, torch.dtype | None]:
    """Open a block's region for this trace. Return whether it can be traced, and the dtype it casts to."""
    compiler.patches.acquire(dynamo.undos_of_trace())
    block = _built(block, *args, **kwargs)
    read_switch()
    region = block._open(planning.region_in_force())
    planning.traced_regions().append(region)
    names = kwargs.get("policy"), block.device, block.policy.recipe
    setting.follow_files(each for each in names if isinstance(each, str | os.PathLike))
    return not planning.must_run_eagerly(region), region.low_dtype and TORCH_FLOATS[region.low_dtype]


@planning.constant
def _close() -> None:
    """Close the innermost region of this trace, and warn of list entries that matched nothing."""
    region = planning.traced_regions().pop()
    if region.policy is not None:
        context.warn_of_idle_entries(region.due, region.matched)
    if (outer := planning.region_in_force()) is not None:
        outer.matched |= region.matched


@planning.constant
def _joins(setting_number: int, *call: Any) -> bool:
    return binding.joins(planning.region_in_force(), *call)


def joins_traced(*call: Any) -> Any:
    """Return what `binding.joins` does, as a constant of the graph."""
    _require_support()
    return _joins(setting.number, *call)


@contextmanager
def _traced(block: Any, /, *args: Any, **kwargs: Any) -> Iterator[None]:
    """Trace the body of a block with its policy in force."""
    _require_support()
    is_traceable, dtype = _open(setting.number, block, *args, **kwargs)
    if not is_traceable:
        dynamo.graph_break(msg=planning.NO_SINGLE_GRAPH)
    try:
        with _flags_set(flags.DEVICES, dtype), intercepted_by(Interceptor()):
            yield
    finally:
        _close()


@planning.constant
def _set_absent_flag(device: str, enabled: bool) -> None:
    """Set an absent device's autocast flag while tracing, so that a model's guard for that device shows."""
    torch.set_autocast_enabled(device, enabled)


@contextmanager
def _flags_set(devices: tuple[str, ...], dtype: torch.dtype | None) -> Iterator[None]:
    """Switch each device's autocast on for `dtype`, or off, in a way that Dynamo can trace."""
    device = devices[0]
    enabled = dtype is not None
    is_absent = device in flags.ABSENT_DEVICES
    with torch.autocast(device, dtype, enabled and not is_absent, cache_enabled=False):
        if is_absent:
            _set_absent_flag(device, enabled)
        with _flags_set(devices[1:], dtype) if devices[1:] else nullcontext():
            yield


# After a graph break they run as in any other program.
for _function in (
    auto_cast.__new__,
    auto_cast.__init__,
    auto_cast.__enter__,
    auto_cast.__exit__,
    context.is_being_traced,
    binding.joins,
    DeferredBlock.__enter__,
    DeferredBlock.__exit__,
):
    private.only_inlined(_function)
