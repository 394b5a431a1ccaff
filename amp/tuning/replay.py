"""Running one step in fp32 and under a policy, with the same random numbers."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from amp import kernels
from amp.casting import auto_cast
from amp.casting.context import as_policy
from amp.debugging.places import place
from amp.debugging.summary import summarise
from amp.frontends import observe
from amp.frontends.protocol import Undo, find_frontend, frontend_of
from amp.policy import Policy, active, devices, entries, status
from amp.support.dtypes import FLOAT32, LOW, Array
from amp.support.files import PathLike
from amp.support.messages import unknown, warn_once
from amp.tuning.comparison import Comparison, Run
from amp.tuning.state import decorated, in_float32, random_state, untouched
from amp.tuning.trace import Trace

LossFunction = Callable[[Any, Any], Any]
MOST_BATCHES = 256
_CHUNK = 1 << 16
_CRITERIA = ("amp.nn.", "amp.frontends.", "torch.nn.")  # where the ready-made losses live


@dataclass
class Reference:
    """A batch's fp32 step."""

    batch: int
    run: Run
    gradients: list[Array | None]
    rewind: Undo


class Subject:
    """A model, its loss function and its batches."""

    def __init__(self, model: Any, loss_fn: LossFunction, batches: Iterable[Any]) -> None:
        if isinstance(model, type):
            raise TypeError(f"model is the class {model.__name__}; pass an instance, {model.__name__}(...)")
        if not hasattr(model, "named_modules"):
            raise TypeError(f"model must be a module of amp.nn or PyTorch, not {type(model).__name__}")
        if not callable(loss_fn):
            raise TypeError(
                f"loss_fn must be a function (model, batch) -> loss, not {type(loss_fn).__name__}"
            )
        if str(getattr(loss_fn, "__module__", "")).startswith(_CRITERIA):
            raise TypeError(
                "loss_fn is called with (model, batch), not (output, target); "
                "write lambda model, batch: criterion(model(batch[0]), batch[1])"
            )
        self.batches = listed(batches)
        self.model, self.loss_fn, self.frontend = model, loss_fn, frontend_of(model)
        self.parameters = [each for each in model.parameters() if each.requires_grad]
        if not self.parameters:
            raise ValueError("the model has no parameter that requires a gradient; unfreeze some")
        self._is_decorated = any(self.frontend.dtype(each) in LOW for each in model.parameters())

    def resolve(self, policy: Policy | PathLike | None) -> Policy:
        """The policy with its device named, once its scoped entries are known to match."""
        policy = Policy() if policy is None else as_policy(policy)
        paths = [path for path, _ in self.frontend.unwrap(self.model).named_modules()]
        for entry in sorted(policy.scoped_entries):
            glob = entries.split(entry)[1]
            if not any(entries.covers(glob, path) for path in paths):
                nearest = unknown("module", glob, filter(None, paths), "Paths are those of named_modules().")
                raise ValueError(f"the list entry {entry!r} matches no module: {nearest}")
        location = str(getattr(self.parameters[0], "device", "cpu"))
        device = policy.device or devices.chosen_device() or devices.profile_of_location(location).source
        return replace(policy, device=device)

    def reference(self, batch: int) -> Reference:
        rewind = random_state()
        with untouched(self.model), in_float32(self.model):
            run = self._step(batch, None, 1.0)
            gradients = self._gradients()
        if all(each is None for each in gradients):
            raise ValueError(
                "the loss has no gradient for any parameter of the model; compute it from `model`"
            )
        for record in run.trace.records:
            if any(each.dtype in LOW for each in record.outputs):
                warn_once(
                    f"the fp32 reference ran {place(*record.key[:2])} in 16 bits, so it is not exact; "
                    "take auto_cast and 16-bit casts out of the loss function and the batches"
                )
                break
        return Reference(batch, run, gradients, rewind)

    def compare(self, reference: Reference, policy: Policy, scale: float) -> Comparison:
        onward = random_state()
        reference.rewind()
        with untouched(self.model), ExitStack() as undos:
            undos.callback(onward)
            if policy.level == "O2" and not self._is_decorated:
                undos.enter_context(decorated(self.model, policy.dtype))
            run = self._step(reference.batch, policy, scale)
            error = _relative_error(self._gradients(), reference.gradients, scale)
        return Comparison(reference.batch, reference.run, run, policy, scale, error)

    def _gradients(self) -> list[Array | None]:
        return [None if each.grad is None else self.frontend.to_numpy(each.grad) for each in self.parameters]

    def _step(self, batch: int, policy: Policy | None, scale: float) -> Run:
        trace = Trace(reference=policy is None)
        with _isolated(), self.frontend.grad_mode(True), observe(trace):
            with auto_cast(policy is not None, policy=policy, model=self.model):
                loss = self.loss_fn(self.model, self.batches[batch])
            self._require_loss(loss)
            made = trace.producer(loss)
            self.frontend.scale(loss, scale, status.Latch).backward()
        value = float(self.frontend.to_numpy(loss).reshape(()))
        finite = math.isfinite(value)
        if policy is None:
            finite &= all(
                summarise(each).finite for each in self._gradients() if each is not None and each.size
            )
        return Run(trace, value, len(trace.records) - 1 if made is None else made[0], finite)

    def _require_loss(self, loss: Any) -> None:
        if find_frontend(loss) is not self.frontend or not hasattr(loss, "backward"):
            hint = "return its .loss" if hasattr(loss, "loss") else "return the tensor, without .item()"
            raise TypeError(
                f"loss_fn returned {type(loss).__name__}, not a scalar tensor with a gradient; {hint}"
            )
        if math.prod(loss.shape) != 1:
            raise ValueError(
                f"the loss is not a scalar: it has shape {tuple(loss.shape)}; return its .mean()"
            )
        if not loss.requires_grad:
            raise ValueError("the loss has no gradient; take no_grad() and detach() out of loss_fn")


