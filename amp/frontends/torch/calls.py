"""One call of a PyTorch function, with its float operands picked out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from amp.frontends.torch.catalog import Op
from amp.frontends.torch.tensors import NUMPY_FLOATS

Key = int | str  # an argument's position or keyword
Slot = tuple[Key, int | None]  # and the place in it, if it is a list
Steps = Mapping[Slot, Callable[[Any], Any]]  # what to do to some arguments first
Route = Callable[..., Any]  # stands in for a PyTorch function, and keeps no tensor


class Call:
    """Operands are the float tensors among the arguments, and in lists such as `cat`'s or an LSTM's."""

    __slots__ = ("args", "function", "kwargs", "op", "operands", "slots")

    def __init__(
        self,
        op: Op,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        *,
        any_dtype: bool = False,
    ) -> None:
        self.op = op
        self.function = function
        self.args = args
        self.kwargs = kwargs
        self.operands: list[Tensor] = []
        self.slots: list[Slot] = []
        arguments: Iterable[tuple[Key, Any]] = enumerate(args)
        if kwargs:  # the input comes first, however the caller ordered its keywords
            arguments = (*arguments, *sorted(kwargs.items(), key=lambda item: item[0] != "input"))
        for key, value in arguments:
            if isinstance(value, Tensor):
                if (any_dtype or value.dtype in NUMPY_FLOATS) and key != "out":
                    self.operands.append(value)
                    self.slots.append((key, None))
            elif isinstance(value, list | tuple) and key != "out":
                for index, item in enumerate(value):
                    if isinstance(item, Tensor) and (any_dtype or item.dtype in NUMPY_FLOATS):
                        self.operands.append(item)
                        self.slots.append((key, index))

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(keyword, default)

    def arguments(self) -> list[tuple[Key, Any]]:
        return [*enumerate(self.args), *self.kwargs.items()]

    def placed(self) -> list[tuple[Slot, Tensor]]:
        return list(zip(self.slots, self.operands, strict=True))

    @property
    def leads_with_operands(self) -> bool:
        """Whether the operands are the first arguments, one each."""
        return self.slots == [(position, None) for position in range(len(self.slots))]

    def _with(self, operands: Sequence[Tensor | None]) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = list(self.args), dict(self.kwargs)
        for (key, index), operand in zip(self.slots, operands, strict=True):
            holder: Any = args if type(key) is int else kwargs
            if index is None:
                holder[key] = operand
            else:
                holder[key] = [*holder[key][:index], operand, *holder[key][index + 1 :]]
        return args, kwargs

    def run(self, operands: Sequence[Tensor]) -> Any:
        """Call the function with these operands in place of its own."""
        args, kwargs = self._with(operands)
        return self.function(*args, **kwargs)

    def without_operands(self) -> Call:
        """A copy for the tape, which must not keep the fp32 originals alive."""
        bare = Call.__new__(Call)
        bare.op, bare.function, bare.slots, bare.operands = self.op, self.function, self.slots, []
        bare.args, bare.kwargs = self._with([None] * len(self.slots))
        return bare


def after(steps: Steps, route: Route) -> Route:
    """`route`, on arguments that have been through their steps."""
    if not steps:
        return route
    changes = [(key, index, step) for (key, index), step in steps.items()]
    lists = {key for key, index in steps if index is not None}

    def run(*given: Any, **kwargs: Any) -> Any:
        args = list(given)
        holder: Any
        for key in lists:  # the caller's own must not change
            holder = args if type(key) is int else kwargs
            holder[key] = list(holder[key])
        for key, index, step in changes:
            holder = args if type(key) is int else kwargs
            if index is None:
                holder[key] = step(holder[key])
            else:
                holder[key][index] = step(holder[key][index])
        return route(*args, **kwargs)

    return run
