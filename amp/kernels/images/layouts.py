"""Images whose channels lie last in memory, or first, and copying one into the other."""

from __future__ import annotations

from amp.kernels import memory, settings
from amp.kernels.layout import ceil_div, dense_strides
from amp.kernels.native.host import LANES
from amp.kernels.native.kernel import kernel_calling
from amp.kernels.native.language import EXACT, Buffer, Floats, at, shape
from amp.kernels.pointwise.elementwise import TASK_SIZE, contiguous
from amp.kernels.products.packing import SPARE, pack_panels, pack_rows, store_rows
from amp.support.dtypes import CASTABLE, DType, NDArray

_BLOCK = 128
_PITCH = _BLOCK + LANES


def empty_image(size: tuple[int, ...], dtype: DType, channels_last: bool) -> NDArray:
    """Indexed as (batch, rows, columns, channels), in either layout."""
    planes = size[0], size[3], size[1], size[2]
    strides = dense_strides(planes, (0, 2, 3, 1), dtype.itemsize) if channels_last else None
    return memory.empty(planes, dtype, strides).transpose(0, 2, 3, 1)


@kernel_calling(pack_rows, pack_panels, store_rows)
def _transpose(task: int, scratch: Floats, x: Buffer, out: Buffer) -> None:
    """Both are contiguous, as (batch, n, m) and (batch, m, n)."""
    m = shape(out, 1)
    n = shape(out, 2)
    block = at(scratch, SPARE)
    task, column = divmod(task, -(-n // _BLOCK))
    index, row = divmod(task, -(-m // _BLOCK))
    top, left = row * _BLOCK, column * _BLOCK
    rows, columns = min(_BLOCK, m - top), min(_BLOCK, n - left)
    pack_panels(
        at(x, (index * n + left) * m + top), 1, m, rows, columns, block, _PITCH, LANES, scratch, EXACT, 0.0
    )
    store_rows(block, _PITCH, rows, columns, block, 0, at(out, (index * m + top) * n + left), n, EXACT)


def _transposed(x: NDArray) -> NDArray:
    batch, n, m = x.shape
    out = memory.empty((batch, m, n), x.dtype)
    with settings.without_saturation():  # a copy computes nothing
        _transpose(batch * ceil_div(m, _BLOCK) * ceil_div(n, _BLOCK), SPARE + _BLOCK * _PITCH, x, out)
    return out


def laid_out(image: NDArray, channels_last: bool) -> NDArray:
    """A (batch, rows, columns, channels) image without gaps, in that layout; itself if it already is."""
    planes = image.transpose(0, 3, 1, 2)
    wanted, other = (image, planes) if channels_last else (planes, image)
    if (
        other.flags.c_contiguous > wanted.flags.c_contiguous
        and image.dtype in CASTABLE
        and image.size > TASK_SIZE
    ):
        matrices = other.reshape(
            (len(image), image.shape[3], -1) if channels_last else (len(image), -1, image.shape[3])
        )
        wanted = _transposed(matrices).reshape(wanted.shape)
    return contiguous(wanted) if channels_last else contiguous(wanted).transpose(0, 2, 3, 1)
