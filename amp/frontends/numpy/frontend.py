"""The `Frontend` protocol for `amp.Tensor` and plain arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from amp import kernels
from amp.frontends.numpy import random, tape
from amp.frontends.numpy.call import Call
from amp.frontends.numpy.storage import Storage, as_array, is_writable
from amp.frontends.numpy.tensor import Tensor
from amp.frontends.protocol import Frontend, Undo
from amp.kernels.memory import owner
from amp.policy.status import Latch
from amp.support.dtypes import FLOAT32, FLOATS, LOW, Array, DType, widest


class Member:
    """The base of this front end's modules and optimizers, by which it knows them."""


def _writable(tensors: Sequence[Any]) -> list[Array]:
    """Each buffer once, after making sure that all can be scaled in place."""
    arrays = [tensor._array if isinstance(tensor, Storage) else tensor for tensor in tensors]
    for array in arrays:
        if not isinstance(array, np.ndarray) or array.dtype not in FLOATS or not array.flags.aligned:
            raise TypeError(f"only aligned float arrays can be unscaled in place, not {array!r:.60}")
        if not is_writable(array):
            raise ValueError("a read-only or broadcast array cannot be unscaled in place; pass a copy")
    if len(arrays) == 1 or len({id(owner(array)) for array in arrays}) == len(arrays):
        return arrays
    by_owner: dict[int, list[Array]] = {}
    for array in arrays:
        by_owner.setdefault(id(owner(array)), []).append(array)
    return [
        array for views in by_owner.values() for array in (views if len(views) == 1 else _distinct(views))
    ]


def _distinct(views: list[Array]) -> list[Array]:
    unique = {(np.lib.array_utils.byte_bounds(view), view.shape, view.strides): view for view in views}
    reaching: list[tuple[int, Array]] = []
    for key in sorted(unique):
        (start, end), view = key[0], unique[key]
        reaching = [(until, other) for until, other in reaching if until > start]
        if any(np.shares_memory(view, other) for _, other in reaching):
            raise ValueError("two arrays overlap, so some values would be unscaled twice; pass copies")
        reaching.append((end, view))
    return list(unique.values())


class NumpyFrontend:
    name = "numpy"

    def owns(self, value: object) -> bool:
        return isinstance(value, Storage | np.ndarray | np.generic | Member)

    def attach(self) -> Undo:
        return lambda: None  # every op already goes through the dispatcher

    def dtype(self, tensor: Any) -> DType:
        dtype: DType = tensor.dtype
        return dtype

    def to_numpy(self, tensor: Any) -> Array:
        return as_array(tensor)

    def from_numpy(self, array: Array) -> Tensor:
        return Tensor(array)

    def unwrap(self, module: Any) -> Any:
        return module.unwrapped()

    def scale(self, loss: Any, factor: float, on_backward: Callable[[], Latch]) -> Any:
        values = as_array(loss)
        own, wide = values.dtype, widest({values.dtype, FLOAT32})
        scaled = kernels.elementwise("mul", wide, values, factor)
        if not isinstance(loss, Storage):
            return scaled
        if not (loss.requires_grad and tape.recording.get()):
            return loss._wrap(scaled)
        call = Call.internal("loss scaling", wide, [True])
        if loss._node is not None:  # a saturating device flags a seed that is too large for a 16-bit loss
            call.region, call.saturates = loss._node.call.region, loss._node.call.saturates
        node = tape.Node(
            call, lambda g: (kernels.elementwise("mul", own, g, factor),), [loss._node or loss], wide
        )
        node.latch = on_backward
        return loss._wrap(scaled, node)

    def all_finite(self, tensors: Sequence[Any]) -> bool:
        arrays = [each if getattr(each, "dtype", FLOAT32).kind == "c" else as_array(each) for each in tensors]
        return kernels.all_finite(arrays)

    def unscale(self, tensors: Sequence[Any], inverse: float) -> bool:
        return kernels.scale_in_place(_writable(tensors), inverse)

    def gradients_to_unscale(self, parameters: Sequence[Any]) -> list[Any]:
        """16-bit gradients become fp32: dividing them in place would flush what the scale was there to
        save."""
        widened: dict[int, tuple[Tensor, Tensor]] = {}
        for parameter in parameters:
            gradient = parameter.grad
            if gradient.dtype in LOW:
                if id(gradient) not in widened:
                    widened[id(gradient)] = gradient, Tensor(kernels.copy(gradient.numpy(), FLOAT32))
                parameter.grad = widened[id(gradient)][1]
        return [parameter.grad for parameter in parameters]

    def on_gradient(self, parameter: Any, callback: Callable[[Any], None]) -> Undo:
        parameter._hooks = (*parameter._hooks, callback)

        def remove() -> None:
            parameter._hooks = tuple(hook for hook in parameter._hooks if hook is not callback)

        return remove

    def is_norm_layer(self, module: Any) -> bool:
        return bool(module.is_norm_layer)

    def lower_parameters(
        self, parameters: Sequence[Any], dtype: DType, *, master: bool, master_grad: bool
    ) -> None:
        for parameter in parameters:
            exact = parameter.exact()
            parameter.master = kernels.copy(exact, FLOAT32) if master else None
            parameter.master_grad = master_grad
            parameter._array = kernels.copy(exact, dtype)

    def use_master_weights(self, optimizer: Any) -> None:
        """Nothing to do: `amp.optim` always keeps fp32 state, and finds a master on its parameter."""

    def save_as(self, model: Any, dtype: DType) -> None:
        model.save_dtype = dtype

    def random_state(self) -> Any:
        return random.get_state()

    def set_random_state(self, state: Any) -> None:
        random.set_state(state)

    def grad_mode(self, enabled: bool) -> AbstractContextManager[Any]:
        return tape.grad_mode(enabled)


FRONTEND: Frontend = NumpyFrontend()
