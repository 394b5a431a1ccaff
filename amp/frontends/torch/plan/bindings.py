"""Which of amp's primitives each PyTorch function is.

A binder takes the function's own arguments, and returns the primitive with its settings. It returns None
for a call that the primitive does not cover, which PyTorch's kernel then runs or refuses in its own words.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp.frontends.torch.plan.invocation import Invocation, Slot
from amp.primitives.attention import Attention
from amp.primitives.images import ConvolutionPrimitive, MaxPool, same_padding, sliding_spans
from amp.primitives.losses import CrossEntropy
from amp.primitives.norms import BatchNormPrimitive, GroupNormPrimitive, RowNorm
from amp.primitives.pointwise import DropoutPrimitive, Elementwise
from amp.primitives.products import LinearPrimitive, MatMul

Binder = Callable[..., Any]


class PrimitiveBinding(NamedTuple):
    """A function's binder, and which of its arguments the primitive reads."""

    primitive: Binder
    # The parameters that are the primitive's operands, in its order. The first `cast` take the plan's dtype.
    operands: tuple[str, ...]
    cast: int
    in_float32: bool  # whether it also beats PyTorch's kernel where nothing is in 16 bits


BINDINGS: dict[str, PrimitiveBinding] = {}


def _binds(
    spelling: str, operands: str, cast: int = 1, *, in_float32: bool = False
) -> Callable[[Binder], Binder]:
    """Return a decorator that registers a binder for the functions of this name."""

    def register(primitive: Binder) -> Binder:
        BINDINGS[spelling] = PrimitiveBinding(primitive, tuple(operands.split()), cast, in_float32)
        return primitive

    return register


def operand_slots(call: Invocation) -> tuple[Slot | None, ...]:
    """Return the slot of each operand of the call's primitive, or nothing if no primitive takes the call."""
    binding = BINDINGS.get(call.op.spelling)
    function = call.function
    # Other functions of these names order their arguments differently.
    if binding is None or function not in _FUNCTIONS:
        return ()
    if any(operand.dtype is torch.float64 for operand in call.operands):
        return ()
    signature = inspect.signature(binding.primitive)
    try:
        given = signature.bind(*call.args, **call.kwargs).arguments
    except TypeError:
        return ()
    if any(
        isinstance(value, Tensor) != (name in binding.operands)
        for name, value in given.items()
        if value is not None
    ):
        return ()
    keys = {
        name: name if name in call.kwargs else position for position, name in enumerate(signature.parameters)
    }
    return tuple(None if given.get(name) is None else (keys[name], None) for name in binding.operands)


