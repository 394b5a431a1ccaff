"""One call of a PyTorch function, with its operands picked out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, float32

from amp.frontends.torch import private
from amp.frontends.torch.plan.catalog import Op, Role
from amp.frontends.torch.tensors import LOW, NUMPY_FLOATS
from amp.frontends.weights import is_master

Key = int | str  # an argument's position or keyword
Slot = tuple[Key, int | None]  # and the place in it, if it is a list


def tensor_slots(args: Sequence[Any], kwargs: dict[str, Any], *, any_dtype: bool = False) -> tuple[Slot, ...]:
    """Of the float tensors among the arguments, and in lists such as `cat`'s or an LSTM's."""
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
    values = []
    for key, index in slots:
        value = args[key] if type(key) is int else kwargs[key]  # type: ignore[index]
        values.append(value if index is None else value[index])
    return values


def replaced(
    args: Sequence[Any], kwargs: dict[str, Any], changes: Iterable[tuple[Slot, Any]]
) -> tuple[list[Any], dict[str, Any]]:
    """New arguments. The caller's own lists do not change."""
    args = list(args)
    kwargs = dict(kwargs)
    for (key, index), value in changes:
        holder: Any = args if type(key) is int else kwargs
        holder[key] = value if index is None else [*holder[key][:index], value, *holder[key][index + 1 :]]
    return args, kwargs


def _operand_slots(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Slot, ...]:
    """A mask object only looks like a float tensor."""
    slots = tensor_slots(args, kwargs)
    if op.name != "attention" or len(slots) <= 3:
        return slots
    if op.spelling == "flex_attention":  # the rest is what its score function has captured
        return slots[:3]
    pairs = zip(slots, taken(args, kwargs, slots), strict=True)
    return tuple(slot for slot, each in pairs if not private.is_causal_bias(each))


class Invocation:
    """The operands are what stands in the `slots`: by default, the floats that the op computes on."""

    __slots__ = ("args", "function", "kwargs", "masters", "op", "operands", "slots")

    def __init__(
        self,
        op: Op,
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
        """`sources` has each operand, or the tensor that it is a view of."""
        if in_update and self.op.role is not Role.CAST and LOW.isdisjoint(x.dtype for x in self.operands):
            return
        found = zip(self.slots, self.operands, map(is_master, sources), strict=True)
        self.masters = tuple(slot for slot, each, is_marked in found if is_marked and each.dtype is float32)

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(keyword, default)

    def arguments(self) -> list[tuple[Key, Any]]:
        return [*enumerate(self.args), *self.kwargs.items()]

    def placed(self) -> list[tuple[Slot, Tensor]]:
        return list(zip(self.slots, self.operands, strict=True))

    @property
    def writes_in_place(self) -> bool:
        kwargs = self.kwargs
        return self.op.role is Role.IN_PLACE or bool(
            kwargs and (kwargs.get("inplace") or kwargs.get("out") is not None)
        )

    def run(self, operands: Sequence[Tensor | None]) -> Any:
        """Call the function with these operands in place of its own."""
        args, kwargs = replaced(self.args, self.kwargs, zip(self.slots, operands, strict=True))
        return self.function(*args, **kwargs)

    def forget_operands(self) -> None:
        """Before it goes on the tape, which must not keep them alive."""
        self.args, self.kwargs = replaced(self.args, self.kwargs, [(slot, None) for slot in self.slots])
        self.operands = []
