"""Bands of an image: a rectangle of input pixels, padded and widened, and tables that find each patch in it.

Images are indexed as (batch, rows, columns, channels), whatever their order in memory. A band always has its
channels innermost, so packing and storing do the transposes and the sums never depend on the layout.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from amp.kernels.layout import ceil_div, round_up
from amp.kernels.native.functions import inline, routine
from amp.kernels.native.host import LANES
from amp.kernels.native.language import EXACT, Buffer, Floats, Ints, at, full, get, load, put, shape, stride
from amp.kernels.products.packing import pack_bias, pack_panels, pack_rows, store_columns, store_rows
from amp.kernels.products.tiles import offsets
from amp.support.dtypes import NDArray

Pair = tuple[int, int]
_MOST_FLOATS = 1 << 18


class Geometry(NamedTuple):
    """How a convolution's window moves over its input, for rows and then columns."""

    stride: Pair
    padding: Pair  # before the first row and column; whatever the output's size needs follows the last
    dilation: Pair
    groups: int


class BandAxis(NamedTuple):
    """Which inputs and outputs each tap joins along one axis.

    The output is cut into cells of `spacing`, which is 1 unless a transposed convolution has a stride. In
    cell i, tap t reads input `i * step + shifts[t]` and adds to output `i * spacing + residues[t]`."""

    outputs: int
    step: int
    spacing: int
    shifts: tuple[int, ...]
    residues: tuple[int, ...]

    @property
    def cells(self) -> int:
        return ceil_div(self.outputs, self.spacing)

    def reach(self, cells: int) -> int:
        """Return how many inputs so many cells span."""
        return (cells - 1) * self.step + max(self.shifts) - min(self.shifts) + 1


@functools.lru_cache(maxsize=1024)
def plain_axis(outputs: int, window: int, step: int, padding: int, dilation: int) -> BandAxis:
    shifts = tuple(tap * dilation - padding for tap in range(window))
    return BandAxis(outputs, step if outputs > 1 else 1, 1, shifts, (0,) * window)


