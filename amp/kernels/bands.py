"""Bands of an NHWC image: a few input rows, padded and widened, with tables that find each patch in them."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from amp.kernels.layout import ceil_div, round_up
from amp.kernels.native.host import LANES
from amp.kernels.native.language import Buffer, Floats, Ints, at, get, inline, put, shape, stride
from amp.kernels.packing import (
    pack_rows,
)
from amp.kernels.tiles import offsets
from amp.support.dtypes import Array

Pair = tuple[int, int]
BAND_PIXELS = 256


class Geometry(NamedTuple):
    stride: Pair
    padding: Pair  # before the first row and column; whatever the output's size needs follows the last
    dilation: Pair
    groups: int


class Bands(NamedTuple):
    """A band is `rows` output rows of one image, or `images` whole ones."""

    total: int
    pixels: int
    floats: int
    # The layout (images, rows, height, width, pitch, channels, row stride, top and left padding), then the
    # offsets of the output pixels and of the taps.
    tables: tuple[Array, Array, Array]


@functools.lru_cache(maxsize=256)
def plan_bands(batch: int, channels: int, window: Pair, output: Pair, geometry: Geometry) -> Bands:
    (down, across), (tall, wide) = geometry.stride, geometry.dilation
    rows = ceil_div(output[0], ceil_div(output[0] * output[1], BAND_PIXELS))
    images = max(1, min(BAND_PIXELS // (output[0] * output[1]), ceil_div(batch, 4)))
    images = ceil_div(batch, round_up(ceil_div(batch, images), 2))
    height = (rows - 1) * down + (window[0] - 1) * tall + 1
    width = (output[1] - 1) * across + (window[1] - 1) * wide + 1
    pitch = channels + LANES * (channels % 32 == 0)  # an odd number of cache lines uses every cache set
    image, row, column = np.ogrid[:images, :rows, : output[1]]
    pixels = ((image * height + row * down) * width + column * across) * pitch
    row, column, channel = np.ogrid[: window[0], : window[1], :channels]
    taps = (row * tall * width + column * wide) * pitch + channel
    layout = np.array([images, rows, height, width, pitch, channels, down, *geometry.padding], np.int64)
    count, floats = ceil_div(batch, images) * ceil_div(output[0], rows), images * height * width * pitch
    return Bands(
        count, pixels.size, round_up(floats, LANES) + LANES, (layout, offsets(pixels), offsets(taps))
    )


@inline
def pack_band(
    x: Buffer, layout: Ints, index: int, group: int, out_height: int, band: Floats, grid: int, peak: float
) -> tuple[int, int, int]:
    """Fill the band, and return its first image, its first output row and its count of output rows."""
    images, rows, height, width = get(layout, 0), get(layout, 1), get(layout, 2), get(layout, 3)
    pitch, channels, left = get(layout, 4), get(layout, 5), get(layout, 8)
    first_image, first_row = divmod(index, -(-out_height // rows))
    first_image, first_row = first_image * images, first_row * rows
    images = min(images, shape(x, 0) - first_image)
    for line in range(images * height):
        image, row = divmod(line, height)
        row += first_row * get(layout, 6) - get(layout, 7)
        begin = end = min(width, max(0, left))
        if 0 <= row < shape(x, 1):
            end = max(begin, min(width, shape(x, 2) + left))
        # In rising order, since every vector may spill into what follows it.
        target = at(band, line * width * pitch)
        for i in range(0, begin * pitch, LANES):
            put(target, i, 0.0)
        source = at(
            x,
            (first_image + image) * stride(x, 0)
            + row * stride(x, 1)
            + (begin - left) * stride(x, 2)
            + group * channels,
        )
        runs, length = (
            (1, (end - begin) * pitch) if stride(x, 2) == pitch == channels else (end - begin, channels)
        )
        pack_rows(source, stride(x, 2), 1, runs, length, at(target, begin * pitch), pitch, LANES, grid, peak)
        for i in range(end * pitch, width * pitch, LANES):
            put(target, i, 0.0)
    return first_image, first_row, images * min(rows, out_height - first_row)
