"""Every kernel that the primitives and front ends call. `amp.kernels` imports this on first use."""

from amp.kernels.images.bands import Geometry
from amp.kernels.images.convolution import convolve, convolve_transposed, weight_gradient
from amp.kernels.images.layouts import laid_out
from amp.kernels.images.windows import max_pool, max_pool_backward, resample
from amp.kernels.native.replay import Replay
from amp.kernels.pointwise.elementwise import (
    broadcast_shape,
    cast,
    contiguous,
    copy,
    copy_into,
    elementwise,
    keep_mask,
    prepare_elementwise,
    reshape,
)
from amp.kernels.pointwise.twister import draw_bernoulli
from amp.kernels.products.attention import attention
from amp.kernels.products.gemm import matmul, scaled_matmul, two_batch_axes
from amp.kernels.quantising.groups import from_bytes, quantise
from amp.kernels.quantising.hadamard import rotate
from amp.kernels.rows.channels import blend_statistics, channel_affine, channel_sums
from amp.kernels.rows.distances import row_distances
from amp.kernels.rows.lookup import sum_by_index
from amp.kernels.rows.planes import normalise_planes, normalise_planes_backward
from amp.kernels.rows.probabilities import (
    cross_entropy,
    cross_entropy_backward,
    softmax,
    softmax_backward,
)
from amp.kernels.rows.reductions import bias_gradient, peak, reduce, reduce_all, sum_to
from amp.kernels.rows.row_norms import layer_norm, layer_norm_backward
from amp.kernels.updates.multi_tensor import ParameterUpdate, all_finite, apply_updates, scale_in_place
