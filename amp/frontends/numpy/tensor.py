"""`Tensor`: an array whose operators and methods go through the policy and the tape."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from amp.frontends.masters import rounds_to
from amp.frontends.numpy import in_place, interop, ops, products, tape
from amp.frontends.numpy.array import ndarray  # noqa: F401  (an op on plain arrays may return an `Array`)
from amp.frontends.numpy.ops.common import named
from amp.frontends.numpy.storage import Storage, as_array
from amp.frontends.weights import UPDATES
from amp.support.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType, NDArray, as_dtype


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Return the reflected form of a binary operator."""
    return lambda self, other: function(other, self)


def _converter(name: str, dtype: DType) -> Callable[[Any], Any]:
    """Return a method such as `half`, which casts to one dtype."""
    return named(lambda self: ops.cast(self, dtype), name, f"Return the values in {dtype.name}.")


class Tensor(Storage):
    """An array with a gradient. It wraps the array without copying it.

    Methods follow PyTorch, and take NumPy's `axis` and `keepdims` too."""

    __slots__ = ()

    def __repr__(self) -> str:
        values = np.array2string(self._array, separator=", ", prefix="tensor(")
        gradient = ", requires_grad=True" if self._requires_grad else ""
        return f"tensor({values}, dtype={self.dtype}{gradient})"

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if self.ndim == 0 else format(repr(self), specification)

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError(f"only a 0-d integer tensor is an index, not {self.dtype} of shape {self.shape}")
        return int(self.item())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        if self._requires_grad and tape.recording.get():
            raise TypeError(
                "converting this tensor to an array would silently drop its gradient; call .numpy()"
            )
        return np.array(self.numpy(), dtype, copy=copy)

    __array_ufunc__ = interop.call_ufunc
    __array_function__ = interop.call_function
    __hash__ = Storage.__hash__

    __add__ = ops.add
    __radd__ = _reflected(ops.add)
    __sub__ = ops.sub
    __rsub__ = _reflected(ops.sub)
    __mul__ = ops.mul
    __rmul__ = _reflected(ops.mul)
    __truediv__ = ops.div
    __rtruediv__ = ops.reflected_div
    __pow__ = ops.pow
    __rpow__ = _reflected(ops.pow)
    __matmul__ = ops.matmul
    __rmatmul__ = _reflected(ops.matmul)
    __neg__ = ops.neg
    __abs__ = ops.abs
    __getitem__ = ops.index
    __lt__ = ops.lt
    __le__ = ops.le
    __gt__ = ops.gt
    __ge__ = ops.ge
    __and__ = __rand__ = ops.logical_and
    __or__ = __ror__ = ops.logical_or
    __invert__ = ops.logical_not

    def __eq__(self, other: object) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else ops.eq(self, other)

    def __ne__(self, other: object) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else ops.ne(self, other)

    __iadd__ = add_ = in_place.in_place_method(ops.add)
    __isub__ = sub_ = in_place.in_place_method(ops.sub)
    __imul__ = mul_ = in_place.in_place_method(ops.mul)
    __itruediv__ = div_ = in_place.in_place_method(ops.div)
    __setitem__ = in_place.set_item
    copy_ = in_place.assign
    fill_ = in_place.assign
    zero_ = in_place.fill_with_zeros

    if TYPE_CHECKING:

        def detach(self) -> Tensor: ...

    @property
    def data(self) -> Tensor:
        """The same memory, off the tape. Assigning to it keeps the shape and the dtype."""
        return self.detach()

    @data.setter
    def data(self, values: Any) -> None:
        in_place.replace_data(self, values)

    @property
    def T(self) -> Any:
        """A view with all axes reversed."""
        return ops.transpose(self)

    @property
    def mT(self) -> Any:
        """A view with the last two axes swapped."""
        return ops.transpose(self, -1, -2)

    def ravel(self) -> Any:
        """Return the elements along one axis."""
        return ops.reshape(self, -1)

    def dim(self) -> int:
        """Return the number of axes."""
        return self.ndim

    def type_as(self, other: Any) -> Any:
        """Return the values in the dtype of `other`."""
        return ops.cast(self, other.dtype)

    add = ops.add
    sub = ops.sub
    mul = ops.mul
    div = ops.div
    pow = ops.pow
    matmul = ops.matmul
    neg = ops.neg
    abs = ops.abs
    square = ops.square
    sqrt = ops.sqrt
    rsqrt = ops.rsqrt
    reciprocal = ops.reciprocal
    exp = ops.exp
    expm1 = ops.expm1
    log = ops.log
    log1p = ops.log1p
    log2 = ops.log2
    log10 = ops.log10
    sin = ops.sin
    cos = ops.cos
    tan = ops.tan
    sinh = ops.sinh
    cosh = ops.cosh
    tanh = ops.tanh
    erf = ops.erf
    sigmoid = ops.sigmoid
    relu = ops.relu
    softmax = ops.softmax
    log_softmax = ops.log_softmax
    clip = ops.clip
    clamp = ops.clip
    masked_fill = ops.masked_fill
    gather = ops.gather
    scatter = ops.scatter
    sum = ops.sum
    mean = ops.mean
    var = ops.var
    std = ops.std
    prod = ops.prod
    cumsum = ops.cumsum
    max = ops.max
    min = ops.min
    amax = ops.max
    amin = ops.min
    argmax = ops.argmax
    argmin = ops.argmin
    norm = ops.norm
    logsumexp = ops.logsumexp
    all = ops.all
    any = ops.any
    reshape = ops.reshape
    view = ops.reshape
    flatten = ops.flatten
    squeeze = ops.squeeze
    unsqueeze = ops.unsqueeze
    transpose = ops.transpose
    swapaxes = ops.transpose
    permute = ops.permute
    expand = ops.expand
    split = ops.split
    chunk = ops.chunk
    unbind = ops.unbind
    clone = ops.clone
    contiguous = ops.contiguous
    lt = ops.lt
    le = ops.le
    gt = ops.gt
    ge = ops.ge
    eq = ops.eq
    ne = ops.ne
    dot = products.dot
    copy = ops.clone
    astype = to = ops.cast
    half = _converter("half", FLOAT16)
    bfloat16 = _converter("bfloat16", BFLOAT16)
    double = _converter("double", FLOAT64)
    long = _converter("long", np.dtype(np.int64))
    float = _converter("float", FLOAT32)


