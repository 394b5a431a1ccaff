"""Running one op of the NumPy front end: find its operands, cast them, compute, and record it on the tape."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

from amp import kernels
from amp.formats.reference import without_subnormals
from amp.frontends import events, paths
from amp.frontends.dispatch import decide
from amp.frontends.flops import backward_flops, count_flops
from amp.frontends.numpy import tape
from amp.frontends.numpy.call import Call
from amp.frontends.numpy.marked import Marked, in_block, key_path_among, mark
from amp.frontends.numpy.storage import Storage, as_array, locate
from amp.frontends.numpy.tape import Backward, Node, Saving
from amp.frontends.paths import Frame, KeyPath
from amp.frontends.weights import is_master
from amp.kernels.memory import owner
from amp.kernels.settings import Saturation
from amp.policy import active
from amp.policy.active import Region
from amp.policy.decision import Decision, for_shapes, uncast
from amp.policy.vocabulary import OPS, having
from amp.primitives.histories import history_or_warn
from amp.support.dtypes import FLOAT32, FLOAT64, FLOATS, LARGEST, LOW, DType, NDArray, as_float_dtype

# An operand's role, one letter each in `NumpyOp.roles`, whose last letter covers any further operands.
VALUE = "v"  # counts in the decision, and is cast down to it
MATRIX = "m"  # like VALUE, but the kernel can round it while packing, which saves the copy
WEIGHT = "w"  # a float that neither counts nor is lowered
INDEX = "i"  # passed as it is
# A device's kernel takes one dtype, so under a policy a float in these roles counts and is cast like a VALUE.
TARGET = "t"  # a loss's target or weight, and otherwise a WEIGHT
LABEL = "l"  # otherwise an INDEX
MASK = "k"  # likewise. Its finite values are first clamped to the dtype's range
_OTHERWISE = {TARGET: WEIGHT, LABEL: INDEX, MASK: INDEX}

# The names in the vocabulary that this front end can run on tensors.
REGISTRY: set[str] = set()

_USUAL_OPERANDS = 8  # an op holds the roles of this many ready
_COUNTED = VALUE + MATRIX + TARGET + LABEL + MASK
_KEEP_SCALARS = having("arithmetic") | having("fill")
_SCALARS = (bool, int, float, np.generic)
_outside = functools.lru_cache(maxsize=256)(lambda dtypes: uncast(dtypes, "auto_cast is off"))


Definition = Callable[..., tuple[NDArray, Backward | None]]
# While there are observers, this is given each op's result, and returns what the caller gets in its place.
# ONNX export sets it.
replace_result: ContextVar[Callable[[Any], Any] | None] = ContextVar("amp_replace_result", default=None)


class NumpyOp:
    """An op of the vocabulary, computed by `define(call, *arrays, **options) -> (result, backward)`."""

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
        roles = roles.ljust(_USUAL_OPERANDS, roles[-1])
        self.roles = "".join(_OTHERWISE.get(role, role) for role in roles)
        self._roles_under_policy = {place: role for place, role in enumerate(roles) if role in _OTHERWISE}
        self.integers = integers or view  # whether integer operands give an integer result, or fp32
        self.view = view
        if for_tensors:  # the others serve `Array` alone, and have no gradient
            REGISTRY.add(name)

    def __call__(self, *operands: Any, dtype: object = None, **options: Any) -> Any:
        """Run the op on tensors, arrays, numbers or None. An explicit `dtype` overrides the policy.

        Every op passes through here, so the usual path is inline and only the rarer ones are methods."""
        count = len(operands)
        roles = self.roles if count <= _USUAL_OPERANDS else self.roles.ljust(count, self.roles[-1])
        region, frame = active.current.get(), paths.running.get()
        values, counted, parents, needs, tensor, bases, masters, marked = _unwrap(
            operands, roles, region, frame
        )
        places = list(map(locate, values)) if events.observers.get() else None
        key_path, keeps_float64 = None, False
        if marked:
            key_path, keeps_float64 = _read_marks(marked, operands, values, roles, counted)
            frame = key_path or frame

        # Decide the precision.
        if self._roles_under_policy and region is not None and region.policy is not None:
            roles = self._count_under_policy(values, roles, counted, masters, region.policy.dtype)
        dtypes: Any = _scalar_dtypes(values, roles) if FLOATS.isdisjoint(counted) else tuple(counted)
        if region is None or region.policy is None:
            decision, saturates = _outside(dtypes) if dtype is None else _named_dtype(dtype), False
        else:
            caster = region.caster()
            is_plain = dtype is None and caster.policy.recipe is None
            refine = None if is_plain else functools.partial(self._refine, values, dtype)
            decision = decide(self.name, dtypes, region, caster, frame, bases, refine)
            saturates = caster.profile.saturates
        target = self._integer_dtype(values, roles) if decision.dtype is None else decision.dtype
        call = Call(self.name, target, needs, decision, region, frame, events.next_call(), saturates)
        if decision.recipe is not None and decision.recipe.is_delayed:
            call.history = history_or_warn(_leaf_behind(operands[1]))
        if masters:
            if self.view:  # a view of a master is a master too
                call.dtype = np.result_type(*_counted(values, roles))
            if decision.reads_masters_whole or dtype is not None:
                masters = []

        # Compute.
        if saturates or places is not None:
            result, backward, saturated = self._run_reported(call, values, parents, roles, options, masters)
        elif not masters and dtypes.count(target) == count:  # nothing to cast
            result, backward = self.define(call, *values, **options)
        else:
            result, backward = self._cast_and_run(call, values, parents, roles, options, masters)

        if decision.flushes and not self.view:
            result = without_subnormals(result, target)

        # Record the op on the tape, and wrap its result.
        output, node = result, None
        if backward is not None and True in needs:
            if type(backward) is Saving:
                _copy_saved_data(backward, operands)
            node = Node(call, backward, parents, result.dtype)
            if (collect := tape.collector.get()) is not None:
                collect(node)
        if tensor is not None:
            output = tensor._wrap(result, node)
            if self.view and result.base is not None:
                tensor._share_with(output, is_cast=self.name == "cast")
        elif result.dtype in LOW or (marked and result.dtype in FLOATS):
            is_same_weight = self.view and (self.name != "index" or np.may_share_memory(result, values[0]))
            asks_float64 = keeps_float64 or dtype is not None or FLOAT64 not in dtypes
            output = mark(
                result, key_path if is_same_weight else None, asks_float64 and result.dtype == FLOAT64
            )
        if places is None:
            return output
        return self._report(call, operands, values, output, places, saturated, options)

    def _count_under_policy(
        self, values: list[Any], roles: str, counted: list[Any], masters: list[int], low: DType
    ) -> str:
        """Return the roles with targets and masks that are floats among them, and add those to `counted`.

        One in float64, which is NumPy's default, becomes fp32 in `values` unless the op runs in float64."""
        given = list(roles)
        for position, value in enumerate(values):
            if position in self._roles_under_policy and type(value) is np.ndarray and value.dtype in FLOATS:
                given[position] = self._roles_under_policy[position]
                if value.dtype == FLOAT64 and FLOAT64 not in counted:
                    value = values[position] = kernels.cast(value, FLOAT32)
                if value.ndim:
                    counted.append(low if position in masters else value.dtype)
        return "".join(given)

    def _refine(self, values: list[Any], dtype: object, decision: Decision) -> Decision:
        """Apply a dtype that the call names, and take a recipe away from shapes that do not fit it."""
        if dtype is not None:
            return _named_dtype(dtype)
        if decision.recipe is None:
            return decision
        return for_shapes(decision, self.name, np.shape(values[0]), np.shape(values[1]), warns=True)

    def _integer_dtype(self, values: list[Any], roles: str) -> DType:
        """Return the dtype of the result of an op that has no float array among its operands."""
        counted = _counted(values, roles)
        if not self.integers or any(isinstance(value, float | np.floating) for value in counted):
            return FLOAT32
        return np.result_type(*counted)

    def _cast_and_run(
        self, call: Call, values: list[Any], parents: list[Any], roles: str, options: dict[str, Any],
        masters: list[int],
    ) -> tuple[NDArray, Backward | None]:  # fmt: skip
        """Cast the operands in `values` as their roles require, and run the definition."""
        target = call.dtype
        low: Any = call.region and call.region.low_dtype
        selects = self.view or self.name == "embedding"  # such an op rounds only the values that it selects
        for position in masters if target == FLOAT32 and not selects else ():
            values[position] = _cast_operand(values[position], low, lower=roles[position] in _COUNTED)
        for position, value in enumerate(() if self.view else values):
            if type(value) is np.ndarray and value.dtype != target and (role := roles[position]) != INDEX:
                # An activation is kept for backward, so it is worth a copy that halves it.
                is_kept = type(parents[position]) is Node and call.decision.recipe is None
                kernel_rounds = role == MATRIX and (position in masters or not is_kept)
                if role == MASK and target in LOW:
                    values[position] = kernels.elementwise("clamp_finite", target, value, LARGEST[target])
                else:
                    lower = is_rounded(self.name, role, value.ndim, call.decision) and not kernel_rounds
                    values[position] = _cast_operand(value, target, lower)
        result, backward = self.define(call, *values, **options)
        from_master = masters and selects and self.name not in ("cast", "copy") and result.dtype == FLOAT32
        if from_master and not np.may_share_memory(result, values[0]):
            result = kernels.cast(kernels.cast(result, low), low if self.view else target)
        return result, backward

    def _run_reported(self, call: Call, *arguments: Any) -> tuple[NDArray, Backward | None, bool]:
        """Give the call a reporter and run it. Also return whether a saturating device clamped a value."""
        call.reporter = call.new_reporter()
        if not call.saturates or call.region is None:
            return *self._cast_and_run(call, *arguments), False
        with Saturation() as saturation:
            result, backward = self._cast_and_run(call, *arguments)
        if not tape.replaying.get():
            call.reporter.flag_forward(saturation.happened, call.region.caster().profile.name)
        return result, backward, saturation.happened

    def _report(
        self, call: Call, operands: tuple[Any, ...], values: list[Any], output: Any, places: list[Any],
        saturated: bool, options: dict[str, Any],
    ) -> Any:  # fmt: skip
        """Send the forward event to the observers, and return what the op's caller gets."""
        assert call.reporter is not None
        if self.name in OPS and OPS[self.name].kind in ("matmul", "conv"):
            factors = {"attention": 3, "einsum": len(values)}.get(self.name, 2)
            shapes = [np.shape(each) for each in values[:factors]]
            flops = count_flops(self.name, shapes, output.shape, options.get("equation"))
            call.reporter.flops = flops, backward_flops(flops, call.needs[:factors])
        places = [*places, locate(output)]
        call.reporter.forward(
            operands, (output,), places, saturated=saturated, in_place="out" in options, options=options
        )
        return output if (replace := replace_result.get()) is None else replace(output)


