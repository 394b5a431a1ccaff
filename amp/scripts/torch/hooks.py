"""The `Hooks` protocol for PyTorch."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from amp.frontends.protocol import pytorch
from amp.frontends.torch import accelerator, private
from amp.frontends.torch.features import SCRIPTS
from amp.frontends.torch.intercept import flags, installation, mode
from amp.frontends.torch.plan.catalog import Role, describe
from amp.frontends.torch.tensors import LOW, TORCH_FLOATS
from amp.frontends.torch.training import modules
from amp.scripts.hooks import Backward, BeforeStep, Call, Hooks, TopLevel
from amp.scripts.regions import Regions
from amp.scripts.torch import alone, own_amp
from amp.support.blocks import Block, Undos
from amp.support.dtypes import DType
from amp.support.patches import patch

_CHANGE_FIRST_ARGUMENT = ("__setitem__", "register_hook")
_SMALL = 1 << 14  # values


class _Functions(mode.Spectator):
    """Hands the top-level calls of PyTorch's functions over."""

    def __init__(self, calls: TopLevel) -> None:
        self._calls = calls

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling() or not self._calls.is_at_top_level():
            return func(*args, **(kwargs or {}))
        return self._calls.hand_over(Call(func, args, kwargs or {}))


class TorchHooks(Hooks):
    frontend = pytorch()
    tensor, parameter, module = Tensor, nn.Parameter, nn.Module
    data_parallel = nn.parallel.DistributedDataParallel
    shared = torch.Generator, torch.dtype
    scalers = (torch.amp.GradScaler,)
    writers = (torch, "save"), (torch.serialization, "save")
    is_traced = staticmethod(is_dynamo_compiling)
    inside_call = staticmethod(mode.without_spectator)
    alone = staticmethod(alone.alone)
    owner_of = staticmethod(private.owner_of)

    def install(self, regions: Regions, undos: Undos) -> None:
        SCRIPTS.require()
        installation.keep_patches(undos)
        own_amp.take_over(regions, undos)
        self.keep_from_compiler(_Functions.__torch_function__)

    def follow_children(self, note: Callable[[Any], None], undos: Undos) -> None:
        set_state = nn.Module.__setstate__

        def note_holder(module: nn.Module, *_: object) -> None:
            if not is_dynamo_compiling():
                note(module)

        def restore(module: nn.Module, state: Any) -> None:
            set_state(module, state)  # type: ignore[no-untyped-call]
            if private.children_of(module):
                note_holder(module)

        patch(undos, nn.Module, "__setstate__", restore)
        undos.append(nn.modules.module.register_module_module_registration_hook(note_holder).remove)

    def follow_backward(self, backward: Backward, undos: Undos) -> None:
        engine = getattr(*private.RUN_BACKWARD)

        def run(outputs: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
            is_own = kwargs.get("accumulate_grad") and not private.in_backward()
            if not (is_own and all(isinstance(each, Tensor) for each in outputs)):
                return engine(outputs, gradients, *args, **kwargs)
            return backward(outputs, gradients, lambda scaled: engine(scaled, gradients, *args, **kwargs))

        patch(undos, *private.RUN_BACKWARD, run)
        private.only_inlined(run)

    def before_steps(self, callback: BeforeStep, undos: Undos) -> None:
        undos.append(register_optimizer_step_pre_hook(callback).remove)

    def show_functions(self, calls: TopLevel, undos: Undos) -> None:
        if mode.spectator() is None:
            mode.push(undos, _Functions(calls))

    def prepare_capture(
        self,
        calls: TopLevel,
        on_optimizer: Callable[[Any], None],
        on_step: Callable[[Any], None],
        undos: Undos,
    ) -> None:
        initialise = Optimizer.__init__
        apply = inspect.getattr_static(torch.autograd.Function, "apply")  # in Python or C, by the release

        @functools.wraps(initialise)
        def note_optimizer(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            initialise(optimizer, *args, **kwargs)
            on_optimizer(optimizer)

        def apply_whole(kind: type, /, *args: Any, **kwargs: Any) -> Any:
            bound = apply.__get__(None, kind)
            if calls.is_at_top_level():
                return calls.hand_over(Call(bound, args, kwargs))
            return bound(*args, **kwargs)

        patch(undos, Optimizer, "__init__", note_optimizer)
        patch(undos, torch.autograd.Function, "apply", classmethod(apply_whole))
        undos.append(register_optimizer_step_post_hook(lambda each, *_: on_step(each)).remove)

    def is_busy(self) -> bool:
        return private.in_backward() or is_compiling() or private.needs_pytorch_ops() or self.is_in_worker()

    def is_in_worker(self) -> bool:
        return torch.utils.data.get_worker_info() is not None

    def unseen(self) -> AbstractContextManager[Any]:
        block: AbstractContextManager[Any] = private.without_function_modes()
        return block

    def keep_from_compiler(self, function: Any) -> None:
        private.only_inlined(function, with_callees=False)

    def own_flags(self, dtype: DType) -> Any:
        return flags.changed_by_model(TORCH_FLOATS[dtype])

    def with_flags(self, own: Any) -> AbstractContextManager[Any]:
        return Block(flags.overwrite, own)

    def op_of(self, call: Call) -> str | None:
        op = describe(call.function)
        return op.name if op and op.role in (Role.COMPUTE, Role.COMPOSITE) else None

    def written_by(self, call: Call) -> Any:
        return call.args[0] if getattr(call.function, "__name__", "") in _CHANGE_FIRST_ARGUMENT else None

    def is_narrow(self, value: Any) -> bool:
        dtype = value.dtype if isinstance(value, Tensor) else value
        return isinstance(dtype, torch.dtype) and dtype in LOW

    def widened(self, value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) else torch.float32

    def all_finite(self, tensors: Sequence[Tensor]) -> bool:
        """A small tensor's sum is quicker than the kernel."""
        with private.without_function_modes():
            floats = [each for each in tensors if each.is_floating_point()]
            if len(floats) == 1 and not floats[0].ndim:
                return math.isfinite(floats[0].item())
            floats = [each.detach() for each in floats]
            is_small = all(not each.is_nested and each.numel() <= _SMALL for each in floats)
            if is_small and all(math.isfinite(each.sum(dtype=torch.float32).item()) for each in floats):
                return True
            return self.frontend.all_finite(floats)

    def copy_of(self, tensor: Tensor) -> Tensor:
        with torch.inference_mode(False):
            return tensor.detach().clone()

    def version_of(self, tensor: Tensor) -> int | None:
        return None if tensor.is_inference() else private.version_of(tensor)

    def add_weights(self, module: nn.Module, weights: dict[str, Any]) -> None:
        private.parameters_of(module).update(weights)

    def mark_masters(self, model: nn.Module, weights: list[Any]) -> None:
        modules.mark_masters(model, weights)
        installation.notice_marks()

    def before_repeat(self, wrapper: Any) -> None:
        wrapper.require_forward_param_sync = False  # the other ranks have shared their buffers once

    def default_devices(self) -> Callable[[], None]:
        device, default = accelerator.in_use(), torch.get_default_device()

        def adopt() -> None:
            if device is not None:
                torch.accelerator.set_device_index(device)
            if default.type != "cpu":
                torch.set_default_device(default)

        return adopt


HOOKS: Hooks = TorchHooks()
