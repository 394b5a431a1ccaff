"""One call of a PyTorch function, with its float operands picked out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from amp.frontends.torch.catalog import Op
from amp.frontends.torch.tensors import NUMPY_FLOATS

Key = int | str  # an argument's position or keyword


class Call:
    """Operands are the float tensors among the arguments, and in lists such as `cat`'s or an LSTM's."""

    __slots__ = ("args", "function", "kwargs", "op", "operands", "slots")

    def __init__(
        self, op: Op, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self.op = op
        self.function = function
        self.args = args
        self.kwargs = kwargs
        self.operands: list[Tensor] = []
        self.slots: list[tuple[Key, int | None]] = []
        arguments: Iterable[tuple[Key, Any]] = enumerate(args)
        if kwargs:  # the input comes first, however the caller ordered its keywords
            arguments = (*arguments, *sorted(kwargs.items(), key=lambda item: item[0] != "input"))
        for key, value in arguments:
            if isinstance(value, Tensor):
                if value.dtype in NUMPY_FLOATS and key != "out":
                    self.operands.append(value)
                    self.slots.append((key, None))
            elif type(value) in (list, tuple) and key != "out":
                for index, item in enumerate(value):
                    if isinstance(item, Tensor) and item.dtype in NUMPY_FLOATS:
                        self.operands.append(item)
                        self.slots.append((key, index))

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(keyword, default)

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
        if operands is self.operands:
            return self.function(*self.args, **self.kwargs)
        args, kwargs = self._with(operands)
        return self.function(*args, **kwargs)

    def without_operands(self) -> Call:
        """A copy for the tape, which must not keep the fp32 originals alive."""
        bare = Call.__new__(Call)
        bare.op, bare.function, bare.slots, bare.operands = self.op, self.function, self.slots, []
        bare.args, bare.kwargs = self._with([None] * len(self.slots))
        return bare
