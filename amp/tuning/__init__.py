"""From a broken training step to a policy that was checked against fp32 gradients."""

from amp.tuning.diagnosis import diagnose
from amp.tuning.findings import Cure, Finding
from amp.tuning.report import Report
from amp.tuning.tuner import Tuning, tune

__all__ = ["Cure", "Finding", "Report", "Tuning", "diagnose", "tune"]
