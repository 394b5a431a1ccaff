"""One live forward pass: the state that it starts from, and the signs that it went wrong."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from amp.frontends.protocol import find_frontend, frontend_of
from amp.policy import status
from amp.tuning.replay.comparison import Site
from amp.tuning.replay.state import random_state

_LARGEST_MASK = 1024  # a larger buffer of flags or integers is taken for a constant, such as a causal mask


class Snapshot:
    """The random state, and copies of the buffers on their own device."""

    def __init__(self, holders: Sequence[Any], generators: Sequence[Any]) -> None:
        self._generators = generators
        self.rewind = random_state(generators)
        self._buffers = [
            (module, name, buffer, buffer.detach().clone())
            for module in holders
            for name in module._buffers
            if (buffer := getattr(module, name, None)) is not None and _may_change(buffer)
        ]

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """The block starts from this random state, and the copies stand in for the buffers."""
        onward = random_state(self._generators)
        present = [(module, name, getattr(module, name)) for module, name, _, _ in self._buffers]
        for module, name, _, values in self._buffers:
            setattr(module, name, values)
        self.rewind()
        try:
            yield
        finally:
            onward()
            for module, name, buffer in present:
                setattr(module, name, buffer)

    def restore_buffers(self) -> None:
        """Through `.data`, so that a tape which holds a buffer can still be differentiated."""
        for module, name, buffer, values in self._buffers:
            setattr(module, name, buffer)
            if _differs(buffer, values):
                buffer.data.copy_(values)


def _may_change(buffer: Any) -> bool:
    return math.prod(buffer.shape) <= _LARGEST_MASK or "float" in str(buffer.dtype)


def _differs(buffer: Any, values: Any) -> bool:
    to_numpy = frontend_of(buffer).to_numpy
    return to_numpy(buffer).tobytes() != to_numpy(values).tobytes()


class SaturationLog(status.StatusFlag):
    """A device's flag that notes where the forward pass saturated, in place of a warning."""

    def __init__(self) -> None:
        super().__init__()
        self.sites: set[Site] = set()

    def after_forward(self, overflowed: bool, op: str, module: str | None, device: str) -> None:
        # Once a scaler listens, the ops are hand-written gradients, and overflow is its business.
        if overflowed and not any(found_inf() for found_inf in status.listening()):
            self.sites.add(Site(op, module))
            self._note(overflowed)
        else:
            super().after_forward(overflowed, op, module, device)


def own_copy(batch: Any) -> Any:
    """A loss function may pop its labels from a dict."""
    return copy.copy(batch) if isinstance(batch, Mapping) else batch


def loss_in(returned: Any) -> Any:
    """The loss itself, the first of a tuple, or what is named `loss`."""
    loss = returned
    if isinstance(returned, Mapping):
        loss = returned.get("loss")
    elif isinstance(returned, tuple | list) and returned:
        loss = returned[0]
    elif hasattr(returned, "loss"):
        loss = returned.loss
    if not isinstance(loss, float) and not (hasattr(loss, "shape") and find_frontend(loss)):
        raise TypeError(
            "loss_fn must return the loss, a tuple that starts with it, or an object or dict with a `loss`, "
            f"not {type(returned).__name__}"
        )
    return loss if isinstance(loss, float) or not loss.shape else loss.mean()


def is_finite(loss: Any) -> bool:
    return math.isfinite(loss if isinstance(loss, float) else loss.item())
