"""The `Frontend` protocol for `amp.Tensor` and plain arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from amp import kernels
from amp.frontends.events import no_interception
from amp.frontends.numpy import random, tape, writes
from amp.frontends.numpy.array import gradients as by_hand
from amp.frontends.numpy.call import Call
from amp.frontends.numpy.marked import Marked, mark, unmarked
from amp.frontends.numpy.storage import Storage, as_array, is_writable, locate
from amp.frontends.numpy.tensor import Parameter, Tensor
from amp.frontends.protocol import Backup, Frontend, Kind, Undo
from amp.frontends.weights import UPDATES, WeightSettings
from amp.kernels.memory import owner
from amp.policy.status import FoundInf
from amp.support.blocks import Undos
from amp.support.dtypes import BFLOAT16, FLOAT8S, FLOAT16, FLOAT32, FLOATS, LOW, DType, NDArray, widest


class Member:
    """The base of this front end's modules and optimizers, by which it knows them."""

    _kind: Kind
    container_class: Callable[[], Any]  # `amp.nn.Module`, which lies above this package


_TENSORS = (Storage, np.ndarray, np.generic)


def is_stochastic(parameter: Any) -> bool:
    """Return whether `decorate` has asked for its updates to be rounded at random."""
    return getattr(parameter, UPDATES, None) == "stochastic" and bool(parameter.dtype == BFLOAT16)


def _arrays_of(tensors: Sequence[Any]) -> list[Any]:
    """Return the array behind each tensor. An `Array` stays as it is, with its marks."""
    return [each.numpy() if isinstance(each, Storage) else each for each in tensors]


def _writable(tensors: Sequence[Any]) -> list[NDArray]:
    """Return each buffer once, or raise if one cannot be scaled in place."""
    arrays = [tensor._array if isinstance(tensor, Storage) else unmarked(tensor) for tensor in tensors]
    for array in arrays:
        if isinstance(array, np.generic):
            raise TypeError(
                "a scalar cannot be unscaled in place, only float arrays; sum with keepdims=True, "
                "or wrap it in np.array()"
            )
        if not isinstance(array, np.ndarray) or array.dtype not in FLOATS or not array.flags.aligned:
            raise TypeError(f"only aligned float arrays can be unscaled in place, not {array!r:.60}")
        if not is_writable(array):
            raise ValueError("a read-only or broadcast array cannot be unscaled in place; pass a copy")
    if len(arrays) == 1 or len({id(owner(array)) for array in arrays}) == len(arrays):
        return arrays
    by_owner: dict[int, list[NDArray]] = {}
    for array in arrays:
        by_owner.setdefault(id(owner(array)), []).append(array)
    return [
        array for views in by_owner.values() for array in (views if len(views) == 1 else _distinct(views))
    ]


def _distinct(views: list[NDArray]) -> list[NDArray]:
    """Return the views of one buffer without repeats, or raise if two overlap in part."""
    unique = {(np.lib.array_utils.byte_bounds(view), view.shape, view.strides): view for view in views}
    reaching: list[tuple[int, NDArray]] = []
    for key in sorted(unique):
        (start, end), view = key[0], unique[key]
        reaching = [(until, other) for until, other in reaching if until > start]
        if any(np.shares_memory(view, other) for _, other in reaching):
            raise ValueError("two arrays overlap, so some values would be unscaled twice; pass copies")
        reaching.append((end, view))
    return list(unique.values())


def _convert(parameter: Parameter, dtype: DType) -> None:
    parameter._array = kernels.cast(parameter._array, dtype)
    if parameter.grad is not None:
        parameter.grad = kernels.cast(parameter.grad.numpy(), parameter._gradient_dtype())


class _Backup(NamedTuple):
    tensor: Any
    memory: NDArray
    saved: NDArray

    def has_changed(self) -> bool:
        was_rebound = getattr(self.tensor, "_array", self.memory) is not self.memory
        return was_rebound or self.memory.tobytes() != self.saved.tobytes()

    def write_back(self) -> None:
        np.copyto(self.memory, self.saved)
        if isinstance(self.tensor, Storage):
            self.tensor._array = self.memory


