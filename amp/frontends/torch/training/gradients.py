"""Checking and unscaling tensors, with one read from the device for all of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from amp import kernels
from amp.frontends.torch import private
from amp.frontends.torch.run import zero_copy
from amp.frontends.torch.tensors import to_numpy
from amp.frontends.torch.training.checks import check_of
from amp.frontends.torch.training.shards import local
from amp.support.dtypes import NDArray

# By a scan's name in checks.toml: a tensor of flags, which are all True if a group's values are finite.
_SCANS: dict[str, Callable[[list[Tensor]], Tensor]] = {
    "extremes": lambda group: torch.stack([x for each in group for x in torch.aminmax(each)]).isfinite(),
    "norm": lambda group: torch.stack(private.foreach_norm(group, math.inf)).isfinite(),
    "isfinite": lambda group: torch.stack([each.isfinite().all() for each in group]),
}


def _values(tensor: Tensor) -> Tensor:
    """Return the dense real tensor that holds a sparse or complex one's numbers."""
    if tensor.layout is not torch.strided:
        tensor = private.sparse_values(tensor) if tensor.is_sparse else tensor.values()
    tensor = tensor.conj() if tensor.is_conj() else tensor  # the memory behind a lazy conjugate
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _groups(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Group the non-empty float tensors by device and dtype."""
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        if tensor.numel() and tensor.is_floating_point():
            groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    return list(groups.values())


def _kernel_flag(kernel: Callable[..., bool], group: list[Tensor], *settings: float) -> Tensor:
    """Run one of amp's kernels on the tensors' memory, and return its answer as a tensor."""
    with private.without_function_modes(), zero_copy.on_pytorch_runtime():
        return torch.tensor(kernel(list(map(zero_copy.array_of, group)), *settings), device="cpu")


def _finite_flag(group: list[Tensor]) -> Tensor:
    """Return a tensor that is True if all of the group's values are finite."""
    if zero_copy.can_share_memory(group):
        return _kernel_flag(kernels.all_finite, group)
    return _SCANS[check_of(group[0].device).scan](group).all()


def _all_true(flags: list[Tensor]) -> bool:
    """Return whether every boolean tensor is True, with one read from the device."""
    if not flags:
        return True
    if len(flags) == 1:
        return bool(flags[0])
    device = next((flag.device for flag in flags if not flag.is_cpu), flags[0].device)
    return bool(torch.stack([flag.to(device, non_blocking=True) for flag in flags]).all())


def all_finite(tensors: Sequence[Tensor]) -> bool:
    """Return True if no tensor holds an inf or NaN."""
    zero_copy.read_switch()
    # Finite values at a repeated index can sum to inf.
    values = (_values(tensor.coalesce() if tensor.is_sparse else tensor) for tensor in map(local, tensors))
    return _all_true([_finite_flag(group) for group in _groups(values)])


def unscale(tensors: Sequence[Tensor], inverse: float) -> bool:
    """Multiply the tensors in place, each buffer once, and return True if the results are finite."""
    zero_copy.read_switch()
    return _all_true([_unscale_group(group, inverse) for group in _groups(writable_buffers(tensors))])


def writable_buffers(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the dense tensors that hold the values, each once, or raise if one cannot be unscaled."""
    tensors = list(map(local, tensors))
    are_dense = all(
        x.layout is torch.strided and x.is_floating_point() and x.is_contiguous() for x in tensors
    )
    if are_dense and len(set(map(Tensor.data_ptr, tensors))) == len(tensors):  # as in nearly every step
        return tensors
    for tensor in tensors:
        _require_writable(tensor)
    buffers: dict[object, Tensor] = {}
    for tensor in tensors:
        if tensor.is_sparse and not tensor.is_coalesced():
            tensor.copy_(tensor.coalesce())
        values = _values(tensor)
        # The same memory counts once, also under another shape.
        extent = values.numel() if values.is_contiguous() else (values.shape, values.stride())
        buffers[values.device, values.data_ptr() or id(values), extent] = values
    return list(buffers.values())


def stuck_in_float16(tensors: Sequence[Tensor]) -> list[NDArray]:
    """Return the values of the tensors that `unscale` would leave in fp16."""
    return [to_numpy(_values(local(each))) for each in tensors if each.dtype is torch.float16]


def _require_writable(tensor: Tensor) -> None:
    """Raise if the tensor cannot be unscaled in place."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        raise TypeError(
            f"a gradient of dtype {tensor.dtype} cannot be unscaled in place; convert it to a float"
        )
    if tensor.layout is torch.strided and any(
        stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        raise ValueError(
            "a broadcast view cannot be unscaled in place, as its values overlap; pass a .clone()"
        )


def _unscale_group(group: list[Tensor], inverse: float) -> Tensor:
    """Multiply one group in place, and return a tensor that is True if the results are finite."""
    check = check_of(group[0].device)
    if inverse == 1 and check.scan != "isfinite":  # reading is enough, where it takes one pass
        return _finite_flag(group)
    if zero_copy.can_share_memory(group) and not any(map(Tensor.is_inference, group)):
        torch.autograd.graph.increment_version(group)
        return _kernel_flag(kernels.scale_in_place, group, inverse)
    # The fused kernel tests its input, which proves the result finite only if the values shrink.
    if inverse > 1 or group[0].dtype not in check.fused:
        if group[0].is_cpu:  # the multi-tensor product would round the factor to the tensors' dtype
            for tensor in group:
                tensor.mul_(inverse)
        else:
            private.foreach_mul_(group, inverse)
        return _finite_flag(group)
    found = torch.zeros((), dtype=torch.float32, device=group[0].device)
    private.check_and_unscale_(group, found, torch.full_like(found, inverse))
    # A kernel that reads a register sees no inf that was copied in, as from another rank.
    return (found == 0) & _finite_flag(group) if check.flag == "register" else found == 0
