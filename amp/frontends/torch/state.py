"""Saving PyTorch's tensors and generators for a replay, and keeping the replay to itself."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from amp.frontends.events import no_interception
from amp.frontends.protocol import Undo
from amp.frontends.torch.features import INTERCEPTION
from amp.frontends.torch.tensors import from_numpy
from amp.frontends.torch.training import shards, storage


def _do_nothing() -> None:
    pass


@no_interception
def backup(tensor: Tensor, *, to_host: bool = False) -> Undo:
    """Copy the tensor's values, and return a function that writes them back if they have changed."""
    if tensor.is_meta or nn.parameter.is_lazy(tensor):
        return _do_nothing
    values = shards.local(tensor).data  # a write through it is no new version to a tape
    if type(values) is not Tensor or values.layout is not torch.strided or values.is_nested:
        return _do_nothing  # sparse and quantised values cannot be compared
    saved = values.to("cpu" if to_host else values.device, copy=True)

    @no_interception
    def restore() -> None:
        with suppress(RuntimeError), torch.inference_mode():  # what cannot be written to has not changed
            if not torch.equal(values, on_device := saved.to(values.device)):
                values.copy_(on_device)

    return restore


@no_interception
def isolate(tensor: Tensor) -> Undo:
    """Make the tensor a leaf with no gradient, hooks or versions of its own, until the result is called."""
    # PyTorch cannot swap a lazy tensor, or one that retains its grad.
    with suppress(RuntimeError, ValueError):
        values = tensor.data if type(tensor) in (Tensor, nn.Parameter) else tensor
        with torch.inference_mode(False):  # no tape takes a tensor from that mode
            return storage.substitute(tensor, values.clone() if tensor.is_inference() else values)
    return _do_nothing


@contextmanager
def on_one_rank(module: Any) -> Iterator[None]:
    """Keep a data-parallel wrapper from talking to other ranks. A replay's snapshot restores `forward`."""
    if not hasattr(type(module), "no_sync"):
        yield
        return
    if isinstance(module, nn.parallel.DistributedDataParallel):  # whose forward would broadcast buffers
        vars(module)["forward"] = module.module
    with module.no_sync():
        yield


def _accelerator() -> torch.device | None:
    """Return the accelerator, if any. NumPy code gets here too, also beside a PyTorch that is too old."""
    return None if INTERCEPTION.missing else torch.accelerator.current_accelerator(check_available=True)


def random_state() -> dict[str, Any]:
    """Return the states of the CPU's generator, and of those of an accelerator that is in use."""
    state: dict[str, Any] = {"cpu": torch.get_rng_state().numpy()}
    if (accelerator := _accelerator()) is not None:
        backend = torch.get_device_module(accelerator)
        if getattr(backend, "is_initialized", lambda: True)():  # asking would start it
            devices = range(backend.device_count())
            state[accelerator.type] = [backend.get_rng_state(index).numpy() for index in devices]
    return state


def set_random_state(state: dict[str, Any]) -> None:
    """Set the generators, passing over devices that this machine lacks, so a checkpoint loads anywhere."""
    torch.set_rng_state(from_numpy(state["cpu"]))
    if (accelerator := _accelerator()) is not None:
        backend = torch.get_device_module(accelerator)
        for index, saved in enumerate(state.get(accelerator.type, [])[: backend.device_count()]):
            backend.set_rng_state(from_numpy(saved), index)
