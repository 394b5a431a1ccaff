"""One call of a PyTorch function, with its operands picked out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, float32

from amp.frontends.torch import private
from amp.frontends.torch.plan.catalog import Role, TorchOp
from amp.frontends.torch.tensors import LOW, NUMPY_FLOATS
from amp.frontends.weights import is_master
from amp.support.dtypes import FLOAT32, DType

Key = int | str  # an argument's position or keyword
Slot = tuple[Key, int | None]  # and the place in it, if it is a list


def tensor_slots(args: Sequence[Any], kwargs: dict[str, Any], *, any_dtype: bool = False) -> tuple[Slot, ...]:
    """Return where the float tensors are among the arguments, and in lists such as `cat`'s or an LSTM's."""
    slots: list[Slot] = []
    arguments: Iterable[tuple[Key, Any]] = enumerate(args)
    if kwargs:  # the input comes first, however the caller ordered its keywords
        arguments = (*arguments, *sorted(kwargs.items(), key=lambda item: item[0] != "input"))
    for key, value in arguments:
        if isinstance(value, Tensor):
            if (any_dtype or value.dtype in NUMPY_FLOATS) and key != "out":
                slots.append((key, None))
        elif isinstance(value, list | tuple) and key != "out":
            for index, item in enumerate(value):
                if isinstance(item, Tensor) and (any_dtype or item.dtype in NUMPY_FLOATS):
                    slots.append((key, index))
    return tuple(slots)


def taken(args: Sequence[Any], kwargs: dict[str, Any], slots: Iterable[Slot]) -> list[Any]:
    """Return the values that stand in these slots of the arguments."""
    values = []
    for key, index in slots:
        value = args[key] if type(key) is int else kwargs[key]  # type: ignore[index]
        values.append(value if index is None else value[index])
    return values


def replaced(
    args: Sequence[Any], kwargs: dict[str, Any], changes: Iterable[tuple[Slot, Any]]
) -> tuple[list[Any], dict[str, Any]]:
    """Return copies of the arguments with new values in some slots. The caller's own lists do not change."""
    args = list(args)
    kwargs = dict(kwargs)
    for (key, index), value in changes:
        holder: Any = args if type(key) is int else kwargs
        holder[key] = value if index is None else [*holder[key][:index], value, *holder[key][index + 1 :]]
    return args, kwargs


def _operand_slots(op: TorchOp, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Slot, ...]:
    """Return the slots of the floats that the op computes on, without attention's mask objects."""
    slots = tensor_slots(args, kwargs)
    if op.name != "attention" or len(slots) <= 3:
        return slots
    if op.spelling == "flex_attention":  # the rest is what its score function has captured
        return slots[:3]
    pairs = zip(slots, taken(args, kwargs, slots), strict=True)
    return tuple(slot for slot, each in pairs if not private.is_causal_bias(each))


class Invocation:
    """A call and its operands, which stand in the `slots`: by default, the floats that it computes on."""

    __slots__ = ("args", "function", "kwargs", "masters", "op", "operands", "slots")

    def __init__(
        self,
        op: TorchOp,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        slots: Sequence[Slot] | None = None,
    ) -> None:
        self.op = op
        self.function = function
        self.args = args
        self.kwargs = kwargs
        self.slots = _operand_slots(op, args, kwargs) if slots is None else slots
        self.operands: list[Tensor] = taken(args, kwargs, self.slots)
        self.masters: tuple[Slot, ...] = ()  # the operands that are master weights, or views of one

    def find_masters(self, sources: Iterable[Any], in_update: bool) -> None:
        """Record which operands are master weights. An update of weights in fp32 reads them unrounded.

        `sources` has each operand, or the tensor that it is a view of."""
        if in_update and self.op.role is not Role.CAST and LOW.isdisjoint(x.dtype for x in self.operands):
            return
        found = zip(self.slots, self.operands, map(is_master, sources), strict=True)
        self.masters = tuple(slot for slot, each, is_marked in found if is_marked and each.dtype is float32)

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        """Return the argument that was given at this position or under this keyword."""
        return self.args[position] if position < len(self.args) else self.kwargs.get(keyword, default)

    def arguments(self) -> list[tuple[Key, Any]]:
        """Return every argument with its position or keyword."""
        return [*enumerate(self.args), *self.kwargs.items()]

    def placed(self) -> list[tuple[Slot, Tensor]]:
        """Return every operand with its slot."""
        return list(zip(self.slots, self.operands, strict=True))

    @property
    def writes_in_place(self) -> bool:
        kwargs = self.kwargs
        return self.op.role is Role.IN_PLACE or bool(
            kwargs and (kwargs.get("inplace") or kwargs.get("out") is not None)
        )

    @property
    def location(self) -> str:
        """Return the device of the call's data. A 0-d value may stay on the CPU beside them."""
        return next((str(each.device) for each in self.operands if not each.is_cpu), "cpu")

    def dtypes(self, low: DType = FLOAT32) -> tuple[DType, ...]:
        """Return the operands' dtypes, with masters counted as `low`, less any 0-d value beside an array."""
        placed = self.placed()
        counted = placed if self.op.kind == "norm" else [each for each in placed if each[1].ndim] or placed
        return tuple([low if slot in self.masters else NUMPY_FLOATS[each.dtype] for slot, each in counted])

    def run(self, operands: Sequence[Tensor | None]) -> Any:
        """Call the function with these operands in place of its own."""
        args, kwargs = replaced(self.args, self.kwargs, zip(self.slots, operands, strict=True))
        return self.function(*args, **kwargs)

    def forget_operands(self) -> None:
        """Drop the operands, so that the tape can hold this object without keeping them alive."""
        self.args, self.kwargs = replaced(self.args, self.kwargs, [(slot, None) for slot in self.slots])
        self.operands = []
