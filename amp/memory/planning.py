"""Choosing what to recompute: the least work that keeps every op's memory within a limit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

# Partial schedules kept at each op. Below this many the search is exact.
_MAX_SCHEDULES = 128


class Candidate(NamedTuple):
    """A part of the model that can be recomputed, as a range of ops in forward order."""

    place: Any
    start: int
    stop: int
    work: float
    saving: int  # bytes that recomputing it frees for every later op


class Schedule(NamedTuple):
    """A choice of candidates to recompute, with their total work and saving."""

    work: float = 0.0
    saving: int = 0
    places: tuple[Any, ...] = ()


def _pareto_front(schedules: list[Schedule]) -> list[Schedule]:
    """Return the schedules that save more than every cheaper one, thinned out if there are too many."""
    kept: list[Schedule] = []
    for schedule in sorted(schedules, key=lambda each: (each.work, -each.saving)):
        if not kept or schedule.saving > kept[-1].saving:
            kept.append(schedule)
    return [*kept[: -1 : 1 + len(kept) // _MAX_SCHEDULES], *kept[-1:]]


def cheapest(demands: Sequence[int], candidates: Sequence[Candidate], limit: int) -> Schedule | None:
    """Return the schedule with the least work that keeps every op within `limit`, or None.

    An op needs its demand less the savings of the candidates before it. A candidate's own saving does not
    help its own ops, since backward restores their activations.
    """
    starting: dict[int, list[Candidate]] = {}
    for candidate in candidates:
        starting.setdefault(candidate.start, []).append(candidate)
    arriving: dict[int, list[Schedule]] = {0: [Schedule()]}
    for position, demand in enumerate(demands):
        schedules = _pareto_front(arriving.pop(position, []))
        arriving.setdefault(position + 1, []).extend(
            schedule for schedule in schedules if demand - schedule.saving <= limit
        )
        for candidate in starting.get(position, ()):
            needed = max(demands[candidate.start : candidate.stop]) - limit
            arriving.setdefault(candidate.stop, []).extend(
                Schedule(
                    schedule.work + candidate.work,
                    schedule.saving + candidate.saving,
                    (*schedule.places, candidate.place),
                )
                for schedule in schedules
                if schedule.saving >= needed
            )
    return min(arriving[len(demands)], default=None)


def smallest_limit(demands: Sequence[int], candidates: Sequence[Candidate]) -> int:
    """Return the lowest limit that some schedule meets, to a part in a thousand."""
    low = 0
    high = max(demands, default=0)
    while high - low > max(1, high // 1000):
        middle = (low + high) // 2
        low, high = (middle, high) if cheapest(demands, candidates, middle) is None else (low, middle)
    return high
