"""What a tensor is, apart from its operators: an array, its place on the tape, and its gradient."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from amp import kernels
from amp.frontends.numpy import writes
from amp.frontends.numpy.backward import backward
from amp.frontends.numpy.tape import Node
from amp.support.dtypes import FLOAT32, FLOATS, Array, DType

if TYPE_CHECKING:
    from amp.frontends.numpy.tensor import Tensor


def as_array(value: Any) -> Array:
    """An array that kernels can read. Python floats, alone or in lists, become fp32."""
    if type(value) is np.ndarray and value.dtype in FLOATS and value.flags.aligned:
        return value
    if isinstance(value, Storage):
        return value._array
    if type(value).__module__.partition(".")[0] == "torch":
        raise TypeError("this op of amp got a PyTorch tensor; call PyTorch's own, which auto_cast covers too")
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" and array.dtype not in FLOATS:
        raise TypeError(
            f"expected an array of real numbers, not {type(value).__name__} of dtype {array.dtype}"
        )
    if array.dtype.kind == "f" and not hasattr(value, "dtype"):
        return array.astype(FLOAT32)
    return np.require(array, array.dtype.newbyteorder("="), "A")


def is_writable(array: Array) -> bool:
    """Whether a kernel, which checks nothing, may store to each element."""
    flags = array.flags
    if flags.c_contiguous or not flags.writeable:
        return flags.writeable
    return all(step or length == 1 for length, step in zip(array.shape, array.strides, strict=True))


class Storage:
    __slots__ = ("__weakref__", "_aliases", "_array", "_grad", "_hooks", "_node", "_requires_grad")
    _result_type: type[Tensor]

    def __init__(self, data: Any, requires_grad: bool = False) -> None:
        self._array = as_array(data)
        self._node: Node | None = None
        self._grad: Tensor | None = None
        self._hooks: tuple[Callable[[Any], None], ...] = ()
        self._aliases: list[weakref.ref[Storage]] | None = None
        self._requires_grad = False
        self.requires_grad = requires_grad

    def _wrap(self, array: Array, node: Node | None = None) -> Tensor:
        tensor = object.__new__(self._result_type)
        tensor._array, tensor._node, tensor._requires_grad = array, node, node is not None
        tensor._grad = tensor._aliases = None
        tensor._hooks = ()
        return tensor

    def _share_with(self, view: Storage) -> None:
        if np.may_share_memory(self._array, view._array):
            aliases = self._aliases = view._aliases = self._aliases or [weakref.ref(self)]
            if len(aliases) % 64 == 0:
                aliases[:] = [alias for alias in aliases if alias() is not None]
            aliases.append(weakref.ref(view))

    @property
    def dtype(self) -> DType:
        return self._array.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._array.shape)

    @property
    def ndim(self) -> int:
        return self._array.ndim

    @property
    def size(self) -> int:
        return self._array.size

    @property
    def is_leaf(self) -> bool:
        return self._node is None

    @property
    def requires_grad(self) -> bool:
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if value and self.dtype not in FLOATS:
            raise TypeError(f"only floats have gradients, not {self.dtype}; use .astype(np.float32)")
        if self._node is not None and not value:
            raise RuntimeError("only a leaf can stop requiring a gradient; use detach()")
        self._requires_grad = bool(value)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    @property
    def grad(self) -> Tensor | None:
        return self._grad

    @grad.setter
    def grad(self, value: Any) -> None:
        if value is None:
            self._grad = None
            return
        array = as_array(value)
        if self.dtype not in FLOATS:
            raise TypeError(f"only floats have gradients, not {self.dtype}; use .astype(np.float32)")
        if array.shape != self.shape or array.dtype not in FLOATS:
            raise ValueError(
                f"a gradient must be floats of shape {self.shape}, not {array.dtype} of {array.shape}"
            )
        if not is_writable(array):  # accumulating, unscaling and clipping all work in place
            self._grad = self._wrap(kernels.copy(array))
        else:
            self._grad = value if isinstance(value, self._result_type) else self._wrap(array)

    def clear_grad(self, set_to_none: bool = True) -> None:
        if set_to_none:
            self._grad = None
        elif self._grad is not None:
            self._grad._array[...] = 0
            writes.record(self._grad._array)

    def numpy(self) -> Array:
        """The values, shared and off the tape. Backward cannot notice writes made through it."""
        return self._array

    def item(self) -> Any:
        if self.size != 1:
            raise ValueError(f"item() needs one element, and this tensor has shape {self.shape}; use numpy()")
        return self._array.item()

    def tolist(self) -> Any:
        return self._array.tolist()

    def numel(self) -> int:
        return self._array.size

    def detach(self) -> Tensor:
        """The same memory, off the tape."""
        return self._wrap(self._array)

    def retain_grad(self) -> None:
        """Have backward fill `.grad` although this tensor is no leaf."""
        if self._node is not None:
            self._node.retained = weakref.ref(self)

    def backward(self, gradient: Any = None, retain_graph: bool = False) -> None:
        """Add this tensor's gradient to `.grad` of every leaf that it depends on."""
        if not self._requires_grad:
            raise RuntimeError(
                "this tensor has no gradient: none of its inputs requires one, or it was "
                "computed under no_grad()"
            )
        if gradient is None and self.size != 1:
            raise RuntimeError(
                f"backward() needs a scalar, not shape {self.shape}; call .mean() or pass gradient="
            )
        seed = (
            np.ones(self.shape, self.dtype)
            if gradient is None
            else kernels.cast(as_array(gradient), self.dtype)
        )
        if seed.shape != self.shape:
            raise ValueError(f"the gradient has shape {seed.shape}, but the tensor has {self.shape}")
        backward(self._node or self, seed, retain_graph)

    def _gradient_dtype(self) -> DType:
        return self._array.dtype

    def _accumulate(self, gradient: Array, unshared: bool) -> None:
        if self._grad is not None:
            total = self._grad._array
            kernels.elementwise("add", total.dtype, total, gradient, out=total)
            writes.record(total)
        elif unshared and gradient.flags.carray and gradient.dtype == self._gradient_dtype():
            self._grad = self._wrap(gradient)
        else:
            self._grad = self._wrap(kernels.copy(gradient, self._gradient_dtype()))
        for hook in self._hooks:
            hook(self)

    def __getstate__(self) -> tuple[Any, dict[str, Any]]:
        if self._node is not None:
            raise RuntimeError("a tensor on the tape cannot be copied or pickled; detach() it first")
        kept = {"_array": self._array, "_grad": self._grad, "_requires_grad": self._requires_grad}
        return getattr(self, "__dict__", None), {**kept, "_node": None, "_hooks": (), "_aliases": None}
