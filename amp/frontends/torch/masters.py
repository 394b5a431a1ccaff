"""16-bit parameters with fp32 master copies, and optimizers that update the copies."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from amp.frontends.torch.tensors import LOW, widened
from amp.support.messages import warn_once

_KEY = "master_weights"
_masters: Any = WeakIdKeyDictionary()
_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
_prepared: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def lower_parameters(
    parameters: Sequence[Tensor], dtype: torch.dtype, master: bool, master_grad: bool
) -> None:
    for parameter in parameters:
        exact, grad = _master_of(parameter), parameter.grad
        if master:
            _masters[parameter] = exact
        else:
            _masters.pop(parameter, None)
        parameter.grad = None
        parameter.data = exact.to(dtype=dtype)
        if master_grad or parameter.grad_dtype != dtype:
            parameter.grad_dtype = torch.float32 if master_grad else dtype
        if grad is not None:
            parameter.grad = grad.to(dtype=parameter.grad_dtype)


def remember_storage(tensors: Sequence[Tensor]) -> Callable[[], None]:
    """A function that undoes any later `lower_parameters`. The tensors must then hold no gradient."""
    saved = [(each, each.data, each.grad_dtype, _masters.get(each)) for each in tensors]

    def restore() -> None:
        for tensor, data, grad_dtype, master in saved:
            tensor.grad, tensor.data = None, data
            if tensor.grad_dtype != grad_dtype or tensor.grad_dtype != tensor.dtype:
                tensor.grad_dtype = grad_dtype
            _masters.pop(tensor, None)
            if master is not None:
                _masters[tensor] = master

    return restore


def share_master(parameter: Tensor, stand_in: Tensor) -> None:
    if parameter in _masters:
        _masters[stand_in] = _masters[parameter]


def prepare_for_ddp(model: DistributedDataParallel) -> None:
    """Once for each wrapper. It has sent rank 0's parameters to all, but not the masters that they round."""
    if model in _prepared:
        return
    _prepared.add(model)
    _fit_gradients_to_buckets(model)
    for parameter in filter(_masters.__contains__, model._module_parameters):
        model.process_group.broadcast(_master_of(parameter), 0).wait()


def _fit_gradients_to_buckets(model: torch.nn.Module) -> None:
    """DistributedDataParallel takes only gradients of their parameter's dtype."""
    for parameter in model.parameters():
        if parameter.dtype in LOW and parameter.grad_dtype is torch.float32:
            grad, parameter.grad = parameter.grad, None
            parameter.grad_dtype = parameter.dtype
            parameter.grad = None if grad is None else grad.to(dtype=parameter.dtype)
            warn_once(
                "under PyTorch's DistributedDataParallel, master_grad cannot keep gradients in fp32: they "
                "are accumulated and averaged in 16 bits, and widened before unscaling"
            )


def _master_of(parameter: Tensor) -> Tensor:
    """The fp32 values. Where the parameter is no longer their rounding, it was loaded or edited, and wins."""
    stored = parameter.detach()
    master: Tensor | None = _masters.get(parameter)
    if master is None or master.shape != stored.shape:
        return stored.to(dtype=torch.float32, copy=True)
    master = _masters[parameter] = master.to(stored.device)
    return torch.where(master.to(dtype=stored.dtype) == stored, master, stored, out=master)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def widen_gradients(parameters: Sequence[Tensor]) -> None:
    """Give fp32 gradients to parameters whose optimizer can take them: unscaling would flush fp16 ones."""
    narrow = [each for each in parameters if each.grad is not None and each.grad.dtype in LOW]
    managed = {id(each) for optimizer in _optimizers for each in _parameters(optimizer)} if narrow else ()
    for parameter in narrow:
        if id(parameter) in managed and parameter.grad is not None:
            # PyTorch checks a gradient's dtype on assignment only. The old one may be DDP's bucket view.
            parameter.grad = grad = parameter.grad.detach()
            grad.data = grad.float()
            if parameter.requires_grad:
                _narrow_before_next_backward(parameter)


