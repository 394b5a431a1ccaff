"""Replaying a function that returns outputs, with no loss and no gradients."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from amp.casting.context import auto_cast
from amp.casting.weights import lowered_parameters
from amp.frontends.events import observe
from amp.frontends.protocol import Undo, find_frontend, frontend_of
from amp.policy import active, entries
from amp.policy.policy import Policy
from amp.support.dtypes import FLOAT32, LOW, DType, NDArray
from amp.tuning.replay import outputs
from amp.tuning.replay.comparison import Backward, Distance, Run
from amp.tuning.replay.modules import ModuleSubject
from amp.tuning.replay.outputs import Outputs
from amp.tuning.replay.programs import NestSubject, require_ops
from amp.tuning.replay.state import Jitter, substituted, untouched
from amp.tuning.replay.subject import LossFunction, Reference, Results, Scale, all_in_fp32, isolated
from amp.tuning.replay.trace import ProgramTrace, Trace


def _is_float(value: Any) -> bool:
    return hasattr(value, "shape") and "float" in str(getattr(value, "dtype", ""))


def _recast(batch: Any, sources: Iterable[DType], dtype: DType) -> Any:
    """The batch, of the same types, with its tensors of these dtypes in `dtype`."""
    if isinstance(batch, MutableMapping):
        changed = copy.copy(batch)
        changed.update({key: _recast(item, sources, dtype) for key, item in batch.items()})
        return changed
    if type(batch) in (list, tuple):
        return type(batch)(_recast(item, sources, dtype) for item in batch)
    frontend = find_frontend(batch) if _is_float(batch) else None
    if frontend is None or frontend.dtype(batch) not in sources:
        return batch
    own_dtype = frontend.from_numpy(np.empty(0, dtype)).dtype
    return batch.astype(dtype) if hasattr(batch, "astype") else batch.to(own_dtype)


class _Steering:
    """Keeps a generation on the path that fp32 took, by handing it fp32's logits at each step.

    Left alone, one near tie would change every later token, and no later op could be compared."""

    def __init__(self, path: Sequence[NDArray]) -> None:
        self.logits: list[NDArray] = []  # the model's own, call by call
        self._path, self._depth = path, 0

    @contextmanager
    def attached(self, model: Any) -> Iterator[None]:
        with ExitStack() as undos:
            for module in model.modules():
                if module is model or hasattr(type(module), "generate"):
                    own = vars(module)
                    if "forward" in own:
                        undos.callback(own.update, forward=own["forward"])
                    else:
                        undos.callback(own.pop, "forward")
                    own["forward"] = self._around(module.forward)
            yield

    def _around(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)  # generate() reads its signature
        def steered(*args: Any, **kwargs: Any) -> Any:
            self._depth += 1
            try:
                result = forward(*args, **kwargs)
            finally:
                self._depth -= 1
            return result if self._depth else self._steer(result)

        return steered

    def _steer(self, result: Any) -> Any:
        if isinstance(result, MutableMapping) and _is_float(result.get("logits")):
            result["logits"] = self._steer(result["logits"])
        elif type(result) in (list, tuple) and result and _is_float(result[0]):
            return type(result)([self._steer(result[0]), *result[1:]])
        elif _is_float(result) and (own := outputs.values_of(result)) is not None:
            step = len(self.logits)
            self.logits.append(own)
            if step < len(self._path) and self._path[step].shape == own.shape:
                steered = frontend_of(result).from_numpy(self._path[step].copy())
                return steered.to(result.device) if hasattr(steered, "device") else steered
        return result


def _require_outputs(found: Outputs, returned: Any) -> None:
    if not found.results:
        raise TypeError(
            f"the function returned {type(returned).__name__}, with nothing to compare; return tensors, "
            "numbers or text, alone or in any nest of dicts, lists, tuples and dataclasses"
        )


def _run(trace: Trace, found: Outputs) -> Run:
    return Run(trace, math.nan, None, outputs.is_sound(found), Backward.INFERENCE)


class InferenceSubject(ModuleSubject):
    """A module, judged by its outputs."""

    def __init__(self, model: Any, loss_fn: LossFunction, batches: Iterable[Any]) -> None:
        super().__init__(model, loss_fn, batches)
        self._logits: dict[int, list[int]] = {}  # by batch: which results are logits
        self._paths: dict[int, list[NDArray]] = {}  # for the batches that generate: each step's fp32 logits
        inner = self.frontend.unwrap(model)
        config = getattr(inner, "config", None)
        if getattr(config, "is_encoder_decoder", False) and hasattr(inner, "get_encoder"):
            encoder = inner.get_encoder()  # transformers' generate() runs it before it calls the model
            self.roots = [path for path, module in inner.named_modules() if module is encoder and path]
        # A model that is written for 16-bit weights may call .half() on what it feeds them.
        self._widening = None if self.stored_in is None else all_in_fp32(Policy("cpu"))

    def _run_exact(self, batch: int, rewind: Undo) -> tuple[Run, Results]:
        trace = self._trace(reference=True)
        steering = _Steering(())
        with self._in_fp32(), steering.attached(self.model):
            returned, found = self._call(_recast(self.batches[batch], LOW, FLOAT32), self._widening, trace)
        _require_outputs(found, returned)
        if found.tokens and len(steering.logits) > bool(found.floats):
            self._paths[batch] = steering.logits
            found = outputs.collect({"logits": steering.logits})
        self._logits[batch] = found.logits
        return _run(trace, found), found.results

    def _run_under(self, policy: Policy, scale: Scale, reference: Reference) -> tuple[Run, Distance]:
        trace = self._trace(reference=False)
        batch = self.batches[reference.batch]
        lowered = []
        if self._lowers_weights(policy):  # they are stored in 16 bits, as for serving, and fed so
            batch = _recast(batch, [FLOAT32], policy.dtype)
            black = map(entries.split, policy.custom_black_list)
            globs = [glob for op, glob in black if op == entries.ANY_OP]
            modules = self.frontend.unwrap(self.model).named_modules()
            kept = [module for path, module in modules if any(entries.covers(glob, path) for glob in globs)]
            lowered = lowered_parameters([self.model], kept)
        with untouched(self.model), substituted(lowered, lambda each: _recast(each, [FLOAT32], policy.dtype)):
            found = self._follow(reference, batch, policy, trace)
        return _run(trace, found), self._distance(found.results, reference)

    def _rerun_in_fp32(self, reference: Reference, jitter: Jitter | None) -> Results:
        batch = _recast(self.batches[reference.batch], LOW, FLOAT32)
        with self._in_fp32(jitter):
            return self._follow(reference, batch, reference.device_fp32 or self._widening, None).results

    def _distance(self, found: Results, reference: Reference) -> Distance:
        return outputs.distance(found, reference.results, self._logits[reference.batch])

    def _follow(
        self, reference: Reference, batch: Any, policy: Policy | None, trace: Trace | None
    ) -> Outputs:
        if (path := self._paths.get(reference.batch)) is None:
            return self._call(batch, policy, trace)[1]
        steering = _Steering(path)
        with steering.attached(self.model):
            self._call(batch, policy, trace)
        return outputs.collect({"logits": steering.logits})

    def _call(self, batch: Any, policy: Policy | None, trace: Trace | None) -> tuple[Any, Outputs]:
        with self._watched(trace, recording=False), self._casting(policy):
            returned = self.loss_fn(self.model, batch)
            return returned, outputs.collect(returned)  # a generator runs only now


class ProgramInference(NestSubject):
    """A nest of weights, judged by its outputs."""

    def __init__(
        self, weights: Any, loss_fn: LossFunction, batches: Iterable[Any], generators: Sequence[Any]
    ) -> None:
        super().__init__(weights, loss_fn, batches, generators)
        self._logits: dict[int, list[int]] = {}

    def _run_exact(self, batch: int, rewind: Undo) -> tuple[Run, Results]:
        trace, found = self._call(self._copy_of_weights(widen=True), batch, None)
        require_ops(trace)
        self._logits[batch] = found.logits
        return _run(trace, found), found.results

    def _run_under(self, policy: Policy, scale: Scale, reference: Reference) -> tuple[Run, Distance]:
        trace, found = self._call(self._copy_of_weights(widen=False), reference.batch, policy)
        return _run(trace, found), self._distance(found.results, reference)

    def _rerun_in_fp32(self, reference: Reference, jitter: Jitter | None) -> Results:
        weights = self._copy_of_weights(widen=True, jitter=jitter)
        return self._call(weights, reference.batch, reference.device_fp32)[1].results

    def _distance(self, found: Results, reference: Reference) -> Distance:
        return outputs.distance(found, reference.results, self._logits[reference.batch])

    def _call(self, weights: Any, batch: int, policy: Policy | None) -> tuple[ProgramTrace, Outputs]:
        trace = ProgramTrace(reference=policy is None)
        with isolated(), observe(trace), auto_cast(policy is not None, policy=policy):
            active.impose()
            returned = self.loss_fn(weights, self.batches[batch])
            found = outputs.collect(returned)
        _require_outputs(found, returned)
        return trace, found