@functools.lru_cache(maxsize=1024)
def transposed_axis(outputs: int, window: int, step: int, padding: int, dilation: int) -> BandAxis:
    """Return the axis of a transposed convolution.

    Each tap reaches the outputs of one residue modulo the stride, so no inserted zero is multiplied."""
    places = [tap * dilation - padding for tap in range(window)]
    shifts = tuple(-(place // step) for place in places)
    residues = tuple(place % step for place in places)
    return BandAxis(outputs, 1, min(step, outputs), shifts, residues)


# The columns of a band's row in `Bands.places`.
IMAGE, IMAGES, CELLS, TOP, LEFT, HEIGHT, WIDTH, OUT_TOP, OUT_LEFT, OUT_ROWS, OUT_COLUMNS, PLACE = range(12)


class Bands(NamedTuple):
    """A batch cut into bands. A band is some whole images, some whole rows of one, or a piece of one row.

    The tables of a full band therefore serve a smaller one at the edge too."""

    places: NDArray  # a row for each band
    cell_shape: tuple[int, int, int]  # images, rows and columns of cells in a full band
    extent: Pair  # its rows and columns of input
    cells: int


def _even_share(count: int, most: int) -> int:
    return ceil_div(count, ceil_div(count, max(1, most)))


@functools.lru_cache(maxsize=1024)
def plan_bands(batch: int, axes: tuple[BandAxis, BandAxis], most_cells: int, pitch: int) -> Bands:
    """Cut a batch into bands of at most `most_cells` cells."""
    down, across = axes
    columns = _even_share(across.cells, most_cells)
    rows = _even_share(down.cells, most_cells // across.cells)
    images = _even_share(batch, most_cells // (down.cells * across.cells))
    extent = down.reach(rows), across.reach(columns)
    if images * extent[0] * extent[1] * pitch > _MOST_FLOATS and most_cells > 1:  # long strides
        return plan_bands(batch, axes, most_cells // 2, pitch)
    image, row, column = np.mgrid[:batch:images, : down.cells : rows, : across.cells : columns].reshape(3, -1)
    places = np.empty((len(image), PLACE), np.int64)
    places[:, IMAGE], places[:, IMAGES] = image, np.minimum(images, batch - image)
    places[:, CELLS] = places[:, IMAGES]
    for i, (axis, first, size) in enumerate(((down, row, rows), (across, column, columns))):
        places[:, CELLS] *= np.minimum(size, axis.cells - first)
        places[:, TOP + i], places[:, HEIGHT + i] = first * axis.step + min(axis.shifts), extent[i]
        places[:, OUT_TOP + i] = first * axis.spacing
        places[:, OUT_ROWS + i] = np.minimum(size * axis.spacing, axis.outputs - first * axis.spacing)
    return Bands(places, (images, rows, columns), extent, images * rows * columns)


def band_pitch(channels: int) -> int:
    """Return the floats from pixel to pixel. An odd number of cache lines uses every cache set."""
    return channels if channels < LANES else round_up(channels, LANES) | LANES


def band_floats(bands: Bands, pitch: int) -> int:
    """Return the floats of a band, and of the room after it in which `pack_band` transposes one image."""
    return round_up((bands.cell_shape[0] + 1) * bands.extent[0] * bands.extent[1] * pitch + 2 * LANES, LANES)


def cell_offsets(bands: Bands, axes: tuple[BandAxis, BandAxis], pitch: int) -> NDArray:
    image, row, column = np.ogrid[: bands.cell_shape[0], : bands.cell_shape[1], : bands.cell_shape[2]]
    height, width = bands.extent
    return offsets(((image * height + row * axes[0].step) * width + column * axes[1].step) * pitch)


def tap_offsets(bands: Bands, axes: tuple[BandAxis, BandAxis], pitch: int) -> NDArray:
    """Return each tap's offset from its cell's, in the weight's order."""
    rows, columns = (np.array(axis.shifts, np.int64) - min(axis.shifts) for axis in axes)
    return np.ravel(rows[:, None] * bands.extent[1] + columns) * pitch


def phases_of(axes: tuple[BandAxis, BandAxis]) -> dict[Pair, list[int]]:
    """Return the taps that add to the outputs of each pair of residues."""
    phases: dict[Pair, list[int]] = {}
    for tap, residues in enumerate((row, column) for row in axes[0].residues for column in axes[1].residues):
        phases.setdefault(residues, []).append(tap)
    return phases


def output_rows(bands: Bands, axes: tuple[BandAxis, BandAxis], rows_per_phase: int) -> NDArray:
    """Return each output's row among the sums. One row after all phases serves those that no tap reaches."""
    images, rows, columns = bands.cell_shape
    down, across = axes
    phases = phases_of(axes)
    size = min(rows * down.spacing, down.outputs), min(columns * across.spacing, across.outputs)
    table = np.full((images, *size), len(phases) * rows_per_phase)
    cells = np.arange(bands.cells).reshape(bands.cell_shape)
    for phase, (row, column) in enumerate(phases):
        reached = table[:, row :: down.spacing, column :: across.spacing]
        reached[...] = cells[:, : reached.shape[1], : reached.shape[2]] + phase * rows_per_phase
    return table


@routine
def pack_pixels(
    x: Buffer, rows: int, columns: int, channels: int, out: Floats, pitch: int, panel: int, spare: Floats,
    grid: int, peak: float,
) -> None:  # fmt: skip
    """Pack a rectangle of one image as `pack_panels` does, with a pixel for each step of the depth."""
    if rows > 1 and stride(x, 1) == columns * stride(x, 2):
        rows, columns = 1, rows * columns
    for row in range(rows):
        source, target = at(x, row * stride(x, 1)), at(out, row * columns * pitch)
        if stride(x, 2) == pitch == channels and (stride(x, 3) == 1 or channels == 1):
            pack_rows(source, 0, 1, 1, columns * channels, target, 0, LANES, grid, peak)
        else:
            pack_panels(
                source, stride(x, 2), stride(x, 3), columns, channels, target, pitch, panel, spare, grid, peak
            )


@routine
def pack_band(
    x: Buffer, place: Ints, channels: int, band: Floats, pitch: int, spare: Floats, grid: int, peak: float
) -> None:
    """Widen and round a band's input pixels into `band`, with zeros for the padding.

    Writes go in rising order, since a vector of few channels spills zeros into what follows it."""
    top = get(place, TOP)
    left = get(place, LEFT)
    height = get(place, HEIGHT)
    width = get(place, WIDTH)
    begin, first = min(width, max(0, -left)), min(height, max(0, -top))
    end = max(begin, min(width, shape(x, 2) - left))
    last = max(first, min(height, shape(x, 1) - top))
    line, run = width * pitch, (end - begin) * pitch
    # Short rows of a plane would fill few lanes, so all are transposed at once and padded afterwards.
    staged = stride(x, 3) != 1 and channels > 1
    stage = at(band, get(place, IMAGES) * height * line + LANES)
    for image in range(get(place, IMAGES)):
        corner = (get(place, IMAGE) + image) * stride(x, 0) + (top + first) * stride(x, 1)
        source = at(x, corner + (left + begin) * stride(x, 2))
        target = at(band, image * height * line)
        if run == line and last - first == height:
            pack_pixels(source, height, width, channels, target, pitch, LANES, spare, grid, peak)
            continue
        if staged and run:
            pack_pixels(source, last - first, end - begin, channels, stage, pitch, LANES, spare, grid, peak)
        for row in range(height):
            inside = first <= row < last and run > 0
            for i in range(0, begin * pitch if inside else line, LANES):
                put(target, row * line + i, 0.0)
            if not inside:
                continue
            own = at(target, row * line + begin * pitch)
            if staged:
                for i in range(0, run, LANES):
                    put(own, i, load(stage, (row - first) * run + i))
            else:
                pixels = at(source, (row - first) * stride(x, 1))
                pack_pixels(pixels, 1, end - begin, channels, own, pitch, LANES, spare, grid, peak)
            for i in range(end * pitch, line, LANES):
                put(target, row * line + i, 0.0)


@inline
def pack_outputs(
    g: Buffer,
    place: Ints,
    channels: int,
    out: Floats,
    pitch: int,
    panel: int,
    spare: Floats,
    grid: int,
    peak: float,
) -> None:
    """Pack the gradient of a band's outputs, as `pack_pixels` lays it out."""
    height, width = get(place, OUT_ROWS), get(place, OUT_COLUMNS)
    corner = get(place, OUT_TOP) * stride(g, 1) + get(place, OUT_LEFT) * stride(g, 2)
    for image in range(get(place, IMAGES)):
        source = at(g, (get(place, IMAGE) + image) * stride(g, 0) + corner)
        target = at(out, image * height * width * pitch)
        pack_pixels(source, height, width, channels, target, pitch, panel, spare, grid, peak)


@inline
def add_bias(
    sums: Floats, pitch: int, phases: int, rows_per_phase: int, cells: int, bias: Buffer,
    channel: int, n: int, spare: Floats, grid: int,
) -> None:  # fmt: skip
    """Add the bias to the sums, and write it to the row after the phases, for outputs that no tap reaches."""
    biased = pack_bias(bias, channel, n, grid, spare)
    for j in range(0, n, LANES):
        put(sums, phases * rows_per_phase * pitch + j, load(spare, j) if biased else full(0.0))
    for phase in range(phases if biased else 0):
        for row in range(phase * rows_per_phase, phase * rows_per_phase + cells):
            for j in range(0, n, LANES):
                put(sums, row * pitch + j, load(sums, row * pitch + j) + load(spare, j))


@routine
def store_band(
    sums: Floats, rows: Ints, line: int, in_order: int, place: Ints, n: int, out: Buffer, spare: Floats
) -> None:
    """Write `n` channels of a band's outputs, whose sums lie at the offsets `rows`, with `line` to a row."""
    height, width = get(place, OUT_ROWS), get(place, OUT_COLUMNS)
    runs, length = (1, height * width) if width == shape(out, 2) else (height, width)
    for image in range(get(place, IMAGES)):
        for run in range(runs):
            corner = (get(place, IMAGE) + image) * stride(out, 0) + (get(place, OUT_TOP) + run) * stride(
                out, 1
            )
            target = at(out, corner + get(place, OUT_LEFT) * stride(out, 2))
            own = at(rows, (image * height + run) * line)
            if stride(out, 3) != 1 or shape(out, 3) == 1:
                store_columns(sums, own, length, n, target, stride(out, 3), spare, EXACT)
                continue
            count = length if in_order else 1
            pitch = get(own, 1) - get(own, 0)
            for i in range(0, length, count):
                store_rows(
                    at(sums, get(own, i)),
                    pitch,
                    count,
                    n,
                    spare,
                    0,
                    at(target, i * stride(out, 2)),
                    stride(out, 2),
                    EXACT,
                )


PACKING = pack_rows, pack_panels, pack_pixels, pack_band
STORING = store_rows, store_columns, store_band
