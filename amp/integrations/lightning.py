"""`Precision(policy)`, a plugin for Lightning's `Trainer`."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from amp.casting.context import as_policy, auto_cast
from amp.frontends.paths import Paths
from amp.frontends.protocol import pytorch
from amp.policy import entries
from amp.policy.policy import Policy
from amp.support.dtypes import FLOAT16
from amp.support.extras import require
from amp.support.files import PathLike


def _package() -> str:
    """Return which of Lightning's two packages is in use. A trainer takes only the plugins of its own."""
    old = "pytorch_lightning"
    if "lightning.pytorch" in sys.modules:
        return "lightning.pytorch"
    only_old = importlib.util.find_spec(old) and not importlib.util.find_spec("lightning")
    return old if old in sys.modules or only_old else "lightning.pytorch"


if TYPE_CHECKING:
    from lightning.pytorch import plugins
else:
    plugins = require(f"{_package()}.plugins", "lightning", "amp.integrations.lightning")

import torch  # noqa: E402

from amp.frontends.torch.training import ddp  # noqa: E402
from amp.frontends.torch.training.optimizers import prepare  # noqa: E402
from amp.integrations.common import TrainerScaler, TrainerWatcher, overriding, prepare_weights  # noqa: E402
from amp.steps.base import own_copy  # noqa: E402
from amp.tuning.watcher import Watcher  # noqa: E402

__all__ = ["Precision"]

_NO_LOSS = 0.0  # for a watcher, when a step skips its batch by returning None


def _root_of_entries(model: Any, policy: Policy) -> Any:
    """Return the module that the policy's paths start from.

    A LightningModule often holds the network that the policy was written for, so this is the outermost one,
    of it and its children, that fits most entries."""
    globs = {entries.split(entry)[1] for entry in policy.scoped_entries}
    outermost = pytorch().unwrap(model)

    def fitting(root: Any) -> int:
        paths = Paths(root).by_id.values()
        return sum(entries.covers_any(glob, paths) for glob in globs)

    if not globs or fitting(outermost) == len(globs):
        return outermost
    return pytorch().unwrap(max([outermost, *outermost.children()], key=fitting))


class _WatchedStep:
    """A module's `training_step` under a watcher. Of all its passes, only the one that counts is logged."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self._logs: dict[int, list[tuple[Any, Any]]] = {}  # by the id of what a pass returned

    def watched(self, watcher: Watcher, *arguments: Any) -> Any:
        """Run a step under the watcher, and log what the pass that counted logged."""
        try:
            returned = watcher(arguments)
            for args, kwargs in self._logs[id(returned)]:
                self.module.log(*args, **kwargs)
        finally:
            self._logs.clear()
        return None if returned is _NO_LOSS else returned

    def run(self, _: Any, arguments: Any) -> Any:
        """Run one pass of the module's own `training_step`, holding its logs back."""
        logs: list[tuple[Any, Any]] = []
        with overriding(self.module, "log", lambda *args, **kwargs: logs.append((args, kwargs))):
            returned = type(self.module).training_step(self.module, *map(own_copy, arguments))
        returned = _NO_LOSS if returned is None else returned
        self._logs[id(returned)] = logs
        return returned


