"""The step of a module of any front end, whose gradients come from a tape."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, Self

import numpy as np

from amp.casting.binding import block_of, policy_of
from amp.casting.weights import lowered_parameters
from amp.frontends.groups import as_module
from amp.frontends.paths import Paths, module_listener, running
from amp.frontends.protocol import find_frontend, frontend_of
from amp.frontends.values import source_at
from amp.frontends.weights import UPDATES, masters_override
from amp.policy import entries, status
from amp.policy.policy import Policy, all_in_fp32
from amp.steps import outputs
from amp.steps.base import BaseStep, RunSettings, loss_in, own_copy
from amp.steps.generation import Steering
from amp.steps.jitter import Jitter, jittered
from amp.steps.protocol import Backward, LossFunction, Outcome
from amp.steps.training import Learner, ModuleLearner, Weights
from amp.support.blocks import assigned
from amp.support.dtypes import BFLOAT16, CASTABLE, FLOAT32, FLOAT64, FLOATS, LOW, DType, NDArray
from amp.support.nests import children, map_leaves

_INFER = "or pass inference=True (--inference) to judge the outputs alone"


class ModuleStep(BaseStep):
    """A module, judged by its gradients (TAPE), by its loss alone (ABSENT), or by its outputs (INFERENCE)."""

    part = "module"
    path_hint = "Paths are those of named_modules()."

    def __init__(self, given: Any, loss_fn: LossFunction, backward: Backward) -> None:
        """`given` is a module, or a group of them."""
        super().__init__(given, loss_fn, model := as_module(given))
        self._frontend = frontend = frontend_of(model)
        self._backward = backward
        weights = list(model.parameters())
        self.is_decorated = any(hasattr(each, UPDATES) for each in weights)
        self.location = frontend.location(weights[0]) if weights else "cpu"
        self.stored_in = next((dtype for dtype in map(frontend.dtype, weights) if dtype in LOW), None)
        self.own_policy = policy_of(inner := frontend.unwrap(model))
        self.name = type(inner if model is given else given).__name__
        if model is not given:
            members = [frontend.unwrap(each) for each in model.children()]
            self.own_policy = next((block.policy for block in map(block_of, members) if block), None)
            if children(given):
                self.name = ", ".join(dict.fromkeys(type(each).__name__ for each in members))
        self.is_servable = backward is Backward.INFERENCE
        if backward is Backward.TAPE and not any(each.requires_grad for each in weights):
            raise ValueError(f"the model has no parameter that requires a gradient; unfreeze some, {_INFER}")
        self._is_halved = False
        is_seq2seq = getattr(getattr(inner, "config", None), "is_encoder_decoder", False)
        if self.is_servable and is_seq2seq and hasattr(inner, "get_encoder"):
            self._note_root(inner.get_encoder())  # transformers' generate() runs it before it calls the model

    @functools.cached_property
    def _paths(self) -> Paths:
        return Paths(self.model)

    def paths(self) -> list[str]:
        return [path for path, _ in self._paths.modules]

    def _trained(self) -> dict[str, Any]:
        """Return the parameters that require a gradient, each under its first name."""
        named = reversed(self._frontend.named_parameters(self._frontend.unwrap(self.model)))
        names = {id(each): name for name, each in named}
        trained = (each for each in self.model.parameters() if each.requires_grad)
        return {names.get(id(each), str(at)): each for at, each in enumerate(trained)}

    def weights(self) -> Weights:
        return {name: self._frontend.values(each) for name, each in self._trained().items()}

    def rounded_weights(self) -> dict[str, DType]:
        """An undecorated fp16 weight is not among them, as the scaler makes a master of it."""
        dtypes = {name: (each, self._frontend.dtype(each)) for name, each in self._trained().items()}
        return {
            name: dtype
            for name, (each, dtype) in dtypes.items()
            if dtype in LOW and getattr(each, UPDATES, "nearest" if dtype == BFLOAT16 else "") == "nearest"
        }

    def halved(self) -> Self:
        twin = copy.copy(self)
        twin._is_halved = True
        return twin

    def _weights(self) -> list[Any]:
        """Return the parameters and buffers, or raise if a lazy module has none yet."""
        if any(map(self._frontend.is_lazy, self.model.modules())):
            raise ValueError("a lazy module has no weights yet; run one batch through the model first")
        return [*self.model.parameters(), *self.model.buffers()]

    def _run(self, batch: Any, settings: RunSettings) -> Outcome:
        with ExitStack() as undos:
            if self._backward is not Backward.ABSENT:  # a watched pass is replayed in the caller's mode
                undos.enter_context(self._frontend.grad_mode(self._backward is Backward.TAPE))
                undos.enter_context(assigned(module_listener, self._noting_roots(module_listener.get())))
            for tensor, values in settings.checkpoint.values if settings.checkpoint else ():
                self._substitute(undos, [tensor], functools.partial(self._stored_like, values))
            if settings.exact:
                batch, settings = self._read_in_fp32(undos, batch, settings)
            else:
                self._jitter(undos, settings.jitter)
                if settings.policy and settings.policy.level == "O2":
                    batch = self._read_in_16_bits(undos, batch, settings.policy)
            if self._backward is Backward.INFERENCE:
                return self._infer(batch, settings)
            return self._differentiate(undos, batch, settings)

    def _note_root(self, module: Any) -> None:
        """A group's entries keep their keys, since its members may be alike."""
        if self.model is self._given and (path := self._paths.by_id.get(id(module))):
            self.roots.add(path)

    def _noting_roots(self, listener: Callable[[Any], None] | None) -> Callable[[Any], None]:
        """Return a module listener that also adds to `roots`."""

        def note(module: Any) -> None:
            if running.get() is None:
                self._note_root(module)
            if listener is not None:
                listener(module)

        return note

    def _stored_like(self, values: NDArray, tensor: Any) -> Any:
        """Return a copy of the values, as a tensor with the dtype and the device of another."""
        own = self._frontend.dtype(tensor) if outputs.is_float(tensor) else values.dtype
        return self._frontend.from_numpy(values.astype(own, "K"), tensor)

    def _substitute(self, undos: ExitStack, tensors: Iterable[Any], change: Callable[[Any], Any]) -> None:
        """Give each tensor what `change` makes of its values, until the run ends."""
        for each in tensors:
            undos.callback(self._frontend.substitute(each, change(each)))

    def _jitter(self, undos: ExitStack, jitter: Jitter | None) -> None:
        """Move the weights by the noise, if there is any, until the run ends."""
        frontend = self._frontend
        if jitter is not None:
            self._substitute(
                undos,
                (each for each in self.model.parameters() if frontend.dtype(each) in CASTABLE),
                lambda each: frontend.from_numpy(jittered(frontend.values(each), jitter), each),
            )

    def _read_in_fp32(self, undos: ExitStack, batch: Any, settings: RunSettings) -> tuple[Any, RunSettings]:
        """Widen the weights, and jitter them if asked. Returns the batch and settings to run with."""
        frontend = self._frontend
        undos.enter_context(assigned(masters_override, frozenset()))
        narrow = [each for each in self._weights() if frontend.dtype(each) in LOW]
        self._substitute(undos, narrow, lambda each: frontend.cast(each, FLOAT32))
        self._jitter(undos, settings.jitter)
        return self._widened(batch), settings._replace(policy=settings.policy or self._fp32_policy)

    def _widened(self, batch: Any) -> Any:
        """Return the batch for an fp32 run. One for 16-bit weights may be in 16 bits itself."""
        return _recast(batch, LOW, FLOAT32) if self.is_servable or self.stored_in is not None else batch

    @property
    def _fp32_policy(self) -> Policy | None:
        """Return the policy of an fp32 run. A model that is written for 16-bit weights may cast by itself."""
        is_written_so = self.stored_in is not None and (self.is_servable or not self.is_decorated)
        return all_in_fp32(Policy("cpu")) if is_written_so else None

    def _read_in_16_bits(self, undos: ExitStack, batch: Any, policy: Policy) -> Any:
        """Imitate O2 on a plain model: read weights as masters, or cast them to serve. Returns the batch."""
        if self.stored_in is not None or self.is_decorated or self._backward is Backward.ABSENT:
            return batch
        if not self.is_servable:
            masters = frozenset(map(id, lowered_parameters([self.model], [])))
            undos.enter_context(assigned(masters_override, masters))
            return batch
        everything = [*self.model.parameters(), *self.model.buffers()]
        modules = dict(self._paths.modules)
        kept = [modules[path] for path in entries.covered_whole(policy.custom_black_list, modules)]
        lowered = everything if self._is_halved else lowered_parameters([self.model], kept)
        self._substitute(undos, lowered, lambda each: _recast(each, [FLOAT32], policy.dtype))
        return _recast(batch, [FLOAT32], policy.dtype) if self._is_halved else batch

    def _infer(self, batch: Any, settings: RunSettings) -> Outcome:
        """Run the model and return its outputs, after those of each call if it generates tokens."""
        steering = Steering(settings.logits)
        steering.attach(self.model)
        with self._casting(settings.policy, settings.exact):
            returned = self.loss_fn(self._given, batch)
            found = outputs.collect(returned)  # a generator runs only now
        outputs.require_some(found, returned)
        has_tokens = any(array.dtype not in FLOATS for _, array in found)
        if not (settings.logits or (has_tokens and len(steering.results) > 1)):
            return outputs.as_outcome(found)
        outcome, calls = outputs.as_outcome([*steering.results, *found]), len(steering.results)
        rows = [at for at, (_, each) in enumerate(steering.results) if outputs.has_rows(each)]
        return outcome._replace(maybe_logits=rows, generated=calls)

    def _differentiate(self, undos: ExitStack, batch: Any, settings: RunSettings) -> Outcome:
        """Compute the loss and, if the step has a tape, its scaled gradients. No weight is updated."""
        frontend, differentiates = self._frontend, self._backward is Backward.TAPE
        trained = self._trained()
        with self._casting(settings.policy, settings.exact):
            loss = self.loss_fn(self._given, batch)
            loss = self._checked(loss) if differentiates else loss_in(loss)
        value = loss if isinstance(loss, float) else float(frontend.to_numpy(loss).reshape(()))
        source = source_at(frontend.locate(loss))
        outcome = Outcome(
            value, [np.array(value, FLOAT64)], self._backward, math.isfinite(value), 1.0, source
        )
        if not differentiates or settings.scale is None:
            return outcome
        for leaf in frontend.leaves_of(loss):  # also those that the sandbox could not find
            undos.callback(frontend.set_gradient_aside(leaf))
        scale = settings.scale()
        frontend.scale(loss, scale, status.FoundInf).backward()
        gradients = [None if x.grad is None else frontend.values(x.grad) for x in trained.values()]
        if all(each is None for each in gradients):
            raise ValueError(
                "the loss has no gradient for any parameter of the model; compute it from `model`"
            )
        return outcome._replace(results=gradients, names=list(trained), scale=scale)

    def _learner(self, optimizer: Any, undos: ExitStack) -> Learner:
        policy = self._fp32_policy

        def loss_of(batch: Any) -> Any:
            with self._casting(policy):
                return self._checked(self.loss_fn(self._given, self._widened(own_copy(batch))))

        undos.enter_context(self._frontend.grad_mode(True))
        undos.enter_context(assigned(masters_override, frozenset()))
        return ModuleLearner(self.model, self._trained(), optimizer, loss_of, undos)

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
