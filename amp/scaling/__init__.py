"""Loss scaling: the pure update rule, the scaler around it, and the finite checks."""

from amp.scaling.finite import check_finite, check_finite_and_unscale
from amp.scaling.rule import ScaleRule, ScaleState, advance
from amp.scaling.scaler import LossScaler

__all__ = ["LossScaler", "ScaleRule", "ScaleState", "advance", "check_finite", "check_finite_and_unscale"]
