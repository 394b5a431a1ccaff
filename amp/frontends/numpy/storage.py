"""The base class of `Tensor`: an array, its place on the tape and its gradient, with no operators."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.lib.array_utils import byte_bounds

from amp import kernels
from amp.frontends.numpy import writes
from amp.frontends.numpy.backward import backward
from amp.frontends.numpy.tape import Node
from amp.frontends.values import Place
from amp.kernels.memory import owner
from amp.policy import active
from amp.support.dtypes import FLOAT32, FLOATS, DType, NDArray

_FRAMEWORKS = {"torch": "PyTorch", "paddle": "Paddle"}


def as_array(value: Any) -> NDArray:
    """Return the value as an array that kernels can read. Python floats, alone or in lists, become fp32."""
    if type(value) is np.ndarray and value.dtype in FLOATS and value.flags.aligned:
        return value
    if isinstance(value, Storage):
        return value.numpy()
    if isinstance(value, np.ndarray):
        plain = value.view(np.ndarray)
        if plain.dtype in FLOATS and plain.flags.aligned:
            return plain
    if framework := _FRAMEWORKS.get(type(value).__module__.partition(".")[0]):
        raise TypeError(
            f"this op of amp got a {framework} tensor; call {framework}'s own, which auto_cast covers too"
        )
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" and array.dtype not in FLOATS:
        raise TypeError(
            f"expected an array of real numbers, not {type(value).__name__} of dtype {array.dtype}"
        )
    if array.dtype.kind == "f" and not hasattr(value, "dtype"):
        return array.astype(FLOAT32)
    return np.require(array, array.dtype.newbyteorder("="), "A")


def map_arrays(function: Callable[[Any], Any], value: Any, kinds: Any = (np.ndarray, np.generic)) -> Any:
    """Apply `function` to each instance of `kinds` in the arguments or results of a NumPy function.

    Unlike `nests.map_leaves` it enters only lists and tuples, as NumPy does, and it is fast enough to run on
    every call."""
    if isinstance(value, kinds):
        return function(value)
    if not isinstance(value, (list, tuple)):
        return value
    items = [map_arrays(function, item, kinds) for item in value]
    if hasattr(value, "_fields"):
        return type(value)(*items)
    return tuple(items) if isinstance(value, tuple) else items


def is_writable(array: NDArray) -> bool:
    """Return whether a kernel, which checks nothing, may store to each element."""
    flags = array.flags
    if flags.c_contiguous or not flags.writeable:
        return flags.writeable
    return all(step or length == 1 for length, step in zip(array.shape, array.strides, strict=True))


class Storage:
    """A tensor without its operators, so that the ops can be defined in terms of it."""

    __slots__ = ("__weakref__", "_aliases", "_array", "_grad", "_hooks", "_node", "_requires_grad", "_viewed")
    _result_type: type[Any]  # `Tensor`, which sets this when it is defined

    def __init__(self, data: Any, requires_grad: bool = False) -> None:
        self._array = as_array(data)
        self._node: Node | None = None
        self._grad: Any = None
        self._hooks: tuple[Callable[[Any], None], ...] = ()
        self._aliases: list[weakref.ref[Storage]] | None = None
        self._viewed: Storage | None = None  # the tensor that this is a view of, if that is a leaf
        self._requires_grad = False
        self.requires_grad = requires_grad

    def _wrap(self, array: NDArray, node: Node | None = None) -> Any:
        """Return a new `Tensor` around an array, with no checks."""
        tensor = object.__new__(self._result_type)
        tensor._array = array
        tensor._node = node
        tensor._requires_grad = node is not None
        tensor._grad = tensor._aliases = tensor._viewed = None
        tensor._hooks = ()
        return tensor

    def _share_with(self, view: Storage, is_cast: bool) -> None:
        """Record that `view` shares this tensor's memory, if it does."""
        if np.may_share_memory(self._array, view._array):
            if not is_cast:  # a cast asks for the stored values, so it is no view of a master
                view._viewed = self if self._viewed is None and self._node is None else self._viewed
            aliases = self._aliases = view._aliases = self._aliases or [weakref.ref(self)]
            if len(aliases) % 64 == 0:
                aliases[:] = [alias for alias in aliases if alias() is not None]
            aliases.append(weakref.ref(view))

    @property
    def dtype(self) -> DType:
        """The NumPy dtype of the values."""
        return self._array.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return tuple(self._array.shape)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._array.ndim

    @property
    def size(self) -> int:
        """The number of elements, as in NumPy. PyTorch's `size()` is `shape`."""
        return self._array.size

    @property
    def is_leaf(self) -> bool:
        """Whether no op on the tape made it."""
        return self._node is None

    @property
    def requires_grad(self) -> bool:
        """Whether ops on it are recorded for `backward`."""
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if value and self.dtype not in FLOATS:
            raise TypeError(f"only floats have gradients, not {self.dtype}; use .astype(np.float32)")
        if self._node is not None and not value:
            raise RuntimeError("only a leaf can stop requiring a gradient; use detach()")
        self._requires_grad = bool(value)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad`, and return the tensor."""
        self.requires_grad = requires_grad
        return self

    @property
    def grad(self) -> Any:
        """The sum of the gradients that `backward` has given it, or None."""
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
        """Drop the gradient, or with `set_to_none=False` zero it in place."""
        if set_to_none:
            self._grad = None
        elif self._grad is not None:
            self._grad._array[...] = 0
            writes.record(self._grad._array)

    def numpy(self) -> NDArray:
        """Return the values, shared and off the tape. Backward cannot notice writes made through it."""
        # Every method that hands values to the program goes through here, so that ONNX export can refuse it.
        return self._array

    def _copy_as_index(self) -> NDArray:
        """Return a private copy of the values, for use in an index key."""
        return np.array(self._array)

    def item(self) -> Any:
        """Return the only element, as a Python number."""
        if self.size != 1:
            raise ValueError(f"item() needs one element, and this tensor has shape {self.shape}; use numpy()")
        return self.numpy().item()

    def tolist(self) -> Any:
        """Return the values as nested lists of Python numbers."""
        return self.numpy().tolist()

    def numel(self) -> int:
        """Return the number of elements."""
        return self._array.size

    def detach(self) -> Any:
        """Return a tensor with the same memory, off the tape."""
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
        given = np.ones(self.shape, self.dtype) if gradient is None else as_array(gradient)
        seed = kernels.cast(given, self.dtype)
        if seed.shape != self.shape:
            raise ValueError(f"the gradient has shape {seed.shape}, but the tensor has {self.shape}")
        if (region := active.current.get()) is not None:
            region.saw_op = True
        backward(self._node or self, seed, retain_graph)

    def _gradient_dtype(self) -> DType:
        return self._array.dtype

    def _accumulate(self, gradient: NDArray, unshared: bool) -> None:
        """Add to `.grad`, and run the hooks. An `unshared` gradient may be kept without a copy."""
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
        kept = {"_array": self.numpy(), "_grad": self._grad, "_requires_grad": self._requires_grad}
        unset = dict.fromkeys(("_node", "_aliases", "_viewed"))
        return getattr(self, "__dict__", None), {**kept, **unset, "_hooks": ()}


def locate(value: Any) -> Place | None:
    """Return where a tensor or an array lies in memory, or None for any other value."""
    array = value._array if isinstance(value, Storage) else value
    if not isinstance(array, np.ndarray):
        return None
    return Place(owner(array), *byte_bounds(array.view(np.ndarray)), (array.shape, array.strides))
