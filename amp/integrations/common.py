"""What the three trainers share: their scaler, their watcher, and preparing a model's weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from amp.casting.weights import decorate
from amp.checkpoint import amax_histories
from amp.compat.scaler import GradScaler
from amp.frontends.protocol import parameters_of
from amp.frontends.torch.tensors import LOW
from amp.frontends.torch.training import modules, shards
from amp.frontends.weights import UPDATES, WeightSettings
from amp.policy.policy import Policy
from amp.scaling import ranks
from amp.support.dtypes import FLOAT16
from amp.support.nests import map_leaves
from amp.support.peers import Peers
from amp.tuning.watcher import Watcher

_WATCHER = "amp.watcher"


class TrainerScaler(GradScaler):
    """The scaler for a trainer, which starts its own process group and may step optimizers in any order.

    Every trainer's checkpoint has a place for a scaler, so its state carries the rest of amp's too: the
    watcher's policy and the histories of delayed scaling."""

    def __init__(self, policy: Policy, settings: dict[str, Any] | None = None) -> None:
        """Scale for fp16, and where the policy has a scale. A starting scale in `settings` beats that one.

        At a fixed scale of 1, a step with inf or NaN is still skipped."""
        if not isinstance(settings, Mapping | None):
            raise TypeError(
                "scaler= takes a dict of GradScaler's keywords, such as {'init_scale': 1024}, "
                f"not a {type(settings).__name__}"
            )
        fixed = {"init_scale": 1.0, "use_dynamic_loss_scaling": False}
        if policy.loss_scale is not None:
            self._defaults = {"scale": policy.loss_scale}
        needs_scale = (policy.dtype == FLOAT16 and policy.level != "O0") or policy.loss_scale not in (None, 1)
        super().__init__(**(settings or ({} if needs_scale else fixed)))
        self.optimizers: list[Any] = []  # those that may share one backward pass
        self.models: list[Any] = []
        self.watcher: Watcher | None = None
        self._watcher_state: Any = None  # loaded before there was a watcher
        self._update_is_due = False

    def carry(self, watcher: Watcher) -> None:
        """Checkpoint this watcher with the scaler, and give it the loaded or the last watcher's state."""
        state = self._watcher_state or (self.watcher and self.watcher.state_dict())
        self.watcher = watcher
        self._watcher_state = None
        if state:
            watcher.load_state_dict(state)

    def unscale_once(self, optimizer: Any) -> None:
        """Unscale the optimizer's gradients, unless that has been done in this iteration."""
        if id(optimizer) not in self._step.checks:
            self.unscale_(optimizer)

    def update(self, new_scale: Any = None) -> None:
        """Move the scale once every optimizer has stepped. A trainer calls this after each of them."""
        self._update_is_due = new_scale is None and any(map(self._has_yet_to_step, self.optimizers))
        if not self._update_is_due:
            super().update(new_scale)

    def _has_yet_to_step(self, optimizer: Any) -> bool:
        check = self._step.checks.get(id(optimizer))
        has_gradients = any(each.grad is not None for each in parameters_of(optimizer))
        return has_gradients and not (check and check.stepped)

    def _catch_up(self) -> None:
        """Run the `update` that was put off for an optimizer which then did not step."""
        if self._update_is_due:
            self._update_is_due = False
            super().update()

    def scale(self, outputs: Any) -> Any:
        self._catch_up()
        return super().scale(outputs)

    def state_dict(self) -> dict[str, Any]:
        self._catch_up()
        state = super().state_dict()
        if watched := self._watcher_state or (self.watcher and self.watcher.state_dict()):
            state[_WATCHER] = watched
        if histories := amax_histories.gather(self.models):  # lists, which `weights_only=True` loads
            state[amax_histories.KEY] = map_leaves(lambda amaxes: amaxes.tolist(), histories)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        histories = state_dict.get(amax_histories.KEY, {})
        amax_histories.require_fit(self.models, histories)
        super().load_state_dict(state_dict)
        amax_histories.restore(self.models, histories)
        self._watcher_state = state_dict.get(_WATCHER)
        if self.watcher is not None:
            self.carry(self.watcher)

    def metrics(self) -> dict[str, float]:
        return {"loss_scale": self.get_scale(), "skipped_steps": self.skipped_steps}

    def _job(self, tensors: list[Any]) -> Peers | None:
        """Return the trainer's ranks. Averaging spreads an inf, but not a saturating device's status flag."""
        return ranks.running_job(tensors)


class TrainerWatcher(Watcher):
    """A watcher that hands each new policy to its trainer, so that evaluation and `generate()` follow it."""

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


@contextmanager
def overriding(instance: Any, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Put `method` in place of one of the instance's inside the block, even if a subclass defines that."""
    vars(instance)[name] = method
    try:
        yield
    finally:
        del vars(instance)[name]


def prepare_weights(model: nn.Module, policy: Policy) -> None:
    """Decorate the model at O2, unless it is sharded, and give each trained 16-bit weight a master.

    The latter holds at any level, since transformers loads many models in 16 bits."""
    narrow = [each for each in model.parameters() if each.dtype in LOW and not hasattr(each, UPDATES)]
    is_decorated = any(hasattr(each, UPDATES) for each in model.parameters())
    if any(map(shards.is_sharded, model.parameters())) or policy.level == "O0":
        if any(each.requires_grad for each in narrow):
            model.float()
    elif policy.level == "O2" and not is_decorated:
        decorate(model, level="O2", dtype=policy.dtype)
    elif narrow:
        modules.decorate([model], [], narrow, WeightSettings(policy.dtype))
