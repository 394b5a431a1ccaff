"""Running a function of arrays on tensors: twice in Python, and from then on only its kernels.

Around a small op the Python that checks shapes and cuts the work into tasks takes far longer than the kernel.
It does the same for all tensors of the same layouts, so its launches are recorded, as a CUDA graph's are.
"""

from __future__ import annotations

import operator
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from amp import kernels
from amp.frontends.torch.run.zero_copy import (
    allocator_like,
    array_of,
    is_tensor_memory,
    on_pytorch_runtime,
    tensor_of,
)
from amp.kernels import settings
from amp.kernels.memory import owner
from amp.support.blocks import assigned
from amp.support.dtypes import NDArray

_address_of = Tensor.data_ptr


class Replayed:
    """The calls of one function, on one thread, whose tensors have the same layouts each time.

    The function returns a list of arrays and of values that do not depend on the arrays' contents. It is
    replayed only if two calls gave their kernels nothing but the operands, new buffers and the very same
    tables: whatever NumPy computes from the operands is another array each time."""

    def __init__(self) -> None:
        self._tables: list[weakref.ref[NDArray]] | None = None  # of the last call
        self._replay: kernels.Replay | None = None
        self._allocators: list[Callable[[], Tensor]] = []
        self._results: list[Any] = []  # with None in place of each tensor
        self._tensors: list[tuple[int, int, Any]] = []  # its place, its buffer, and where in that it lies

    def run(self, tensors: Sequence[Tensor], function: Callable[..., list[Any]], *more: Any) -> list[Any]:
        """Return `function(arrays, *more)`, with tensors for its arrays. Turn function modes off first."""
        if self._replay is None:
            return self._record(tensors, function, more)
        buffers = [*tensors, *map(operator.call, self._allocators)]
        if not self._replay.run(*map(_address_of, buffers)):  # Python can say what is wrong
            return self._record(tensors, function, more)
        results = self._results.copy()
        for place, number, view in self._tensors:
            results[place] = buffers[number] if view is None else buffers[number].as_strided(*view).detach()
        return results

    def _record(self, tensors: Sequence[Tensor], function: Callable[..., list[Any]], more: Any) -> list[Any]:
        """Run the function, and get ready to replay it if this call's launches were like the last one's."""
        arrays = list(map(array_of, tensors))
        operands = {id(array): tensor for array, tensor in zip(arrays, tensors, strict=True)}
        launches: list[Any] = []
        with on_pytorch_runtime(), assigned(settings.recording, launches):
            found = function(arrays, *more)
            made = {place: owner(each) for place, each in enumerate(found) if isinstance(each, np.ndarray)}
            results = list(found)
            for place in made:
                operand = operands.get(id(found[place]))
                results[place] = tensor_of(found[place]) if operand is None else operand
        if None in launches or not all(map(is_tensor_memory, made.values())):
            return results
        used = [owner(array) for launch in launches for array in (launch.scratch, *launch.arrays)]
        owners = {id(each): each for each in (*arrays, *made.values(), *used)}.values()
        tables = [each for each in owners if not is_tensor_memory(each)]
        earlier, self._tables = self._tables, list(map(weakref.ref, tables))
        if earlier is not None and [id(each()) for each in earlier] == list(map(id, tables)):
            self._prepare(launches, list(filter(is_tensor_memory, owners)), len(arrays), made, results)
        return results

    def _prepare(
        self, launches: list[Any], buffers: list[NDArray], given: int, made: dict[int, NDArray],
        results: list[Any],
    ) -> None:  # fmt: skip
        """Get ready to replay. The first buffers are `given`, and `made` has the one behind each result."""
        numbers = {id(buffer): number for number, buffer in enumerate(buffers)}
        wholes = [tensor_of(buffer) for buffer in buffers]
        shares = Counter(map(id, made.values()))
        self._results, self._tensors = list(results), []
        for place, buffer in made.items():
            number, result, view = numbers[id(buffer)], results[place], None
            whole = wholes[number]
            fills_it = result.numel() == whole.numel() and result.data_ptr() == whole.data_ptr()
            if number >= given and fills_it and shares[id(buffer)] == 1:
                wholes[number] = result
            elif result is not whole:
                if number < given:  # a view of an operand, whose place in its storage may change
                    return
                view = result.shape, result.stride(), result.storage_offset()
            self._results[place] = None
            self._tensors.append((place, number, view))
        self._allocators = list(map(allocator_like, wholes[given:]))
        self._replay = kernels.Replay(launches, buffers)
