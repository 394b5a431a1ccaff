"""A linear layer under a recipe: its three products, and what it keeps between the passes."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from amp.formats.recipes import Counts, Quantiser, Recipe, Scale
from amp.primitives.base import Saved, ShapeError
from amp.primitives.histories import History, replayed
from amp.primitives.matrix_unit import Factor, MatrixUnit


@dataclass
class Tally:
    """What each pass of one call clipped and flushed, by the operand's role. Observers read it."""

    forward: dict[str, Counts] = field(default_factory=dict)
    backward: dict[str, Counts] = field(default_factory=dict)


class _Operand:
    """A matrix in one role. Each product quantises it from these values, unless it can reuse the last."""

    def __init__(self, layer: QuantisedLinear, role: str, matrix: Any, counts: dict[str, Counts]) -> None:
        self.layer = layer
        self.role = role
        self.matrix = matrix
        self.counts = counts
        self.amaxes: dict[str, Any] = {}  # the "current" one, and the "delayed" one that stood in for it
        self._latest: tuple[Quantiser, Factor] | None = None

    def _amax(self, matrix: Any, quantiser: Quantiser) -> Any:
        """Return the amax behind the tensor's scale: its own, or under delayed scaling its history's."""
        if not quantiser.reads_tensor_amax:
            return None
        if quantiser.rotates:
            return self.layer.unit.amax(matrix)
        if "current" not in self.amaxes:
            self.amaxes["current"] = self.layer.unit.amax(matrix)
        if quantiser.scale is not Scale.DELAYED:
            return self.amaxes["current"]
        if "delayed" not in self.amaxes:
            recipe, history = self.layer.recipe, self.layer.history
            current = float(self.amaxes["current"])
            earlier = history.largest(self.role, recipe.history) if history and math.isfinite(current) else 0
            self.amaxes["delayed"] = (earlier or current) * 2.0**recipe.margin
        return self.amaxes["delayed"]

    def factor(
        self, quantiser: Quantiser | None, *, transposed: bool = False, to_keep: bool = False
    ) -> Factor:
        """Return the matrix, or its transpose, quantised for one product."""
        unit = self.layer.unit
        matrix = self.matrix.T if transposed else self.matrix
        if quantiser is None:
            return Factor(unit.cast(matrix))
        if self._latest and self._latest[0] == quantiser and quantiser.is_symmetric and not to_keep:
            return self._latest[1].T
        matrix = unit.rotate(matrix) if quantiser.rotates else matrix
        factor = unit.quantise(matrix, quantiser, self._amax(matrix, quantiser), to_keep)
        if factor.counts is not None:
            earlier = self.counts.get(self.role, Counts())
            self.counts[self.role] = Counts(*map(operator.add, earlier, factor.counts))
        self._latest = quantiser, factor
        return factor


class _Notes(NamedTuple):
    """What backward needs besides arrays."""

    input_amaxes: dict[str, Any]
    weight_amaxes: dict[str, Any]
    input_scale: Any
    dtypes: tuple[Any, ...]  # of the operands


class QuantisedLinear(NamedTuple):
    """`x @ weight.T + bias` for a matrix `x`, on any unit and its arrays.

    The input is cast to 16 bits first, and the weight is quantised from whatever it is stored in. Backward
    keeps the input as bytes, and the weight as itself, since that is alive anyway. The history moves in
    backward only, so evaluating or recomputing a forward pass leaves it alone."""

    recipe: Recipe
    unit: MatrixUnit
    tally: Tally
    history: History | None = None

    def forward(self, needs: Sequence[bool], x: Any, weight: Any, bias: Any = None) -> tuple[Any, Saved]:
        if x.shape[1] != weight.shape[1] or (bias is not None and np.shape(bias) != (len(weight),)):
            shapes = " and ".join(
                str(tuple(np.shape(each))) for each in (x, weight, bias) if each is not None
            )
            raise ShapeError(
                f"a linear layer cannot take shapes {shapes}; it needs (tokens, in), (out, in) and (out,)"
            )
        recipe, counts = self.recipe, self.tally.forward
        layer = self
        if self.history is not None and (earlier := replayed.get()) is not None:
            layer = self._replace(history=History(earlier.get(self.history)))
        inputs = _Operand(layer, "input", self.unit.cast(x), counts)
        weights = _Operand(layer, "weight", weight, counts)
        if layer.history is not None and (largest := layer.history.largest("weight", recipe.history)):
            weights.amaxes["current"] = self.unit.amax(weight)
            if float(weights.amaxes["current"]) > 2 * largest:  # no step does that: it was overwritten
                layer.history.amaxes = {}
        factors = inputs.factor(recipe.forward.left), weights.factor(recipe.forward.right)
        out = self.unit.multiply(*factors, None, bias)
        kept = Factor(None)
        if needs[1]:
            kept = inputs.factor(recipe.weight_gradient.right, transposed=True, to_keep=True)
        dtypes = x.dtype, weight.dtype, getattr(bias, "dtype", None)
        notes = _Notes(inputs.amaxes, weights.amaxes, kept.tensor_scale, dtypes)
        return out, (kept.values, kept.scales, weight if needs[0] else None, notes)

    def backward(self, needs: Sequence[bool], saved: Saved, gradient: Any) -> list[Any]:
        values, scales, weight, notes = saved
        recipe = self.recipe
        unit = self.unit
        counts = self.tally.backward
        counts.clear()
        gradients = _Operand(self, "gradient", gradient, counts)
        weights = _Operand(self, "weight", weight, counts)
        weights.amaxes.update(notes.weight_amaxes)
        found = [None] * len(needs)
        if needs[0]:
            left, right = recipe.input_gradient
            factors = gradients.factor(left), weights.factor(right, transposed=True)
            found[0] = unit.multiply(*factors, notes.dtypes[0])
        if needs[1]:
            left, right = recipe.weight_gradient
            kept = Factor(values, scales, notes.input_scale)
            inputs = kept if right is None else unit.restore(kept, right)
            found[1] = unit.multiply(gradients.factor(left, transposed=True), inputs, notes.dtypes[1])
        if any(needs[2:]):
            found[2] = unit.bias_gradient(gradient, notes.dtypes[2])
        self._record(input=notes.input_amaxes, weight=weights.amaxes, gradient=gradients.amaxes)
        return found

    def _record(self, **by_role: dict[str, Any]) -> None:
        """Add this step's amaxes to the history, for each role that uses delayed scaling."""
        for role, amaxes in by_role.items():
            if self.history is not None and "delayed" in amaxes:
                self.history.record(role, float(amaxes["current"]), self.recipe.history)
