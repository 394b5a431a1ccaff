"""Decorated weights, their gradients, and stepping those that are stored in 16 bits."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.base import core

from amp import kernels
from amp.frontends.events import no_interception
from amp.frontends.masters import forget_masters, with_master
from amp.frontends.paddle import tensors
from amp.frontends.paddle.tensors import PADDLE_FLOATS, RAW, dtype_of, is_low, is_on_host
from amp.frontends.protocol import Undo, same_values
from amp.frontends.weights import (
    UPDATES,
    WeightSettings,
    require_ties_kept,
    warn_of_new_masters,
    warn_of_overflow,
)
from amp.support.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOATS, DType

_after_backward: Any = core.eager._add_backward_final_hook
_MARKS = "_amp_marks"
_WIDE_GRADIENT = "amp_wide_gradient"
_has_marked = False
_gradients: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # by address


def has_marked() -> bool:
    return _has_marked


def mark(parameter: Tensor, updates: str) -> None:
    global _has_marked
    vars(parameter)[UPDATES], _has_marked = updates, True


class _Marks:
    """Marks a layer's parameters, and those of its copies: Paddle copies a tensor without its attributes."""

    def __init__(self, parameters: list[Tensor], settings: WeightSettings) -> None:
        self._arguments = parameters, settings
        for each in parameters:
            mark(each, settings.updates)
            if settings.master_grad and is_low(each) and not each.stop_gradient:
                _accumulate_in_fp32(each)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Marks, self._arguments


def _convert(parameter: Tensor, dtype: DType) -> None:
    if dtype_of(parameter) != dtype:
        gradient = None if parameter.grad is None else tensors.cast(parameter.grad, dtype)
        tensors.store(parameter, tensors.cast(parameter, dtype))
        if gradient is not None:
            parameter.grad_ = gradient


def require_decoratable(
    _: Sequence[Any], __: Sequence[Any], ___: list[Any], settings: WeightSettings
) -> None:
    if settings.updates == "stochastic":
        raise ValueError("Paddle's optimizers cannot round at random; leave updates='stochastic' out")


@no_interception
def decorate(models: Sequence[Any], _: Sequence[Any], lowered: list[Any], settings: WeightSettings) -> None:
    chosen = set(map(id, lowered))
    for each in lowered:
        _convert(each, settings.stored_dtype(dtype_of(each), not each.stop_gradient))
    for model in models:
        for layer in model.sublayers(include_self=True):
            if own := [each for each in layer.parameters(include_sublayers=False) if id(each) in chosen]:
                vars(layer)[_MARKS] = _Marks(own, settings)
        load = functools.partial(load_weights, model, settings.dtype)
        vars(model).update(dict.fromkeys(("set_state_dict", "set_dict", "load_dict"), load))
        if settings.save_dtype is not None:
            model.register_state_dict_hook(functools.partial(_cast_entries, settings.save_dtype))


def _cast_entries(dtype: DType, entries: dict[str, Any]) -> None:
    for key, value in entries.items():
        if dtype_of(value) in FLOATS - {dtype}:
            entries[key] = tensors.cast(value, dtype)
            entries[key].name = value.name


@no_interception
def load_weights(
    model: Any, low: DType | None, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any
) -> Any:
    """Do as `set_state_dict`, which itself refuses another dtype. Weights are checked for `low`'s range."""
    state = dict(state_dict)
    for name, target in model._state_dict_impl(use_hook=False).items():
        if isinstance(values := state.get(name), np.ndarray):  # in which Paddle keeps bf16 as uint16
            values = tensors.from_numpy(values.view(BFLOAT16) if values.dtype == np.uint16 else values)
        if isinstance(values, Tensor) and {dtype_of(values), dtype_of(target)} <= FLOATS:
            state[name] = tensors.cast(with_master(target, values), dtype_of(target))
            if low and hasattr(target, UPDATES) and not all_finite([tensors.cast(values, low)]):
                warn_of_overflow([name], low.name)
    require_ties_kept(model.named_parameters(remove_duplicate=False), state, same_values)
    return type(model).set_state_dict(model, state, *args, **kwargs)


def widen_trained_masters(layer: nn.Layer) -> None:
    """Store a decorated layer's 16-bit weights in fp32, if they have been unfrozen."""
    for each in layer._parameters.values() if _MARKS in vars(layer) else ():
        if getattr(each, UPDATES, None) == "master" and not each.stop_gradient and is_low(each):
            _convert(each, FLOAT32)


