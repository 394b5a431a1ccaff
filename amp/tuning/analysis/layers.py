"""What a recipe does to each layer, and how much of a step's error is that layer's doing."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from amp.debugging.summary import float_array
from amp.debugging.values import cast, copy, kept
from amp.frontends.events import Event, observe
from amp.policy.policy import Policy
from amp.support.dtypes import BFLOAT16, FLOAT32, NDArray
from amp.tuning.analysis.evaluator import Evaluator
from amp.tuning.analysis.overflow import is_skipped
from amp.tuning.replay.comparison import Comparison, Site
from amp.tuning.replay.replayer import Reference


@dataclass
class Layer:
    """The FLOPs, errors and counts of one quantised layer, summed over its calls and over batches."""

    flops: int = 0
    lost: float = 0.0  # the squared error of its results
    energy: float = 0.0  # their squares
    direct: float = 0.0  # the squared error of its weight's gradient, over the whole gradient's square
    passed_on: float = 0.0  # of no unit: how much its rounding moves the rest of the step
    blame: float = 0.0  # its part of the step's squared error
    counts: dict[str, list[int]] = field(default_factory=dict)  # values, clipped and flushed, by operand

    def count(self, counts: Mapping[str, Iterable[int]]) -> None:
        """Add one call's counts of values, and of those clipped and flushed."""
        for role, figures in counts.items():
            before = self.counts.get(role, [0, 0, 0])
            self.counts[role] = [old + int(new) for old, new in zip(before, figures, strict=True)]

    def add(self, other: Layer) -> None:
        for name in ("flops", "lost", "energy", "direct", "passed_on", "blame"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.count(other.counts)


class _ForwardValues(NamedTuple):
    """What a forward call leaves for its backward event."""

    input: NDArray  # in bf16, as these copies last as long as the tape
    weight: NDArray  # (in, out)
    error: NDArray
    positions: tuple[int, int]  # of the input and the weight among the operands


def _squares(values: NDArray) -> float:
    """Return the sum of the squares of a flat array."""
    total = float(np.einsum("i,i", values, values))  # not BLAS, whose threads would compete with the step's
    if 1e-25 < total < math.inf or not values.any():
        return total
    return float(np.square(values, dtype=np.float64).sum())  # the squares left fp32's range


def _rows(tensor: Any) -> NDArray | None:
    """Return a float tensor as an fp32 matrix whose rows run along its last axis, or None."""
    array = float_array(tensor)
    return None if array is None else cast(np.atleast_1d(array), FLOAT32).reshape(-1, array.shape[-1])


class _LayerMeter:
    """An observer that works out each quantised product again from its own operands, in fp32.

    To first order an error e in a result moves the loss by g·e, so sum((g·e)²) weighs it. An error in the
    input's gradient is weighed by the input in the same way."""

    def __init__(self) -> None:
        self.layers: dict[Site, Layer] = {}
        self._open: dict[int, _ForwardValues] = {}

    def __call__(self, event: Event) -> None:
        if event.decision.recipe is None:
            return
        layer = self.layers.setdefault(Site(event.op, event.module), Layer())
        layer.flops += event.flops
        layer.count(event.counts)
        with np.errstate(all="ignore"):
            if event.phase == "forward":
                self._forward(event, layer)
            elif (product := self._open.pop(event.call, None)) is not None:
                self._backward(event, product, layer)

    def _forward(self, event: Event, layer: Layer) -> None:
        first = 0 if event.op == "linear" else len(event.inputs) - 2  # addmm has its bias in front
        x, weight, result = (_rows(each) for each in (*event.inputs[first : first + 2], event.outputs[0]))
        if x is None or weight is None or result is None:
            return
        weight = weight.T if event.op == "linear" else weight
        exact = x @ weight
        for bias in map(_rows, (*event.inputs[:first], *event.inputs[first + 2 :])):
            exact += 0 if bias is None else bias
        error = result - exact
        layer.lost += _squares(error.ravel())
        layer.energy += _squares(exact.ravel())
        if getattr(event.outputs[0], "requires_grad", False):
            self._open[event.call] = _ForwardValues(
                kept(copy(x, BFLOAT16)), weight, kept(cast(error, BFLOAT16)), (first, first + 1)
            )

    def _backward(self, event: Event, product: _ForwardValues, layer: Layer) -> None:
        if (gradient := _rows(event.inputs[0])) is None:
            return
        x = cast(product.input, FLOAT32)
        layer.passed_on += _squares((gradient * cast(product.error, FLOAT32)).ravel())
        to_input, to_weight = (_rows(event.outputs[position]) for position in product.positions)
        if to_input is not None:
            layer.passed_on += _squares((x * (to_input - gradient @ product.weight.T)).ravel())
        if to_weight is not None:
            exact = gradient.T @ x if event.op == "linear" else x.T @ gradient
            layer.direct += _squares((to_weight - exact).ravel())


def apportion(layers: Iterable[Layer], squared_error: float) -> None:
    """Set each layer's `blame`: the error of its own weight's gradient, and its part of the rest."""
    layers = list(layers)
    direct = sum(each.direct for each in layers)
    passed_on = sum(each.passed_on for each in layers)
    rest = max(squared_error - direct, squared_error / 10)  # errors can cancel by chance, in one batch
    for layer in layers:
        layer.blame = layer.direct + rest * (layer.passed_on / passed_on if passed_on else 1 / len(layers))


def measure(
    evaluator: Evaluator, reference: Reference, policy: Policy, plain: Comparison
) -> tuple[Comparison, dict[Site, Layer]]:
    """Return the run under a recipe, and its layers' errors. `plain` is the run without the recipe."""
    with observe(meter := _LayerMeter()):
        comparison = evaluator.compare(reference, policy, plain.scale)
    whole = sum(
        _squares(each.ravel())
        for each in reference.outcome.results
        if each is not None and each.dtype.kind == "f"
    )
    has_gradients = any(each.passed_on for each in meter.layers.values())
    for layer in meter.layers.values():
        layer.direct /= (whole * comparison.scale**2) or math.inf
        if not has_gradients:
            layer.passed_on = layer.lost / (layer.energy or math.inf)
    total = sum(each.passed_on for each in meter.layers.values())
    if not comparison.finite or not plain.finite or not math.isfinite(total):
        unranked = {site: Layer(each.flops, counts=each.counts) for site, each in meter.layers.items()}
        return comparison, unranked
    apportion(meter.layers.values(), max(comparison.error**2 - plain.error**2, comparison.error**2 / 10))
    for layer in meter.layers.values():
        layer.passed_on /= total or math.inf  # so that batches count alike
    return comparison, meter.layers


def settle_and_measure(
    evaluator: Evaluator, reference: Reference, policy: Policy, plain: Comparison
) -> tuple[Comparison, dict[Site, Layer]]:
    """Like `measure`, but lower the loss scale if the recipe overflows.

    A format with no scale of its own can overflow at a loss scale that 16 bits bear."""
    comparison, layers = measure(evaluator, reference, policy, plain)
    if not is_skipped(comparison) or is_skipped(plain):
        return comparison, layers
    lower = evaluator.settle(reference, policy, plain.scale).scale
    return measure(evaluator, reference, policy, evaluator.compare(reference, plain.policy, lower))
