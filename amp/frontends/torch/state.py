"""Saving PyTorch's tensors and generators for a replay, and keeping the replay to itself."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from amp.frontends.events import no_interception
from amp.frontends.protocol import Backup, Undo
from amp.frontends.torch import accelerator, private
from amp.frontends.torch.tensors import from_numpy, locate
from amp.frontends.torch.training import shards, storage


def _do_nothing() -> None:
    pass


class _Backup(NamedTuple):
    tensor: Tensor
    memory: Tensor  # a write through it is no new version to a tape
    saved: Tensor

    def _was_rebound(self) -> bool:
        """Return whether `tensor.data = ...`, `resize_` or `transpose_` has given the tensor other memory."""
        return not shards.is_sharded(self.tensor) and locate(self.tensor.data) != locate(self.memory)

    def has_changed(self) -> bool:
        return self._was_rebound() or not torch.equal(self.memory, self.saved.to(self.memory.device))

    def write_back(self) -> None:
        if self._was_rebound():
            self.tensor.data = self.memory
        with suppress(RuntimeError), torch.inference_mode():  # a broadcast view of NaN only looks changed
            self.memory.copy_(self.saved)


def backup(tensor: Tensor, *, is_large: bool = False) -> Backup | None:
    """Copy the tensor's values. Return None if they cannot be compared, as sparse and packed ones cannot."""
    try:
        memory = shards.local(tensor).data
        if type(memory) is not Tensor or memory.is_meta or memory.is_nested or memory.layout != torch.strided:
            return None
        stays = memory.is_cpu or not is_large or accelerator.has_room(memory.device)
        return _Backup(tensor, memory, memory.clone() if stays else memory.to("cpu"))
    except (RuntimeError, ValueError):  # as for a lazy tensor
        return None


@no_interception
def isolate(tensor: Tensor) -> Undo:
    """Make the tensor a leaf with no gradient, hooks or versions of its own, until the result is called."""
    try:
        values = tensor.data if type(tensor) in (Tensor, nn.Parameter) else tensor
        with torch.inference_mode(False):  # no tape takes a tensor from that mode
            swap_back = storage.substitute(tensor, values.clone() if tensor.is_inference() else values)
    except (RuntimeError, ValueError):  # PyTorch cannot swap a lazy tensor, or one that retains its grad
        return _do_nothing
    hooks = private.replace_hooks(tensor, (None, None))

    @no_interception
    def undo() -> None:
        private.replace_hooks(tensor, hooks)
        swap_back()

    return undo


@contextmanager
def isolate_module(module: Any) -> Iterator[None]:
    """Keep a data-parallel wrapper on one rank, and undo a parametrization, which changes the class."""
    kind = type(module)
    if isinstance(module, nn.parallel.DistributedDataParallel):  # whose forward would broadcast buffers
        vars(module)["forward"] = module.module  # the replay's snapshot takes it out again
    if isinstance(module, nn.DataParallel):  # whose threads would send their events in any order
        module.device_ids = module.device_ids[:1]
    try:
        with module.no_sync() if hasattr(kind, "no_sync") else nullcontext():
            yield
    finally:
        for name in list(getattr(module, "parametrizations", ()) if type(module) is not kind else ()):
            nn.utils.parametrize.remove_parametrizations(module, name)  # the snapshot restores the values


def random_state() -> dict[str, Any]:
    """Return the states of the CPU's generator, and of those of an accelerator that is in use."""
    state: dict[str, Any] = {"cpu": torch.get_rng_state().numpy()}
    if (backend := accelerator.started_backend()) is not None:
        devices = range(backend.device_count())
        state[str(accelerator.TYPE)] = [backend.get_rng_state(index).numpy() for index in devices]
    return state


def set_random_state(state: dict[str, Any]) -> None:
    """Set the generators, passing over devices that this machine lacks, so a checkpoint loads anywhere."""
    torch.set_rng_state(from_numpy(state["cpu"]))
    if saved := state.get(str(accelerator.TYPE)):
        backend = torch.get_device_module(accelerator.TYPE)
        for index, each in enumerate(saved[: backend.device_count()]):
            backend.set_rng_state(from_numpy(each), index)
