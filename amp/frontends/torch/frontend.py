"""The `Frontend` protocol for PyTorch's tensors, modules and optimizers."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from amp.frontends.events import no_interception
from amp.frontends.protocol import PyTorchFrontend, Undo
from amp.frontends.torch import private, tensors
from amp.frontends.torch.intercept import flags, foreign, installation
from amp.frontends.torch.intercept.backward import bind_found_inf
from amp.frontends.torch.training import gradients, modules, optimizers, shards, storage
from amp.policy.status import FoundInf

_NORM_LAYERS = (private.BatchNormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_NORM_SUFFIXES = ("LayerNorm", "RMSNorm")  # transformers defines its own for each architecture


def _inside(module: nn.Module) -> Any:
    """What a wrapper holds, or None for a module that is none."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return module.module
    if (original := private.compiled_original(module)) is not None:
        return original
    if peft := sys.modules.get("peft"):
        if isinstance(module, peft.PeftModel | peft.PeftMixedModel):
            return module.base_model
        if isinstance(module, peft.tuners.tuners_utils.BaseTuner):
            return module.model
        if isinstance(module, peft.utils.ModulesToSaveWrapper):  # which runs a trained copy of a module
            trained = [
                module.modules_to_save[name]
                for name in module.active_adapters
                if name in module.modules_to_save
            ]
            return trained[0] if trained and not module.disable_adapters else module.original_module
    return getattr(module, private.CHECKPOINT_WRAPPED, None)


class TorchFrontend:
    name = "torch"
    attach = staticmethod(installation.attach)
    dtype = staticmethod(tensors.numpy_dtype)
    to_numpy = staticmethod(no_interception(tensors.to_numpy))
    from_numpy = staticmethod(tensors.from_numpy)
    locate = staticmethod(no_interception(tensors.locate))
    is_sharded = staticmethod(shards.is_sharded)
    shard_peers = staticmethod(shards.shard_peers)
    job_peers = staticmethod(shards.job_peers)
    all_finite = staticmethod(no_interception(gradients.all_finite))
    unscale = staticmethod(no_interception(gradients.unscale))
    stuck_in_float16 = staticmethod(no_interception(gradients.stuck_in_float16))
    widen_gradients = staticmethod(modules.widen_gradients)
    require_decoratable = staticmethod(modules.require_decoratable)
    decorate = staticmethod(modules.decorate)
    prepare_optimizer = staticmethod(optimizers.prepare)
    is_grad_enabled = staticmethod(torch.is_grad_enabled)
    grad_mode = staticmethod(torch.set_grad_enabled)
    substitute = staticmethod(no_interception(storage.substitute))
    is_autocast_suspended = staticmethod(flags.is_switched_off)

    def owns(self, value: object) -> bool:
        return isinstance(value, Tensor | nn.Module | torch.optim.Optimizer)

    def unwrap(self, module: Any) -> Any:
        while (inner := _inside(module)) is not None:
            module = inner
        return module

    def named_parameters(self, model: nn.Module) -> list[tuple[str, Any]]:
        return list(model.named_parameters(remove_duplicate=False))

    def own_parameters(self, module: nn.Module) -> Iterable[Tensor]:
        return module.parameters(recurse=False)

    @no_interception
    def scale(self, loss: Tensor, factor: float, on_backward: Callable[[], FoundInf]) -> Tensor:
        scaled = tensors.widened(loss) * factor
        if scaled.grad_fn is not None:
            scaled.grad_fn.register_prehook(lambda _: bind_found_inf(on_backward()))
        return scaled

    def leaves_of(self, loss: Tensor) -> Iterable[Tensor]:
        return [node.variable for node in foreign.nodes_behind(loss) if hasattr(node, "variable")]

    def on_gradient(self, parameter: Tensor, callback: Callable[[Any], None]) -> Undo:
        undo: Undo = parameter.register_post_accumulate_grad_hook(callback).remove  # type: ignore[no-untyped-call]
        return undo

    def is_norm_layer(self, module: Any) -> bool:
        return isinstance(module, _NORM_LAYERS) or type(module).__name__.endswith(_NORM_SUFFIXES)

    def random_state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"cpu": torch.get_rng_state().numpy()}
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator is not None:
            backend = torch.get_device_module(accelerator)
            if getattr(backend, "is_initialized", lambda: True)():  # asking would start it
                devices = range(backend.device_count())
                state[accelerator.type] = [backend.get_rng_state(index).numpy() for index in devices]
        return state

    def set_random_state(self, state: dict[str, Any]) -> None:
        """A device that this machine lacks is passed over, so a checkpoint loads anywhere."""
        torch.set_rng_state(tensors.from_numpy(state["cpu"]))
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator is not None:
            backend = torch.get_device_module(accelerator)
            for index, saved in enumerate(state.get(accelerator.type, [])[: backend.device_count()]):
                backend.set_rng_state(tensors.from_numpy(saved), index)


FRONTEND: PyTorchFrontend = TorchFrontend()
