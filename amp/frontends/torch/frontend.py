"""The `Frontend` protocol for PyTorch's tensors, modules and optimizers."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from amp.frontends.protocol import PyTorchFrontend, Undo
from amp.frontends.torch import private, tensors
from amp.frontends.torch.intercept import flags, installation
from amp.frontends.torch.intercept.backward import bind_latch
from amp.frontends.torch.training import ddp, gradients, masters, modules, optimizers, shards
from amp.frontends.torch.training.unseen import unseen
from amp.policy.status import Latch
from amp.support.blocks import Undos
from amp.support.dtypes import CASTABLE, DType, NDArray

__all__ = ["FRONTEND"]

_NORM_LAYERS = (private.BatchNormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_NORM_SUFFIXES = ("LayerNorm", "RMSNorm")  # transformers defines its own for each architecture
_SHARDED = (
    "decorate cannot lower a sharded model, whose fp32 shards are its master weights already. Leave decorate "
    "out, and pass mp_policy=MixedPrecisionPolicy(param_dtype=torch.{dtype}) to fully_shard"
)


def _inside(module: nn.Module) -> Any:
    """What a wrapper holds, or None for a module that is none."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return module.module
    if isinstance(module, private.CompiledModule):
        return private.compiled_original(module)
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

    def owns(self, value: object) -> bool:
        return isinstance(value, Tensor | nn.Module | torch.optim.Optimizer)

    def attach(self, undos: Undos | None = None) -> Undo:
        undos = Undos() if undos is None else undos
        installation.attach(undos)
        return undos.run

    def dtype(self, tensor: Tensor) -> DType:
        return tensors.numpy_dtype(tensor)

    @unseen
    def to_numpy(self, tensor: Tensor) -> NDArray:
        return tensors.to_numpy(tensor)

    def from_numpy(self, array: NDArray) -> Tensor:
        return tensors.from_numpy(array)

    def unwrap(self, module: Any) -> Any:
        while (inner := _inside(module)) is not None:
            module = inner
        return module

    def named_parameters(self, model: nn.Module) -> list[tuple[str, Any]]:
        return list(model.named_parameters(remove_duplicate=False))

    def is_sharded(self, tensor: Any) -> bool:
        return shards.is_sharded(tensor)

    @unseen
    def any_rank(self, flags: list[bool], tensors: Sequence[Any]) -> list[bool]:
        return shards.any_rank(flags, tensors)

    @unseen
    def scale(self, loss: Tensor, factor: float, on_backward: Callable[[], Latch]) -> Tensor:
        scaled = tensors.widened(loss) * factor
        if scaled.grad_fn is not None:
            scaled.grad_fn.register_prehook(lambda _: bind_latch(on_backward()))
        return scaled

    @unseen
    def all_finite(self, tensors: Sequence[Tensor]) -> bool:
        return gradients.all_finite(tensors)

    @unseen
    def unscale(self, tensors: Sequence[Tensor], inverse: float) -> bool:
        return gradients.unscale(tensors, inverse)

    def refuse_underflow(self, tensors: Sequence[Tensor], inverse: float) -> None:
        """Not checked: looking at each value would stall an accelerator."""

    @unseen
    def gradients_to_unscale(self, parameters: Sequence[Tensor]) -> list[Any]:
        if narrow := [each for each in parameters if each.dtype in tensors.LOW]:
            optimizers.widen_gradients(narrow)
        return [parameter.grad for parameter in parameters]

    def on_gradient(self, parameter: Tensor, callback: Callable[[Any], None]) -> Undo:
        undo: Undo = parameter.register_post_accumulate_grad_hook(callback).remove  # type: ignore[no-untyped-call]
        return undo

    def is_norm_layer(self, module: Any) -> bool:
        return isinstance(module, _NORM_LAYERS) or type(module).__name__.endswith(_NORM_SUFFIXES)

    def require_lowerable(
        self, models: Sequence[Any], given_optimizers: Sequence[Any], dtype: DType, updates: str
    ) -> None:
        for model in models:
            if any(map(shards.is_sharded, model.parameters())) or any(map(shards.is_fsdp, model.modules())):
                raise ValueError(_SHARDED.format(dtype=dtype.name))
            if any(map(nn.parameter.is_lazy, model.parameters())):
                raise ValueError("a lazy module has no weights to lower yet; run one batch before decorate")
        for optimizer in given_optimizers:
            optimizers.require_served(optimizer, updates)

    @unseen
    def lower_parameters(
        self,
        parameters: Sequence[Tensor],
        dtype: DType,
        *,
        master: bool,
        master_grad: bool,
        stochastic: bool = False,
    ) -> None:
        if tensors.TORCH_FLOATS[dtype] in tensors.LOW:
            optimizers.install()
        updates = "master" if master else "stochastic" if stochastic else "nearest"
        masters.lower_parameters(parameters, tensors.TORCH_FLOATS[dtype], updates, master_grad)

    @unseen
    def remember_storage(self, tensors: Sequence[Tensor]) -> Undo:
        return masters.remember_storage(tensors)

    @unseen
    def share_master(self, parameter: Tensor, stand_in: Tensor) -> None:
        masters.share_master(parameter, stand_in)

    def has_master(self, parameter: Tensor) -> bool:
        return masters.has_master(parameter)

    def showing_masters(
        self, models: Sequence[Any], parameters: Sequence[Any]
    ) -> AbstractContextManager[None]:
        return modules.showing_masters(models, parameters)

    def keep_masters(self, model: nn.Module, updates: str, undos: ExitStack) -> None:
        modules.decorate(model, updates, undos)

    def plan_refresh(self, model: nn.Module, changing: Sequence[Any]) -> list[Callable[[], None]]:
        wrappers = ddp.wrappers_of(changing, model)
        for wrapper in wrappers:
            ddp.require_rebuildable(wrapper)
        return [functools.partial(ddp.rebuild, wrapper) for wrapper in wrappers]

    def save_as(self, model: nn.Module, dtype: DType) -> Undo:
        return modules.save_as(model, tensors.TORCH_FLOATS[dtype])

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

    def grad_mode(self, enabled: bool) -> AbstractContextManager[Any]:
        return torch.enable_grad() if enabled else torch.no_grad()

    def cast(self, value: Any, dtype: DType) -> Any:
        castable = isinstance(value, Tensor) and tensors.numpy_dtype(value) in CASTABLE
        return value.to(tensors.TORCH_FLOATS[dtype]) if castable else value

    def is_autocast_suspended(self) -> bool:
        return flags.is_switched_off()

    def capture_region(self) -> Callable[[], AbstractContextManager[Any]]:
        return installation.capture(observed=False)


FRONTEND: PyTorchFrontend = TorchFrontend()
