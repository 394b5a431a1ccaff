"""Which blocks to recompute: the least work that keeps every op's memory within a limit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

# Partial plans kept at each op. Below this many the search is exact.
_MOST_PLANS = 128


class Block(NamedTuple):
    """Something that can be recomputed, as a run of ops in forward order."""

    place: Any
    start: int
    stop: int
    work: float
    saving: int  # bytes that recomputing it frees for every later op


class Plan(NamedTuple):
    work: float = 0.0
    saving: int = 0
    places: tuple[Any, ...] = ()


def _undominated(plans: list[Plan]) -> list[Plan]:
    """By rising work, only those that save more than every cheaper one."""
    kept: list[Plan] = []
    for plan in sorted(plans, key=lambda each: (each.work, -each.saving)):
        if not kept or plan.saving > kept[-1].saving:
            kept.append(plan)
    return [*kept[: -1 : 1 + len(kept) // _MOST_PLANS], *kept[-1:]]


def cheapest(demands: Sequence[int], blocks: Sequence[Block], limit: int) -> Plan | None:
    """An op needs its demand less the savings of the blocks before it; a block's own ops are restored."""
    starting: dict[int, list[Block]] = {}
    for block in blocks:
        starting.setdefault(block.start, []).append(block)
    arriving: dict[int, list[Plan]] = {0: [Plan()]}
    for position, demand in enumerate(demands):
        plans = _undominated(arriving.pop(position, []))
        arriving.setdefault(position + 1, []).extend(plan for plan in plans if demand - plan.saving <= limit)
        for block in starting.get(position, ()):
            needed = max(demands[block.start : block.stop]) - limit
            arriving.setdefault(block.stop, []).extend(
                Plan(plan.work + block.work, plan.saving + block.saving, (*plan.places, block.place))
                for plan in plans
                if plan.saving >= needed
            )
    return min(arriving[len(demands)], default=None)


def smallest_limit(demands: Sequence[int], blocks: Sequence[Block]) -> int:
    """The lowest limit that some plan meets, to a part in a thousand."""
    low, high = 0, max(demands, default=0)
    while high - low > max(1, high // 1000):
        middle = (low + high) // 2
        low, high = (middle, high) if cheapest(demands, blocks, middle) is None else (low, middle)
    return high
