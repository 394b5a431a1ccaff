"""Recording a script's top-level calls with the tensors that flow between them, and replaying a step."""

from __future__ import annotations

import io
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from amp.policy import active
from amp.scripts.calls import SCALARS, Calls, Setting
from amp.scripts.hooks import Call, Hooks
from amp.scripts.models import has_weights
from amp.steps.outputs import is_broken
from amp.support.identities import ByIdentity
from amp.support.nests import children

_WRITTEN = "<first argument>"  # the path of a tensor that a call changes and does not return
Switches = list[tuple[Any, dict[str, Any]]]  # attributes of modules, such as `training`


class Result(NamedTuple):
    """A tensor that a recorded call gave."""

    node: Node
    path: str


class _Constant(NamedTuple):
    """A copy of a tensor that no recorded call gave, such as a batch."""

    values: Any
    requires_grad: bool


class _Argument:
    """An argument as it was before the call. Pickling finds the tensors in any object, such as a cache."""

    def __init__(self, hooks: Hooks, value: Any, stand_in: Callable[[Any], Any]) -> None:
        self.held: list[Any] = []  # what stands for each tensor, and all that is shared and not copied

        def hold(part: Any) -> int | None:
            if not (callable(part) or isinstance(part, (hooks.tensor, Iterator, *hooks.shared))):
                return None
            self.held.append(stand_in(part) if isinstance(part, hooks.tensor) else part)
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
    is_module: bool
    args: list[_Argument]
    kwargs: dict[str, _Argument]
    setting: Setting
    needs: list[Node]  # the calls that gave its tensors, or wrote to them
    weights: list[Any]  # that it reads itself
    random: Any = None
    switches: Switches = field(default_factory=list)
    has_region: bool = False  # around it or inside it
    has_gap: bool = False  # whether a gradient flows on from it to something that was not recorded
    is_tainted: bool = False  # by a constant that is inf or NaN


def nodes_behind(ends: Iterable[Node]) -> list[Node]:
    """Return these calls and all that they depend on, in the order in which they ran."""
    found, pending = set(), list(ends)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.needs
    return sorted(found, key=lambda node: node.order)


def _tensors_in(nest: Any, kind: type) -> Iterator[Any]:
    if isinstance(nest, kind):
        yield nest
    for each in children(nest).values():
        yield from _tensors_in(each, kind)


def _is_lasting(tensor: Any) -> bool:
    """Return whether a result must stay tied to its call: a gradient flows to that, or a NaN from it."""
    return tensor.requires_grad or is_broken(tensor)


def switches_of(hooks: Hooks, module: Any) -> Switches:
    """Return the plain attributes of a module's parts, and any `forward` that a trainer has swapped in."""
    return [
        (part, {key: x for key, x in vars(part).items() if isinstance(x, SCALARS) or key == "forward"})
        for part in module.modules()
        if not isinstance(part, hooks.data_parallel)  # which a replay keeps to one rank
    ]


def set_switches(switches: Switches) -> None:
    for module, attributes in switches:
        module.__dict__.update(attributes)


def _outputs(calls: Calls, call: Call, result: Any) -> dict[str, Any]:
    written = calls.hooks.written_by(call)
    return calls.tensors_by_path(result) if written is None else {_WRITTEN: written}


