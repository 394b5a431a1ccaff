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

_SIDE = 128
_PITCH = _SIDE + LANES


def empty_image(size: tuple[int, ...], dtype: DType, channels_last: bool) -> NDArray:
    """Return an uninitialised image in either layout, indexed as (batch, rows, columns, channels)."""
    planes = size[0], size[3], size[1], size[2]
    strides = dense_strides(planes, (0, 2, 3, 1), dtype.itemsize) if channels_last else None
    return memory.empty(planes, dtype, strides).transpose(0, 2, 3, 1)


@kernel_calling(pack_rows, pack_panels, store_rows)
def _transpose(task: int, scratch: Floats, x: Buffer, out: Buffer) -> None:
    """Transpose one square of a contiguous (batch, n, m) array into a contiguous (batch, m, n) one."""
    m = shape(out, 1)
    n = shape(out, 2)
    square = at(scratch, SPARE)
    task, column = divmod(task, -(-n // _SIDE))
    index, row = divmod(task, -(-m // _SIDE))
    top, left = row * _SIDE, column * _SIDE
    rows, columns = min(_SIDE, m - top), min(_SIDE, n - left)
    pack_panels(
        at(x, (index * n + left) * m + top), 1, m, rows, columns, square, _PITCH, LANES, scratch, EXACT, 0.0
    )
    store_rows(square, _PITCH, rows, columns, square, 0, at(out, (index * m + top) * n + left), n, EXACT)


def _transposed(x: NDArray) -> NDArray:
    batch, n, m = x.shape
    out = memory.empty((batch, m, n), x.dtype)
    with settings.without_saturation():  # a copy computes nothing
        _transpose(batch * ceil_div(m, _SIDE) * ceil_div(n, _SIDE), SPARE + _SIDE * _PITCH, x, out)
    return out


def laid_out(image: NDArray, channels_last: bool) -> NDArray:
    """Return a (batch, rows, columns, channels) image without gaps in that layout, copying only if needed."""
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