def _unwrap(operands: tuple[Any, ...], roles: str, region: Region | None, frame: Frame | None) -> Any:
    """Return the operands as plain arrays, and what else the dispatcher must know of them."""
    values = list(operands)
    counted = []  # the dtypes that count in the decision
    parents: list[Any] = [None] * len(values)  # on the tape
    needs = [False] * len(values)  # whether each needs a gradient
    tensor = None  # the last operand that is one
    bases = []  # each tensor, or the leaf that it is a view of
    masters = []  # the positions of the master weights that are read in 16 bits
    marked = []  # the operands that are `Array`s
    recording = tape.recording.get()
    low = None if region is None or region.policy is None else region.policy.dtype
    # A weight update by hand runs off the tape, outside inference and all in fp32. It reads masters whole.
    may_be_update = not recording and region is not None and not paths.is_inference(frame, region)
    if may_be_update and not any(getattr(each, "dtype", None) in LOW for each in operands):
        low = None
    for position, value in enumerate(operands):
        if isinstance(value, Storage):
            if value._requires_grad and recording:
                parents[position] = value._node or value
                needs[position] = True
            bases.append(base := value if value._viewed is None else value._viewed)
            tensor, value = value, value._array
            if low is not None and is_master(base) and value.dtype == FLOAT32:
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
    return values, counted, parents, needs, tensor, bases, masters, marked


