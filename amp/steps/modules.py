"""The step of a module of any front end, whose gradients come from a tape."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np

from amp.casting.binding import policy_of
from amp.casting.weights import lowered_parameters
from amp.frontends.paths import Paths
from amp.frontends.protocol import find_frontend, frontend_of
from amp.frontends.values import source_at
from amp.frontends.weights import UPDATES, masters_override
from amp.policy import entries, status
from amp.policy.policy import Policy, all_in_fp32
from amp.steps import outputs
from amp.steps.base import BaseStep, RunSettings, loss_in
from amp.steps.generation import Steering
from amp.steps.jitter import jittered
from amp.steps.protocol import Backward, LossFunction, Outcome
from amp.support.blocks import assigned
from amp.support.dtypes import FLOAT32, FLOAT64, LOW, DType
from amp.support.nests import map_leaves

_INFER = "or pass inference=True (--inference) to judge the outputs alone"


class ModuleStep(BaseStep):
    """A module, judged by its gradients (TAPE), by its loss alone (ABSENT), or by its outputs (INFERENCE)."""

    part = "module"
    path_hint = "Paths are those of named_modules()."

    def __init__(self, model: Any, loss_fn: LossFunction, backward: Backward) -> None:
        super().__init__(model, loss_fn, model)
        self._frontend = frontend = frontend_of(model)
        self._backward = backward
        weights = list(model.parameters())
        self._is_decorated = any(hasattr(each, UPDATES) for each in weights)
        self.location = frontend.location(weights[0]) if weights else "cpu"
        self.stored_in = next((dtype for dtype in map(frontend.dtype, weights) if dtype in LOW), None)
        self.own_policy = policy_of(inner := frontend.unwrap(model))
        self.is_servable = backward is Backward.INFERENCE
        if backward is Backward.TAPE and not any(each.requires_grad for each in weights):
            raise ValueError(f"the model has no parameter that requires a gradient; unfreeze some, {_INFER}")
        is_seq2seq = getattr(getattr(inner, "config", None), "is_encoder_decoder", False)
        if self.is_servable and is_seq2seq and hasattr(inner, "get_encoder"):
            encoder = inner.get_encoder()  # transformers' generate() runs it before it calls the model
            self.roots = [path for path, module in Paths(inner).modules if module is encoder and path]

    def paths(self) -> list[str]:
        return [path for path, _ in Paths(self.model).modules]

    def _weights(self) -> list[Any]:
        """Return the parameters and buffers, or raise if a lazy module has none yet."""
        if any(map(self._frontend.is_lazy, self.model.modules())):
            raise ValueError("a lazy module has no weights yet; run one batch through the model first")
        return [*self.model.parameters(), *self.model.buffers()]

    def _run(self, batch: Any, settings: RunSettings) -> Outcome:
        with ExitStack() as undos:
            if self._backward is not Backward.ABSENT:  # a watched pass is replayed in the caller's mode
                undos.enter_context(self._frontend.grad_mode(self._backward is Backward.TAPE))
            if settings.exact:
                batch, settings = self._read_in_fp32(undos, batch, settings)
            elif settings.policy and settings.policy.level == "O2":
                batch = self._read_in_16_bits(undos, batch, settings.policy)
            if self._backward is Backward.INFERENCE:
                return self._infer(batch, settings)
            return self._train(undos, batch, settings)

    def _substitute(self, undos: ExitStack, tensors: Iterable[Any], change: Callable[[Any], Any]) -> None:
        """Give each tensor what `change` makes of its values, until the run ends."""
        for each in tensors:
            undos.callback(self._frontend.substitute(each, change(each)))

    def _read_in_fp32(self, undos: ExitStack, batch: Any, settings: RunSettings) -> tuple[Any, RunSettings]:
        """Widen the weights, and jitter the matrices if asked. Returns the batch and settings to run with."""
        frontend, jitter = self._frontend, settings.jitter
        undos.enter_context(assigned(masters_override, frozenset()))
        narrow = [each for each in self._weights() if frontend.dtype(each) in LOW]
        self._substitute(undos, narrow, lambda each: frontend.cast(each, FLOAT32))
        if jitter is not None:
            matrices = [x for x in self.model.parameters() if x.ndim > 1 and frontend.dtype(x) == FLOAT32]
            self._substitute(
                undos,
                matrices,
                lambda each: frontend.from_numpy(jittered(frontend.to_numpy(each), jitter), each),
            )
        if not self.is_servable:
            return batch, settings
        if self.stored_in is not None:  # a model that is written for 16-bit weights may call .half() itself
            settings = settings._replace(policy=settings.policy or all_in_fp32(Policy("cpu")))
        return _recast(batch, LOW, FLOAT32), settings

    def _read_in_16_bits(self, undos: ExitStack, batch: Any, policy: Policy) -> Any:
        """Imitate O2 on a plain model: read weights as masters, or cast them to serve. Returns the batch."""
        if self.stored_in is not None or self._is_decorated or self._backward is Backward.ABSENT:
            return batch
        if not self.is_servable:
            masters = frozenset(map(id, lowered_parameters([self.model], [])))
            undos.enter_context(assigned(masters_override, masters))
            return batch
        # For serving they are stored in 16 bits, and fed so.
        globs = [glob for op, glob in map(entries.split, policy.custom_black_list) if op == entries.ANY_OP]
        modules = Paths(self.model).modules
        kept = [module for path, module in modules if any(entries.covers(glob, path) for glob in globs)]
        lowered = lowered_parameters([self.model], kept)
        self._substitute(undos, lowered, lambda each: _recast(each, [FLOAT32], policy.dtype))
        return _recast(batch, [FLOAT32], policy.dtype)

    def _infer(self, batch: Any, settings: RunSettings) -> Outcome:
        """Run the model and return its outputs, or the logits of each step if it generates tokens."""
        steering = Steering(settings.logits)
        steering.attach(self.model)
        with self._casting(settings.policy):
            returned = self.loss_fn(self.model, batch)
            found = outputs.collect(returned)  # a generator runs only now
        outputs.require_some(found, returned)
        generates = settings.logits or (found.tokens and len(steering.logits) > bool(found.floats))
        if not generates:
            return outputs.as_outcome(found)
        return outputs.as_outcome(outputs.collect({"logits": steering.logits}))._replace(generated=True)

    def _train(self, undos: ExitStack, batch: Any, settings: RunSettings) -> Outcome:
        """Compute the loss and, if the step has a tape, its scaled gradients. No weight is updated."""
        frontend, differentiates = self._frontend, self._backward is Backward.TAPE
        trained = [each for each in self.model.parameters() if each.requires_grad]
        with self._casting(settings.policy):
            loss = self.loss_fn(self.model, batch)
            loss = self._checked(loss) if differentiates else loss_in(loss)
        value = loss if isinstance(loss, float) else float(frontend.to_numpy(loss).reshape(()))
        source = source_at(frontend.locate(loss))
        outcome = Outcome(
            value, [np.array(value, FLOAT64)], self._backward, math.isfinite(value), 1.0, source
        )
        if not differentiates:
            return outcome
        for leaf in frontend.leaves_of(loss):  # also those that the sandbox could not find
            undos.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None
        scale = settings.scale()
        frontend.scale(loss, scale, status.FoundInf).backward()
        gradients = [None if each.grad is None else frontend.to_numpy(each.grad) for each in trained]
        if all(each is None for each in gradients):
            raise ValueError(
                "the loss has no gradient for any parameter of the model; compute it from `model`"
            )
        return outcome._replace(results=gradients, scale=scale)

    def _checked(self, loss: Any) -> Any:
        """Return the loss, or raise if it cannot be differentiated."""
        if find_frontend(loss) is not self._frontend or not hasattr(loss, "backward"):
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
        return loss


def _recast(nest: Any, sources: Iterable[DType], dtype: DType) -> Any:
    """Return the nest with its tensors of these dtypes in `dtype`."""

    def recast(value: Any) -> Any:
        frontend = find_frontend(value) if outputs.is_float(value) else None
        return frontend.cast(value, dtype) if frontend and frontend.dtype(value) in sources else value

    return map_leaves(recast, nest)
