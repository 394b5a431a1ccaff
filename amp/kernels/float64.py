"""The kernels for float64, in plain NumPy. Each function has the name of the kernel that it replaces."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from amp.support.dtypes import FLOAT64, LARGEST, NDArray

if TYPE_CHECKING:
    from amp.kernels.images.bands import Geometry, Pair
    from amp.kernels.images.taps import Taps

Function = TypeVar("Function", bound=Callable[..., Any])


def twin(function: Function) -> Function:
    """Send the call to this module's function of the same name when its first array is float64."""
    plain = globals()[function.__name__]

    @functools.wraps(function)
    def dispatch(first: NDArray, *rest: Any) -> Any:
        if first.dtype != FLOAT64:
            return function(first, *rest)
        with np.errstate(all="ignore"):
            return plain(first, *rest)

    return cast(Function, dispatch)


def softmax(x: NDArray, _: object, logarithm: bool) -> Any:
    shifted = x - x.max(-1, keepdims=True, initial=-np.inf)
    logs = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return logs if logarithm else np.exp(logs)


def softmax_backward(y: NDArray, gradient: NDArray, _: object, logarithm: bool) -> Any:
    if logarithm:
        return gradient - np.exp(y) * gradient.sum(-1, keepdims=True)
    return y * (gradient - (gradient * y).sum(-1, keepdims=True))


def cross_entropy(x: NDArray, labels: NDArray, weights: NDArray | None, ignored: int) -> tuple[Any, Any]:
    counts = labels != ignored
    labels = np.where(counts, labels, 0)
    if (labels < 0).any():
        raise IndexError
    picked = softmax(x, None, True).reshape(-1, x.shape[-1])[np.arange(len(labels)), labels]
    shares = counts * (1.0 if weights is None else weights.astype(FLOAT64)[labels])
    return np.where(counts, -picked * shares, 0).reshape(x.shape[:-1]), np.stack([shares, labels])


def cross_entropy_backward(x: NDArray, statistics: NDArray, gradient: NDArray, divisor: NDArray) -> Any:
    shares, labels = statistics.reshape(2, *x.shape[:-1], 1)
    factors = gradient[..., None] * shares / (divisor or 1)
    return (softmax(x, None, False) - (np.arange(x.shape[-1]) == labels)) * factors


def layer_norm(x: NDArray, weight: Any, bias: Any, _: object, centre: bool, eps: float) -> tuple[Any, Any]:
    mean = x.mean(-1, keepdims=True) * centre
    inverse = (np.square(x - mean).mean(-1, keepdims=True) + eps) ** -0.5
    out = (x - mean) * inverse * (1 if weight is None else weight) + (0 if bias is None else bias)
    return out, np.concatenate([mean, inverse], -1)


def layer_norm_backward(
    x: NDArray, gradient: NDArray, weight: Any, statistics: NDArray, _: object, centre: bool
) -> Any:
    normal = (x - statistics[..., :1]) * statistics[..., 1:]
    leading = tuple(range(x.ndim - 1))
    scaled = gradient * (1 if weight is None else weight)
    inner = (
        scaled - scaled.mean(-1, keepdims=True) * centre - normal * (scaled * normal).mean(-1, keepdims=True)
    )
    return inner * statistics[..., 1:], (gradient * normal).sum(leading), gradient.sum(leading)


def channel_sums(x: NDArray, other: NDArray | None, centre: NDArray) -> tuple[Any, Any]:
    centred = x - centre[:, None]
    factor = centred if other is None else other
    return factor.sum(1), (factor * centred).sum(1)


def channel_affine(
    x: NDArray, centre: NDArray, slope: NDArray, offset: NDArray, _: object, *other: NDArray
) -> Any:
    out = (x - centre[:, None]) * slope[:, None] + offset[:, None]
    return out + other[0] * other[1][:, None] if other else out


def blend_statistics(
    batch: NDArray, mean: NDArray, variance: NDArray, rate: float, correction: float
) -> bool:
    pairs = (mean, batch[:, 0] + batch[:, 1]), (variance, batch[:, 2] * correction)
    with np.errstate(all="ignore"):
        blended = [(old, old.astype(FLOAT64) * (1 - rate) + new * rate) for old, new in pairs]
    if not all(np.abs(new).max() <= LARGEST[old.dtype] for old, new in blended):
        return False
    for old, new in blended:
        old[...] = new
    return True