def _read_marks(
    marked: list[Marked], operands: tuple[Any, ...], values: list[Any], roles: str, counted: list[Any]
) -> tuple[KeyPath | None, bool]:
    """Return the key path of a call on `Array`s, and whether one of them was asked to be float64.

    If none was, a float64 operand inside a block only has NumPy's default dtype, as from `np.zeros`. It then
    becomes fp32 in `values` and in `counted`."""
    key_path = key_path_among(marked)
    for each in marked:
        if each.keeps_float64:
            return key_path, True
    for position, value in enumerate(values):
        is_float64 = type(value) is np.ndarray and value.dtype == FLOAT64
        if is_float64 and in_block() and not isinstance(operands[position], Storage):
            values[position] = kernels.cast(value, FLOAT32)
            counted[:] = [each.dtype for each in _counted(values, roles) if getattr(each, "ndim", 0)]
    return key_path, False


def _copy_saved_data(backward: Saving, operands: tuple[Any, ...]) -> None:
    """Make backward keep its own copy of any operand that is data, not a weight or an activation.

    The program may refill a batch's memory before backward, and no write to a plain array is logged."""
    for operand in operands:
        if isinstance(operand, Storage):
            source = operand if operand._viewed is None else operand._viewed
            operand = None if source._requires_grad or hasattr(source, "master_grad") else operand._array
        if isinstance(operand, np.ndarray):
            memory = owner(operand)
            backward.saved = tuple(
                np.array(each) if isinstance(each, np.ndarray) and owner(each) is memory else each
                for each in backward.saved
            )


