"""Every kernel that the primitives and front ends call. `amp.kernels` imports this on first use."""

from amp.kernels.images.bands import Geometry
from amp.kernels.images.convolution import convolve, convolve_transposed, weight_gradient
from amp.kernels.images.layouts import laid_out as laid_out
from amp.kernels.images.windows import max_pool, max_pool_backward, resample
from amp.kernels.pointwise.elementwise import (
    broadcast_shape,
    cast,
    contiguous,
    copy,
    copy_into,
    elementwise,
    keep_mask,
    reshape,
)
from amp.kernels.pointwise.twister import draw_bernoulli as draw_bernoulli
from amp.kernels.products.attention import attention
from amp.kernels.products.gemm import matmul
from amp.kernels.products.gemm import scaled_matmul as scaled_matmul
from amp.kernels.products.gemm import two_batch_axes as two_batch_axes
from amp.kernels.quantising.groups import from_bytes as from_bytes
from amp.kernels.quantising.groups import quantise as quantise
from amp.kernels.quantising.hadamard import rotate as rotate
from amp.kernels.rows.channels import blend_statistics as blend_statistics
from amp.kernels.rows.channels import channel_affine, channel_sums
from amp.kernels.rows.lookup import sum_by_index
from amp.kernels.rows.planes import normalise_planes as normalise_planes
from amp.kernels.rows.planes import normalise_planes_backward as normalise_planes_backward
from amp.kernels.rows.probabilities import (
    cross_entropy_backward,
    softmax,
    softmax_backward,
    softmax_statistics,
)
from amp.kernels.rows.reductions import bias_gradient, peak, reduce, reduce_all, sum_to
from amp.kernels.rows.row_norms import layer_norm, layer_norm_backward
from amp.kernels.updates.multi_tensor import Update, all_finite, apply_updates, scale_in_place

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
