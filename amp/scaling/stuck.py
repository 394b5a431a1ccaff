"""Telling the user when steps keep being skipped at a scale that cannot drop."""

from __future__ import annotations

from collections.abc import Callable

from amp.scaling.rule import ScaleRule, ScaleState
from amp.support.warnings import OverflowWarning, warn

_SKIPS_BEFORE_WARNING = 10


class StuckCounter:
    """Counts such skips in a row, and warns once in each streak."""

    def __init__(self, steps: int = 0) -> None:
        self.steps = steps
        self._unread = 0  # steps that a device has judged by itself
        self._last_peek: ScaleState | None = None

    def note(self, before: ScaleState, after: ScaleState, rule: ScaleRule, steps: int = 1) -> None:
        """Count the steps that led from one state to the other."""
        all_skipped = after.skipped_steps - before.skipped_steps >= steps
        at_floor = not rule.dynamic or before.scale <= after.scale <= rule.min_scale
        self.steps = self.steps + steps if all_skipped and at_floor else 0
        if _SKIPS_BEFORE_WARNING <= self.steps < _SKIPS_BEFORE_WARNING + steps:
            cause = (
                "Lower the fixed scale, or look for inf or NaN in the forward pass"
                if after.scale > rule.min_scale
                else "No loss scale cures that: the forward pass is most likely producing inf or NaN"
            )
            warn(
                f"{_SKIPS_BEFORE_WARNING} steps in a row were skipped at loss scale {after.scale:g}, "
                f"which cannot drop. {cause}. amp.diagnose names the op",
                OverflowWarning,
            )

    def note_unread(self, peek: Callable[[], ScaleState | None], rule: ScaleRule) -> None:
        """Count a step whose check the host has not read. Now and then, `peek` gives an earlier state."""
        self._unread += 1
        if self._unread % _SKIPS_BEFORE_WARNING == 0 and (after := peek()) is not None:
            if self._last_peek is not None:
                self.note(self._last_peek, after, rule, _SKIPS_BEFORE_WARNING)
            self._last_peek = after
