"""`memory_optimize`: fit a training step into a budget by recomputing parts of the model."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from typing import Any

from amp.frontends.weights import is_master
from amp.memory import places, planning
from amp.memory.measuring import StepProfile, measure
from amp.memory.recomputing import require_numpy_frontend
from amp.nn import Module
from amp.optim import Optimizer
from amp.support.dtypes import FLOAT32
from amp.support.messages import printable
from amp.support.warnings import PerformanceWarning, warn

# How many schedules are run and measured. Each gets a limit that is lower by the last one's excess.
_ATTEMPTS = 4


@dataclass(frozen=True)
class MemoryUse:
    """A step's memory in bytes. `peak` is the other fields plus what ops need while they run."""

    weights: int
    master_weights: int
    gradients: int
    optimizer_state: int
    activations: int
    peak: int


@dataclass(frozen=True)
class MemoryReport:
    """A step's memory before and after `memory_optimize`, and what it recomputes to save that."""

    before: MemoryUse
    after: MemoryUse
    recomputed: tuple[str, ...]  # module paths; `path[2:5]` is a run of a Sequential's layers
    extra_work: float  # as a share of one forward pass
    budget: int | None

    @property
    def fits(self) -> bool:
        """Whether the budget is met. If it is not, `after.peak` is the smallest budget that can be."""
        return self.budget is None or self.after.peak <= self.budget

    def __str__(self) -> str:
        lines = [f"{'MB':<16}{'before':>10}{'after':>10}"]
        for name in (field.name for field in fields(MemoryUse)):
            sizes = "".join(f"{getattr(use, name) / 1e6:>10.1f}" for use in (self.before, self.after))
            lines.append(f"{name.replace('_', ' '):<16}{sizes}")
        parts = printable(", ".join(self.recomputed)) or "nothing"
        lines.append(f"Recomputes {parts}: {self.extra_work:.0%} of a forward pass.")
        if self.budget is not None:
            verdict = "is met" if self.fits else "cannot be met; this is the smallest peak found"
            lines.append(f"The budget of {self.budget / 1e6:.1f} MB {verdict}.")
        return "\n".join(lines)


def _resident_memory(model: Module, optimizer: Optimizer | None) -> MemoryUse:
    """Return the memory that is held between steps: weights, gradients and optimizer state."""
    weights = sum(tensor.numpy().nbytes for tensor in (*model.parameters(), *model.buffers()))
    masters = sum(4 * each.size for each in model.parameters() if is_master(each) and each.dtype == FLOAT32)
    state = 0 if optimizer is None else optimizer.state_bytes()
    trained = [each for each in model.parameters() if each.requires_grad]
    gradients = sum(each.size * each._gradient_dtype().itemsize for each in trained)
    return MemoryUse(weights - masters, masters, gradients, state, 0, weights + gradients + state)


def _search_schedules(
    plain: StepProfile, room: float, attempt: Callable[[planning.Schedule], StepProfile]
) -> tuple[planning.Schedule, StepProfile]:
    """Return the first schedule that is measured to fit in `room`, else the one with the smallest peak."""
    tried = {planning.Schedule(): plain}
    floor = planning.smallest_limit(plain.demands, plain.candidates)
    limit = room
    for remaining in reversed(range(_ATTEMPTS if plain.peak > room else 0)):
        limit = max(limit, floor) if remaining else floor
        schedule = planning.cheapest(plain.demands, plain.candidates, int(limit)) or planning.Schedule()
        profile = tried[schedule] = tried.get(schedule) or attempt(schedule)
        if profile.peak <= room or limit == floor:
            break
        limit -= profile.peak - room
    return min(tried.items(), key=lambda each: (max(each[1].peak, room), each[0].work))


def memory_optimize(
    model: Module,
    loss_fn: Callable[[Any, Any], Any],
    batch: Any,
    budget: float | None = None,
    *,
    optimizer: Optimizer | None = None,
) -> MemoryReport:
    """Make `model` recompute the modules that fit a step into `budget` bytes with the least extra work.

    Call it inside the `auto_cast` that you train in. `loss_fn(model, batch)` returns the loss. The budget
    covers weights, master weights, gradients and activations, and the state of `optimizer` if it is given.
    With no budget, or one that cannot be met, the model gets the smallest peak. Its weights, buffers,
    gradients and the random state stay as they were.
    """
    require_numpy_frontend(model, "amp.memory_optimize")
    if not isinstance(model, Module):
        raise TypeError(f"model must be an amp.nn.Module, not {type(model).__name__}")
    if budget is not None and (
        isinstance(budget, bool) or not isinstance(budget, numbers.Real) or not 0 <= budget < math.inf
    ):
        raise ValueError(f"budget must be a number of bytes, such as 2e9, or None; not {budget!r}")
    # Ranks may try different numbers of schedules, so their trial steps must not average gradients.
    without_sync = getattr(model, "no_sync", nullcontext)
    model = model.unwrapped()
    resident = _resident_memory(model, optimizer)
    chosen = tuple(places.recomputed_places(model))

    def attempt(schedule: planning.Schedule) -> StepProfile:
        places.recompute_only(model, schedule.places)
        with without_sync():
            return measure(model, loss_fn, batch)

    def use(profile: StepProfile) -> MemoryUse:
        return replace(resident, activations=profile.activations, peak=resident.peak + profile.peak)

    try:
        attempt(planning.Schedule())  # the first step also loads kernels and fills caches
        plain = attempt(planning.Schedule())
        schedule, profile = _search_schedules(plain, (budget or 0) - resident.peak, attempt)
        chosen = schedule.places
    finally:
        places.recompute_only(model, chosen)
    report = MemoryReport(
        use(plain),
        use(profile),
        tuple(map(str, chosen)),
        schedule.work / plain.work,
        None if budget is None else int(budget),
    )
    if not report.fits:
        warn(
            f"a budget of {report.budget:,} bytes cannot be met; the smallest that can is "
            f"{report.after.peak:,}, and the model now uses that. To go lower, shrink the batch or split "
            "the model into more modules",
            PerformanceWarning,
        )
    return report
