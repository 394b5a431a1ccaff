"""Replaying a plain NumPy program: a nest of weights, and a function that gives the loss, with or without
hand-written gradients."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from amp import kernels
from amp.casting.context import auto_cast
from amp.compat.scaler import GradScaler
from amp.debugging.summary import float_array
from amp.frontends.events import observe
from amp.frontends.protocol import Undo, numpy_frontend
from amp.policy import active, status
from amp.policy.policy import Policy
from amp.scaling.finite import check_finite_and_unscale
from amp.support.dtypes import FLOAT32, FLOAT64, LOW, NDArray
from amp.support.nests import leaves, map_leaves, map_with_paths
from amp.support.warnings import InputWarning, warn_once
from amp.tuning.replay.comparison import Backward, Distance, Run
from amp.tuning.replay.state import Jitter, jittered
from amp.tuning.replay.subject import (
    LossFunction,
    Reference,
    Results,
    Scale,
    Subject,
    isolated,
    relative_error,
)
from amp.tuning.replay.trace import ProgramTrace

_PROBE_SCALE = 65536.0  # a power of two, so that in fp32 it changes no digit
_REPEATS_WITHIN = 1e-4
_RETURNS = "loss_fn must return the loss, or (loss, gradients) with the gradients in one dict, list or tuple"


class _TrialScaler(GradScaler):
    """What `loss_fn` gets as `scaler`. Its scale is fixed, and it consults no other rank."""

    def __init__(self, scale: float) -> None:
        super().__init__(init_loss_scaling=scale, use_dynamic_loss_scaling=False)
        self.found_overflow = False

    def unscale_(self, optimizer: Any) -> bool:
        """Always True, so that the function goes on to return the gradients, which it may clip first."""
        check_finite_and_unscale(optimizer, self.get_scale())
        self.found_overflow |= not numpy_frontend().all_finite(list(leaves(optimizer)))
        return True


class _Step(NamedTuple):
    trace: ProgramTrace
    loss: float
    gradients: list[NDArray] | None
    found_overflow: bool

    @property
    def results(self) -> Results:
        return [np.array(self.loss, FLOAT64)] if self.gradients is None else [*self.gradients]


def weight_sizes(nest: Any) -> dict[str, int]:
    """Of each float array, by its key path."""
    sizes: dict[str, int] = {}

    def note(path: str, leaf: Any) -> None:
        if isinstance(leaf, np.ndarray) and float_array(leaf) is not None:
            sizes[path] = leaf.size

    map_with_paths(note, nest)
    return sizes


def require_ops(trace: ProgramTrace) -> None:
    if not trace.records:
        raise ValueError(
            "amp saw no op in loss_fn; compute the loss from its first argument, not from global "
            "weights, and take out np.asarray and np.array, which hide the weights from amp"
        )


class NestSubject(Subject):
    """What the ways to run a nest of weights share."""

    part = "weight"
    path_hint = "Paths are the keys of the nest, joined by dots."

    def __init__(
        self, weights: Any, loss_fn: LossFunction, batches: Iterable[Any], generators: Sequence[Any]
    ) -> None:
        super().__init__(loss_fn, batches, generators)
        self._weights = weights
        self._sizes = weight_sizes(weights)

    def paths(self) -> list[str]:
        return list(self._sizes)

    def _copy_of_weights(self, *, widen: bool, jitter: Jitter | None = None) -> Any:
        """The function may update its weights in place, and the user's `Array`s must keep their names."""
        copies: dict[int, Any] = {}  # tied weights stay tied

        def copy(leaf: Any) -> Any:
            if isinstance(leaf, np.ndarray) and id(leaf) not in copies:
                made = leaf.astype(FLOAT32) if widen and leaf.dtype in LOW else leaf.copy("K")
                if jitter is not None and made.ndim > 1 and made.dtype.kind == "f":
                    made = jittered(np.asarray(made), jitter)
                copies[id(leaf)] = made
            return copies.get(id(leaf), leaf)

        return numpy_frontend().wrap_weights(map_leaves(copy, self._weights))


