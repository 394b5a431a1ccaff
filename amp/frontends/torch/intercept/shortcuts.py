"""Shortcuts: what to run for a call like one that the dispatcher has decided before.

The mode's native `__torch_function__` finds one by the call's *signature*, which holds all that a plan may
depend on. If the thread's state could change the answer, that is part of the key too. A call that needs no
cast of amp's then runs no Python at all.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from amp.frontends import events
from amp.frontends.paths import paths_of_op, running
from amp.frontends.torch import native, private
from amp.frontends.torch.intercept import comparable, flags
from amp.frontends.torch.plan.catalog import Role, describe
from amp.frontends.torch.plan.invocation import Invocation, Slot, taken, tensor_slots
from amp.frontends.torch.plan.planner import Plan, fit_of, is_exporting, is_weight_update, reads_numbers
from amp.frontends.torch.run.executor import runner_of
from amp.frontends.torch.run.lookups import may_repeat
from amp.frontends.torch.tensors import LOW
from amp.frontends.torch.training.modules import has_ever_marked
from amp.frontends.weights import UPDATES, is_master, masters_override
from amp.policy import active, entries
from amp.policy.active import Caster, Region
from amp.policy.decision import Decision
from amp.support.dtypes import FLOAT32

Action = tuple[Callable[..., Any], Any]  # what to call, and the class of a block to enter first or None

NOT_OPS: set[Callable[..., Any]] = set()  # such as attributes, which need nothing in any state
# The profiler range around a running `Optimizer.step`: unlike a step hook, it also ends on an error.
optimizer_step: ContextVar[object] = ContextVar("amp_optimizer_step", default=None)
# Shortcuts hold only while these have their defaults.
DEFAULTS: dict[ContextVar[Any], object] = {
    events.observers: (),
    masters_override: None,
    optimizer_step: None,
    comparable.draws_alike: False,
}

_SETTINGS = (bool, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)
_MOST_SIGNATURES = 4096
_STATE: native.Probes = (
    *flags.PROBES,
    functools.partial(getattr, *private.EXPORTING),
    private.is_jit_tracing,
    torch.is_grad_enabled,
)
_MARK, _MARK_OF_BASE = ((hasattr, UPDATES),), ("_base", (hasattr, UPDATES))
_fit = functools.lru_cache(maxsize=1 << 14)(lambda number: number and fit_of(number))


def has_own_ops(kind: type) -> bool:
    """Return True if an operand's class implements ops itself, so that its parts are not ours to cast."""
    if kind.__module__.startswith("torch.nested"):
        return False
    return not issubclass(kind, Tensor) or private.runs_its_own_ops(kind)


@functools.cache
def _readers(*attributes: str, numbers: Any, finds_masters: bool) -> native.Readers:
    """Return the readers for a signature with these attributes of each tensor, and this fact of a number."""

    def choose(kind: type) -> native.Reader:
        if issubclass(kind, Tensor) and not has_own_ops(kind):
            marks = (_MARK, _MARK_OF_BASE) if finds_masters else () if kind is Tensor else (_MARK,)
            return *((name,) for name in attributes), *marks
        if kind in (int, float):
            return (((numbers,),),) if numbers else ()
        if kind in _SETTINGS:
            return native.AS_IT_IS
        return (
            native.BY_ITEMS if kind in (tuple, list, torch.Size) else () if kind is slice else native.UNKNOWN
        )

    private.only_inlined(choose)
    return native.Readers(choose)


_tables: weakref.WeakValueDictionary[int, _Table] = weakref.WeakValueDictionary()


class _Table(dict[Callable[..., Any], tuple[native.Readers, dict[bytes, Any]]]):
    """The shortcuts under one policy: for each function, how to read its calls and what to run for them."""

    def __init__(self, finds_masters: bool) -> None:
        self.finds_masters = finds_masters  # if not, a view is not traced to its weight
        _tables[id(self)] = self

    def __missing__(self, function: Callable[..., Any]) -> tuple[native.Readers, dict[bytes, Any]]:
        """Return a new row. Each fact takes time, so its signatures leave out what no plan depends on."""
        op = describe(function)
        attributes: tuple[str, ...] = ("dtype", "ndim", "device")
        numbers: Any = _fit if op is not None and reads_numbers(op) else bool
        if op is None or (op.role is Role.VIEW and not op.facts & {"one_dtype", "repeat_values"}):
            attributes, numbers = ("dtype",) if self.finds_masters else (), None
        elif op.role is Role.VIEW or (op.kind and op.role is not Role.CAST) or "repeat_values" in op.facts:
            attributes += ("layout", "requires_grad")
        readers = _readers(*attributes, numbers=numbers, finds_masters=self.finds_masters)
        return self.setdefault(function, (readers, {}))


@functools.lru_cache(maxsize=64)
def table_of(caster: Caster, names_device: bool, finds_masters: bool) -> _Table:
    """Return a caster's shortcuts. With no device named, an accelerator's tensors follow another profile."""
    return _Table(finds_masters)


def attach(region: Region) -> None:
    """Give a region that casts its shortcuts, from its first op on."""
    region.shortcuts = table_of(region.caster(), region.profile is not None, has_ever_marked())


def find_masters_from_now() -> None:
    """Make the tables that are in use trace views to their weights."""
    for table in list(_tables.values()):
        if not table.finds_masters:
            table.finds_masters = True
            table.clear()


def _updates_weights() -> bool:
    return is_weight_update(running.get(), active.current.get())  # type: ignore[arg-type]