def sum_by_index(rows: NDArray, indices: NDArray, slots: int, _: object) -> NDArray:
    out = np.zeros((slots, rows.shape[1]))
    np.add.at(out, indices, rows)
    return out


def _pairs(rows: Taps, columns: Taps) -> Iterator[tuple[Any, Any, float, float]]:
    """Yield each output pixel with each pixel that it reads, and the row's and the column's weight."""
    for row, column in np.ndindex(rows.outputs, columns.outputs):
        for i, row_weight in rows.windows[row]:
            for j, column_weight in columns.windows[column]:
                yield np.s_[:, row, column], np.s_[:, i, j], row_weight, column_weight


def resample(x: NDArray, rows: Taps, columns: Taps, _: object) -> NDArray:
    out = np.zeros((len(x), rows.outputs, columns.outputs, x.shape[3]))
    for target, source, row_weight, column_weight in _pairs(rows, columns):
        out[target] += x[source] * (row_weight * column_weight)
    return out


def max_pool(x: NDArray, rows: Taps, columns: Taps, *_: object) -> tuple[NDArray, NDArray]:
    out = np.full((len(x), rows.outputs, columns.outputs, x.shape[3]), -np.inf)
    winners = np.full(out.shape, -1.0)
    for target, source, row_weight, column_weight in _pairs(rows, columns):
        wins = (x[source] > out[target]) | np.isnan(x[source]) | (winners[target] < 0)
        out[target][wins], winners[target][wins] = x[source][wins], row_weight + column_weight
    return out, winners


def max_pool_backward(gradient: NDArray, winners: NDArray, rows: Taps, columns: Taps, *_: object) -> NDArray:
    out = np.zeros((len(gradient), rows.inputs, columns.inputs, gradient.shape[3]))
    for target, source, row_weight, column_weight in _pairs(rows, columns):
        out[source] += np.where(winners[target] == row_weight + column_weight, gradient[target], 0)
    return out


def _taps(
    image: NDArray, result: NDArray, window: Any, geometry: Geometry
) -> Iterator[tuple[Any, NDArray, NDArray]]:
    """Yield each tap of the weight, with the views of the image and the result that it joins, by group."""

    def overlap(axis: int, tap: int) -> tuple[slice, slice]:
        step = geometry.stride[axis]
        start = tap * geometry.dilation[axis] - geometry.padding[axis]
        first = max(0, -(start // step))
        stop = max(first, min(result.shape[axis + 1], -((start - image.shape[axis + 1]) // step)))
        return slice(start + first * step, start + stop * step, step), slice(first, stop)

    image, result = (
        x.reshape(*x.shape[:3], geometry.groups, x.shape[3] // geometry.groups) for x in (image, result)
    )
    for i, j in np.ndindex(*window):
        (rows, out_rows), (columns, out_columns) = overlap(0, i), overlap(1, j)
        yield np.s_[..., i, j], image[:, rows, columns], result[:, out_rows, out_columns]


def _by_group(weight: NDArray, geometry: Geometry) -> NDArray:
    return weight.reshape(geometry.groups, len(weight) // geometry.groups, *weight.shape[1:])


def convolve(x: NDArray, weight: NDArray, bias: Any, size: Pair, geometry: Geometry, *_: object) -> Any:
    out = np.zeros((len(x), *size, len(weight)))
    for tap, image, result in _taps(x, out, weight.shape[2:], geometry):
        result += np.einsum("nhwgi,goi->nhwgo", image, _by_group(weight, geometry)[tap], optimize=True)
    return out if bias is None else out + bias


def convolve_transposed(
    x: NDArray, weight: NDArray, bias: Any, size: Pair, geometry: Geometry, *_: object
) -> Any:
    out = np.zeros((len(x), *size, weight.shape[1] * geometry.groups))
    for tap, image, result in _taps(out, x, weight.shape[2:], geometry):
        image += np.einsum("nhwgo,goi->nhwgi", result, _by_group(weight, geometry)[tap], optimize=True)
    return out if bias is None else out + bias


def weight_gradient(x: NDArray, gradient: NDArray, window: Pair, geometry: Geometry, *_: object) -> NDArray:
    out = np.zeros((gradient.shape[3], x.shape[3] // geometry.groups, *window))
    for tap, image, result in _taps(x, gradient, window, geometry):
        _by_group(out, geometry)[tap] = np.einsum("nhwgo,nhwgi->goi", result, image, optimize=True)
    return out