class Recorder:
    """Records each call that involves a model, a weight, a region, or a tensor that those have led to."""

    def __init__(self, calls: Calls) -> None:
        self.epoch = 0  # what was computed in an earlier one is a constant, unless it is lasting
        self._calls, self._hooks = calls, calls.hooks
        self._order = itertools.count()
        self._results: ByIdentity[Result] = ByIdentity()
        self._writes: ByIdentity[Node] = ByIdentity()  # the last call that wrote to a tensor or its views

    def result_of(self, tensor: Any) -> Result | None:
        found = self._results.get(tensor)
        return found if found and (found.node.epoch == self.epoch or _is_lasting(tensor)) else None

    def note_scaling(self, losses: Any, scaled: Any) -> None:
        """Let what a scaler has returned stand for the losses that it was given."""
        given = self._calls.tensors_by_path(losses)
        for path, tensor in self._calls.tensors_by_path(scaled).items():
            if path in given and (found := self.result_of(given[path])) is not None:
                self._results[tensor] = found

    def _matters(self, call: Call) -> bool:
        region = active.current.get()
        is_cast = region is not None and region.policy is not None
        if isinstance(call.function, self._hooks.module):
            if is_cast or has_weights(call.function):
                return True
        elif is_cast and self._hooks.op_of(call):
            return True
        return any(
            self.result_of(each) or (each.requires_grad and self._hooks.frontend.is_grad_enabled())
            for each in _tensors_in([call.args, call.kwargs], self._hooks.tensor)
        )

    def record(self, call: Call) -> tuple[Any, Node | None]:
        """Make the call, and return its result with its node, if it has one."""
        if not self._matters(call):
            return call.function(*call.args, **call.kwargs), None
        node, regions = self._node(call), self._calls.regions.count
        result = call.function(*call.args, **call.kwargs)
        node.has_region = node.setting.asked is not None or self._calls.regions.count > regions
        is_stale = node.needs and not node.is_module and all(x.epoch < self.epoch for x in node.needs)
        outputs = _outputs(self._calls, call, result)
        for path, tensor in outputs.items():
            if any(tensor is each for each in node.weights):
                continue
            if is_stale and not _is_lasting(tensor):  # as an RNN's state, which would hold all steps
                self._results.discard(tensor)
                continue
            self._results[tensor] = Result(node, path)
            if call.args and tensor is call.args[0]:
                self._writes[self._hooks.owner_of(tensor)] = node
        return result, node if outputs else None

    def _node(self, call: Call) -> Node:
        hooks, function, setting = self._hooks, call.function, self._calls.setting()
        is_module = isinstance(function, hooks.module)
        node = Node(next(self._order), self.epoch, function, is_module, [], {}, setting, [], [])

        def stand_in(tensor: Any) -> Any:
            if (found := self.result_of(tensor)) is not None:
                written = self._writes.get(self._hooks.owner_of(tensor))
                node.needs += [found.node, *filter(None, [written])]
                return found
            if isinstance(tensor, hooks.parameter) or (tensor.requires_grad and tensor.is_leaf):
                node.weights.append(tensor)
                return tensor
            node.has_gap |= tensor.requires_grad and self._hooks.frontend.is_grad_enabled()
            node.is_tainted |= is_broken(tensor.detach())
            return _Constant(hooks.copy_of(tensor), tensor.requires_grad)

        node.args = [_Argument(hooks, each, stand_in) for each in call.args]
        node.kwargs = {name: _Argument(hooks, each, stand_in) for name, each in call.kwargs.items()}
        if node.is_module:
            node.random, node.switches = hooks.frontend.random_state(), switches_of(hooks, function)
        return node


def replay(calls: Calls, nodes: list[Node], *, is_all_cast: bool) -> dict[Node, tuple[Any, dict[str, Any]]]:
    """Make the recorded calls again, inside a `Step`. Return what each gave, whole and as tensors by path."""
    given: dict[Node, tuple[Any, dict[str, Any]]] = {}
    imposed = active.imposed()

    def resolve(part: Any) -> Any:
        if isinstance(part, Result):
            return given[part.node][1][part.path]
        if not isinstance(part, _Constant):
            return part
        with calls.hooks.unseen():
            values = calls.widened(part.values) if imposed and imposed.is_exact else part.values
            return values.detach().requires_grad_(part.requires_grad).clone()

    for node in nodes:
        if node.random is not None:
            calls.hooks.frontend.set_random_state(node.random)
        set_switches(node.switches)
        args = tuple(each.rebuilt(resolve) for each in node.args)
        call = Call(node.function, args, {name: each.rebuilt(resolve) for name, each in node.kwargs.items()})
        result = calls.replay(call, node.setting, is_all_cast=is_all_cast)
        given[node] = result, _outputs(calls, call, result)
    return given