def _sizes(value: Any, count: int, least: int) -> tuple[int, ...] | None:
    """Return a size for each of `count` axes, or None unless all are integers of at least `least`."""
    if type(value) is tuple and len(value) == count == 2:  # as modules pass them
        return value if type(value[0]) is type(value[1]) is int and min(value) >= least else None
    each = tuple(value) if isinstance(value, list | tuple) else (value,)
    if len(each) not in (1, count) or not all(type(size) is int and size >= least for size in each):
        return None
    return each * (count // len(each))


def _suggests_channels_last(x: Tensor) -> bool:
    """Return True if PyTorch would take the strides for channels-last.

    They then rise from channels to columns, rows and images, and differ."""
    if x.ndim != 4:
        return False
    shape = x.shape
    strides = x.stride()
    least = 1
    for axis in (1, 3, 2, 0):
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True


def _is_expanded(x: Tensor) -> bool:
    """Return True if an axis has stride 0. PyTorch has rules of its own for the layout of such results."""
    return any(stride == 0 for stride in x.stride())


def _is_one_row(bias: Tensor | None, length: int) -> bool:
    """Return True if the bias is absent, or a vector of this length."""
    return bias is None or (bias.ndim == 1 and bias.shape[0] == length)


@_binds("linear", "input weight bias", 3)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> LinearPrimitive | None:
    return LinearPrimitive() if weight.ndim == 2 and _is_one_row(bias, weight.shape[0]) else None


@_binds("matmul", "input other", 2)
def _matmul(input: Tensor, other: Tensor) -> MatMul:
    return MatMul()


@_binds("mm", "input mat2", 2)
def _mm(input: Tensor, mat2: Tensor) -> MatMul | None:
    return MatMul() if input.ndim == mat2.ndim == 2 else None


@_binds("bmm", "input mat2", 2)
def _bmm(input: Tensor, mat2: Tensor) -> MatMul | None:
    return MatMul() if input.ndim == mat2.ndim == 3 and input.shape[0] == mat2.shape[0] else None


@_binds("addmm", "mat1 mat2 input", 3)
def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> MatMul | None:
    covered = mat1.ndim == mat2.ndim == 2 and beta == alpha == 1 and _is_one_row(input, mat2.shape[1])
    return MatMul() if covered else None


def _convolution(rank: int) -> Binder:
    """Return the binder for a convolution over `rank` axes."""

    def bind(
        input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Any = 1, padding: Any = 0,
        dilation: Any = 1, groups: int = 1,
    ) -> ConvolutionPrimitive | None:  # fmt: skip
        steps, gaps = _sizes(stride, rank, 1), _sizes(dilation, rank, 1)
        before = after = _sizes(0 if padding == "valid" else padding, rank, 0)
        if not (
            steps and gaps and type(groups) is int and groups > 0 and input.ndim == weight.ndim == rank + 2
        ):
            return None
        if padding == "same" and max(steps) == 1:
            before, after = same_padding(weight.shape[2:], gaps)
        channels_last = _suggests_channels_last(input) or _suggests_channels_last(weight)
        if not (before and after):
            return None
        return ConvolutionPrimitive(steps, before, after, gaps, groups, False, channels_last)

    return bind


def _transposed_convolution(rank: int) -> Binder:
    """Return the binder for a transposed convolution over `rank` axes."""
    plain = _convolution(rank)

    def bind(
        input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Any = 1, padding: Any = 0,
        output_padding: Any = 0, groups: int = 1, dilation: Any = 1,
    ) -> ConvolutionPrimitive | None:  # fmt: skip
        twin: ConvolutionPrimitive | None = plain(input, weight, bias, stride, padding, dilation, groups)
        added = _sizes(output_padding, rank, 0)
        if twin is None or added is None or isinstance(padding, str):
            return None
        if any(size >= max(limits) for size, *limits in zip(added, twin.stride, twin.dilation, strict=True)):
            return None
        cropped = tuple(before - size for before, size in zip(twin.padding, added, strict=True))
        return twin._replace(padding_after=cropped, transposed=True)

    return bind


for _rank in (1, 2):
    _binds(f"conv{_rank}d", "input weight bias", 3)(_convolution(_rank))
    _binds(f"conv_transpose{_rank}d", "input weight bias", 3)(_transposed_convolution(_rank))


def allows_fused_attention() -> bool:
    """Return True if PyTorch may use its fused attention. CUDA's switch holds for the CPU too."""
    return bool(torch.backends.cuda.flash_sdp_enabled())  # type: ignore[no-untyped-call]


@_binds("scaled_dot_product_attention", "query key value attn_mask", 3)
def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, *, scale: float | None = None, enable_gqa: bool = False,
) -> Attention | None:  # fmt: skip
    if not 0 <= dropout_p < 1:
        return None
    end = -3 if enable_gqa else -2
    is_one_batch = query.shape[:end] == key.shape[:end] == value.shape[:end]
    if dropout_p and not is_one_batch:  # PyTorch draws no mask for an axis that only the values have
        return None
    # PyTorch's fused kernel lays its result out like the queries, and its plain formula in order.
    is_fused = not dropout_p and query.ndim == 4 and is_one_batch and query.shape[-1] == value.shape[-1]
    is_fused = is_fused and all(each.stride(-1) == 1 for each in (query, key, value))
    if attn_mask is not None:
        is_usable = attn_mask.is_floating_point() or attn_mask.dtype is torch.bool
        if is_causal or attn_mask.ndim < 2 or not is_usable:
            return None
        is_fused = is_fused and attn_mask.ndim != 3 and not attn_mask.requires_grad
    is_fused = is_fused and allows_fused_attention()
    if is_fused and _is_expanded(query):
        return None
    order = _axes_by_stride(query) if is_fused else (0, 1, 2, 3)
    return Attention(bool(is_causal), scale, dropout_p, grouped=bool(enable_gqa), order=order)


