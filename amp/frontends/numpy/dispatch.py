"""Running one op of the NumPy front end: find its operands, cast them, compute, and record it on the tape."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from amp import kernels
from amp.frontends import events, paths
from amp.frontends.dispatch import decide
from amp.frontends.flops import backward_flops, count_flops
from amp.frontends.numpy import tape
from amp.frontends.numpy.call import Call
from amp.frontends.numpy.marked import Marked, in_block, mark, weight_read
from amp.frontends.numpy.storage import Storage, as_array, locate
from amp.frontends.numpy.tape import Backward, Node, Saving
from amp.frontends.weights import is_master
from amp.kernels.memory import owner
from amp.kernels.settings import Saturation
from amp.policy import active
from amp.policy.decision import Decision, for_shapes, uncast
from amp.policy.vocabulary import OPS
from amp.primitives.histories import History, history_of
from amp.support.dtypes import FLOAT32, FLOAT64, FLOATS, LOW, DType, NDArray, as_float_dtype
from amp.support.warnings import NotCastWarning, warn_once

# An operand's role, one letter each in `Op.roles`, whose last letter covers any further operands.
VALUE = "v"  # counts in the decision, and is cast down to it
MATRIX = "m"  # the same, but the kernel can round it while packing, which saves the copy
WEIGHT = "w"  # a float that neither counts nor is lowered
INDEX = "i"  # passed as it is

# The names in the vocabulary that this front end can run on tensors.
REGISTRY: set[str] = set()

_COUNTED = VALUE + MATRIX
_SCALARS = (bool, int, float, np.generic)
_outside = functools.lru_cache(maxsize=256)(lambda dtypes: uncast(dtypes, "auto_cast is off"))


Definition = Callable[..., tuple[NDArray, Backward | None]]


class Op:
    """A definition `(call, *arrays, **options) -> (result, backward)` under its name in the vocabulary."""

    def __init__(
        self,
        name: str,
        define: Definition,
        roles: str = VALUE,
        *,
        integers: bool = False,
        view: bool = False,
        for_tensors: bool = True,
    ) -> None:
        self.name = name
        self.define = define
        self.roles = roles
        self.integers = integers or view  # whether integer operands give an integer result, or fp32
        self.view = view
        if for_tensors:  # the others serve `Array` alone, and have no gradient
            REGISTRY.add(name)

    def __call__(self, *operands: Any, dtype: object = None, **options: Any) -> Any:
        """Operands may be tensors, arrays, numbers or None. An explicit `dtype` beats the policy."""
        roles = self.roles.ljust(len(operands), self.roles[-1])
        values = list(operands)
        parents: list[Any] = [None] * len(operands)
        needs = [False] * len(operands)
        counted = []
        tensor = None
        recording = tape.recording.get()
        region = active.current.get()
        frame = paths.running.get()
        low = region.policy.dtype if region is not None and region.policy is not None else None
        if region is not None and not (recording or paths.is_inference(frame, region)):  # an update by hand
            low = low if any(getattr(each, "dtype", None) in LOW for each in operands) else None
        marked: list[Marked] = []
        sources = []  # each tensor, or the leaf that it is a view of
        masters = []  # the positions of those that are read in 16 bits
        for position, value in enumerate(operands):
            if isinstance(value, Storage):
                if value._requires_grad and recording:
                    parents[position] = value._node or value
                    needs[position] = True
                sources.append(value if value._viewed is None else value._viewed)
                tensor, value = value, value._array
                if low is not None and is_master(sources[-1]) and value.dtype == FLOAT32:
                    masters.append(position)
            elif value is None or isinstance(value, _SCALARS):
                continue
            else:
                if isinstance(value, Marked):
                    marked.append(value)
                value = as_array(value)
            values[position] = value
            if value.ndim and roles[position] in _COUNTED:
                counted.append(low if position in masters else value.dtype)
        is_observed = bool(events.observers.get())
        places = list(map(locate, values)) if is_observed else ()
        keeps_float64 = bool(marked) and any(each.keeps_float64 for each in marked)
        if marked and not keeps_float64 and _narrow_float64(operands, values):
            counted = [each.dtype for each in _counted(values, roles) if getattr(each, "ndim", 0)]
        dtypes: Any = _without_float_arrays(values, roles) if FLOATS.isdisjoint(counted) else tuple(counted)

        saturates = False
        weight = weight_read(marked) if marked else None
        frame = weight or frame
        if region is None or region.policy is None:
            decision = _outside(dtypes) if dtype is None else _named_dtype(dtype)
        else:
            caster = region.caster()
            is_plain = dtype is None and caster.policy.recipe is None
            refine = None if is_plain else functools.partial(self._refine, values, dtype)
            decision = decide(self.name, dtypes, region, caster, frame, sources, refine)
            saturates = caster.profile.saturates
        target = self._integer_dtype(values, roles) if decision.dtype is None else decision.dtype
        call = Call(self.name, target, needs, decision, region, frame, events.next_call(), saturates)
        if saturates or is_observed:
            call.reporter = call.new_reporter()
        if decision.recipe is not None and decision.recipe.is_delayed:
            call.history = _history(operands[1])

        if masters and self.view:
            call.dtype = np.result_type(*_counted(values, roles))  # a view of a master is one too
        if decision.reads_masters_whole or dtype is not None:
            masters = []
        if saturates:
            with Saturation() as saturation:
                result, backward = self._run(call, values, parents, roles, options, masters)
            if call.reporter and not tape.replaying.get():
                call.reporter.flag_forward(saturation.happened, caster.profile.name)
        elif dtypes.count(target) == len(values) and not masters:  # nothing to cast
            result, backward = self.define(call, *values, **options)
        else:
            result, backward = self._run(call, values, parents, roles, options, masters)
        if type(backward) is Saving and True in needs:
            _copy_saved_data(backward, operands)

        output: Any = result
        if tensor is not None:
            node = Node(call, backward, parents, result.dtype) if backward and True in needs else None
            if node is not None and (collect := tape.collector.get()) is not None:
                collect(node)
            output = tensor._wrap(result, node)
            if self.view and result.base is not None:
                tensor._share_with(output)
                output._viewed = None if self.name == "cast" else output._viewed  # the model asks for fp32
        elif result.dtype in LOW or (marked and result.dtype in FLOATS):
            is_same_weight = self.view and (self.name != "index" or np.may_share_memory(result, values[0]))
            is_asked = result.dtype == FLOAT64 and (
                keeps_float64 or FLOAT64 not in dtypes or dtype is not None
            )
            output = mark(result, weight if is_same_weight else None, is_asked)
        if is_observed and call.reporter:
            call.reporter.flops = self._flops(values, needs, result, options)
            saturated = saturates and saturation.happened
            places = [*places, locate(result)]
            call.reporter.forward(
                operands, (output,), places, saturated=saturated, in_place="out" in options, options=options
            )
        return output

    def _refine(self, values: list[Any], dtype: object, decision: Decision) -> Decision:
        """Apply a dtype that the call names, and take a recipe away from shapes that do not fit it."""
        if dtype is not None:
            return _named_dtype(dtype)
        if decision.recipe is None:
            return decision
        return for_shapes(decision, self.name, np.shape(values[0]), np.shape(values[1]), warns=True)

    def _flops(
        self, values: list[Any], needs: list[bool], result: NDArray, options: dict[str, Any]
    ) -> tuple[int, int]:
        """Return the FLOPs of the forward and the backward pass."""
        if self.name not in OPS or OPS[self.name].kind not in ("matmul", "conv"):
            return 0, 0
        count = {"attention": 3, "einsum": len(values)}.get(self.name, 2)
        shapes = [np.shape(each) for each in values[:count]]
        forward = count_flops(self.name, shapes, result.shape, options.get("equation"))
        return forward, backward_flops(forward, needs[:count])

    def _integer_dtype(self, values: list[Any], roles: str) -> DType:
        counted = _counted(values, roles)
        if not self.integers or any(isinstance(value, float | np.floating) for value in counted):
            return FLOAT32
        return np.result_type(*counted)

    def _run(
        self, call: Call, values: list[Any], parents: list[Any], roles: str, options: dict[str, Any],
        masters: list[int],
    ) -> tuple[NDArray, Backward | None]:  # fmt: skip
        target = call.dtype
        low: Any = call.region and call.region.low_dtype
        picks = self.view or self.name == "embedding"  # and then rounds what it has picked
        for position in masters if target == FLOAT32 and not picks else ():
            values[position] = _prepare(values[position], low, lower=roles[position] in _COUNTED)
        for position, value in enumerate(() if self.view else values):
            if type(value) is np.ndarray and value.dtype != target and (role := roles[position]) != INDEX:
                # What an op made would be kept for backward, so it is worth a copy that halves it.
                is_kept = type(parents[position]) is Node and call.decision.recipe is None
                folds = role == MATRIX and (position in masters or not is_kept)
                values[position] = _prepare(value, target, lower=role != WEIGHT and not folds)
        result, backward = self.define(call, *values, **options)
        is_read = masters and picks and self.name not in ("cast", "copy") and result.dtype == FLOAT32
        if is_read and not np.may_share_memory(result, values[0]):
            result = kernels.cast(kernels.cast(result, low), low if self.view else target)
        return result, backward


def _copy_saved_data(backward: Saving, operands: tuple[Any, ...]) -> None:
    """The program may refill a batch's memory before backward, and no write to a plain array is logged."""
    for operand in operands:
        if isinstance(operand, Storage):
            source = operand if operand._viewed is None else operand._viewed
            operand = None if source._requires_grad or hasattr(source, "master_grad") else operand._array
        if isinstance(operand, np.ndarray):
            backward.saved = tuple(
                np.array(each) if isinstance(each, np.ndarray) and owner(each) is owner(operand) else each
                for each in backward.saved
            )


