"""The step of a plain NumPy program: a nest of weights, and a function of them that has no tape."""

from __future__ import annotations

import inspect
import math
from contextlib import ExitStack
from typing import Any

import numpy as np

from amp import kernels
from amp.compat.scaler import GradScaler
from amp.debugging.summary import float_array
from amp.frontends.numpy.array.wrapping import asarray
from amp.frontends.protocol import numpy_frontend
from amp.policy import status
from amp.scaling.finite import check_finite_and_unscale
from amp.steps import outputs
from amp.steps.base import BaseStep, RunSettings
from amp.steps.jitter import jittered
from amp.steps.protocol import Backward, LossFunction, Outcome
from amp.steps.training import Learner, ProgramLearner, Weights, float_leaves
from amp.support.dtypes import FLOAT32, FLOAT64, LOW, NDArray
from amp.support.nests import leaves, map_leaves, map_with_paths
from amp.support.warnings import InputWarning, warn_once

_RETURNS = "loss_fn must return the loss, or (loss, gradients) with the gradients in one dict, list or tuple"


class _TrialScaler(GradScaler):
    """What `loss_fn` gets as `scaler`. Its scale is fixed, and it consults no other rank."""

    def __init__(self, scale: float) -> None:
        super().__init__(init_loss_scaling=scale, use_dynamic_loss_scaling=False)
        self.found_overflow = False

    def unscale_(self, optimizer: Any) -> bool:
        """Unscale and return True, so that the function goes on to return the gradients in any case."""
        check_finite_and_unscale(optimizer, self.get_scale())
        self.found_overflow |= not numpy_frontend().all_finite(list(leaves(optimizer)))
        return True


