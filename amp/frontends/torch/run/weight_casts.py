"""Casting each weight on an accelerator once in a block, and again only after it may have changed.

A weight's version counter shows most writes. These do not move it, and are caught otherwise:

| Write | Caught by |
|---|---|
| `weight.data = x`, or any other change of memory | Casts are filed under the address of the storage |
| Through an alias that existed at the cast | A weight whose memory has other users is never kept |
| Through `.data`, or by a collective | Patches, which see every thread while any cast is kept |
| A fused optimizer; the replay of a CUDA graph | A step hook, the mode and a patch, which drop all |
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import Parameter
from torch.optim.optimizer import register_optimizer_step_post_hook

from amp.frontends.torch import accelerator, private
from amp.frontends.torch.features import WEIGHT_CASTS
from amp.frontends.torch.tensors import CONVERSIONS, tensors_in
from amp.support.blocks import Undos
from amp.support.patches import SharedPatches, patch

_MOST_COPIES = 2  # of each element of a weight, so that ever new slices of it cannot fill the memory
_COLLECTIVES = ("allreduce", "broadcast", "recv", "reduce", "scatter", "_allgather_base")


class _Casts(dict[Hashable, Tensor]):
    """The copies of one version of a weight and of its views, by layout, dtype and stream."""

    def __init__(self, weight: Tensor, storage: Any, on_release: Callable[[object], object]) -> None:
        self.weight = id(weight)
        self.version = private.version_of(weight)
        self.room = _MOST_COPIES * weight.numel()
        self.finalizer = weakref.ref(weight, on_release)
        # While this lives, no other storage gets the same address.
        self.storage = StorageWeakRef(storage)  # type: ignore[no-untyped-call]


class _Cache:
    """The casts of one outermost block, by the address of each weight's storage."""

    def __init__(self) -> None:
        self.casts: dict[int, _Casts] = {}
        self.is_open = True  # a task may outlive the block whose context it has copied
        self.undos = Undos()

    def close(self) -> None:
        self.is_open = False
        self.casts.clear()
        self.undos.run()


_cache: ContextVar[_Cache | None] = ContextVar("amp_weight_casts", default=None)
_in_use: set[_Cache] = set()  # of all threads


def keep_until(undos: Undos) -> None:
    """Keep the casts of weights until `undos` is run, unless an outer block does so already."""
    outer = _cache.get()
    if (outer is None or not outer.is_open) and not WEIGHT_CASTS.missing:
        cache = _Cache()
        undos.append(cache.close)
        undos.assign(_cache, cache)


