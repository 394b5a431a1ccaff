"""Paddle's and PyTorch's spellings, kept out of the core."""

from amp.compat.context import (
    amp_decorate,
    amp_guard,
    autocast,
    black_list,
    get_autocast_dtype,
    is_autocast_enabled,
    is_bfloat16_supported,
    is_float16_supported,
    white_list,
)
from amp.compat.functions import custom_bwd, custom_fwd
from amp.compat.scaler import AmpScaler, GradScaler

__all__ = [
    "AmpScaler",
    "GradScaler",
    "amp_decorate",
    "amp_guard",
    "autocast",
    "black_list",
    "custom_bwd",
    "custom_fwd",
    "get_autocast_dtype",
    "is_autocast_enabled",
    "is_bfloat16_supported",
    "is_float16_supported",
    "white_list",
]
