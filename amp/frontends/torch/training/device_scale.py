"""A loss scale that lives on an accelerator, so that a step with a fused optimizer never waits for it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from amp.frontends.events import no_interception
from amp.frontends.protocol import ScaleCounts, parameters_of
from amp.frontends.torch import accelerator, private
from amp.frontends.torch.training import gradients
from amp.frontends.torch.training.checks import check_of
from amp.support.scales import LARGEST_SCALE


class FiniteOnDevice:
    """Whether some gradients are finite. Only asking for its truth waits for the device."""

    def __init__(self, found_inf: Tensor) -> None:
        self.found_inf = found_inf

    @no_interception
    def __bool__(self) -> bool:
        return not self.found_inf.item()

    def __eq__(self, other: object) -> bool:
        return bool(self) == other

    def __hash__(self) -> int:
        return hash(bool(self))

    def __repr__(self) -> str:
        return repr(bool(self))


def _counts_in(memory: Tensor) -> ScaleCounts:
    """Return the numbers in a copy of a scale's memory on the host."""
    scale, _, overflows, skipped = memory.tolist()
    return ScaleCounts(scale, int(memory.view(torch.int32)[1]), int(overflows), int(skipped))


class TorchDeviceScale:
    """The `DeviceScale` of PyTorch. Its memory never moves, since a captured graph may hold its address."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        if self.is_capturing():
            raise RuntimeError(
                "the scaler's first scale() is inside a graph capture, so each replay would reset the scale; "
                "run one step with this scaler before the capture"
            )
        with torch.inference_mode(False):
            self._memory = torch.zeros(4, dtype=torch.float32, device=device)
            self._scale, clean, self._overflows, self._skipped = self._memory.unbind()
            self._clean = clean.view(torch.int32)
            # With a version of its own: backward reads the scale as it is then.
            self.factor = self._scale.data
        self._interval: int | None = None  # that the count of clean steps is known to be under
        self._copy: tuple[Tensor, Any] | None = None  # on its way to the host, with the event of its arrival

    def is_capturing(self) -> bool:
        return accelerator.is_capturing(self.device)

    def serves(self, tensor: Any) -> bool:
        return type(tensor) is Tensor and tensor.device == self.device

    @no_interception
    def write(self, counts: ScaleCounts, earlier: ScaleCounts | None) -> None:
        fields = self._scale, self._clean, self._overflows, self._skipped
        for at, field in enumerate(fields):
            if earlier is None or counts[at] != earlier[at]:
                field.fill_(counts[at])  # which, unlike a copy from the host, does not wait
        self._copy = self._interval = None

    @no_interception
    def read(self) -> ScaleCounts:
        return _counts_in(self._memory.cpu())

    @no_interception
    def peek(self) -> ScaleCounts | None:
        make_event = getattr(torch.get_device_module(self.device), "Event", None)
        if make_event is None or (self._copy is not None and not self._copy[1].query()):
            return None
        arrived = self._copy and _counts_in(self._copy[0])
        target = torch.empty(4, dtype=torch.float32, device="cpu")
        with suppress(RuntimeError):  # a backend may have no pinned memory
            target = target.pin_memory()
        with torch.get_device_module(self.device).device(self.device):
            self._copy = target.copy_(self._memory, non_blocking=True), make_event()
            self._copy[1].record()
        return arrived

    @no_interception
    def lets_skip(self, optimizer: Any) -> bool:
        check = check_of(self.device)
        if check.flag != "device" or torch.float32 not in check.fused:
            return False
        # A wrapper would hide `found_inf` from the optimizer in it, and Apex's and its like never read that.
        if not getattr(optimizer, "__dict__", {}).get(private.SKIPS_ON_DEVICE):
            return False
        for group in optimizer.param_groups:
            # Fused SGD makes its momentum with `empty_like`, and a first step that is skipped leaves it so.
            lacks_momentum = group.get("momentum") and any(
                each.grad is not None and not optimizer.state.get(each) for each in group["params"]
            )
            if lacks_momentum or not group.get("fused"):
                return False
        return all(
            (grad := each.grad) is None
            or (self.serves(grad) and each.dtype is grad.dtype is torch.float32 and not grad.is_sparse)
            for each in parameters_of(optimizer)
        )

    @no_interception
    def unscale(self, tensors: Sequence[Tensor]) -> FiniteOnDevice:
        found_inf = torch.zeros_like(self._scale)
        if buffers := gradients.writable_buffers(tensors):
            private.check_and_unscale_(buffers, found_inf, self._scale.reciprocal())
        return FiniteOnDevice(found_inf)

    def step(self, optimizer: Any, finite: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        optimizer.grad_scale, optimizer.found_inf = None, finite.found_inf
        try:
            return optimizer.step(*args, **kwargs)
        finally:
            del optimizer.grad_scale, optimizer.found_inf

    @no_interception
    def advance(self, checks: Sequence[Any], rule: Any, still_scaled: Sequence[Tensor]) -> None:
        found_inf, *others = (each.found_inf for each in checks)
        for each in others:
            found_inf = torch.maximum(found_inf, each)
        self._skipped.add_(found_inf)
        if not rule.dynamic:
            return
        scale = self._scale
        before = scale.clone() if still_scaled or rule.backoff_interval > 1 else scale
        # A scale that was set outside the bounds only moves towards them.
        least = scale.clamp(max=rule.min_scale)
        most = scale.clamp(min=rule.max_scale) if rule.max_scale < LARGEST_SCALE else None
        if self._interval != rule.growth_interval:  # PyTorch's kernel waits for the count to equal it
            self._interval = rule.growth_interval
            self._clean.clamp_(max=rule.growth_interval - 1)
        settings = rule.growth_factor, rule.backoff_factor, rule.growth_interval
        private.update_scale_(scale, self._clean, found_inf, *settings)
        scale.clamp_(least, most)
        if rule.backoff_interval > 1:
            self._overflows.add_(1).mul_(found_inf)
            is_early = (self._overflows > 0) & (self._overflows < rule.backoff_interval)
            scale.copy_(before.where(is_early, scale))
            self._overflows.mul_(is_early)
        if still_scaled:
            ratio = scale / before
            for each in still_scaled:
                each.mul_(ratio.to(each.device))


@no_interception
def scale_on_device(loss: Tensor) -> TorchDeviceScale | None:
    """Return a scale on the loss's device, or None if that is no accelerator which can hold one."""
    is_plain = type(loss) is Tensor and loss.device.type not in ("cpu", "meta")
    return TorchDeviceScale(loss.device) if is_plain and check_of(loss.device).flag == "device" else None
