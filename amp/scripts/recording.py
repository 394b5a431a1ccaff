"""Recording a script's top-level calls with the tensors that flow between them, and replaying a step."""

from __future__ import annotations

import io
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from amp.frontends.protocol import pytorch
from amp.frontends.torch import private
from amp.frontends.torch.plan.catalog import Role, describe
from amp.frontends.torch.tensors import LOW
from amp.policy import active
from amp.scripts.calls import SCALARS, Call, Calls, Setting, tensors_by_path
from amp.scripts.models import has_weights
from amp.steps.outputs import is_broken
from amp.support.nests import children

_CHANGE_FIRST_ARGUMENT = ("__setitem__", "register_hook")  # and do not return it
_WRITTEN = "<first argument>"  # the path of what those give
Switches = list[tuple[nn.Module, dict[str, Any]]]  # attributes of modules, such as `training`


class Result(NamedTuple):
    """A tensor that a recorded call gave."""

    node: Node
    path: str


class _Constant(NamedTuple):
    """A copy of a tensor that no recorded call gave, such as a batch."""

    values: Tensor
    requires_grad: bool


class _Argument:
    """An argument as it was before the call. Pickling finds the tensors in any object, such as a cache."""

    def __init__(self, value: Any, stand_in: Callable[[Tensor], Any]) -> None:
        self.held: list[Any] = []  # what stands for each tensor, and all that is shared and not copied

        def hold(part: Any) -> int | None:
            if not (callable(part) or isinstance(part, Tensor | torch.Generator | torch.dtype | Iterator)):
                return None
            self.held.append(stand_in(part) if isinstance(part, Tensor) else part)
            return len(self.held) - 1

        class Pickler(pickle.Pickler):
            persistent_id = staticmethod(hold)

        try:
            Pickler(file := io.BytesIO()).dump(value)
            self._bytes: bytes | None = file.getvalue()
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError):
            self._bytes, self.held = None, [value]

    def rebuilt(self, resolve: Callable[[Any], Any]) -> Any:
        """Return a fresh copy, which a replayed call may change."""
        parts = list(map(resolve, self.held))

        class Unpickler(pickle.Unpickler):
            persistent_load = staticmethod(parts.__getitem__)

        return parts[0] if self._bytes is None else Unpickler(io.BytesIO(self._bytes)).load()


@dataclass(eq=False)
class Node:
    """One recorded call. It lives as long as a tensor that it has led to."""

    order: int
    epoch: int
    function: Any
    args: list[_Argument]
    kwargs: dict[str, _Argument]
    setting: Setting
    needs: list[Node]  # the calls that gave its tensors, or wrote to them
    weights: list[Tensor]  # that it reads itself
    random: Any = None
    switches: Switches = field(default_factory=list)
    has_region: bool = False  # around it or inside it
    has_gap: bool = False  # whether a gradient flows on from it to something that was not recorded
    is_tainted: bool = False  # by a constant that is inf or NaN

    @property
    def is_module(self) -> bool:
        return isinstance(self.function, nn.Module)


def nodes_behind(ends: Iterable[Node]) -> list[Node]:
    """Return these calls and all that they depend on, in the order in which they ran."""
    found, pending = set(), list(ends)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.needs
    return sorted(found, key=lambda node: node.order)


def _tensors_in(nest: Any) -> Iterator[Tensor]:
    if isinstance(nest, Tensor):
        yield nest
    for each in children(nest).values():
        yield from _tensors_in(each)


def _is_lasting(tensor: Tensor) -> bool:
    """Return whether a result must stay tied to its call: a gradient flows to that, or a NaN from it."""
    return tensor.requires_grad or is_broken(tensor)


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


def switches_of(module: nn.Module) -> Switches:
    """Return the plain attributes of a module's parts, and any `forward` that a trainer has swapped in."""
    return [
        (part, {key: x for key, x in vars(part).items() if isinstance(x, SCALARS) or key == "forward"})
        for part in module.modules()
        if not isinstance(part, nn.parallel.DistributedDataParallel)  # which a replay keeps to one rank
    ]


def set_switches(switches: Switches) -> None:
    for module, attributes in switches:
        vars(module).update(attributes)


def _outputs(call: Call, result: Any) -> dict[str, Tensor]:
    changes_first = getattr(call.function, "__name__", "") in _CHANGE_FIRST_ARGUMENT
    return {_WRITTEN: call.args[0]} if changes_first else tensors_by_path(result)


