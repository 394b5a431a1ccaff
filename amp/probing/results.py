"""What a probe finds. Dtypes go by their names, and this file imports no framework."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from amp.support.dtypes import SHORT_NAMES, as_dtype

LOW_DTYPES = ("float16", "bfloat16")
FLOAT_DTYPES = (*LOW_DTYPES, "float32")
PRODUCT_KINDS = ("matmul", "conv")


def short_name(dtype: str) -> str:
    return SHORT_NAMES[as_dtype(dtype)]


@dataclass(frozen=True)
class Identity:
    """The device under test."""

    location: str  # as PyTorch calls it
    name: str
    mark: str  # what a profile's `hardware.patterns` are matched against
    profile: str  # the built-in one that amp picks for it
    framework: str  # with its version
    ops: tuple[str, ...]  # that the probe has a call for


@dataclass(frozen=True)
class Rounding:
    """How a kind of product rounds its operands in one dtype."""

    mode: str | None  # a profile's matrix arithmetic, or None if it is none of those
    toward_zero: bool = False  # and not to nearest


@dataclass(frozen=True)
class OpResult:
    """One op in one 16-bit dtype. Errors are relative L2 distances from fp32."""

    kernels: Literal["both", "forward only", "none", "crashed", "not in fp32", "no backward in fp32"]
    message: str = ""  # the error, if a kernel is missing or crashed
    autocast: Literal["lowers", "widens", "refuses", "follows"] | None = None  # the framework's own
    error: float | None = None  # of the result, with the rounding of the operands
    kernel_error: float | None = None  # without that rounding
    gradient_error: float | None = None
    speed: float | None = None  # fp32's time over this one's, for both passes and the casts


@dataclass
class Measurements:
    """All that was found. A fact whose measurement failed is absent, and has an entry in `failures`."""

    device: Identity
    dtypes: dict[str, bool] = field(default_factory=dict)
    arithmetic: dict[str, dict[str, Rounding]] = field(default_factory=dict)  # by kind and dtype
    flushes_subnormals: dict[str, bool] = field(default_factory=dict)
    overflow: Literal["inf_nan", "saturate"] | None = None
    # By dtype, whether the fused kernel sees "inf", "nan" and an "overflow". None if there is no kernel.
    finite_check: dict[str, dict[str, bool] | None] = field(default_factory=dict)
    ops: dict[str, dict[str, OpResult]] = field(default_factory=dict)  # by op and dtype
    failures: dict[str, str] = field(default_factory=dict)
