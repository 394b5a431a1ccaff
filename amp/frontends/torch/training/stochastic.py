"""Steps of PyTorch's SGD, Adam and AdamW for bf16 weights that are rounded at random and have no master."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from amp import kernels
from amp.frontends.torch import private
from amp.frontends.torch.run import zero_copy
from amp.frontends.torch.training.shards import local
from amp.frontends.weights import UPDATES
from amp.kernels.updates import formulas

_ALGORITHMS: dict[type, str] = {SGD: "sgd", Adam: "adam", AdamW: "adam"}
_UNSUPPORTED_OPTIONS = ("amsgrad", "maximize", "differentiable", "capturable")
_BATCH_ELEMENTS = 1 << 23  # enough to keep a device busy, while the fp32 temporaries stay under 400 MB


class _TensorUpdate(NamedTuple):
    tensors: list[Tensor]  # the weight, its gradient, and the moments
    settings: tuple[float, ...]
    keys: tuple[int, ...]


def _is_stochastic(parameter: Tensor) -> bool:
    return getattr(parameter, UPDATES, None) == "stochastic" and parameter.dtype is torch.bfloat16


def require_supported(optimizer: Optimizer) -> None:
    """Raise unless amp's own update arithmetic covers this optimizer and its options."""
    way_out = "use SGD, Adam or AdamW of torch.optim, or decorate with updates='master'"
    if type(optimizer) not in _ALGORITHMS:
        raise TypeError(f"updates='stochastic' cannot serve {type(optimizer).__name__}; {way_out}")
    for group in optimizer.param_groups:
        for option in filter(group.get, _UNSUPPORTED_OPTIONS):
            raise ValueError(f"updates='stochastic' cannot serve {option}=True; leave it out, or {way_out}")
        for parameter in group["params"]:
            if _is_stochastic(parameter) and parameter.grad is not None and parameter.grad.is_sparse:
                raise ValueError("updates='stochastic' cannot serve sparse gradients; pass sparse=False")


def step(optimizer: Optimizer) -> None:
    """Update the optimizer's stochastically rounded weights and their moments."""
    require_supported(optimizer)
    algorithm = _ALGORITHMS[type(optimizer)]
    members = [(parameter, group) for group in optimizer.param_groups for parameter in group["params"]]
    updates = [
        _plan(optimizer, parameter, group, position)
        for position, (parameter, group) in enumerate(members)
        if _is_stochastic(parameter) and parameter.grad is not None
    ]
    zero_copy.read_switch()
    on_kernels, on_pytorch = [], []
    for update in updates:
        if zero_copy.can_share_memory(update.tensors):
            on_kernels.append(update)
        elif update.tensors[0].numel():
            on_pytorch.append(update)
    for batch in _batches(on_pytorch):
        _apply_with_pytorch(algorithm, batch)
    torch.autograd.graph.increment_version([update.tensors[0] for update in on_kernels])
    with private.without_function_modes(), zero_copy.on_pytorch_runtime():
        kernels.apply_updates(algorithm, list(map(_as_arrays, on_kernels)))


def _plan(optimizer: Optimizer, parameter: Tensor, group: dict[str, Any], position: int) -> _TensorUpdate:
    """Count a step for one parameter, and return its update. The state has PyTorch's keys, in bf16."""
    state = dict(optimizer.state.get(parameter, {}))
    count = int(state.get("step", 0)) + 1
    names: tuple[str, ...]
    if isinstance(optimizer, SGD):
        names = ("momentum_buffer",) if group["momentum"] else ()
        settings = formulas.sgd_settings(group, is_first=state.get("momentum_buffer") is None)
    else:
        names = ("exp_avg", "exp_avg_sq")
        settings = formulas.adam_settings(group, count, decoupled=group["decoupled_weight_decay"])
    for name in names:
        moment = state.get(name)
        state[name] = torch.zeros_like(parameter) if moment is None else moment.to(parameter)
        if state[name].shape != parameter.shape:  # the kernel checks no bounds
            raise ValueError(f"the optimizer's {name} must have the shape {tuple(parameter.shape)}")
    state["step"] = torch.tensor(float(count), dtype=torch.float64, device="cpu")
    optimizer.state[parameter] = state
    tensors: list[Any] = [parameter, parameter.grad, *(state[name] for name in names)]
    keys = formulas.rounding_keys(group, count, position, vars(parameter))
    return _TensorUpdate(list(map(local, tensors)), tuple(map(float, settings)), keys)


def _as_arrays(update: _TensorUpdate) -> kernels.ParameterUpdate:
    """Return the update with NumPy arrays on its tensors' memory, as the kernels take it."""
    weight, gradient, *moments = map(zero_copy.array_of, update.tensors)
    return kernels.ParameterUpdate(weight, gradient, tuple(moments), update.settings, update.keys)


def _batches(updates: list[_TensorUpdate]) -> Iterator[list[_TensorUpdate]]:
    """Yield updates that have the same device and settings together, up to `_BATCH_ELEMENTS` weights."""
    alike: dict[object, list[_TensorUpdate]] = {}
    for update in updates:
        alike.setdefault((update.tensors[0].device, len(update.tensors), update.settings), []).append(update)
    for group in alike.values():
        batch: list[_TensorUpdate] = []
        size = 0
        for update in group:
            if batch and size + update.tensors[0].numel() > _BATCH_ELEMENTS:
                yield batch
                batch, size = [], 0
            batch.append(update)
            size += update.tensors[0].numel()
        yield batch


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    """Return the tensors' values end to end, in fp32."""
    flat = [each.reshape(-1) for each in tensors]
    return (torch.cat(flat) if flat[1:] else flat[0]).float()


def _apply_with_pytorch(algorithm: str, batch: list[_TensorUpdate]) -> None:
    """Apply a batch of updates as one, with PyTorch's ops. Only these parameters are held in fp32."""
    weights, gradients, *moments = zip(*(update.tensors for update in batch), strict=True)
    operands = [*map(_joined, (weights, gradients, *moments)), 0.0, 0.0][:4]
    results = formulas.STEPS[algorithm](*operands, *batch[0].settings)
    sizes = [each.numel() for each in weights]
    for targets, exact, key in zip([weights, *moments], results, batch[0].keys, strict=False):
        generator = torch.Generator(exact.device).manual_seed(key % 2**63)
        noise = torch.randint(
            1 << 16, exact.shape, generator=generator, dtype=torch.int32, device=exact.device
        )
        rounded = noise.add_(exact.view(torch.int32)).bitwise_and_(-(1 << 16)).view(torch.float32)
        stored = torch.where(exact.abs() < torch.finfo(torch.bfloat16).max, rounded, exact).bfloat16()
        parts = zip(stored.split_with_sizes(sizes), targets, strict=True)
        private.foreach_copy_(targets, [part.view(target.shape) for part, target in parts])
