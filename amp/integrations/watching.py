"""`amp.watch` inside a trainer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from amp.policy import Policy
from amp.tuning import Watcher


class TrainerWatcher(Watcher):
    """It hands each new policy to its trainer, whose evaluation and `generate()` then follow a cure too."""

    def __init__(
        self,
        model: Any,
        loss_fn: Callable[..., Any],
        policy: Policy,
        cure: bool,
        adopt: Callable[[Policy], None],
    ) -> None:
        super().__init__(model, loss_fn, policy=policy, cure=cure)
        self._adopt = adopt

    def __call__(self, batch: Any) -> Any:
        before = self.policy
        returned = super().__call__(batch)
        if self.policy is not before:
            self._adopt(self.policy)
        return returned

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._adopt(self.policy)
