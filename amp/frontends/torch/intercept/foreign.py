"""Calls that amp does not decide: other libraries' ops, higher-order ops, and a backward pass.

They run under PyTorch's own autocast, by the rules that their authors registered.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import BuiltinFunctionType, MethodWrapperType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from amp.frontends import values
from amp.frontends.dispatch import Reporter
from amp.frontends.events import Observer
from amp.frontends.paths import running
from amp.frontends.torch import private
from amp.frontends.torch.intercept import flags
from amp.frontends.torch.intercept.backward import BackwardHooks, Boundary, is_recorded
from amp.frontends.torch.plan.invocation import taken, tensor_slots
from amp.frontends.torch.tensors import NUMPY_FLOATS, locate, tensors_in
from amp.policy.active import Region
from amp.policy.decision import uncast

BACKWARD_PASSES = frozenset({Tensor.backward, torch.autograd.backward, torch.autograd.grad})


def nodes_behind(roots: Any) -> Iterator[Any]:
    """Yield every node of the tape that a backward pass from these tensors or edges can reach."""
    roots = roots if isinstance(roots, list | tuple) and not isinstance(roots, GradientEdge) else [roots]
    pending = [root.node if isinstance(root, GradientEdge) else root.grad_fn for root in roots]
    seen: set[Any] = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending.extend([following for following, _ in node.next_functions])
            yield node


def _is_hand_written(node: Any) -> bool:
    """Return True for the node of a custom function in Python or C++, unless it is amp's."""
    if isinstance(node, BackwardCFunction):
        return not private.function_of(node).__module__.startswith("amp.")
    return "CppNode" in node.name()


def run_backward(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a backward pass in which only hand-written backward functions get PyTorch's autocast.

    For PyTorch's own derivatives it would lower the gradients of a product that was kept in fp32."""
    found = flags.read()
    with ExitStack() as hooks:
        for node in filter(_is_hand_written, nodes_behind(args[0])):
            # The engine puts a thread's state back after each node.
            hooks.enter_context(node.register_prehook(lambda _: flags.write(found)))
        with private.without_native_autocast():
            return function(*args, **kwargs)


class _ProductCounter(private.DispatchMode):  # type: ignore[misc]
    """Counts FLOPs by PyTorch's own formulas, and looks into the kernel of an op that has none."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(op, private.HigherOrderOp):
            return op(*[self._inside(each) if callable(each) else each for each in args], **kwargs)
        formula = private.FLOP_FORMULAS.get(op.overloadpacket)
        operand = next((each for each in args if isinstance(each, Tensor)), None)
        if formula is None and op.namespace != "aten" and operand is not None and not types:
            return private.run_kernel(op, operand, self, args, kwargs)
        if formula is None:
            with self:
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = op(*args, **kwargs)
        if formula is not None:
            self.flops += formula(*args, **kwargs, out_val=result)
        return result

    def _inside(self, branch: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a branch of a higher-order op, so that its products are counted too."""

        def counted(*args: Any, **kwargs: Any) -> Any:
            with self:
                return branch(*args, **kwargs)

        return counted


def only_inspects_or_creates(function: Callable[..., Any]) -> bool:
    """Return True for a function that is no op, if it is an attribute, a factory or a tensor's own method."""
    is_method = getattr(Tensor, getattr(function, "__name__", ""), None) is function
    is_builtin = isinstance(function, MethodWrapperType | BuiltinFunctionType)
    return (is_method or is_builtin) and not (function in BACKWARD_PASSES or may_multiply(function))


def is_registered_op(function: Callable[..., Any]) -> bool:
    """Return True for an op of PyTorch's dispatcher that may multiply, such as another library's kernel."""
    return may_multiply(function) and not isinstance(function, private.HigherOrderOp)


@functools.lru_cache(maxsize=4096)
def may_multiply(function: Callable[..., Any]) -> bool:
    """Return True for an op of PyTorch's dispatcher, and False for an attribute, a factory or Python."""
    if isinstance(function, private.Overload | private.OverloadPacket | private.HigherOrderOp):
        return not str(function).startswith("profiler.")
    name = getattr(function, "__name__", "")
    return name.startswith(("_", "cudnn_", "miopen_", "mkldnn_")) and bool(
        private.schemas_of(f"aten::{name}")
    )


def run_counting_products(
    function: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
    region: Region | None,
    observers: tuple[Observer, ...],
) -> Any:
    """Run a call that no list can reach, and tell the observers of the matrix products in it."""
    operands = taken(args, kwargs, tensor_slots(args, kwargs))
    if private.in_function_transform():
        return function(*args, **kwargs)
    boundary = Boundary(operands) if is_recorded(operands) else None
    with _ProductCounter() as counter:
        result = function(*args, **kwargs)
    outputs = tensors_in(result)
    if not counter.flops:
        for output in outputs:
            values.inherit(locate(output), map(locate, operands))
        return result
    name = getattr(function, "__name__", "").partition(".")[0]
    dtypes = tuple(NUMPY_FLOATS[operand.dtype] for operand in operands)
    reporter = Reporter(name, uncast(dtypes, f"amp cannot see into {name}"), region, running.get())
    reporter.unseen_flops = counter.flops, 2 * counter.flops  # backward is two more products of its size
    if boundary is not None:
        BackwardHooks(reporter, len(operands), len(outputs), observers, None).register(boundary, outputs)
    with torch.no_grad():
        places = [locate(each) for each in (*operands, *outputs)]
        reporter.forward(operands, outputs, places)
    return result