def _axes_by_stride(query: Tensor) -> tuple[int, ...]:
    """Return the axes from the longest stride down. It swaps pairs, as a compiler cannot sort symbols."""
    strides = query.stride()
    order = [0, 1, 2]
    for left in (0, 1, 0):
        if strides[order[left]] < strides[order[left + 1]]:
            order[left : left + 2] = order[left + 1], order[left]
    return (*order, 3)


@_binds("layer_norm", "input weight bias")
def _layer_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, bias: Tensor | None = None,
    eps: float = 1e-5,
) -> RowNorm | None:  # fmt: skip
    return RowNorm(tuple(normalized_shape), eps, True) if isinstance(normalized_shape, Sequence) else None


@_binds("rms_norm", "input weight")
def _rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> RowNorm | None:
    covered = isinstance(normalized_shape, Sequence) and input.is_contiguous()  # PyTorch keeps other layouts
    return RowNorm(tuple(normalized_shape), eps, False) if covered else None


def _keeps_its_layout(x: Tensor) -> bool:
    """Return True if amp's batch and group norm lay their result out as PyTorch's would."""
    return x.is_contiguous() or (x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last))


@_binds("batch_norm", "input weight bias running_mean running_var")
def _batch_norm(
    input: Tensor, running_mean: Tensor | None, running_var: Tensor | None, weight: Tensor | None = None,
    bias: Tensor | None = None, training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
) -> BatchNormPrimitive | None:  # fmt: skip
    learns = any(each is not None and each.requires_grad for each in (running_mean, running_var))
    covered = _keeps_its_layout(input) and not learns and momentum is not None and eps > 0
    return BatchNormPrimitive(bool(training), momentum, eps) if covered else None


@_binds("group_norm", "input weight bias")
def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> GroupNormPrimitive | None:
    covered = _keeps_its_layout(input) and input.numel() > num_groups
    return GroupNormPrimitive(num_groups, eps) if covered else None


@_binds("max_pool2d", "input")
def _max_pool2d(
    input: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1,
    ceil_mode: bool = False, return_indices: bool = False,
) -> MaxPool | None:  # fmt: skip
    window = _sizes(kernel_size, 2, 1)
    steps = _sizes(kernel_size if stride in (None, (), []) else stride, 2, 1)
    margins, gaps = _sizes(padding, 2, 0), _sizes(dilation, 2, 1)
    if return_indices or input.ndim != 4 or not (window and steps and margins and gaps):
        return None
    return MaxPool(
        sliding_spans(input.shape, window, steps, margins, gaps, ceil_mode), _suggests_channels_last(input)
    )


@_binds("gelu", "input")
def _gelu(input: Tensor, *, approximate: str = "none") -> Elementwise | None:
    rule = {"none": "gelu", "tanh": "gelu_tanh"}.get(approximate)
    return None if rule is None or _is_expanded(input) else Elementwise(rule)


@_binds("silu", "input")
def _silu(input: Tensor, inplace: bool = False) -> Elementwise | None:
    return None if inplace or _is_expanded(input) else Elementwise("silu")


@_binds("dropout", "input", in_float32=True)
def _dropout(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> DropoutPrimitive | None:
    return DropoutPrimitive(p) if training and 0 < p < 1 and not (inplace or _is_expanded(input)) else None


@_binds("cross_entropy", "input target weight", in_float32=True)
def _cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, size_average: None = None,
    ignore_index: int = -100, reduce: None = None, reduction: str = "mean", label_smoothing: float = 0.0,
) -> CrossEntropy | None:  # fmt: skip
    if size_average is not None or reduce is not None or reduction not in ("mean", "sum", "none"):
        return None
    has_labels = input.ndim == 2 and target.dtype is torch.int64 and not label_smoothing
    learns = weight is not None and weight.requires_grad
    return CrossEntropy(ignore_index, reduction) if has_labels and not learns else None


_FUNCTIONS = {
    *(getattr(torch.nn.functional, spelling, None) for spelling in BINDINGS),
    *(getattr(home, spelling) for home in (torch, Tensor) for spelling in ("matmul", "mm", "bmm", "addmm")),
    *(Tensor.__matmul__, torch.linalg.matmul),
}