def _narrow_before_next_backward(parameter: Tensor) -> None:
    """A gradient that was zeroed and kept must be 16-bit again for DDP's buckets."""
    reference = weakref.ref(parameter)

    def narrow(_: Tensor) -> None:
        handle.remove()
        if (owner := reference()) is not None and owner.grad is not None:
            owner.grad.data = owner.grad.to(dtype=owner.grad_dtype)

    handle = parameter.register_hook(narrow)  # type: ignore[no-untyped-call]


class _Exchange:
    """Puts masters in place of an optimizer's 16-bit parameters, and back, so that any optimizer works."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self.pairs = [(each, _master_of(each)) for each in _parameters(optimizer) if each.dtype in LOW]

    def _replace(self, replacements: dict[int, Tensor]) -> None:
        state = self._optimizer.state
        for group in self._optimizer.param_groups:
            for index, tensor in enumerate(group["params"]):
                if id(tensor) in replacements:
                    group["params"][index] = replacement = replacements[id(tensor)]
                    if tensor in state:
                        state[replacement] = state.pop(tensor)

    def masters_in(self) -> None:
        for parameter, master in self.pairs:
            master.grad = None if parameter.grad is None else widened(parameter.grad)
        self._replace({id(parameter): master for parameter, master in self.pairs})

    def masters_out(self) -> None:
        self._replace({id(master): parameter for parameter, master in self.pairs})
        for _, master in self.pairs:
            master.grad = None

    def store(self) -> None:
        with torch.no_grad():
            for parameter, master in self.pairs:
                parameter.copy_(master)

    def evaluate(self, closure: Callable[[], Any]) -> Any:
        self.store()
        self.masters_out()
        try:
            return closure()
        finally:
            self.masters_in()


@contextmanager
def _exchanged(optimizer: Optimizer) -> Iterator[_Exchange]:
    exchange = _Exchange(optimizer)
    exchange.masters_in()
    try:
        yield exchange
    finally:
        exchange.masters_out()


def use_master_weights(optimizer: Optimizer) -> None:
    if optimizer in _optimizers:
        return
    _optimizers.add(optimizer)
    for state in optimizer.state.values():
        state.update({key: widened(value) for key, value in state.items() if isinstance(value, Tensor)})
    plain_step, plain_load = optimizer.step, optimizer.load_state_dict

    @functools.wraps(plain_step)  # keeps the mark that an LR scheduler leaves on it
    def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        with _exchanged(self) as exchange:
            if args and callable(args[0]):
                args = (functools.partial(exchange.evaluate, args[0]), *args[1:])
            elif kwargs.get("closure") is not None:
                kwargs["closure"] = functools.partial(exchange.evaluate, kwargs["closure"])
            result = plain_step(*args, **kwargs)
            exchange.store()
        return result

    def load_state_dict(self: Optimizer, state_dict: dict[str, Any]) -> None:
        saved = _saved_masters(self, state_dict)
        with _exchanged(self):  # PyTorch casts the loaded state to the dtype of its parameter
            plain_load(state_dict)
        for parameter, values in saved:
            _masters[parameter] = values.detach().to(parameter.device, torch.float32, copy=True)

    vars(optimizer).update(
        step=types.MethodType(step, optimizer), load_state_dict=types.MethodType(load_state_dict, optimizer)
    )
    optimizer.register_state_dict_post_hook(_add_masters)


def _add_masters(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    parameters = enumerate(_parameters(optimizer))
    state_dict[_KEY] = {index: _master_of(each) for index, each in parameters if each in _masters}


def _saved_masters(optimizer: Optimizer, state_dict: dict[str, Any]) -> list[tuple[Tensor, Tensor]]:
    parameters = dict(enumerate(_parameters(optimizer)))
    saved = []
    for index, values in state_dict.get(_KEY, {}).items():
        parameter = parameters.get(int(index))
        if parameter is None or parameter.shape != values.shape:
            raise ValueError(
                f"master weight {index} of shape {tuple(values.shape)} fits no parameter of this optimizer; "
                "load the state into an optimizer of the model that saved it"
            )
        if parameter in _masters:
            saved.append((parameter, values))
    return saved