class ProgramSubject(NestSubject):
    """Judged by the gradients that the function returns, or else by its loss."""

    def __init__(
        self, weights: Any, loss_fn: LossFunction, batches: Iterable[Any], generators: Sequence[Any]
    ) -> None:
        super().__init__(weights, loss_fn, batches, generators)
        self._takes_scaler = _has_parameter(loss_fn, "scaler")
        self._returns_scaled: dict[int, bool] = {}  # by batch: False if the function unscales for itself
        self._found_infs: dict[
            int, bool
        ] = {}  # whether each of the function's own scalers had seen an overflow

    def _run_exact(self, batch: int, rewind: Undo) -> tuple[Run, Results]:
        """Runs twice. That shows whether the step repeats, and which of its values grow with the scale."""
        step = self._step(batch, None, 1.0)
        require_ops(step.trace)
        finite = math.isfinite(step.loss) and numpy_frontend().all_finite(step.gradients or [])
        rewind()
        probe = self._step(batch, None, _PROBE_SCALE)
        if finite:
            self._require_repeat(step, probe)
        scaled = self._takes_scaler and step.gradients is not None
        self._returns_scaled[batch] = scaled and not _agree(probe, step, 1.0)
        step.trace.find_gradients(probe.trace)
        if step.gradients is None:
            backward = Backward.ABSENT
        elif step.trace.scaled or self._returns_scaled[batch]:
            backward = Backward.SCALED
        else:
            backward = Backward.UNSCALED
        loss_position = step.trace.end_of_forward(step.loss)
        return Run(step.trace, step.loss, loss_position, finite, backward), step.results

    def _require_repeat(self, step: _Step, probe: _Step) -> None:
        if not math.isclose(step.loss, probe.loss, rel_tol=_REPEATS_WITHIN):
            also = ", and return the loss unscaled" if self._takes_scaler else ""
            raise ValueError(
                f"two fp32 runs of one batch gave the losses {step.loss:.6g} and {probe.loss:.6g}, so no run "
                "can be compared with another. Let loss_fn keep no state, leave the batch as it is and seed "
                f"any generator that it makes{also}"
            )
        if _agree(probe, step, 1.0) or (self._takes_scaler and _agree(probe, step, _PROBE_SCALE)):
            return
        raise ValueError(
            "the gradients change with the loss scale by more than that factor; scale the loss's gradient "
            "once, and call scaler.unscale_(gradients) before clipping them or adding a weight decay"
            if self._takes_scaler
            else "two fp32 runs of one batch gave different gradients; start them from zero in each call"
        )

    def _run_under(self, policy: Policy, scale: Scale, reference: Reference) -> tuple[Run, Distance]:
        scale = scale(None) if callable(scale) else scale
        step = self._step(reference.batch, policy, scale)
        exact = reference.run
        if _shapes(step.results) != _shapes(reference.results):
            raise ValueError(
                "loss_fn returned other gradients under the policy than in fp32; return them all, "
                "also when some overflowed"
            )
        step.trace.separate_gradients(exact.trace.scaled)
        factor = scale if self._returns_scaled[reference.batch] else 1.0
        error = math.inf if step.found_overflow else relative_error(step.results, reference.results, factor)
        run = Run(step.trace, step.loss, None, math.isfinite(step.loss), exact.backward, scale)
        return run, Distance(error)

    def _rerun_in_fp32(self, reference: Reference, jitter: Jitter | None) -> Results:
        weights = self._copy_of_weights(widen=True, jitter=jitter)
        return self._step(reference.batch, reference.device_fp32, 1.0, weights).results

    def _step(self, batch: int, policy: Policy | None, scale: float, weights: Any = None) -> _Step:
        trace = ProgramTrace(reference=policy is None)
        scaler = _TrialScaler(scale)
        with isolated():
            if weights is None:
                weights = self._copy_of_weights(widen=policy is None)
            with observe(trace), auto_cast(policy is not None, policy=policy):
                active.impose()
                extra = {"scaler": scaler} if self._takes_scaler else {}
                returned = self.loss_fn(weights, self.batches[batch], **extra)
            found_infs = [] if self._takes_scaler else [each() for each in status.listening()]
        for found_inf in filter(None, found_infs):
            if policy is None:  # in fp32 nothing saturates, so this is how the user's scaler stood
                self._found_infs[id(found_inf)] = found_inf.overflowed
            found_inf.overflowed = self._found_infs.get(id(found_inf), False)
        if found_infs:
            warn_once(
                "loss_fn uses a GradScaler of its own, so only that one's scale is tried; to have a scale "
                "chosen, write loss_fn(params, batch, scaler) and use that one",
                InputWarning,
            )
        if not isinstance(returned, tuple | list):
            return _Step(trace, _as_loss(returned), None, False)
        if len(returned) != 2:
            raise TypeError(f"{_RETURNS}, not {len(returned)} values")
        return _Step(trace, _as_loss(returned[0]), self._as_gradients(returned[1]), scaler.found_overflow)

    def _as_gradients(self, nest: Any) -> list[NDArray] | None:
        """Copies, as the function may fill the same buffers in each call."""
        if nest is None:
            return None
        gradients = []
        for leaf in leaves(nest):
            if not isinstance(leaf, np.ndarray | np.generic | float):
                raise TypeError(f"{_RETURNS}; a gradient is a NumPy array, not a {type(leaf).__name__}")
            if (array := float_array(np.asarray(leaf))) is not None:
                gradients.append(kernels.copy(array, FLOAT32))
        possible = {*self._sizes.values(), sum(self._sizes.values())}
        if not any(each.size in possible for each in gradients):
            raise ValueError(f"{_RETURNS}, but nothing in its second value has the size of a weight")
        return gradients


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


def _shapes(results: Results) -> list[object]:
    return [None if each is None else each.shape for each in results]


def _agree(probe: _Step, step: _Step, factor: float) -> bool:
    if _shapes(probe.results) != _shapes(step.results):
        return False
    return relative_error(probe.results, step.results, factor) <= _REPEATS_WITHIN
