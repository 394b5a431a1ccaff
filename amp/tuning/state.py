"""Leaving a model, and the random generators, as they were found."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from amp.casting import decorate
from amp.frontends.protocol import Undo, available, frontend_of
from amp.support.dtypes import FLOAT32, LOW, DType


def random_state() -> Undo:
    """A function that rewinds every generator that a step may draw from to where it is now."""
    states = [(frontend, frontend.random_state()) for frontend in available()]
    python, numpy = random.getstate(), np.random.get_state()

    def rewind() -> None:
        for frontend, state in states:
            frontend.set_random_state(state)
        random.setstate(python)
        np.random.set_state(numpy)

    return rewind


@contextmanager
def untouched(model: Any) -> Iterator[None]:
    """The block starts with no gradients. After it, gradients and buffers are those of before."""
    frontend = frontend_of(model)
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    buffers = [
        (module, name, buffer, frontend.to_numpy(buffer).copy())
        for module in model.modules()
        for name in module._buffers
        if (buffer := getattr(module, name, None)) is not None
    ]
    try:
        for parameter, _ in gradients:
            parameter.grad = None
        yield
    finally:
        with frontend.grad_mode(False):
            for module, name, buffer, values in buffers:
                setattr(module, name, buffer)
                if frontend.to_numpy(buffer).tobytes() != values.tobytes():
                    buffer.copy_(frontend.from_numpy(values))
        for parameter, gradient in gradients:
            _put_back(parameter, gradient)


def _put_back(parameter: Any, gradient: Any) -> None:
    """PyTorch refuses to be handed the fp32 gradient that unscaling leaves on a 16-bit parameter."""
    allowed = getattr(parameter, "grad_dtype", None)
    if gradient is None or allowed is None or gradient.dtype == allowed:
        parameter.grad = gradient
        return
    values = gradient.data
    gradient.data = values.to(allowed)
    parameter.grad = gradient
    gradient.data = values


@contextmanager
def _storage_kept(model: Any, tensors: list[Any]) -> Iterator[None]:
    """Afterwards the tensors have their own memory, dtype and master copies again."""
    if frontend_of(model).name == "torch":
        from amp.frontends.torch.masters import remember_storage

        restore = remember_storage(tensors)
    else:
        saved = [(each, each._array, each.master, each.master_grad) for each in tensors]

        def restore() -> None:
            for each, *storage in saved:
                each._array, each.master, each.master_grad = storage

    try:
        yield
    finally:
        restore()


@contextmanager
def in_float32(model: Any) -> Iterator[None]:
    """Within the block 16-bit weights are fp32, from their master copies where they have any."""
    frontend = frontend_of(model)
    # PyTorch's ops want buffers of their weights' dtype. Ours widen whatever they load.
    tensors = [*model.parameters(), *(model.buffers() if frontend.name == "torch" else ())]
    narrow = [each for each in tensors if frontend.dtype(each) in LOW]
    with _storage_kept(model, narrow):
        frontend.lower_parameters(narrow, FLOAT32, master=False, master_grad=False)
        yield


@contextmanager
def decorated(model: Any, dtype: DType) -> Iterator[None]:
    """Within the block the weights are as O2 stores them."""
    with _storage_kept(model, list(model.parameters())):
        decorate(model, level="O2", dtype=dtype, master_weight=False)
        yield