class NumpyFrontend(Frontend):
    """The NumPy front end. It has nothing to attach, since every op goes through the dispatcher already.

    Nor has it optimizers to check or prepare: those of `amp.optim` serve any weight and load any state, and
    `DataParallel` checks before each pass."""

    name = "numpy"
    locate = staticmethod(locate)
    random_state = staticmethod(random.get_state)
    set_random_state = staticmethod(random.set_state)
    is_grad_enabled = staticmethod(tape.recording.get)
    grad_mode = staticmethod(tape.grad_mode)

    def kind_of(self, kind: type) -> Kind | None:
        if issubclass(kind, _TENSORS):
            return Kind.TENSOR
        return kind._kind if issubclass(kind, Member) else None

    def dtype(self, tensor: Any) -> DType:
        dtype: DType = tensor.dtype
        return dtype

    def to_numpy(self, tensor: Any) -> NDArray:
        return tensor if type(tensor) is np.ndarray and tensor.dtype in FLOAT8S else as_array(tensor)

    def from_numpy(self, array: NDArray, like: Any = None) -> Tensor:
        return Tensor(array)

    @no_interception
    def cast(self, tensor: Any, dtype: DType) -> Any:
        return (tensor.detach() if isinstance(tensor, Storage) else tensor).astype(dtype)

    def backup(self, tensor: Any, *, is_large: bool = False) -> Backup | None:
        array = tensor._array if isinstance(tensor, Storage) else np.asarray(tensor)
        can_change = is_writable(array) and not array.dtype.hasobject
        return _Backup(tensor, array, array.copy("K")) if can_change else None

    def isolate(self, tensor: Any) -> Undo:
        if not isinstance(tensor, Storage):
            return lambda: None
        undos = Undos([writes.set_aside(tensor._array), self.substitute(tensor, tensor._array)])
        return undos.run

    def own_buffers(self, module: Any) -> list[Any]:
        return [buffer for name in module._buffers if (buffer := getattr(module, name, None)) is not None]

    def isolate_module(self, module: Any) -> AbstractContextManager[Any]:
        return module.no_sync() if hasattr(type(module), "no_sync") else nullcontext()

    def unwrap(self, module: Any) -> Any:
        return module.unwrapped()

    def container(self, members: Mapping[str, Any]) -> Any:
        container = Member.container_class()
        vars(container).update(members)
        return container

    def named_parameters(self, model: Any) -> list[tuple[str, Any]]:
        return [(name, each) for name, each, _ in model._tensors() if isinstance(each, Parameter)]

    def own_parameters(self, module: Any) -> Iterable[Parameter]:
        return [each for each in vars(module).values() if isinstance(each, Parameter)]

    def scale(self, loss: Any, factor: float, on_backward: Callable[[], FoundInf]) -> Any:
        values = as_array(loss)
        own = values.dtype
        wide = widest({values.dtype, FLOAT32})
        scaled = kernels.elementwise("mul", wide, values, factor)
        if not isinstance(loss, Storage):
            return mark(scaled, None, loss.keeps_float64) if isinstance(loss, Marked) else scaled
        if not (loss.requires_grad and tape.recording.get()):
            return loss._wrap(scaled)
        call = Call.internal("loss scaling", wide, [True])
        if loss._node is not None:  # a saturating device flags a seed that is too large for a 16-bit loss
            call.reporter, call.saturates = loss._node.call.reporter, loss._node.call.saturates
        node = tape.Node(
            call, lambda g: (kernels.elementwise("mul", own, g, factor),), [loss._node or loss], wide
        )
        node.found_inf = on_backward
        return loss._wrap(scaled, node)

    def all_finite(self, tensors: Sequence[Any]) -> bool:
        arrays = [each if getattr(each, "dtype", FLOAT32).kind == "c" else as_array(each) for each in tensors]
        return kernels.all_finite(arrays)

    def unscale(self, tensors: Sequence[Any], inverse: float) -> bool:
        buffers = _writable(tensors)
        given = _arrays_of(tensors)
        by_hand.warn_of_clipping(given)
        return by_hand.unscale(given, buffers, inverse)

    def stuck_in_float16(self, tensors: Sequence[Any]) -> Iterable[NDArray]:
        _writable(tensors)
        narrow = (each for each in _arrays_of(tensors) if each.dtype == FLOAT16)
        return [unmarked(each) for each in narrow if not by_hand.can_widen(each)]

    def widen_gradients(self, optimizer: Any, parameters: Sequence[Any]) -> None:
        widened: dict[int, tuple[Tensor, Tensor]] = {}
        for parameter in parameters:
            gradient = parameter.grad
            if gradient.dtype in LOW and not is_stochastic(parameter):
                if id(gradient) not in widened:
                    widened[id(gradient)] = gradient, Tensor(kernels.copy(gradient.numpy(), FLOAT32))
                parameter.grad = widened[id(gradient)][1]
            is_plain = isinstance(parameter, Parameter) and not hasattr(parameter, UPDATES)
            if is_plain and parameter.dtype == FLOAT16:
                parameter._array = kernels.cast(parameter._array, FLOAT32)
                setattr(parameter, UPDATES, "master")

    def gradient_buffer(self, gradient: Any) -> Any:
        """Two tensors may wrap one array."""
        return gradient if isinstance(gradient, np.ndarray) else self.to_numpy(gradient)

    def leaves_of(self, loss: Any) -> Iterable[Any]:
        found: dict[int, Any] = {}
        pending = [loss._node]
        while pending:
            if (each := pending.pop()) is not None and id(each) not in found:
                found[id(each)] = each
                pending.extend(getattr(each, "parents", ()))
        return [each for each in found.values() if isinstance(each, Storage)]

    def on_gradient(self, parameter: Any, callback: Callable[[Any], None]) -> Undo:
        parameter._hooks = (*parameter._hooks, callback)

        def remove() -> None:
            parameter._hooks = tuple(hook for hook in parameter._hooks if hook is not callback)

        return remove

    def is_norm_layer(self, module: Any) -> bool:
        return bool(module.is_norm_layer)

    def decorate(
        self, models: Sequence[Any], optimizers: Sequence[Any], lowered: list[Any], settings: WeightSettings
    ) -> None:
        for parameter in lowered:
            setattr(parameter, UPDATES, settings.updates)
            parameter.master_grad = settings.master_grad
            _convert(parameter, settings.stored_dtype(parameter.dtype, parameter.requires_grad))
        for model in models:
            model.save_dtype = settings.save_dtype or model.save_dtype
            for module in model.modules():
                module.weight_dtype = settings.dtype

    def substitute(self, tensor: Any, values: Any) -> Undo:
        saved = tensor._array, tensor._grad, tensor._node, tensor._requires_grad, tensor._hooks

        def undo() -> None:
            tensor._array, tensor._grad, tensor._node, tensor._requires_grad, tensor._hooks = saved

        tensor._array, tensor._grad, tensor._node, tensor._hooks = as_array(values), None, None, ()
        return undo


FRONTEND: Frontend = NumpyFrontend()
