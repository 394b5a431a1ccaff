"""The `Frontend` protocol for PyTorch's tensors, modules and optimizers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import OptimizedModule

from amp.frontends.events import observers
from amp.frontends.protocol import Frontend, Undo
from amp.frontends.torch import gradients, installation, masters, tensors
from amp.frontends.torch.backward import bind_latch
from amp.policy import active
from amp.policy.status import Latch
from amp.support.dtypes import Array, DType

__all__ = ["FRONTEND"]

_NORM_LAYERS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_NORM_SUFFIXES = ("LayerNorm", "RMSNorm")  # transformers defines its own for each architecture


@contextmanager
def _unseen() -> Iterator[None]:
    """The toolkit's own ops are neither cast nor observed."""
    token = observers.set(())
    try:
        with active.resumed(None):
            yield
    finally:
        observers.reset(token)


def _cast_entries(
    dtype: torch.dtype, module: nn.Module, entries: dict[str, Any], prefix: str, _: object
) -> None:
    for key, value in entries.items():
        if key.startswith(prefix) and isinstance(value, Tensor) and value.is_floating_point():
            entries[key] = value.to(dtype=dtype)


class TorchFrontend:
    name = "torch"

    def owns(self, value: object) -> bool:
        return isinstance(value, Tensor | nn.Module | torch.optim.Optimizer)

    def attach(self) -> Undo:
        return installation.attach()

    def dtype(self, tensor: Tensor) -> DType:
        return tensors.numpy_dtype(tensor)

    def to_numpy(self, tensor: Tensor) -> Array:
        with _unseen():
            return tensors.to_numpy(tensor)

    def from_numpy(self, array: Array) -> Tensor:
        return tensors.from_numpy(array)

    def unwrap(self, module: Any) -> Any:
        while True:
            if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
                module = module.module
            elif isinstance(module, OptimizedModule):
                module = module._orig_mod
            else:
                return module

    def scale(self, loss: Tensor, factor: float, on_backward: Callable[[], Latch]) -> Tensor:
        with _unseen():
            scaled = tensors.widened(loss) * factor
        if scaled.grad_fn is not None:
            scaled.grad_fn.register_prehook(lambda _: bind_latch(on_backward()))
        return scaled

    def all_finite(self, tensors: Sequence[Tensor]) -> bool:
        with _unseen():
            return gradients.all_finite(tensors)

    def unscale(self, tensors: Sequence[Tensor], inverse: float) -> bool:
        with _unseen():
            return gradients.unscale(tensors, inverse)

    def gradients_to_unscale(self, parameters: Sequence[Tensor]) -> list[Any]:
        with _unseen():
            masters.widen_gradients(parameters)
        return [parameter.grad for parameter in parameters]

    def on_gradient(self, parameter: Tensor, callback: Callable[[Any], None]) -> Undo:
        undo: Undo = parameter.register_post_accumulate_grad_hook(callback).remove  # type: ignore[no-untyped-call]
        return undo

    def is_norm_layer(self, module: Any) -> bool:
        return isinstance(module, _NORM_LAYERS) or type(module).__name__.endswith(_NORM_SUFFIXES)

    def lower_parameters(
        self, parameters: Sequence[Tensor], dtype: DType, *, master: bool, master_grad: bool
    ) -> None:
        with _unseen():
            masters.lower_parameters(parameters, tensors.TORCH_FLOATS[dtype], master, master_grad)

    def use_master_weights(self, optimizer: torch.optim.Optimizer) -> None:
        masters.use_master_weights(optimizer)

    def save_as(self, model: nn.Module, dtype: DType) -> None:
        hook = functools.partial(_cast_entries, tensors.TORCH_FLOATS[dtype])
        model.register_state_dict_post_hook(hook)  # type: ignore[no-untyped-call]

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


FRONTEND: Frontend = TorchFrontend()
