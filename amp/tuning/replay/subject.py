"""Running one step in fp32 and under a policy, with the same random numbers."""

from __future__ import annotations

import itertools
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from amp import kernels
from amp.casting.context import as_policy
from amp.debugging.places import place
from amp.frontends.protocol import Undo
from amp.policy import active, devices, entries, status
from amp.policy.policy import Policy
from amp.policy.vocabulary import OPS
from amp.primitives import histories
from amp.support.dtypes import FLOAT32, LOW, DType, NDArray
from amp.support.files import PathLike
from amp.support.messages import unknown
from amp.support.warnings import InputWarning, OverflowWarning, UnusedPolicyWarning, warn_once
from amp.tuning.replay.comparison import Comparison, Distance, Run, Tolerance
from amp.tuning.replay.state import Jitter, random_state
from amp.tuning.replay.trace import Trace

LossFunction = Callable[..., Any]
Results = list[NDArray | None]  # what a policy is judged by: the gradients, or else the loss or the outputs
# A loss scale; or a function that chooses it from the forward pass, which is None if that is yet to run.
Scale = float | Callable[[Trace | None], float]
MOST_BATCHES = 256
_CHUNK = 1 << 16
_CRITERIA = ("amp.nn.", "amp.frontends.", "torch.nn.")  # where the ready-made losses live


@dataclass
class Reference:
    """A batch's fp32 step."""

    batch: int
    run: Run
    results: Results
    rewind: Undo
    device_fp32: Policy | None = None  # what gave the results, if the device's own fp32 is not exact
    device_error: float | None = None  # how far those are from exact fp32's
    sensitivities: dict[Jitter, float] = field(default_factory=dict)


class Subject(ABC):
    """A model, its loss function and its batches."""

    part: str  # what a path names
    path_hint: str
    location = "cpu"
    roots: Sequence[str] = ()  # modules that the model's own code calls from outside any other
    own_policy: Policy | None = None  # what `amp.apply` has bound to the model
    stored_in: DType | None = None  # the weights' 16-bit dtype, if they have one

    def __init__(self, loss_fn: LossFunction, batches: Iterable[Any], generators: Sequence[Any] = ()) -> None:
        require_loss_function(loss_fn)
        self.loss_fn = loss_fn
        self.batches = listed(batches)
        self._generators = generators

    @abstractmethod
    def paths(self) -> list[str]:
        """What a scoped entry may name."""

    @abstractmethod
    def _run_exact(self, batch: int, rewind: Undo) -> tuple[Run, Results]:
        """The fp32 step and its results. `rewind` goes back to the random state that it starts from."""

    @abstractmethod
    def _run_under(self, policy: Policy, scale: Scale, reference: Reference) -> tuple[Run, Distance]:
        """The step under the policy, and how far off its results are."""

    @abstractmethod
    def _rerun_in_fp32(self, reference: Reference, jitter: Jitter | None) -> Results:
        """The results under `reference.device_fp32`, with the weights moved by `jitter`."""

    def _distance(self, found: Results, reference: Reference) -> Distance:
        return Distance(relative_error(found, reference.results, 1.0))

    def random_state(self) -> Undo:
        return random_state(self._generators)

    def resolve(self, policy: Policy | PathLike | None) -> Policy:
        """The policy with its device named, once its scoped entries are known to match."""
        policy = (self.own_policy or Policy()) if policy is None else as_policy(policy)
        paths = self.paths()
        for entry in sorted(policy.scoped_entries):
            glob = entries.split(entry)[1]
            if not entries.covers_any(glob, paths):
                nearest = unknown(self.part, glob, filter(None, paths), self.path_hint)
                raise ValueError(f"the list entry {entry!r} matches no {self.part}: {nearest}")
        device = policy.device or devices.chosen_device() or devices.profile_of_location(self.location).source
        return replace(policy, device=device)

    @contextmanager
    def rewound(self, reference: Reference) -> Iterator[None]:
        onward = self.random_state()
        reference.rewind()
        try:
            yield
        finally:
            onward()

    def reference(self, batch: int, policy: Policy) -> Reference:
        rewind = self.random_state()
        run, results = self._run_exact(batch, rewind)
        for record in run.trace.records:
            is_view = record.key[0] in OPS and OPS[record.key[0]].kind == "view"
            if not is_view and any(each.dtype in LOW for each in record.results):
                warn_once(
                    f"the fp32 reference ran {place(*record.key[:2])} in 16 bits, so it is not exact; "
                    "take auto_cast and 16-bit casts out of the loss function and the batches",
                    InputWarning,
                )
                break
        exact = Reference(batch, run, results, rewind)
        if not run.finite or not fp32_arithmetic(policy, (record.key[0] for record in run.trace.records)):
            return exact
        own = replace(exact, device_fp32=all_in_fp32(policy))
        with self.rewound(own):
            own.results = self._rerun_in_fp32(own, None)
        own.device_error = self._distance(own.results, exact).error
        return own if math.isfinite(own.device_error) else exact

    def compare(self, reference: Reference, policy: Policy, scale: Scale, tolerance: Tolerance) -> Comparison:
        scale = scale if reference.run.backward.takes_scale else 1.0
        with self.rewound(reference):
            run, distance = self._run_under(policy, scale, reference)
        return Comparison(
            reference.batch, reference.run, run, policy, distance, tolerance, reference.device_error
        )

    def sensitivity(self, reference: Reference, jitter: Jitter) -> float:
        """The error of an fp32 step whose weights have moved by one rounding, or 0 if it fails."""
        if jitter not in reference.sensitivities:
            with self.rewound(reference):
                error = self._distance(self._rerun_in_fp32(reference, jitter), reference).error
            reference.sensitivities[jitter] = error if math.isfinite(error) else 0.0
        return reference.sensitivities[jitter]