class Precision(plugins.Precision):  # type: ignore[misc]
    """`Trainer(plugins=Precision(policy))` trains under `policy`, a `Policy` or its file.

    `scaler` is a dict of `GradScaler`'s keywords. With `watch` or `cure`, each `training_step` runs under
    `amp.watch`, and `watcher` has the reports.
    """

    def __init__(
        self,
        policy: Policy | PathLike,
        *,
        scaler: dict[str, Any] | None = None,
        watch: bool = False,
        cure: bool = False,
    ) -> None:
        super().__init__()
        self.policy = as_policy(policy)
        mixed = "16-mixed" if self.policy.dtype == FLOAT16 else "bf16-mixed"
        self.precision = "32-true" if self.policy.level == "O0" else mixed
        self.scaler = TrainerScaler(self.policy, scaler)
        self._casting = auto_cast(policy=self.policy)
        self._watches = watch or cure
        self._cures = cure
        self._was_narrow = False
        self._watched_step: _WatchedStep | None = None
        self._schedules: list[tuple[Any, int]] = []  # those that step with an optimizer, and how often

    def convert_module(self, module: Any) -> Any:
        self._was_narrow = any(each.dtype.itemsize == 2 for each in module.parameters())
        prepare_weights(module, self.policy)
        self._casting = auto_cast(policy=self.policy, model=_root_of_entries(module, self.policy))
        self.scaler.models = [module]
        if self._watches and (self.watcher is None or self.watcher.model is not self._casting.model):
            if not module.automatic_optimization:
                raise ValueError(
                    "watch and cure replay training_step, which under manual optimization also steps; "
                    "call amp.watch yourself around its forward pass"
                )
            step = self._watched_step = _WatchedStep(module)
            watcher = TrainerWatcher(
                self._casting.model, step.run, self.policy, self._cures, self._adopt_policy
            )
            self.scaler.carry(watcher)
        return module

    @property
    def watcher(self) -> Watcher | None:
        """Return the `Watcher`, once training has begun with `watch` or `cure`."""
        return self.scaler.watcher

    def _adopt_policy(self, policy: Policy) -> None:
        self.policy = policy
        self._casting = auto_cast(policy=policy, model=self._casting.model)

    def train_step_context(self) -> Any:
        if (step := self._watched_step) is None or self.watcher is None:
            return self._casting
        return overriding(step.module, "training_step", functools.partial(step.watched, self.watcher))

    def connect(self, model: Any, optimizers: list[Any], lr_schedulers: list[Any]) -> Any:
        ddp.prepare_for_ddp(model)
        for optimizer in optimizers:
            prepare(optimizer)
        self.scaler.optimizers = list(optimizers)
        self._release_schedulers()
        self._schedules = [(each, each.frequency) for each in lr_schedulers if each.interval == "step"]
        return model, optimizers, lr_schedulers

    def forward_context(self) -> Any:
        return self._casting

    def pre_backward(self, tensor: Any, module: Any) -> Any:
        return super().pre_backward(self.scaler.scale(tensor), module)

    def optimizer_step(self, optimizer: Any, model: Any, closure: Callable[[], Any], **kwargs: Any) -> Any:
        if isinstance(optimizer, torch.optim.LBFGS):
            loss = self.scaler.step(optimizer, functools.partial(self._evaluate, optimizer, model, closure))
        else:
            loss = self._evaluate(optimizer, model, closure)
            with auto_cast(False):  # manual optimization steps inside `training_step`
                self.scaler.step(optimizer, **kwargs)
        self.scaler.update()
        self._release_schedulers()
        if model.trainer.lr_scheduler_configs and self.scaler.skipped:  # which waits for the device
            self._hold_schedulers()
        if model.trainer.loggers:
            model.log_dict(
                {name: float(value) for name, value in self.scaler.metrics().items()}, batch_size=1
            )
        return loss

    def _evaluate(self, optimizer: Any, model: Any, closure: Callable[[], Any]) -> Any:
        """Run the closure, unscale its gradients, run Lightning's hooks and clipping, and return the loss."""
        loss = closure()
        with auto_cast(False):
            self.scaler.unscale_once(optimizer)
            self._after_closure(model, optimizer)  # the hooks and the clipping
        return loss

    def clip_gradients(self, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        """Unscale, then clip. Manual optimization clips before it steps, and passes a wrapped optimizer."""
        self.unscale_gradients(optimizer)
        with auto_cast(False):
            super().clip_gradients(optimizer, *args, **kwargs)

    def unscale_gradients(self, optimizer: Any) -> None:
        """Unscale the optimizer's gradients, unless that has been done in this step."""
        self.scaler.unscale_once(getattr(optimizer, "optimizer", optimizer))

    def _hold_schedulers(self) -> None:
        """Keep the schedulers from stepping.

        Lightning steps one when its frequency divides the batch number."""
        for schedule, _ in self._schedules:
            schedule.frequency = sys.maxsize

    def _release_schedulers(self) -> None:
        for schedule, frequency in self._schedules:
            schedule.frequency = frequency

    def teardown(self) -> None:
        self._release_schedulers()
        self._schedules = []
        self.scaler.optimizers = []

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Load the weights again if they were in 16 bits, and so rounded, when Lightning loaded them."""
        for module in self.scaler.models if self._was_narrow and "state_dict" in checkpoint else ():
            module.load_state_dict(checkpoint["state_dict"], strict=False)

    def state_dict(self) -> dict[str, Any]:
        return self.scaler.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict:
            self.scaler.load_state_dict(state_dict)
