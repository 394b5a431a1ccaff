"""How arrays lie in memory."""

from __future__ import annotations

from collections.abc import Sequence

from amp.support.dtypes import NDArray


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return count + -count % size


def memory_order(strides: Sequence[int]) -> list[int]:
    """Return the axes from the outermost in memory to the innermost."""
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def dense_strides(shape: Sequence[int], order: Sequence[int], itemsize: int) -> tuple[int, ...]:
    strides = [0] * len(shape)
    for axis in reversed(order):
        strides[axis] = itemsize
        itemsize *= shape[axis]
    return tuple(strides)


def is_dense(array: NDArray) -> bool:
    """Return whether the elements fill one run of memory from the first, in any order of axes."""
    return array.flags.c_contiguous or array.transpose(memory_order(array.strides)).flags.c_contiguous