def fp32_arithmetic(policy: Policy, ops: Iterable[str]) -> dict[str, str]:
    """By kind of op, the formats such as TF32 in which the device multiplies these ops' fp32 operands.

    A device that takes fp16 for that has no fp32 to judge by, since its range is part of the question."""
    profile = policy.profile
    kinds = {OPS[op].kind for op in ops if op in OPS}
    found = {
        str(kind): mode
        for (kind, dtype), mode in profile.arithmetic.items()
        if dtype == FLOAT32 and kind in kinds
    }
    return {} if profile.saturates or "float16" in found.values() else found


def all_in_fp32(policy: Policy) -> Policy:
    """Unlike O0, which bypasses the device, this keeps the device's arithmetic."""
    white = [op for op, info in OPS.items() if op in policy.profile.white or info.default_list == "white"]
    return Policy(policy.device, policy.dtype, "O1", custom_black_list=white)


def require_loss_function(loss_fn: Any) -> None:
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function (model, batch) -> loss, not {type(loss_fn).__name__}")
    if str(getattr(loss_fn, "__module__", "")).startswith(_CRITERIA):
        raise TypeError(
            "loss_fn is called with (model, batch), not (output, target); "
            "write lambda model, batch: criterion(model(batch[0]), batch[1])"
        )


def listed(batches: Any) -> list[Any]:
    """The batches as a list. A lone batch, none and too many are refused."""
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
def isolated() -> Iterator[None]:
    """Outside the caller's `auto_cast`, whose status flag, scalers and terminal hear of no overflow."""
    with (
        status.set_aside(),
        histories.set_aside(),
        active.resumed(None),
        warnings.catch_warnings(),
        np.errstate(all="ignore"),
    ):
        warnings.simplefilter("ignore", OverflowWarning)
        warnings.simplefilter("ignore", UnusedPolicyWarning)
        yield


def relative_error(scaled: Results, exact: Results, scale: float) -> float:
    """The relative L2 error over all gradients, in pieces that stay in the cache."""
    difference = norm = 0.0
    for found, wanted in zip(scaled, exact, strict=True):
        if found is None and wanted is None:
            continue
        ours = (np.zeros_like(wanted) if found is None else found).reshape(-1)
        theirs = (np.zeros_like(ours, FLOAT32) if wanted is None else wanted).reshape(-1)
        for start in range(0, ours.size, _CHUNK):
            piece = ours[start : start + _CHUNK]
            target = theirs[start : start + _CHUNK]
            with np.errstate(all="ignore"):
                gap = kernels.cast(piece, target.dtype) * (1 / scale)
                gap -= target
                difference += squares(gap)
                norm += squares(target)
            if not math.isfinite(difference):
                return math.inf
    if not norm:
        return math.inf if difference else 0.0
    return math.sqrt(difference / norm)


def squares(values: NDArray) -> float:
    total = float(np.einsum("i,i", values, values))  # not BLAS, whose threads would compete with the step's
    if 1e-25 < total < math.inf or not values.any():
        return total
    return float(np.square(values, dtype=np.float64).sum())  # the squares left fp32's range
