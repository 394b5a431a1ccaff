"""Which blocks to recompute: the least work that keeps every op's memory within a limit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

# Partial schedules kept at each op. Below this many the search is exact.
_MOST_SCHEDULES = 128


class Block(NamedTuple):
    """Something that can be recomputed, as a run of ops in forward order."""

    place: Any
    start: int
    stop: int
    work: float
    saving: int  # bytes that recomputing it frees for every later op


class Schedule(NamedTuple):
    work: float = 0.0
    saving: int = 0
    places: tuple[Any, ...] = ()


def _undominated(schedules: list[Schedule]) -> list[Schedule]:
    """By rising work, only those that save more than every cheaper one."""
    kept: list[Schedule] = []
    for schedule in sorted(schedules, key=lambda each: (each.work, -each.saving)):
        if not kept or schedule.saving > kept[-1].saving:
            kept.append(schedule)
    return [*kept[: -1 : 1 + len(kept) // _MOST_SCHEDULES], *kept[-1:]]


def cheapest(demands: Sequence[int], blocks: Sequence[Block], limit: int) -> Schedule | None:
    """An op needs its demand less the savings of the blocks before it; a block's own ops are restored."""
    starting: dict[int, list[Block]] = {}
    for block in blocks:
        starting.setdefault(block.start, []).append(block)
    arriving: dict[int, list[Schedule]] = {0: [Schedule()]}
    for position, demand in enumerate(demands):
        schedules = _undominated(arriving.pop(position, []))
        arriving.setdefault(position + 1, []).extend(
            schedule for schedule in schedules if demand - schedule.saving <= limit
        )
        for block in starting.get(position, ()):
            needed = max(demands[block.start : block.stop]) - limit
            arriving.setdefault(block.stop, []).extend(
                Schedule(
                    schedule.work + block.work,
                    schedule.saving + block.saving,
                    (*schedule.places, block.place),
                )
                for schedule in schedules
                if schedule.saving >= needed
            )
    return min(arriving[len(demands)], default=None)


def smallest_limit(demands: Sequence[int], blocks: Sequence[Block]) -> int:
    """The lowest limit that some schedule meets, to a part in a thousand."""
    low = 0
    high = max(demands, default=0)
    while high - low > max(1, high // 1000):
        middle = (low + high) // 2
        low, high = (middle, high) if cheapest(demands, blocks, middle) is None else (low, middle)
    return high
