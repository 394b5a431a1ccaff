"""How the loss scale moves: a pure function of its state and whether a step overflowed."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from amp.support.scales import LARGEST_SCALE, as_number, as_scale


def _as_count(value: Any, name: str, least: int) -> int:
    count = as_number(value, name)
    if not count.is_integer() or count < least:
        raise ValueError(f"{name} must be a whole number from {least}, not {value!r}")
    return int(count)


@dataclass(frozen=True)
class ScaleRule:
    """The settings by which a loss scale grows and shrinks."""

    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000  # clean steps in a row before the scale grows
    backoff_interval: int = 1  # overflows in a row before it shrinks
    dynamic: bool = True
    min_scale: float = 1.0
    max_scale: float = LARGEST_SCALE

    def __post_init__(self) -> None:
        if self.dynamic not in (True, False):
            raise ValueError(f"dynamic scaling must be True or False, not {self.dynamic!r}")
        vars(self).update(
            growth_factor=as_number(self.growth_factor, "the growth factor"),
            backoff_factor=as_number(self.backoff_factor, "the back-off factor"),
            growth_interval=_as_count(self.growth_interval, "the growth interval", 1),
            backoff_interval=_as_count(self.backoff_interval, "the back-off interval", 1),
            dynamic=bool(self.dynamic),
            min_scale=as_scale(self.min_scale, "min_scale"),
            max_scale=as_scale(self.max_scale, "max_scale"),
        )
        if not 1 < self.growth_factor < math.inf:
            raise ValueError(f"the growth factor must be finite and above 1, not {self.growth_factor!r}")
        if not 0 < self.backoff_factor < 1:
            raise ValueError(f"the back-off factor must lie between 0 and 1, not {self.backoff_factor!r}")
        if self.min_scale > self.max_scale:
            raise ValueError(f"min_scale {self.min_scale:g} is above max_scale {self.max_scale:g}; swap them")


@dataclass(frozen=True)
class ScaleState:
    """A loss scale, with the counts of steps that decide its next move."""

    scale: float = 65536.0
    clean_streak: int = 0
    overflow_streak: int = 0
    skipped_steps: int = 0

    def __post_init__(self) -> None:
        vars(self).update(
            scale=as_scale(self.scale, "the loss scale"),
            clean_streak=_as_count(self.clean_streak, "the count of clean steps", 0),
            overflow_streak=_as_count(self.overflow_streak, "the count of overflows", 0),
            skipped_steps=_as_count(self.skipped_steps, "the count of skipped steps", 0),
        )


def advance(state: ScaleState, rule: ScaleRule, finite: bool) -> ScaleState:
    """Return the state after one step. A scale that was set outside the bounds only moves towards them."""
    scale = state.scale
    skipped = state.skipped_steps + (not finite)
    if not rule.dynamic:
        return ScaleState(scale, 0, 0, skipped)
    if finite:
        if state.clean_streak + 1 < rule.growth_interval:
            return ScaleState(scale, state.clean_streak + 1, 0, skipped)
        grown = scale * rule.growth_factor
        if grown <= LARGEST_SCALE or rule.max_scale < LARGEST_SCALE:
            scale = max(scale, min(grown, rule.max_scale))
        return ScaleState(scale, 0, 0, skipped)
    if state.overflow_streak + 1 < rule.backoff_interval:
        return ScaleState(scale, 0, state.overflow_streak + 1, skipped)
    return ScaleState(min(scale, max(scale * rule.backoff_factor, rule.min_scale)), 0, 0, skipped)
