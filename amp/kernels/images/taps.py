"""Which inputs each output of a pooling or an interpolation reads along one axis, and with what weights."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from amp.support.dtypes import FLOAT32, NDArray

Window = Sequence[tuple[int, float]]
_SMALL_IMAGE = 128  # rows plus columns


class Taps:
    """A sparse (outputs, inputs) matrix, stored by rows."""

    def __init__(self, windows: Sequence[Window], inputs: int) -> None:
        self.windows = windows
        self.inputs = inputs
        self.outputs = len(windows)
        starts = np.cumsum([0, *map(len, windows)], dtype=np.int64)
        sources = np.array([source for window in windows for source, _ in window], np.int64)
        self.weights: NDArray = np.array([weight for window in windows for _, weight in window], FLOAT32)
        self.tables = starts, sources, self.weights

    @functools.cached_property
    def transposed(self) -> Taps:
        readers: list[list[tuple[int, float]]] = [[] for _ in range(self.inputs)]
        for output, window in enumerate(self.windows):
            for source, weight in window:
                readers[source].append((output, weight))
        return Taps(readers, self.outputs)


def sliding(
    length: int, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: bool
) -> tuple[range, ...]:
    """Return each window's positions, those in the padding included."""
    reach = dilation * (kernel - 1) + 1
    count = (length + 2 * padding - reach + (stride - 1) * ceil_mode) // stride + 1
    if ceil_mode and (count - 1) * stride >= length + padding:
        count -= 1  # the last window must start inside the image or its left padding
    starts = range(-padding, count * stride - padding, stride)
    return tuple(range(start, min(start + reach, length + padding), dilation) for start in starts)


def adaptive(length: int, outputs: int) -> tuple[range, ...]:
    """Return each window's positions for adaptive pooling to `outputs` values."""
    return tuple(range(i * length // outputs, -(-(i + 1) * length // outputs)) for i in range(outputs))


@functools.lru_cache(maxsize=256)
def averaging(spans: tuple[range, ...], length: int, count_padding: bool) -> Taps:
    """Return the taps that average each window."""
    inside = [[i for i in span if 0 <= i < length] for span in spans]
    pairs = zip(inside, spans, strict=True)
    return Taps([[(i, 1 / len(span if count_padding else own)) for i in own] for own, span in pairs], length)


@functools.lru_cache(maxsize=256)
def numbering(spans: tuple[range, ...], length: int, unit: int) -> Taps:
    """Return the taps for max pooling, where a tap's weight is its place in the window, times `unit`."""
    return Taps(
        [[(i, place * unit) for place, i in enumerate(span) if 0 <= i < length] for span in spans], length
    )


def interpolating(
    lengths: Sequence[int], size: Sequence[int], steps: Sequence[float], linear: bool, align_corners: bool
) -> list[Taps]:
    """Return the taps that interpolate along each axis.

    A step is the distance in the input between neighbouring outputs, unless corners align.

    PyTorch's values are followed where a scale factor rounds down to a kept or doubled length. Its linear
    modes copy a kept axis. Its nearest mode copies or repeats one in small images only."""
    is_small_image = len(size) == 2 and sum(size) <= _SMALL_IMAGE
    axes = []
    for length, outputs, step in zip(lengths, size, steps, strict=True):
        if outputs == length if linear else is_small_image and outputs in (length, 2 * length):
            axes.append(_interpolating(length, outputs, length / outputs, False, False))
        else:
            axes.append(_interpolating(length, outputs, step, linear, align_corners))
    return axes


@functools.lru_cache(maxsize=256)
def _interpolating(length: int, outputs: int, step: float, linear: bool, align_corners: bool) -> Taps:
    if not linear:  # the product is taken in fp32, as PyTorch does, or a pixel on a boundary differs
        nearest = (math.floor(np.float32(i) * np.float32(step)) for i in range(outputs))
        return Taps([[(min(source, length - 1), 1.0)] for source in nearest], length)
    windows = []
    for i in range(outputs):
        place = i * (length - 1) / max(1, outputs - 1) if align_corners else (i + 0.5) * step - 0.5
        low, fraction = divmod(min(max(place, 0.0), length - 1.0), 1)
        windows.append([(int(low), 1 - fraction), (int(low) + 1, fraction)][: 2 if fraction else 1])
    return Taps(windows, length)