def _narrow_float64(operands: tuple[Any, ...], values: list[Any]) -> bool:
    """In a block, beside an `Array`, float64 is only what `np.zeros` gave. Returns whether there was any."""
    narrowed = False
    for position, value in enumerate(values):
        is_float64 = type(value) is np.ndarray and value.dtype == FLOAT64
        if is_float64 and in_block() and not isinstance(operands[position], Storage):
            values[position] = kernels.cast(value, FLOAT32)
            narrowed = True
    return narrowed


def _history(weight: Any) -> History | None:
    """That of the leaf which the weight is, or is a rearrangement or a cast of."""
    if isinstance(weight, Storage):
        source: Any = weight._node or weight
        while type(source) is Node and source.call.op in ("transpose", "reshape", "cast"):
            source = source.parents[0]
        if isinstance(source, Storage):
            return history_of(source)
    warn_once(
        "delayed scaling keeps its history with a tensor that is a leaf, such as a Parameter. This weight is "
        "none, so its layer is scaled by its current values, as under fp8-tensorwise",
        NotCastWarning,
    )
    return None


def _named_dtype(dtype: object) -> Decision:
    return uncast((as_float_dtype(dtype),), "the call names its dtype")


def _counted(values: list[Any], roles: str) -> list[Any]:
    return [
        value for value, role in zip(values, roles, strict=False) if role in _COUNTED and value is not None
    ]


def _without_float_arrays(values: list[Any], roles: str) -> tuple[DType, ...]:
    """With no float array to defer to, 0-d values count; failing those, NumPy's scalars."""
    for kind in (np.ndarray, np.generic):
        found = [value.dtype for value in _counted(values, roles) if isinstance(value, kind)]
        if found:
            return tuple(found)
    return ()


def _prepare(value: NDArray, target: DType, lower: bool) -> NDArray:
    """Kernels widen as they load, so only narrowing needs a copy."""
    if target == FLOAT64 or target not in FLOATS:
        return kernels.cast(value, target)
    if value.dtype == FLOAT64 or value.dtype not in FLOATS:
        return kernels.cast(value, FLOAT32)
    return kernels.cast(value, target) if lower and value.ndim and target in LOW else value


def op(
    name: str, roles: str = VALUE, *, integers: bool = False, view: bool = False
) -> Callable[[Definition], Op]:
    return lambda define: Op(name, define, roles, integers=integers, view=view)