def listed(batches: Any) -> list[Any]:
    iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    if not iterable or isinstance(batches, Mapping | str) or hasattr(batches, "shape"):
        raise TypeError(f"batches must be a list of batches, not {type(batches).__name__}; pass [batch]")
    found = list(itertools.islice(batches, MOST_BATCHES + 1))
    if not found:
        raise ValueError("there are no batches; pass at least one")
    if len(found) > MOST_BATCHES:
        raise ValueError(f"there are over {MOST_BATCHES} batches; pass a few typical ones")
    return found


@contextmanager
def _isolated() -> Iterator[None]:
    """Outside the caller's `auto_cast`, whose status flag and terminal hear of no overflow."""
    flag = status.latest.get()
    with active.resumed(None), warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.filterwarnings("ignore", ".* overflowed in the forward pass|the list entry .* matched no op")
        try:
            yield
        finally:
            status.latest.set(flag)


def _relative_error(scaled: list[Array | None], exact: list[Array | None], scale: float) -> float:
    """The relative L2 error over all gradients, in pieces that stay in the cache."""
    difference = norm = 0.0
    for found, wanted in zip(scaled, exact, strict=True):
        if found is None and wanted is None:
            continue
        ours = (np.zeros_like(wanted) if found is None else found).reshape(-1)
        theirs = (np.zeros_like(ours, FLOAT32) if wanted is None else wanted).reshape(-1)
        for start in range(0, ours.size, _CHUNK):
            piece, target = ours[start : start + _CHUNK], theirs[start : start + _CHUNK]
            with np.errstate(all="ignore"):
                gap = kernels.cast(piece, target.dtype) * (1 / scale)
                gap -= target
                difference, norm = difference + _squares(gap), norm + _squares(target)
            if not math.isfinite(difference):
                return math.inf
    return math.sqrt(difference / norm) if norm else math.inf if difference else 0.0


def _squares(values: Array) -> float:
    total = float(np.einsum("i,i", values, values))  # not BLAS, whose threads would compete with the step's
    if 1e-25 < total < math.inf or not values.any():
        return total
    return float(np.square(values, dtype=np.float64).sum())  # the squares left fp32's range
