"""amp's warning classes, and the functions that issue one at the user's line."""

from __future__ import annotations

import os
import sys
import warnings

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_warned: set[str] = set()
_warned_under: object = None


class AmpWarning(UserWarning):
    """The base class of amp's warnings."""


class NotCastWarning(AmpWarning):
    """Some ops do not run in the precision that the policy asks for."""


class UnusedPolicyWarning(AmpWarning):
    """A list entry or a recipe applied to no op."""


class OverflowWarning(AmpWarning, RuntimeWarning):
    """Values overflow in a way that no loss scale cures."""


class ScalerWarning(AmpWarning, RuntimeWarning):
    """A `GradScaler` was called out of order, or gradients were changed while they were scaled."""


class WeightsWarning(AmpWarning):
    """Weights or their gradients are stored in another dtype than was asked for."""


class PerformanceWarning(AmpWarning):
    """The results are right, but take more time or memory than was asked for."""


class InputWarning(AmpWarning):
    """An argument, or a part of one, is not used."""


class TuningWarning(AmpWarning):
    """`tune` found no policy that meets the tolerance."""


def warn(message: str, category: type[AmpWarning]) -> None:
    """Issue a warning at the first frame outside this package."""
    frame = sys._getframe()
    level = 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
        level = level + 1
    warnings.warn(message, category, stacklevel=level)


def warn_once(message: str, category: type[AmpWarning], key: str | None = None) -> None:
    """Warn once per `key`. Like Python's own registry, it forgets inside `warnings.catch_warnings`."""
    global _warned_under
    if _warned_under is not warnings.filters:
        _warned_under = warnings.filters
        _warned.clear()
    if (key or message) not in _warned:
        _warned.add(key or message)
        warn(message, category)
