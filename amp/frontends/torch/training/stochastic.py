"""Steps of PyTorch's SGD, Adam and AdamW for bf16 weights that are rounded at random and have no master."""

from __future__ import annotations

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
    on_kernels = []
    for update in updates:
        if zero_copy.can_share_memory(update.tensors):
            on_kernels.append(update)
        elif update.tensors[0].numel():
            _apply_with_pytorch(algorithm, update)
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


def _apply_with_pytorch(algorithm: str, update: _TensorUpdate) -> None:
    """Apply one update with PyTorch's ops, so that only one parameter is ever held in fp32."""
    weight, _, *moments = update.tensors
    operands = [*(each.float() for each in update.tensors), 0.0, 0.0][:4]
    results = formulas.STEPS[algorithm](*operands, *update.settings)
    for target, exact, key in zip([weight, *moments], results, update.keys, strict=False):
        generator = torch.Generator(target.device).manual_seed(key % 2**63)
        noise = torch.randint(
            1 << 16, exact.shape, generator=generator, dtype=torch.int32, device=target.device
        )
        rounded = ((exact.view(torch.int32) + noise) & -(1 << 16)).view(torch.float32)
        target.copy_(torch.where(exact.abs() < torch.finfo(target.dtype).max, rounded, exact))