class Recorder:
    """Records each call that involves a model, a weight, a region, or a tensor that those have led to."""

    def __init__(self, calls: Calls) -> None:
        self.epoch = 0  # what was computed in an earlier one is a constant, unless it is lasting
        self._calls = calls
        self._order = itertools.count()
        self._results = WeakIdKeyDictionary()
        self._writes = WeakIdKeyDictionary()  # the last call that wrote to each tensor, or to a view of it

    def result_of(self, tensor: Tensor) -> Result | None:
        found: Result | None = self._results.get(tensor)  # type: ignore[no-untyped-call]
        return found if found and (found.node.epoch == self.epoch or _is_lasting(tensor)) else None

    def loss_behind(self, tensor: Tensor) -> Result | None:
        """Return the tensor's own result, or else that of the loss which a scaler has multiplied."""
        found, step = self.result_of(tensor), tensor.grad_fn
        while found is None and step is not None:
            found = step.metadata.get(self)  # type: ignore[attr-defined]
            step = next((each for each, _ in step.next_functions if each is not None), None)
        return found

    def _matters(self, call: Call) -> bool:
        region = active.current.get()
        is_cast = region is not None and region.policy is not None
        if isinstance(call.function, nn.Module):
            if is_cast or has_weights(call.function):
                return True
        elif is_cast and (op := describe(call.function)) and op.role in (Role.COMPUTE, Role.COMPOSITE):
            return True
        return any(
            self.result_of(each) or (each.requires_grad and torch.is_grad_enabled())
            for each in _tensors_in([call.args, call.kwargs])
        )

    def record(self, call: Call) -> tuple[Any, Node | None]:
        """Make the call, and return its result with its node, if it has one."""
        if not self._matters(call):
            return call.function(*call.args, **call.kwargs), None
        node, regions = self._node(call), self._calls.regions.count
        result = call.function(*call.args, **call.kwargs)
        node.has_region = node.setting.asked is not None or self._calls.regions.count > regions
        is_stale = node.needs and not node.is_module and all(x.epoch < self.epoch for x in node.needs)
        outputs = _outputs(call, result)
        for path, tensor in outputs.items():
            if any(tensor is each for each in node.weights):
                continue
            if is_stale and not _is_lasting(tensor):  # as an RNN's state, which would hold all steps
                self._results.pop(tensor, None)  # type: ignore[no-untyped-call]
                continue
            self._results[tensor] = Result(node, path)
            if call.args and tensor is call.args[0]:
                self._writes[private.owner_of(tensor)] = node
            if tensor.grad_fn is not None and tensor.numel() == 1:
                tensor.grad_fn.metadata[self] = Result(node, path)  # type: ignore[index]
        return result, node if outputs else None

    def _node(self, call: Call) -> Node:
        node = Node(next(self._order), self.epoch, call.function, [], {}, Setting.here(), [], [])

        def stand_in(tensor: Tensor) -> Any:
            if (found := self.result_of(tensor)) is not None:
                written = self._writes.get(private.owner_of(tensor))  # type: ignore[no-untyped-call]
                node.needs += [found.node, *filter(None, [written])]
                return found
            if _is_weight(tensor):
                node.weights.append(tensor)
                return tensor
            node.has_gap |= tensor.requires_grad and torch.is_grad_enabled()
            node.is_tainted |= is_broken(tensor.detach())
            with torch.inference_mode(False):
                return _Constant(tensor.detach().clone(), tensor.requires_grad)

        node.args = [_Argument(each, stand_in) for each in call.args]
        node.kwargs = {name: _Argument(each, stand_in) for name, each in call.kwargs.items()}
        if node.is_module:
            node.random, node.switches = pytorch().random_state(), switches_of(call.function)
        return node


def replay(
    calls: Calls, nodes: list[Node], *, is_all_cast: bool
) -> dict[Node, tuple[Any, dict[str, Tensor]]]:
    """Make the recorded calls again, inside a `Step`. Return what each gave, whole and as tensors by path."""
    given: dict[Node, tuple[Any, dict[str, Tensor]]] = {}
    imposed = active.imposed()

    def resolve(part: Any) -> Any:
        if isinstance(part, Result):
            return given[part.node][1][part.path]
        if not isinstance(part, _Constant):
            return part
        with private.without_function_modes():
            is_widened = imposed is not None and imposed.is_exact and part.values.dtype in LOW
            values = part.values.float() if is_widened else part.values
            return values.detach().requires_grad_(part.requires_grad).clone()

    for node in nodes:
        if node.random is not None:
            pytorch().set_random_state(node.random)
        set_switches(node.switches)
        args = tuple(each.rebuilt(resolve) for each in node.args)
        call = Call(node.function, args, {name: each.rebuilt(resolve) for name, each in node.kwargs.items()})
        result = calls.replay(call, node.setting, is_all_cast=is_all_cast)
        given[node] = result, _outputs(call, result)
    return given
