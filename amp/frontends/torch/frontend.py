"""The `Frontend` protocol for PyTorch's tensors, modules and optimizers."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from amp.frontends.events import no_interception
from amp.frontends.protocol import Kind, PyTorchFrontend, Undo
from amp.frontends.torch import device_arrays, private, state, tensors
from amp.frontends.torch.intercept import comparable, flags, foreign, installation
from amp.frontends.torch.intercept.backward import bind_found_inf
from amp.frontends.torch.training import checks, device_scale, gradients, modules, optimizers, shards, storage
from amp.frontends.weights import NORM_SUFFIXES
from amp.policy.status import FoundInf
from amp.support.dtypes import DType, NDArray

_NORM_LAYERS = (private.BatchNormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_KINDS = (
    (Tensor, Kind.TENSOR),
    (nn.Module, Kind.MODULE),
    (torch.optim.Optimizer, Kind.OPTIMIZER),
    (torch.Generator, Kind.GENERATOR),
)


def _inside(module: nn.Module) -> Any:
    """Return the module that a wrapper holds, or None if this is no wrapper."""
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


class TorchFrontend(PyTorchFrontend):
    name = "torch"
    attach = staticmethod(installation.attach)
    dtype = staticmethod(tensors.numpy_dtype)
    to_numpy = staticmethod(no_interception(tensors.to_numpy))
    values = staticmethod(no_interception(device_arrays.values))
    comparable = staticmethod(comparable.comparable)
    backup = staticmethod(state.backup)
    isolate = staticmethod(state.isolate)
    isolate_module = staticmethod(state.isolate_module)
    random_state = staticmethod(state.random_state)
    set_random_state = staticmethod(state.set_random_state)
    locate = staticmethod(no_interception(tensors.locate))
    shard_peers = staticmethod(shards.shard_peers)
    job_peers = staticmethod(shards.job_peers)
    all_finite = staticmethod(no_interception(gradients.all_finite))
    unscale = staticmethod(no_interception(gradients.unscale))
    stuck_in_float16 = staticmethod(no_interception(gradients.stuck_in_float16))
    require_decoratable = staticmethod(modules.require_decoratable)
    scale_on_device = staticmethod(device_scale.scale_on_device)
    prepare_optimizer = staticmethod(optimizers.prepare)
    is_grad_enabled = staticmethod(torch.is_grad_enabled)
    substitute = staticmethod(no_interception(storage.substitute))
    is_autocast_suspended = staticmethod(flags.is_switched_off)

    def decorate(self, *arguments: Any) -> None:
        modules.decorate(*arguments)
        installation.notice_marks()

    def widen_gradients(self, optimizer: Any, parameters: Sequence[Any]) -> None:
        modules.widen_gradients(optimizer, parameters)
        installation.notice_marks()

    def kind_of(self, kind: type) -> Kind | None:
        return next((found for base, found in _KINDS if issubclass(kind, base)), None)

    def location(self, tensor: Tensor) -> str:
        return str(tensor.device)

    @no_interception
    def from_numpy(self, array: NDArray, like: Tensor | None = None) -> Tensor:
        return tensors.from_numpy(array) if like is None else device_arrays.tensor_of(array, like.device)

    @no_interception
    def cast(self, tensor: Tensor, dtype: DType) -> Tensor:
        return tensor.detach().to(tensors.TORCH_FLOATS[dtype])

    def is_sharded(self, value: Any) -> bool:
        return shards.is_fsdp(value) if isinstance(value, nn.Module) else shards.is_sharded(value)

    def grad_mode(self, enabled: bool) -> AbstractContextManager[Any]:
        return torch.inference_mode(False) if enabled else torch.no_grad()  # leaving that mode records again

    def own_buffers(self, module: nn.Module) -> list[Any]:
        return [each for each in private.buffers_of(module).values() if each is not None]

    def is_lazy(self, module: nn.Module) -> bool:
        return isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params()

    def unwrap(self, module: Any) -> Any:
        while (inner := _inside(module)) is not None:
            module = inner
        return module

    def container(self, members: Mapping[str, Any]) -> nn.Module:
        container = nn.Module()
        private.children_of(container).update(members)  # `add_module` refuses a key such as "train"
        return container

    def named_parameters(self, model: nn.Module) -> list[tuple[str, Any]]:
        return list(model.named_parameters(remove_duplicate=False))

    def own_parameters(self, module: nn.Module) -> Iterable[Tensor]:
        return module.parameters(recurse=False)

    @no_interception
    def scale(self, loss: Tensor, factor: Any, on_backward: Callable[[], FoundInf]) -> Tensor:
        scaled: Tensor = tensors.widened(loss) * factor
        if scaled.grad_fn is not None:
            flag = checks.flag_with_register(loss.device)
            scaled.grad_fn.register_prehook(lambda _: bind_found_inf(on_backward(), flag))
        return scaled

    def leaves_of(self, loss: Tensor) -> Iterable[Tensor]:
        return [node.variable for node in foreign.nodes_behind(loss) if hasattr(node, "variable")]

    def on_gradient(self, parameter: Tensor, callback: Callable[[Any], None]) -> Undo:
        undo: Undo = parameter.register_post_accumulate_grad_hook(callback).remove  # type: ignore[no-untyped-call]
        return undo

    def is_norm_layer(self, module: Any) -> bool:
        return isinstance(module, _NORM_LAYERS) or type(module).__name__.endswith(NORM_SUFFIXES)


FRONTEND: PyTorchFrontend = TorchFrontend()
