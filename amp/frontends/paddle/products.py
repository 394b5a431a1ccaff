"""Paddle's products and convolutions on amp's primitives, which read and write its memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from amp import kernels
from amp.formats.records import OpPrecision
from amp.frontends.paddle import tape
from amp.frontends.paddle.rounding import Rounding
from amp.frontends.paddle.tensors import RAW, array_of, base_of, dtype_of, tensor_of
from amp.primitives.base import Gradients, Request, Saved
from amp.primitives.histories import history_or_warn
from amp.primitives.images import ConvolutionPrimitive
from amp.primitives.matrix_unit import Kernels
from amp.primitives.products import MatMul
from amp.primitives.quantised import QuantisedLinear, Tally
from amp.support.dtypes import FLOAT32, NDArray

Run = Callable[..., Tensor]  # `run(primitive, *operands)`


class _Quantised(NamedTuple):
    """`x @ weight + bias` under a recipe."""

    layer: QuantisedLinear

    def forward(self, request: Request, x: NDArray, weight: NDArray, bias: Any) -> tuple[NDArray, Saved]:
        out, saved = self.layer.forward(request.needs, kernels.reshape(x, (-1, x.shape[-1])), weight.T, bias)
        return out.reshape(*x.shape[:-1], -1), saved

    def backward(self, request: Request, saved: Saved, gradient: NDArray) -> Gradients:
        rows = kernels.reshape(gradient, (-1, gradient.shape[-1]))
        by_x, by_weight, by_bias = self.layer.backward(request.needs, saved, rows)
        by_x = by_x.reshape(*gradient.shape[:-1], -1) if request.needs[0] else None
        return by_x, by_weight.T if request.needs[1] else None, by_bias


class _GradientOf(NamedTuple):
    """One factor's gradient as a primitive itself, with the result's gradient in that factor's place."""

    product: Any
    position: int
    factor: NDArray  # of which only the shape and the dtype count

    def _by(self, position: int, precision: OpPrecision, factors: list[NDArray], gradient: NDArray) -> Any:
        request = Request(precision, [position == 0, position == 1, False])
        return self.product.backward(request, self.product.saved(request, *factors, None), gradient)[position]

    def _with(self, factor: NDArray, operands: Sequence[NDArray]) -> list[NDArray]:
        return [factor if position == self.position else operands[position] for position in (0, 1)]

    def forward(self, request: Request, *operands: NDArray) -> tuple[NDArray, Saved]:
        factors = self._with(self.factor, operands)
        return self._by(self.position, request.precision, factors, operands[self.position]), operands

    def backward(self, request: Request, saved: Saved, gradient: NDArray) -> Gradients:
        factors = self._with(gradient, saved)
        by_other = self._by(1 - self.position, request.precision, factors, saved[self.position])
        return self._with(self.product.forward(request, *factors, None)[0], [by_other] * 2)


def _second_order(
    again: Run, primitive: Any, operands: Sequence[Any], gradient: Tensor, needs: Sequence[bool]
) -> list[Tensor | None]:
    """Return a product's gradients on the tape. They are products too."""
    if not (operands and hasattr(primitive, "saved")):
        raise NotImplementedError(
            "this product has no such derivative: amp gives none under a recipe or inside a recomputation, "
            "and no third one. Put the layer on custom_black_list"
        )
    first, second = operands[:2]
    return [
        again(_GradientOf(primitive, 0, array_of(first)), gradient, second) if needs[0] else None,
        again(_GradientOf(primitive, 1, array_of(second)), first, gradient) if needs[1] else None,
        gradient.astype(operands[2].dtype).sum(list(range(gradient.ndim - 1))) if needs[2] else None,
    ]


class _Packed(NamedTuple):
    """A saved array that the hooks of `saved_tensors_hooks` hold."""

    unpack: Callable[[], Tensor]

    @classmethod
    def of(cls, array: NDArray) -> _Packed:
        pack, unpack = tape.saved_tensor_hooks
        return cls(functools.partial(unpack, pack(tensor_of(kernels.contiguous(array)))))


def _run_primitive(rounding: Rounding, primitive: Any, *operands: Tensor | None) -> Tensor:
    """Run a primitive, and put it on the tape."""
    request = Request(rounding.decision.precision, [tape.is_recorded(each) for each in operands])
    arrays = [None if each is None else array_of(each) for each in operands]
    result, saved = rounding.on_device(False, primitive.forward, request, *arrays)
    dtypes = [FLOAT32 if each is None else dtype_of(each) for each in operands]
    kept: list[Any] = [saved, operands]
    if tape.saved_tensor_hooks and any(request.needs):
        kept = [[_Packed.of(each) if isinstance(each, np.ndarray) else each for each in saved], ()]
    versions = [each.inplace_version for each in kept[1][:2]]

    def backward(gradient: Tensor) -> Sequence[Tensor | None]:
        if not kept:
            raise RuntimeError("backward has freed this graph; pass retain_graph=True in the first pass")
        saved, operands = kept
        if not tape.current_pass().retains:
            kept.clear()
        if versions != [each.inplace_version for each in operands[:2]]:
            raise RuntimeError(
                "a factor of a product was changed in place before backward; change a clone() of it"
            )
        if tape.current_pass().differentiates:
            again = functools.partial(_run_primitive, rounding)
            found = _second_order(again, primitive, operands, gradient, request.needs)
            return [x if x is None else x.astype(like.dtype) for x, like in zip(found, operands, strict=True)]
        saved = tuple(array_of(each.unpack()) if type(each) is _Packed else each for each in saved)
        arrays = rounding.on_device(True, primitive.backward, request, saved, array_of(gradient))
        parts = zip(arrays, dtypes, request.needs, strict=False)
        return [tensor_of(kernels.cast(each, dtype)) if needed else None for each, dtype, needed in parts]

    return tape.node(operands, tensor_of(result), backward)


