"""From a broken training step to a policy that was checked against fp32 gradients."""

from amp.tuning.analysis.findings import Cure, Finding
from amp.tuning.diagnosis import diagnose
from amp.tuning.report.diagnosis import Report
from amp.tuning.report.tuning import Tuning
from amp.tuning.tuner import tune
from amp.tuning.watching.watcher import Watcher, watch

__all__ = ["Cure", "Finding", "Report", "Tuning", "Watcher", "diagnose", "tune", "watch"]