def _leaf_behind(weight: Any) -> Storage | None:
    """Return the leaf tensor that this weight is, or comes from through transposes, reshapes and casts."""
    source = getattr(weight, "_node", None) or weight
    while type(source) is Node and source.call.op in ("transpose", "reshape", "cast"):
        source = source.parents[0]
    return source if isinstance(source, Storage) else None


def _named_dtype(dtype: object) -> Decision:
    """Return the decision for a call that names its own dtype."""
    return uncast((as_float_dtype(dtype),), "the call names its dtype")


def _counted(values: list[Any], roles: str) -> list[Any]:
    """Return the operands whose roles count in the decision."""
    return [
        value for value, role in zip(values, roles, strict=False) if role in _COUNTED and value is not None
    ]


def _scalar_dtypes(values: list[Any], roles: str) -> tuple[DType, ...]:
    """Return the dtypes that decide an op with no float array among its operands.

    Arrays count then, 0-d ones too, and if there are none, NumPy's scalars."""
    for kind in (np.ndarray, np.generic):
        found = [value.dtype for value in _counted(values, roles) if isinstance(value, kind)]
        if found:
            return tuple(found)
    return ()


def is_rounded(op: str, role: str, ndim: int, decision: Decision) -> bool:
    """Return whether a float operand in this role, with so many axes, is rounded for an op in 16 bits.

    As on PyTorch, a policy spares a 0-d value only in arithmetic and as a fill."""
    if decision.rule == "uncast":
        return role in (VALUE, MATRIX) and ndim > 0
    return role in _COUNTED and (ndim > 0 or op not in _KEEP_SCALARS)


def _cast_operand(value: NDArray, target: DType, lower: bool) -> NDArray:
    """Return an operand in a dtype that the kernel for `target` can read, and in 16 bits if `lower` is set.

    Kernels widen as they load, so only narrowing needs a copy."""
    if target == FLOAT64 or target not in FLOATS:
        return kernels.cast(value, target)
    if value.dtype == FLOAT64 or value.dtype not in FLOATS:
        return kernels.cast(value, FLOAT32)
    return kernels.cast(value, target) if lower and target in LOW else value


def op(
    name: str, roles: str = VALUE, *, integers: bool = False, view: bool = False
) -> Callable[[Definition], NumpyOp]:
    """Return a decorator that makes a definition into an op."""
    return lambda define: NumpyOp(name, define, roles, integers=integers, view=view)