def _random_key() -> int:
    return int(RAW.randint(0, 2**31 - 1, [1], paddle.int64, paddle.CPUPlace()).item())


def runner(rounding: Rounding, weight: Tensor) -> Run:
    """Return the `run` for a binding. Under a recipe it runs the quantised product instead."""
    if (recipe := rounding.decision.recipe) is None:
        return functools.partial(_run_primitive, rounding)
    history = history_or_warn(base_of(weight)) if recipe.is_delayed else None
    tally = Tally() if rounding.reporter is None else rounding.reporter.tally
    unit = Kernels(rounding.dtype, _random_key, counting=rounding.is_observed)
    layer = _Quantised(QuantisedLinear(recipe, unit, tally, history))
    return lambda _, *operands: _run_primitive(rounding, layer, *operands)


def _transposed(x: Tensor, is_wanted: bool) -> Tensor:
    return RAW.transpose(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]) if is_wanted and x.ndim > 1 else x


def _matmul(
    run: Run, x: Any = None, y: Any = None, transpose_x: bool = False, transpose_y: bool = False, **named: Any
) -> Tensor:
    x, y = named.get("input", x), named.get("other", named.get("mat2", y))
    return run(MatMul(), _transposed(x, transpose_x), _transposed(y, transpose_y), None)


def _linear(run: Run, x: Tensor, weight: Tensor, bias: Tensor | None, transposes: bool = False) -> Tensor:
    return run(MatMul(), x, _transposed(weight, transposes), bias)


def _convolve(
    run: Run, x: Tensor, weight: Tensor, stride: Any, padding: Any, algorithm: str, dilation: Any,
    groups: int, layout: str, extra: Any = None, size: Any = (),
) -> Tensor:  # fmt: skip
    """With `extra`, the rows and columns to add at the end, it is transposed. `size` overrides those."""
    channels_last = layout == "NHWC"
    x = RAW.transpose(x, [0, 3, 1, 2]) if channels_last else x
    before, after = (padding[::2], padding[1::2]) if len(padding) == 4 else (padding, padding)
    axes = list(zip(x.shape[2:], weight.shape[2:], stride, strict=True))
    if algorithm != "EXPLICIT":
        totals = [max((length - 1) // step * step + window - length, 0) for length, window, step in axes]
        totals, dilation = (totals, (1, 1)) if algorithm == "SAME" else ([0, 0], dilation)
        before, after = [total // 2 for total in totals], [total - total // 2 for total in totals]
    if len(size):
        reach = zip(axes, dilation, before, size, strict=True)
        after = [(n - 1) * step + gap * (k - 1) + 1 - pad - int(to) for (n, k, step), gap, pad, to in reach]
    elif extra:
        after = [pad - more for pad, more in zip(after, extra, strict=True)]
    settings = tuple(stride), tuple(before), tuple(after), tuple(dilation)
    out = run(ConvolutionPrimitive(*settings, groups, extra is not None, channels_last), x, weight, None)
    return RAW.transpose(out, [0, 2, 3, 1]) if channels_last else out


def _depthwise(run: Run, *args: Any) -> Tensor:
    x, weight, stride, padding, algorithm, groups, dilation, layout = args
    return _convolve(run, x, weight, stride, padding, algorithm, dilation, groups, layout)


def _convolve_transposed(run: Run, *args: Any) -> Tensor:
    x, weight, stride, padding, extra, size, algorithm, groups, dilation, layout = args
    return _convolve(run, x, weight, stride, padding, algorithm, dilation, groups, layout, extra, size)


# For each built-in that a primitive covers, a function of `run` and the built-in's own arguments.
BINDINGS: dict[str, Callable[..., Tensor]] = {
    "matmul": _matmul,
    "__matmul__": _matmul,
    "bmm": _matmul,
    "linear": _linear,
    "linear_v2": _linear,
    "conv2d_transpose": _convolve_transposed,
    "depthwise_conv2d_transpose": _convolve_transposed,
    "conv2d": _convolve,
    "depthwise_conv2d": _depthwise,
}


def factors_of(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[tuple[int, ...]]:
    """Return the shapes of a bound product's two factors, as its primitive would see them."""
    shapes: list[tuple[int, ...]] = []

    def note(_: Any, *operands: Tensor) -> Tensor:
        shapes.extend(tuple(each.shape) for each in operands[:2])
        return operands[0]

    with paddle.no_grad():
        BINDINGS[name](note, *args, **kwargs)
    return shapes
