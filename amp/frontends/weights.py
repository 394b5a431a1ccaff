"""Decorated weights on any front end: how they are marked and stored, and the checks on loading them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from amp.support.dtypes import FLOAT32, DType
from amp.support.warnings import OverflowWarning, WeightsWarning, warn, warn_once

# The attribute that marks a decorated parameter. It is "master" if that is stored in fp32, and else names
# how updates are rounded to 16 bits: "nearest" or "stochastic".
UPDATES = "amp_updates"
# The ids of the parameters that count as masters for a while, in place of those that are marked.
masters_override: ContextVar[frozenset[int] | None] = ContextVar("amp_masters", default=None)
# How the names of norm layers end. transformers and PaddleNLP define their own for each architecture.
NORM_SUFFIXES = ("LayerNorm", "RMSNorm")


class WeightSettings(NamedTuple):
    """How `decorate` stores and updates weights."""

    dtype: DType  # the 16-bit one
    updates: str = "master"
    master_grad: bool = False
    save_dtype: DType | None = None

    def stored_dtype(self, dtype: DType, trainable: bool) -> DType:
        """Return the dtype to store a weight in.

        A frozen 16-bit weight stays so, since it gets no updates."""
        keeps_16_bits = self.updates != "master" or (dtype == self.dtype and not trainable)
        return self.dtype if keeps_16_bits else FLOAT32


def is_master(weight: Any) -> bool:
    """Return whether ops inside a block read this fp32 tensor, and its views, as 16-bit values."""
    chosen = masters_override.get()
    return hasattr(weight, UPDATES) if chosen is None else id(weight) in chosen


def require_ties_kept(
    named: Iterable[tuple[str, Any]], state: Mapping[str, Any], same: Callable[[Any, Any], bool]
) -> None:
    """Raise if a tied parameter has different values under its names in `state`.

    `named` has a shared parameter under each of its names. Loading would keep only the last entry."""
    first_names: dict[int, str] = {}
    for name, parameter in named:
        if name in state:
            first = first_names.setdefault(id(parameter), name)
            if first != name and not same(state[first], state[name]):
                raise ValueError(
                    f"{first} and {name} are one tied weight in the model, but differ in the state; "
                    "untie them, or make the two entries equal"
                )


def warn_of_new_masters() -> None:
    """Warn that the scaler stores undecorated fp16 weights in fp32."""
    warn_once(
        "these fp16 weights get fp32 master copies in their place, since an optimizer's state would "
        "underflow; inside auto_cast they still compute in 16 bits. Ask for that with "
        "amp.decorate(model, level='O2'), or decline it there with master_weight=False",
        WeightsWarning,
    )


def warn_of_overflow(names: list[str], dtype: str) -> None:
    """Warn that these weights hold inf or NaN in `dtype`, if there are any."""
    if names:
        warn(
            f"the weights {names[:5]} hold inf or NaN in {dtype}; if they outgrew its range, "
            "name their layers in excluded_layers, or use bfloat16",
            OverflowWarning,
        )
