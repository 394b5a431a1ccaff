"""The scalers that a Paddle script gets: amp's, with the private members that trainers read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import paddle

from amp.compat import scaler
from amp.scaling import ranks
from amp.support.peers import Peers


class AmpScaler(scaler.AmpScaler):
    """It starts from the policy's loss scale, if that has one."""

    first_scale: float | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.first_scale is not None:
            self.set_init_loss_scaling(self.first_scale)

    def _job(self, tensors: list[Any]) -> Peers | None:
        """`fleet.distributed_scaler` replaces `_unscale` where each rank has other weights."""
        return ranks.running_job(tensors) if "_unscale" in vars(self) else super()._job(tensors)

    def _unscale(self, optimizer: Any) -> None:
        self.unscale_(optimizer)

    def _update(self) -> None:
        self.update()

    @property
    def _enable(self) -> bool:
        return self.is_enabled()

    @property
    def _scale(self) -> Any:
        return paddle.to_tensor([self.get_scale()], "float32")

    @property
    def _found_inf(self) -> Any:
        return paddle.to_tensor([self.skipped])

    _cache_founf_inf = _found_inf  # so Paddle spells it


class GradScaler(AmpScaler):
    """As in Paddle, it is an `AmpScaler` with other defaults."""

    _defaults: Mapping[str, Any] = {}
