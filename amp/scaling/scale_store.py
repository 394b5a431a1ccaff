"""Where a scaler's state is: on the host, on an accelerator too, or for a while on the accelerator alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from amp.frontends.protocol import DeviceScale, ScaleCounts, frontend_of
from amp.scaling.rule import ScaleRule, ScaleState


def _counts(state: ScaleState) -> ScaleCounts:
    return ScaleCounts(**vars(state))


class ScaleStore:
    """A `ScaleState`, with its copy on the device of the first loss that was on one.

    After a step that was judged on the device, that copy is ahead. The host's scale is then only a name
    for whatever the device holds, until `fetch` waits for the true one."""

    def __init__(self, state: ScaleState) -> None:
        self.state = state
        self.device: DeviceScale | None = None
        self.is_ahead = False
        self.is_in_graph = False  # a graph's replays scale losses with no call of `scale()`
        self._moves_in_graph = False  # and they update it too, so the device may always be ahead
        self._held: ScaleCounts | None = None  # what the device has, if that is known

    def device_for(self, loss: Any) -> DeviceScale | None:
        """Return the copy that scales this loss, or None if the host's number does."""
        if self.device is None and hasattr(loss, "backward"):
            self.device = frontend_of(loss).scale_on_device(loss)
        if self.device is None or not self.device.serves(loss):
            return None
        self.is_in_graph |= self.device.is_capturing()
        return self.device

    def push(self, scale: float) -> None:
        """Give the device this scale and the host's counts, unless it is ahead."""
        if self.device is not None and not self.is_ahead:
            counts = _counts(self.state)._replace(scale=scale)
            self.device.write(counts, self._held)
            self._held = counts

    def end_iteration(self, scale: float) -> None:
        """Push the scale, after an update on the host."""
        self.push(scale)
        self.is_ahead |= self._moves_in_graph

    def replace(self, state: ScaleState) -> None:
        """Take another state, also in place of what the device has reached."""
        self.state = state
        if self.is_ahead and self.device is not None:
            self.device.write(counts := _counts(state), None)
            self.is_ahead, self._held = self._moves_in_graph, counts

    def advance(self, checks: Sequence[Any], rule: ScaleRule, still_scaled: Sequence[Any]) -> None:
        """Move the scale on the device, which gets ahead."""
        assert self.device is not None
        self.device.advance(checks, rule, still_scaled)
        self._moves_in_graph |= self.device.is_capturing()
        self.is_ahead = True

    def fetch(self) -> None:
        """Wait for the state of a device that is ahead."""
        assert self.device is not None
        self._held = self.device.read()
        self.state, self.is_ahead = ScaleState(*self._held), self._moves_in_graph

    def peek(self) -> ScaleState | None:
        """Return the device's state as of the last call, if that has arrived. It never waits."""
        counts = None if self.device is None or self.device.is_capturing() else self.device.peek()
        return counts and ScaleState(*counts)
