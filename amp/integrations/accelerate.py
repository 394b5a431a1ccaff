"""`Accelerator(policy=)` for Hugging Face's Accelerate."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self

from amp.casting.binding import apply, block_of
from amp.casting.context import as_policy, auto_cast, warn_of_idle_entries
from amp.policy.policy import Policy
from amp.support.extras import require
from amp.support.files import PathLike

if TYPE_CHECKING:
    import accelerate
else:
    accelerate = require("accelerate", "accelerate", "amp.integrations.accelerate")

from amp.frontends.protocol import pytorch
from amp.frontends.torch.training import ddp, optimizers
from amp.integrations.common import TrainerScaler, TrainerWatcher, prepare_weights
from amp.tuning.watcher import Watcher

__all__ = ["Accelerator"]


def _refuse_own_precision(mixed_precision: object) -> None:
    if mixed_precision not in (None, "no"):
        raise ValueError(
            f"mixed_precision={str(mixed_precision)!r} conflicts with policy=, which sets the dtype and "
            "scales the loss. Leave it out, also of `accelerate config` and ACCELERATE_MIXED_PRECISION"
        )


def _widen_outputs(module: Any, inputs: Any, outputs: Any) -> Any:
    """Return the outputs in fp32, as Accelerate does, since the loss is often computed outside the model."""
    return accelerate.utils.convert_to_fp32(outputs)


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Accelerate's `Accelerator`, in which `policy`, a `Policy` or its file, stands in for `mixed_precision`.

    `prepare` binds the policy to each model, and at O2 decorates it. A `GradScalerKwargs` among
    `kwargs_handlers` sets up the scaler.
    """

    def __init__(self, *args: Any, policy: Policy | PathLike, **kwargs: Any) -> None:
        chosen = as_policy(policy)
        _refuse_own_precision(args[2] if len(args) > 2 else kwargs.get("mixed_precision"))
        super().__init__(*args, **kwargs)
        self._take_over(chosen, self.scaler_handler and self.scaler_handler.to_kwargs())

    @classmethod
    def _adopting(cls, plain: Any, policy: Policy, scaler_settings: dict[str, Any] | None) -> Self:
        """Return an `Accelerator` that shares all its state with one that a library made itself."""
        adopted = object.__new__(cls)
        adopted.__dict__ = vars(plain)
        adopted._take_over(policy, scaler_settings)
        return adopted

    def _take_over(self, policy: Policy, scaler_settings: dict[str, Any] | None) -> None:
        """Put this accelerator under the policy, or raise if its settings conflict with one."""
        _refuse_own_precision(self.mixed_precision)
        kind = self.distributed_type.value
        if kind in ("DEEPSPEED", "MEGATRON_LM", "XLA") or (kind == "FSDP" and not self.is_fsdp2):
            raise ValueError(
                f"{kind} casts weights and checks gradients by itself, so it cannot follow policy=; "
                "use DistributedDataParallel, or FSDP with fsdp_version=2"
            )
        self.policy = policy
        self.scaler = TrainerScaler(policy, scaler_settings)
        self._casting = auto_cast(policy=policy)

    def prepare_model(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        self._bind(model)
        prepared = super().prepare_model(model, *args, **kwargs)
        ddp.prepare_for_ddp(prepared)
        return prepared

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super().prepare(*args, **kwargs)
        if self.is_fsdp2:  # which shards a model without `prepare_model`
            for model in self._models:
                self._bind(model)
        return prepared

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        """Run Accelerate's backward, after warning of the scoped entries that have matched no op."""
        if self.scaler.models and self.scaler.watcher is None and self.policy.level != "O0":
            warn_of_idle_entries(self.policy.scoped_entries, self._casting._matched)
        return super().backward(*args, **kwargs)

    def _bind(self, model: Any) -> None:
        """Prepare the model's weights, apply the policy to it, and widen its outputs."""
        prepare_weights(model, self.policy)
        if all(each is not pytorch().unwrap(model) for each in self.scaler.models):
            self.scaler.models.append(pytorch().unwrap(model))
        self._adopt_policy(self.policy)
        if _widen_outputs not in model._forward_hooks.values():
            model.register_forward_hook(_widen_outputs)

    def _adopt_policy(self, policy: Policy) -> None:
        self.policy = policy
        for module in reversed(self.scaler.models):  # paths in an `autocast` block start from the first
            block: Any = block_of(apply(module, policy))
            self._casting = block.variant(own_entries=frozenset())

    def watch(self, model: Any, loss_fn: Callable[[Any, Any], Any], *, cure: bool = False) -> Watcher:
        """Return an `amp.watch` for a prepared model. A cure becomes `policy`, and `save_state` keeps it."""
        watcher = TrainerWatcher(model, loss_fn, self.policy, cure, self._adopt_policy)
        self.scaler.carry(watcher)
        return watcher

    def prepare_optimizer(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        optimizers.prepare(optimizer)
        prepared = super().prepare_optimizer(optimizer, *args, **kwargs)
        self.scaler.optimizers = [_innermost(each) for each in self._optimizers]
        return prepared

    def free_memory(self, *objects: Any) -> Any:
        self.scaler.optimizers = []
        self.scaler.models = []
        self._casting = auto_cast(policy=self.policy)
        return super().free_memory(*objects)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """Unscale the gradients that are still scaled. Both clipping methods call this first."""
        given = self._optimizers if optimizer is None else optimizer
        for each in given if isinstance(given, list | tuple) else [given]:
            self.scaler.unscale_once(_innermost(each))

    @contextmanager
    def autocast(self, autocast_handler: Any = None) -> Iterator[None]:
        """Run the block under the policy, for code outside a prepared model."""
        handler = autocast_handler or self.autocast_handler
        with self._casting if handler is None or handler.enabled else auto_cast(False):
            yield


def _innermost(optimizer: Any) -> Any:
    while isinstance(optimizer, accelerate.optimizer.AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer
