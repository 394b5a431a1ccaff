"""Every kernel that the front end calls. `amp.kernels` imports this on first use."""

from amp.kernels.attend import attention
from amp.kernels.bands import Geometry
from amp.kernels.channels import channel_affine, channel_sums
from amp.kernels.convolution import convolve, convolve_transposed, weight_gradient
from amp.kernels.gemm import matmul
from amp.kernels.lists import Update, all_finite, apply_updates, scale_in_place
from amp.kernels.lookup import sum_by_index
from amp.kernels.pointwise import (
    broadcast_shape,
    cast,
    contiguous,
    copy,
    copy_into,
    elementwise,
    keep_mask,
    reshape,
)
from amp.kernels.probabilities import cross_entropy_backward, softmax, softmax_backward, softmax_statistics
from amp.kernels.reductions import bias_gradient, peak, reduce, reduce_all, sum_to
from amp.kernels.row_norms import layer_norm, layer_norm_backward
from amp.kernels.windows import max_pool, max_pool_backward, resample

__all__ = [
    "Geometry",
    "Update",
    "all_finite",
    "apply_updates",
    "attention",
    "bias_gradient",
    "broadcast_shape",
    "cast",
    "channel_affine",
    "channel_sums",
    "contiguous",
    "convolve",
    "convolve_transposed",
    "copy",
    "copy_into",
    "cross_entropy_backward",
    "elementwise",
    "keep_mask",
    "layer_norm",
    "layer_norm_backward",
    "matmul",
    "max_pool",
    "max_pool_backward",
    "peak",
    "reduce",
    "reduce_all",
    "resample",
    "reshape",
    "scale_in_place",
    "softmax",
    "softmax_backward",
    "softmax_statistics",
    "sum_by_index",
    "sum_to",
    "weight_gradient",
]
