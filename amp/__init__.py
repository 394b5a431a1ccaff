"""Automatic mixed precision for NumPy and PyTorch."""

from amp.casting import auto_cast, decorate
from amp.compat import *  # noqa: F403
from amp.policy import Policy, get_device, set_device
from amp.scaling import check_finite, check_finite_and_unscale

__version__ = "0.1.0"
