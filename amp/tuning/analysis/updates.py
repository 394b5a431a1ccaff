"""The updates that weights lose when they are stored in 16 bits, with no master copy."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import numpy as np

from amp.debugging.values import cast, copy
from amp.steps.training import Weights
from amp.support.dtypes import FLOAT32, DType, NDArray

USUAL_UPDATE = 1e-4  # that of Adam at a common rate, which is assumed if no training was run
MOST_LOST = 0.5


class UpdateCounter:
    """Adds up, for each 16-bit weight, its updates in fp32 and those that rounding would drop whole."""

    def __init__(self, dtypes: Mapping[str, DType]) -> None:
        self.dtypes = dtypes
        self._before: dict[str, NDArray] = {}
        self._moved: Counter[str] = Counter()
        self._lost: Counter[str] = Counter()

    def note(self, weights: Weights) -> None:
        """Count the step that led from the weights of the last call to these."""
        for name in self.dtypes:
            after = copy(weights[name], FLOAT32)
            if name in self._before:
                self._add(name, self._before[name], after - self._before[name])
            self._before[name] = after

    def assume_usual_updates(self, weights: Weights) -> None:
        """Count one step of the usual size, in place of real ones."""
        for name in self.dtypes:
            values = cast(weights[name], FLOAT32)
            self._add(name, values, np.full_like(values, USUAL_UPDATE))

    def _add(self, name: str, weight: NDArray, update: NDArray) -> None:
        stored = cast(cast(weight, self.dtypes[name]), FLOAT32)
        is_lost = cast(cast(stored + update, self.dtypes[name]), FLOAT32) == stored
        sizes = np.abs(update)
        self._moved[name] += sizes.sum(dtype=np.float64)
        self._lost[name] += (sizes * is_lost).sum(dtype=np.float64)

    def shares(self) -> dict[str, float]:
        """Return the share of each weight's movement that is lost."""
        return {name: float(self._lost[name] / moved) for name, moved in self._moved.items() if moved}
