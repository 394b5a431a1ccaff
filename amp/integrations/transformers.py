"""`Trainer(policy=)` for Hugging Face's transformers."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from amp.casting.context import as_policy
from amp.policy.policy import Policy
from amp.support.extras import require
from amp.support.files import PathLike

if TYPE_CHECKING:
    import transformers

    _Base = transformers.Trainer
else:
    transformers = require("transformers", "transformers", "amp.integrations.transformers")
    require("accelerate", "transformers", "amp.integrations.transformers")
    _Base = object

from amp.integrations.accelerate import Accelerator
from amp.integrations.common import overriding, prepare_weights
from amp.tuning.watcher import Watcher

__all__ = ["PolicyMixin", "Seq2SeqTrainer", "Trainer"]

_OWN_PRECISION = ("fp16", "bf16", "fp16_full_eval", "bf16_full_eval")


class PolicyMixin(_Base):  # type: ignore[misc, valid-type]
    """Gives any subclass of `transformers.Trainer` the argument `policy`, a `Policy` or its file.

    Put it first among the bases. `scaler` is a dict of `GradScaler`'s keywords. With `watch` or `cure`, each
    training batch runs under `amp.watch`, and `watcher` has the reports.
    """

    def __init__(
        self,
        *args: Any,
        policy: Policy | PathLike,
        scaler: dict[str, Any] | None = None,
        watch: bool = False,
        cure: bool = False,
        **kwargs: Any,
    ) -> None:
        self._first_policy = as_policy(policy)
        self._watches = watch or cure
        self._cures = cure
        self.watcher: Watcher | None = None
        self._loss_options: dict[str, Any] = {}
        self._scaler_settings = scaler
        super().__init__(*args, **kwargs)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(PolicyMixin)]:
            raise TypeError(
                f"the trainer would hide PolicyMixin; write class {cls.__name__}(PolicyMixin, ...)"
            )

    @property
    def policy(self) -> Policy:
        """Return the policy, with the cures so far."""
        policy: Policy = self.accelerator.policy
        return policy

    def create_accelerator_and_postprocess(self) -> None:
        """Refuse settings that conflict with the policy, and put the trainer's accelerator under it."""
        for name in _OWN_PRECISION:
            if getattr(self.args, name, False):
                raise ValueError(
                    f"{name}=True conflicts with policy=, which sets the dtype and scales the loss; "
                    f"pass {name}=False to the training arguments"
                )
        if self.args.n_gpu > 1:
            raise ValueError(
                "with several GPUs in one process the trainer uses torch.nn.DataParallel, whose threads a "
                "policy does not reach; start it with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU"
            )
        super().create_accelerator_and_postprocess()
        self.accelerator: Any = Accelerator._adopting(
            self.accelerator, self._first_policy, self._scaler_settings
        )

    def autocast_smart_context_manager(
        self, cache_enabled: bool | None = True
    ) -> AbstractContextManager[None]:
        """Return the block that goes around `compute_loss`, which may call parts of the model directly."""
        block: AbstractContextManager[None] = self.accelerator.autocast()
        return block

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Run the trainer's step, watched if asked for, and unscale the gradients before an update."""
        with overriding(self, "compute_loss", self._watched_loss) if self._watches else nullcontext():
            loss = super().training_step(*args, **kwargs)
        if self.accelerator.sync_gradients:  # not every way in which the trainer clips would ask for it
            self.accelerator.unscale_gradients()
        return loss

    def _watched_loss(self, model: Any, inputs: Any, **options: Any) -> Any:
        if self.watcher is None or self.watcher.model is not model:
            self.watcher = self.accelerator.watch(model, self._plain_loss, cure=self._cures)
        self._loss_options = options
        return self.watcher(inputs)

    def _plain_loss(self, model: Any, inputs: Any) -> Any:
        return type(self).compute_loss(self, model, inputs, **self._loss_options)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Add `loss_scale` and `skipped_steps` to each log of the training loss."""
        if "loss" in logs:
            logs.update(self.accelerator.scaler.metrics())
        super().log(logs, *args, **kwargs)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """Prepare the weights, then load.

        The trainer prepares later, so 16-bit weights would round the file's."""
        prepare_weights(self.model if model is None else model, self.policy)
        super()._load_from_checkpoint(resume_from_checkpoint, model)


class Trainer(PolicyMixin, transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer` with `policy=`."""


class Seq2SeqTrainer(PolicyMixin, transformers.Seq2SeqTrainer):  # type: ignore[misc]
    """`transformers.Seq2SeqTrainer` with `policy=`."""