def _accumulate_in_fp32(parameter: Tensor) -> None:
    """Keep a 16-bit weight's gradient in fp32 from now on. A CPU cannot add a 16-bit one to that."""
    reference = weakref.ref(parameter)

    def add(weight: Tensor, earlier: Tensor | None) -> None:
        latest = tensors.cast(weight.grad, FLOAT32)
        weight.grad_ = latest if earlier is None else RAW.add(latest, tensors.cast(earlier, FLOAT32))

    def set_aside(_: Tensor) -> None:
        if (weight := reference()) is not None:
            earlier = None if weight.grad is None else tensors.view_of(weight.grad)
            weight.clear_gradient(False)
            _after_backward(functools.partial(add, weight, earlier))

    if not vars(parameter).get(_WIDE_GRADIENT):
        vars(parameter)[_WIDE_GRADIENT] = True
        parameter.register_hook(set_aside)


@no_interception
def widen_gradients(_: Any, parameters: Sequence[Tensor]) -> None:
    """bf16 has the range of fp32, so such a weight that was never decorated is left alone."""
    for each in filter(is_low, parameters):
        is_fp16 = dtype_of(each) == FLOAT16
        if getattr(each, UPDATES, "master" if is_fp16 else None) == "master":
            if not hasattr(each, UPDATES):
                warn_of_new_masters()
            _convert(each, FLOAT32)
            mark(each, "master")
        elif dtype_of(each.grad) == FLOAT16:
            each.grad_ = tensors.cast(each.grad, FLOAT32)
            _accumulate_in_fp32(each)


def gradient_buffer(gradient: Tensor) -> Tensor:
    """Paddle makes a new object for each read of `.grad`. While this one lives, its address is not reused."""
    values = tensors.stored_values(gradient)
    return _gradients.setdefault(values.data_ptr() or id(values), tensors.view_of(values))


def on_gradient(parameter: Tensor, callback: Callable[[Any], None]) -> Undo:
    after = functools.partial(callback, parameter)
    undo: Undo = parameter.register_hook(lambda _: _after_backward(after)).remove
    return undo


@no_interception
def all_finite(given: Iterable[Tensor]) -> bool:
    floats = [tensors.stored_values(each) for each in given if dtype_of(each).kind not in "biu"]
    elsewhere = (bool(RAW.isfinite(each).all()) for each in floats if not is_on_host(each))
    return kernels.all_finite([tensors.array_of(each) for each in floats if is_on_host(each)]) and all(
        elsewhere
    )


@no_interception
def unscale(given: Sequence[Tensor], inverse: float) -> bool:
    buffers = {id(each): each for each in map(gradient_buffer, given)}.values()
    finite = kernels.scale_in_place([tensors.array_of(each) for each in buffers if is_on_host(each)], inverse)
    for dtype in PADDLE_FLOATS.values():
        if group := [each for each in buffers if not is_on_host(each) and each.dtype is dtype]:
            scale = paddle.full([1], 1 / inverse, "float32")
            finite = not bool(RAW.check_finite_and_unscale_(group, scale)[1]) and finite
    return finite


def in_fp32(apply: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the core of an optimizer's step, so that no policy sees it and it gets only fp32.

    A CPU has no 16-bit kernels for it, and its moments would underflow."""

    @no_interception
    @functools.wraps(apply)
    def step(
        optimizer: Any, loss: Any, startup_program: Any, params_grads: Any, *args: Any, **kwargs: Any
    ) -> Any:
        pairs = params_grads["params"] if isinstance(params_grads, Mapping) else params_grads
        forget_masters([parameter for parameter, _ in pairs])
        narrow = {}
        for position, (parameter, gradient) in enumerate(pairs):
            is_narrow = isinstance(gradient, Tensor) and is_low(parameter)
            if is_narrow and (hasattr(parameter, UPDATES) or is_on_host(parameter)):
                narrow[parameter] = parameter.detach()
                pairs[position] = parameter, tensors.cast(gradient, FLOAT32)
                tensors.store(parameter, tensors.cast(parameter, FLOAT32))
        try:
            return apply(optimizer, loss, startup_program, params_grads, *args, **kwargs)
        finally:
            for parameter, stored in narrow.items():
                stored.copy_(tensors.cast(parameter, dtype_of(stored)), True)
                tensors.store(parameter, stored)

    return step