Storage._result_type = Tensor


class Parameter(Tensor):
    """A tensor that a module owns and an optimizer updates."""

    master_grad = False  # whether a weight that is stored in 16 bits gets an fp32 gradient

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        super().__init__(np.array(as_array(data), order="C"), requires_grad)

    def _gradient_dtype(self) -> DType:
        return FLOAT32 if self.master_grad else self.dtype

    def __setstate__(self, state: tuple[dict[str, Any] | None, dict[str, Any]]) -> None:
        for name, value in {"_viewed": None, **(state[0] or {}), **state[1]}.items():
            setattr(self, UPDATES if name == "updates" and value else name, value)
        if (master := vars(self).pop("master", None)) is not None:  # a pickle may hold it beside the rounding
            self._array = master if rounds_to(master, self._array) else self._array.astype(FLOAT32)
            setattr(self, UPDATES, "master")


def tensor(array: Any, requires_grad: bool = False, *, dtype: object = None) -> Tensor:
    """Return a tensor with a copy of the values. Arrays keep their dtype, and Python floats become fp32."""
    if isinstance(requires_grad, type | np.dtype | str):
        raise TypeError(f"the second argument is requires_grad, not {requires_grad!r}; pass dtype= by name")
    if dtype is None:
        return Tensor(np.array(as_array(array)), requires_grad)
    return Tensor(
        np.array(array.numpy() if isinstance(array, Tensor) else array, as_dtype(dtype)), requires_grad
    )