class ProgramStep(BaseStep):
    """A nest of weights, judged by the gradients that the function returns, or by its loss or outputs."""

    name = "NumPy weights"
    part = "weight"
    path_hint = "Paths are the keys of the nest, joined by dots."
    has_tape = False

    def __init__(self, weights: Any, loss_fn: LossFunction, *, inference: bool) -> None:
        super().__init__(weights, loss_fn, None)
        self._infers = inference
        self._sizes = {path: each.size for path, each in float_leaves(weights).items()}
        self.takes_scaler = not inference and _has_parameter(loss_fn, "scaler")
        self._had_overflowed: dict[int, bool] = {}  # by the id of each `FoundInf` of its own scalers

    def paths(self) -> list[str]:
        return list(self._sizes)

    def weights(self) -> Weights:
        return float_leaves(self.model)

    def _call(self, weights: Any, batch: Any, scaler: GradScaler) -> Any:
        return self.loss_fn(weights, batch, **({"scaler": scaler} if self.takes_scaler else {}))

    def _learner(self, optimizer: Any, undos: ExitStack) -> Learner:
        def gradients_of(weights: Any, batch: Any) -> Any:
            with self._casting(None):
                returned = self._call(asarray(map_leaves(_own_array, weights)), batch, _TrialScaler(1.0))
            if not isinstance(returned, tuple | list) or len(returned) != 2 or returned[1] is None:
                raise ValueError(
                    "steps= and optimizer= need gradients; make loss_fn return (loss, gradients)"
                )
            return map_leaves(_own_array, returned[1])

        weights = self._copy_of_weights(RunSettings(None, None, True, None, (), None))
        return ProgramLearner(map_leaves(_own_array, weights), optimizer, gradients_of)

    def is_finite_in_float64(self, batch: Any) -> bool:
        found = (*leaves(self.model), *leaves(batch))
        if not any(getattr(each, "dtype", None) == FLOAT64 for each in found):
            return False
        with self._apart(batch), self._casting(None):
            returned = self._call(map_leaves(_own_array, self.model), batch, _TrialScaler(1.0))
            return outputs.as_outcome(outputs.collect(returned)).finite

    def _run(self, batch: Any, settings: RunSettings) -> Outcome:
        weights = self._copy_of_weights(settings)
        scaler = _TrialScaler(settings.scale() if settings.scale else 1.0)
        with self._casting(settings.policy):
            returned = self._call(weights, batch, scaler)
            if self._infers:
                found = outputs.collect(returned)  # a generator runs only now
                outputs.require_some(found, returned)
                return outputs.as_outcome(found)
        if not self.takes_scaler:
            self._reset_own_scalers(settings.exact)
        if not isinstance(returned, tuple | list):
            returned = returned, None
        if len(returned) != 2:
            raise TypeError(f"{_RETURNS}, not {len(returned)} values")
        loss, gradients = _as_loss(returned[0]), self._as_gradients(returned[1])
        if gradients is None:
            return Outcome(loss, [np.array(loss, FLOAT64)], Backward.ABSENT, math.isfinite(loss))
        outcome = Outcome(loss, [*gradients.values()], Backward.UNSCALED, math.isfinite(loss))
        return outcome._replace(
            scale=scaler.get_scale(), names=list(gradients), found_inf=scaler.found_overflow
        )

    def _copy_of_weights(self, settings: RunSettings) -> Any:
        """Return the weights as new `Array`s, which the function may update in place."""
        copies: dict[int, Any] = {}  # tied weights stay tied
        trained = dict(settings.checkpoint.values) if settings.checkpoint else {}

        def copy(path: str, leaf: Any) -> Any:
            if isinstance(leaf, np.ndarray) and id(leaf) not in copies:
                made = np.array(leaf, FLOAT32 if settings.exact and leaf.dtype in LOW else None, subok=True)
                if path in trained:
                    made[...] = trained[path]
                if settings.jitter is not None and made.dtype.kind == "f":
                    made = jittered(np.asarray(made), settings.jitter)
                copies[id(leaf)] = made
            return copies.get(id(leaf), leaf)

        return asarray(map_with_paths(copy, self.model))

    def _reset_own_scalers(self, is_exact: bool) -> None:
        """Make the scalers that the function keeps for itself forget what overflowed in this run."""
        for found_inf in filter(None, (each() for each in status.listening())):
            if is_exact:  # in fp32 nothing saturates, so this is how the user's scaler stood
                self._had_overflowed[id(found_inf)] = found_inf.overflowed
            found_inf.overflowed = self._had_overflowed.get(id(found_inf), False)
            warn_once(
                "loss_fn uses a GradScaler of its own, so only that one's scale is tried; to have a scale "
                "chosen, write loss_fn(params, batch, scaler) and use that one",
                InputWarning,
            )

    def _as_gradients(self, nest: Any) -> dict[str, NDArray] | None:
        """Return fp32 copies of the gradients by key path, as the function may reuse its buffers."""
        if nest is None:
            return None
        gradients = {}

        def note(path: str, leaf: Any) -> None:
            if not isinstance(leaf, np.ndarray | np.generic | float):
                raise TypeError(f"{_RETURNS}; a gradient is a NumPy array, not a {type(leaf).__name__}")
            if (array := float_array(np.asarray(leaf))) is not None:
                gradients[path] = kernels.copy(array, FLOAT32)

        map_with_paths(note, nest)
        possible = {*self._sizes.values(), sum(self._sizes.values())}
        if not any(each.size in possible for each in gradients.values()):
            raise ValueError(f"{_RETURNS}, but nothing in its second value has the size of a weight")
        return gradients


def _own_array(leaf: Any) -> Any:
    """Return a plain copy of an array, and any other leaf as it is."""
    return np.array(leaf) if isinstance(leaf, np.ndarray) else leaf


def _has_parameter(function: LossFunction, name: str) -> bool:
    try:
        return name in inspect.signature(function).parameters
    except ValueError:  # written in C
        return False


def _as_loss(loss: Any) -> float:
    if isinstance(loss, bool) or not isinstance(loss, np.ndarray | np.generic | float | int):
        raise TypeError(f"{_RETURNS}; the loss is a number, not a {type(loss).__name__}")
    if np.size(loss) != 1:
        raise ValueError(
            f"the loss is not a scalar: it has shape {np.shape(loss)}; return its .mean(), "
            "or pass inference=True to judge the outputs alone"
        )
    return float(np.asarray(loss).reshape(()))