class Place:
    """Where the shortcut for a call belongs. Make it before amp switches PyTorch's autocast off."""

    def __init__(
        self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], region: Region
    ) -> None:
        self._function, self._region = function, region
        self._row: dict[bytes, Any] | None = None  # None if the call can have no shortcut
        if is_exporting() or any(variable.get() is not default for variable, default in DEFAULTS.items()):
            return
        tensors = taken(args, kwargs, tensor_slots(args, kwargs))
        self._has_masters = any(is_master(private.owner_of(each)) for each in tensors)
        if region.shortcuts is None:
            attach(region)
        if self._has_masters and not region.shortcuts.finds_masters:  # a weight unpickled by itself
            find_masters_from_now()
        readers, row = region.shortcuts[function]
        if (signature := native.signature(readers, (), args, kwargs)) is None:
            return
        if len(row) >= _MOST_SIGNATURES:
            row.clear()
        self._row, self._signature = row, signature
        self._probes = (*_STATE, _updates_weights) if self._has_masters else _STATE
        self._state = native.signature(readers, self._probes, (), {})

    def _by_state(self, row: dict[bytes, Any]) -> dict[bytes | None, Action]:
        """Return the actions for a signature whose plan depends on the thread's state."""
        entry = row.get(self._signature)
        if entry is None or not isinstance(entry[1], dict):
            entry = row[self._signature] = self._probes, {}
        return entry[1]

    def leave_to_pytorch(self) -> None:
        """Let such calls run as they are, whenever the thread's state is as it is now."""
        if self._row is not None:
            self._by_state(self._row)[self._state] = self._function, None

    def remember(
        self, call: Invocation, plan: Plan | None, decision: Decision, caster: Caster | None,
        decide_again: Callable[..., Any],
    ) -> None:  # fmt: skip
        """Leave a shortcut to the plan. `caster` is None if a `torch.autocast` of the model's had a say."""
        if self._row is None:
            return
        op = call.op
        named = {entries.split(entry)[0] for entry in self._region.caster().policy.scoped_entries}
        is_scoped = bool(call.operands) and not named.isdisjoint((op.name, entries.ANY_OP))
        is_untouched = op.kind == "view" or op.role is Role.CAST or "ignored_by_autocast" in op.facts
        is_wide = "widened_by_cuda_autocast" in op.facts and LOW.isdisjoint(x.dtype for x in call.operands)
        guard = None if is_untouched or is_wide else private.without_native_autocast
        if self._has_masters:
            is_settled = False
        elif op.role in (Role.VIEW, Role.CAST) and "one_dtype" not in op.facts:
            was_decided = caster is not None or not call.operands
            is_settled = was_decided and (plan is None or _only_moves(call))
        else:
            is_settled = plan is None and not is_scoped and _holds_always(call, decision, caster)
        run = self._function if plan is None or is_settled else runner_of(plan, self._function).as_function()
        if is_settled:
            self._row[self._signature] = run, guard
        elif is_scoped:
            by_path = self._by_state(self._row).setdefault(self._state, (_ByPath(call, decide_again), None))[
                0
            ]
            if isinstance(by_path, _ByPath):
                by_path.known[by_path.paths(call.args, call.kwargs, self._region)] = run, decision.scoped
        elif caster is not None and _is_left_to_autocast(call, plan):
            self.leave_to_pytorch()
        else:
            self._by_state(self._row)[self._state] = run, guard if plan is None else None


def _only_moves(call: Invocation) -> bool:
    """Return True for a view whose plan would do nothing: no gradient is summed for a value picked twice."""
    source = call.operands[0]
    return source.dtype in LOW and not (source.requires_grad and may_repeat(call))


def _holds_always(call: Invocation, decision: Decision, caster: Caster | None) -> bool:
    """Return True if a call that needs no plan would need none in any `torch.autocast` of the model's."""
    if not call.operands:
        return True
    if caster is None or call.op.is_product or call.op.name in caster.profile.white:
        return False
    if decision.rule == "uncast":
        return True
    if decision.rule == "black":
        return all(each.dtype is torch.float32 for each in call.operands)
    return decision.rule == "promote" and (
        decision.dtype == FLOAT32 or call.op.name not in caster.profile.black
    )


def _is_left_to_autocast(call: Invocation, plan: Plan | None) -> bool:
    """Return True if PyTorch's own autocast does to this call just what the plan does."""
    if plan is None or plan.masters or plan.dtype is not torch.float32:
        return False
    is_reflected = getattr(call.function, "__name__", "").startswith("__r")  # which makes a 16-bit scalar
    is_on_cuda = all(each.device.type == "cuda" for each in call.operands)
    return "widened_by_cuda_autocast" in call.op.facts and is_on_cuda and not is_reflected


class _ByPath:
    """Runs the calls of one signature that a scoped entry may match, each by the plan for where it is."""

    def __init__(self, call: Invocation, decide: Callable[..., Any]) -> None:
        self._function, self._decide = call.function, decide
        self._slots: tuple[Slot, ...] = tuple(call.slots)
        self.known: dict[tuple[str, ...], tuple[Callable[..., Any], frozenset[str]]] = {}

    def paths(self, args: Any, kwargs: dict[str, Any], region: Region) -> tuple[str, ...]:
        return paths_of_op(running.get(), region, map(private.owner_of, taken(args, kwargs, self._slots)))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        region: Any = active.current.get()
        if (known := self.known.get(self.paths(args, kwargs, region))) is None:
            return self._decide(self._function, args, kwargs, region)
        region.matched |= known[1]
        with private.without_native_autocast():
            return known[0](*args, **kwargs)


for _function in (_ByPath.__call__, _updates_weights, _fit.__wrapped__, native.Readers.__missing__):
    private.only_inlined(_function)
