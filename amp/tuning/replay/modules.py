"""Replaying the loss of a module of amp.nn or PyTorch, whose gradients come from a tape."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from amp.casting.binding import block_of, policy_of
from amp.casting.context import auto_cast
from amp.casting.weights import lowered_parameters
from amp.frontends.events import observe
from amp.frontends.protocol import Undo, find_frontend, frontend_of
from amp.frontends.values import source_at
from amp.frontends.weights import UPDATES, masters_override
from amp.policy import active, status
from amp.policy.policy import Policy
from amp.support.blocks import assigned
from amp.support.dtypes import FLOAT64, LOW
from amp.tuning.replay.comparison import Backward, Distance, Run
from amp.tuning.replay.state import Jitter, in_float32, untouched, with_jitter
from amp.tuning.replay.subject import (
    LossFunction,
    Reference,
    Results,
    Scale,
    Subject,
    isolated,
    relative_error,
)
from amp.tuning.replay.trace import Trace

_INFER = "or pass inference=True (--inference) to judge the outputs alone"


class ModuleSubject(Subject):
    """What the ways to run a module share."""

    part = "module"
    path_hint = "Paths are those of named_modules()."

    def __init__(self, model: Any, loss_fn: LossFunction, batches: Iterable[Any]) -> None:
        super().__init__(loss_fn, batches)
        self.model = model
        self.frontend = frontend_of(model)
        weights = list(model.parameters())
        self.location = str(getattr(weights[0], "device", "cpu")) if weights else "cpu"
        self.stored_in = next((dtype for dtype in map(self.frontend.dtype, weights) if dtype in LOW), None)
        self.own_policy = policy_of(self.frontend.unwrap(model))
        self._is_bound = any(map(block_of, model.modules()))
        self._is_decorated = any(hasattr(each, UPDATES) for each in weights)

    def paths(self) -> list[str]:
        return [path for path, _ in self.frontend.unwrap(self.model).named_modules()]

    def _trace(self, *, reference: bool) -> Trace:
        return Trace(reference=reference, weights=self.model.parameters())

    @contextmanager
    def _in_fp32(self, jitter: Jitter | None = None) -> Iterator[None]:
        with untouched(self.model), in_float32(self.model), ExitStack() as undos:
            if jitter is not None:
                undos.enter_context(with_jitter(self.model, jitter))
            yield

    def _lowers_weights(self, policy: Policy) -> bool:
        """Whether the policy asks for 16-bit weights, which the model does not have yet."""
        return policy.level == "O2" and self.stored_in is None and not self._is_decorated

    @contextmanager
    def _watched(self, trace: Trace | None, *, recording: bool) -> Iterator[None]:
        with isolated(), self.frontend.grad_mode(recording), ExitStack() as undos:
            if trace is not None:
                undos.enter_context(observe(trace))
            yield

    @contextmanager
    def _casting(self, policy: Policy | None) -> Iterator[None]:
        """The policy under test takes the place of any that is bound to the model."""
        with auto_cast(policy is not None, policy=policy, model=self.model):
            if self._is_bound:
                active.impose()
            yield

    def _value(self, loss: Any) -> float:
        return float(self.frontend.to_numpy(loss).reshape(()))


class ForwardSubject(ModuleSubject):
    """A forward pass exactly as training ran it, judged by its loss. No gradient hook hears of it."""

    def _run_exact(self, batch: int, rewind: Undo) -> tuple[Run, Results]:
        with self._in_fp32():
            run = self._step(batch, None)
        return run, [np.array(run.loss, FLOAT64)]

    def _run_under(self, policy: Policy, scale: Scale, reference: Reference) -> tuple[Run, Distance]:
        with untouched(self.model):
            run = self._step(reference.batch, policy)
        return run, self._distance([np.array(run.loss, FLOAT64)], reference)

    def _rerun_in_fp32(self, reference: Reference, jitter: Jitter | None) -> Results:
        with self._in_fp32(jitter):
            return [np.array(self._step(reference.batch, reference.device_fp32).loss, FLOAT64)]

    def _step(self, batch: int, policy: Policy | None) -> Run:
        trace = self._trace(reference=policy is None)
        with self._watched(trace, recording=True), self._casting(policy):
            active.impose()
            loss = self.loss_fn(self.model, self.batches[batch])
        value = self._value(loss)
        made = trace.position_of(source_at(self.frontend.locate(loss)))
        return Run(trace, value, made, math.isfinite(value), Backward.ABSENT)


class TrainingSubject(ModuleSubject):
    """A forward and a backward pass, judged by the gradients."""

    def __init__(self, model: Any, loss_fn: LossFunction, batches: Iterable[Any]) -> None:
        super().__init__(model, loss_fn, batches)
        self.parameters = [each for each in model.parameters() if each.requires_grad]
        if not self.parameters:
            raise ValueError(f"the model has no parameter that requires a gradient; unfreeze some, {_INFER}")

    def _run_exact(self, batch: int, rewind: Undo) -> tuple[Run, Results]:
        trace = self._trace(reference=True)
        with self._in_fp32():
            run = self._step(batch, None, 1.0, trace)
            present = [each.grad for each in self.parameters if each.grad is not None]
            run = run._replace(finite=run.finite and self.frontend.all_finite(present))
            gradients = self._gradients()
        if not present:
            raise ValueError(
                "the loss has no gradient for any parameter of the model; compute it from `model`"
            )
        return run, gradients

    def _run_under(self, policy: Policy, scale: Scale, reference: Reference) -> tuple[Run, Distance]:
        lowered = None
        if self._lowers_weights(policy):
            lowered = frozenset(map(id, lowered_parameters([self.model], [])))
        with untouched(self.model), assigned(masters_override, lowered):
            run = self._step(reference.batch, policy, scale, self._trace(reference=False))
            return run, Distance(relative_error(self._gradients(), reference.results, run.scale))

    def _rerun_in_fp32(self, reference: Reference, jitter: Jitter | None) -> Results:
        with self._in_fp32(jitter), self._watched(None, recording=True):
            self._loss(reference.batch, reference.device_fp32).backward()
            return self._gradients()

    def _gradients(self) -> Results:
        return [None if each.grad is None else self.frontend.to_numpy(each.grad) for each in self.parameters]

    def _loss(self, batch: int, policy: Policy | None) -> Any:
        with self._casting(policy):
            loss = self.loss_fn(self.model, self.batches[batch])
        self._require_loss(loss)
        return loss

    def _step(self, batch: int, policy: Policy | None, scale: Scale, trace: Trace) -> Run:
        with self._watched(trace, recording=True):
            loss = self._loss(batch, policy)
            made = trace.position_of(source_at(self.frontend.locate(loss)))
            factor = scale(trace) if callable(scale) else scale
            self.frontend.scale(loss, factor, status.FoundInf).backward()
        value = self._value(loss)
        position = len(trace.records) - 1 if made is None else made
        return Run(trace, value, position, math.isfinite(value), scale=factor)

    def _require_loss(self, loss: Any) -> None:
        if find_frontend(loss) is not self.frontend or not hasattr(loss, "backward"):
            hint = "return its .loss" if hasattr(loss, "loss") else "return the tensor, without .item()"
            raise TypeError(
                f"loss_fn returned {type(loss).__name__}, not a scalar tensor with a gradient; "
                f"{hint}, {_INFER}"
            )
        if math.prod(loss.shape) != 1:
            raise ValueError(
                f"the loss is not a scalar: it has shape {tuple(loss.shape)}; return its .mean(), {_INFER}"
            )
        if not loss.requires_grad:
            raise ValueError(
                f"the loss has no gradient; take no_grad() and detach() out of loss_fn, {_INFER}"
            )