def cast_once(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the tensor in `dtype`. A weight, or a view of one, gets the block's copy if that is current."""
    weight = private.owner_of(tensor)
    if not isinstance(weight, Parameter) or (cache := _cache.get()) is None or not _may_share(weight):
        return CONVERSIONS[dtype](tensor)
    stream, is_capturing = _stream_of(tensor.device)
    if is_capturing:  # the graph must hold the cast, which has not run yet
        return CONVERSIONS[dtype](tensor)
    address = private.storage_address(tensor)
    key = dtype, stream, tensor.shape, tensor.stride(), tensor.storage_offset()
    casts = cache.casts.get(address)
    if casts is None or casts.version != private.version_of(weight) or casts.weight != id(weight):
        casts = _start(cache, address, weight, tensor)
    elif (copy := casts.get(key)) is not None:
        return _reuse(tensor, copy) if tensor.requires_grad and torch.is_grad_enabled() else copy
    if casts is None or casts.room < tensor.numel():
        return CONVERSIONS[dtype](tensor)
    if torch.is_inference_mode_enabled():  # whose tensors a later use could not save for backward
        with torch.inference_mode(False), torch.no_grad():
            converted = CONVERSIONS[dtype](tensor)
    else:
        converted = CONVERSIONS[dtype](tensor)
    if (type(converted) is Tensor) == (type(weight) is Parameter):  # not a fake copy of a real weight
        casts.room -= tensor.numel()
        casts[key] = converted.detach()
    return converted


def _may_share(weight: Tensor) -> bool:
    """Return True if the weight is plain and versioned, and nothing needs to see a cast for each use.

    A checkpoint needs that: its recomputation must repeat the same ops, and it should keep no copy alive."""
    return (
        type(weight) in (Parameter, private.FakeTensor)
        and private.has_storage(weight)
        and not (weight.is_inference() or private.is_transforming_ops() or private.hooks_saved_tensors())
    )


@functools.cache
def _has_streams(device: torch.device) -> bool:
    module: Any = getattr(torch, device.type, None)
    return device.type != "cpu" and hasattr(module, "current_stream") and bool(module.is_available())


def _stream_of(device: torch.device) -> tuple[Hashable, bool]:
    """Return the current stream, and whether it is capturing a graph. No other stream waits for a cast."""
    if not _has_streams(device):
        return None, False
    return torch.accelerator.current_stream(device.index).stream_id, accelerator.is_capturing(device)


def _start(cache: _Cache, address: int, weight: Tensor, operand: Tensor) -> _Casts | None:
    """Return an empty record for the weight's casts, or None if they must not be kept."""
    if not cache.is_open:
        return None
    if not cache.undos:
        _hook_optimizers()
        _patches.acquire(cache.undos)
        cache.undos.append(functools.partial(_in_use.discard, cache))
        _in_use.add(cache)
    storage = operand.untyped_storage()
    # Filed before the users are counted, so that an alias which another thread makes is seen either way.
    casts = cache.casts[address] = _Casts(weight, storage, functools.partial(cache.casts.pop, address))
    # The weight, `storage`, and the operand if that is a view.
    if private.storage_users(address) > 2 + (operand is not weight):
        cache.casts.pop(address, None)
        return None
    return casts


class ReusedCast(torch.autograd.Function):
    """Gives one more use of a copy its own way back to the weight, so that gradients are summed in fp32."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, copy: Tensor) -> Tensor:
        return copy.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None  # autograd converts it to the weight's dtype


_reuse: Callable[[Tensor, Tensor], Tensor] = private.fast_apply(ReusedCast)


class BufferCast(torch.autograd.Function):
    """Casts the whole buffer that some weights share, in one kernel, and gives each its place in the copy."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, length: int, *weights: Tensor) -> tuple[Tensor, ...]:
        copy = CONVERSIONS[dtype](weights[0].as_strided((length,), (1,), 0))
        return tuple(copy.as_strided(each.shape, each.stride(), each.storage_offset()) for each in weights)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *gradients


_cast_buffer: Callable[..., tuple[Tensor, ...]] = private.fast_apply(BufferCast)


def cast_together(weights: Sequence[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    """Return the weights in `dtype`. If they have one buffer to themselves, so do their copies."""
    are_plain = all(type(each) in (Parameter, Tensor) and private.has_storage(each) for each in weights)
    if are_plain and not private.is_transforming_ops():
        buffers = {(private.storage_address(each), each.dtype) for each in weights}
        length = weights[0].untyped_storage().nbytes() // weights[0].itemsize
        if len(buffers) == 1 and length <= _MOST_COPIES * sum(map(Tensor.numel, weights)):
            return _cast_buffer(dtype, length, *weights)
    return [cast_once(each, dtype) for each in weights]


def _forget(*values: object) -> None:
    """Drop the casts of the weights that share memory with these tensors, or lists of them."""
    if is_dynamo_compiling():
        return
    for value in values:
        for tensor in filter(private.has_storage, tensors_in(value)):
            for cache in tuple(_in_use):
                cache.casts.pop(private.storage_address(tensor), None)


def forget_all(*_: object) -> None:
    """Drop every kept cast, on all threads."""
    if not is_dynamo_compiling():  # a compiled step moves the version counters
        for cache in tuple(_in_use):
            cache.casts.clear()


@functools.cache
def _hook_optimizers() -> None:
    """Drop all casts after each optimizer step. The hook stays, as another thread may be running hooks."""
    register_optimizer_step_post_hook(forget_all)


def _around(forget: Callable[..., None], function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that calls `forget` with the arguments of `function`, before and after it."""

    def forgetting(*args: Any, **kwargs: Any) -> Any:
        forget(*args, *kwargs.values())
        result = function(*args, **kwargs)
        forget(*args, *kwargs.values())
        return result

    private.only_inlined(forgetting)
    return forgetting


def _install(undos: Undos) -> None:
    """Patch the ways of writing to a weight that leave its version counter alone."""
    patch(undos, Tensor, "data", _DATA)
    patch(undos, torch.cuda.CUDAGraph, "replay", _around(forget_all, torch.cuda.CUDAGraph.replay))
    if torch.distributed.is_available():
        group = torch.distributed.ProcessGroup
        for name in filter(vars(group).__contains__, _COLLECTIVES):
            patch(undos, group, name, _around(_forget, getattr(group, name)))


_data: Any = Tensor.data
_DATA = property(_around(_forget, _data.__get__), _around(_forget, _data.__set__))
_patches = SharedPatches(_install)
for _function in (_forget, forget_all):
    private.only_inlined(_function)
