"""How a matrix product is cut into tasks, and where its packed operands lie in a thread's scratch."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from amp.kernels.layout import ceil_div, round_up
from amp.kernels.native.host import FIRST_CACHE, LANES, SECOND_CACHE
from amp.kernels.native.tile import TILE_COLUMNS, TILE_ROWS
from amp.kernels.products.packing import SPARE, panel_size
from amp.kernels.products.tiles import offsets
from amp.support.dtypes import NDArray

STRIP_ROWS = 96
_MOST_ROWS = 576
# A thread keeps up to `_MOST_KEPT` floats of the right operand packed from task to task. With fewer than
# `_LEAST_KEPT_COLUMNS`, that would not repay packing the left operand more often.
if TILE_COLUMNS > LANES:
    # A wide tile streams its panels from the second-level cache, half of which a slice of them may fill.
    _MOST_COLUMNS, _LEAST_KEPT_COLUMNS = 384, 128
    _DEPTH = _PANEL_DEPTH = min(512, SECOND_CACHE // (2 * 4 * _MOST_COLUMNS))
    _MOST_KEPT = min(3 * SECOND_CACHE // (4 * 4), 3 << 17)
else:
    # A narrow tile's panel and rows share half of the first level. Rows that come packed as panels take a
    # whole cache line for each step. The tile is slow enough for kept panels to come from the third level.
    _MOST_COLUMNS, _LEAST_KEPT_COLUMNS = 768, 256
    _DEPTH, _PANEL_DEPTH = (FIRST_CACHE // (2 * 4 * (LANES + rows)) for rows in (TILE_ROWS, LANES))
    _MOST_KEPT = 3 << 17
# With few rows, slices of a column-major right operand follow its columns, as (depth, columns).
_ALONG_COLUMNS = 512, 64
# Multiply-adds below which a second thread costs more than it saves.
_LEAST_SHARED = 1 << 18
_AMPLE_TASKS = 32  # for each thread


class ProductPartition(NamedTuple):
    tasks: int
    scratch: int
    rows: NDArray
    steps: NDArray
    sizes: tuple[int, ...]


def _strips(batch: int, m: int, n: int, most_columns: int, threads: int) -> tuple[int, int]:
    """Return a task's rows and columns when the right operand stays packed.

    Tasks can then be small, so a core that is held up costs little."""
    across = ceil_div(n, most_columns)
    if across > 1 or m < n:  # whole slices for each thread, so that none is packed twice
        across = min(ceil_div(round_up(batch * across, threads), batch), ceil_div(n, _LEAST_KEPT_COLUMNS))
    columns = round_up(ceil_div(n, across), TILE_COLUMNS)
    tasks = batch * ceil_div(m, STRIP_ROWS) * ceil_div(n, columns)
    return STRIP_ROWS // (2 if threads > 1 and tasks < _AMPLE_TASKS * threads else 1), columns


def _rectangles(batch: int, m: int, n: int, most_columns: int, threads: int) -> tuple[int, int]:
    """Return the rows and columns of a task that end the product soonest, counting repeated packing."""
    least_down, least_across = ceil_div(m, _MOST_ROWS), ceil_div(n, most_columns)

    def duration(size: tuple[int, int]) -> float:
        tasks = batch * ceil_div(m, size[0]) * ceil_div(n, size[1])
        return ceil_div(tasks, threads) * (size[0] * size[1] + 8 * (size[0] + size[1]))

    candidates = (
        (round_up(ceil_div(m, down), TILE_ROWS), round_up(ceil_div(n, across), TILE_COLUMNS))
        for down in range(least_down, least_down + min(threads, 32))
        for across in range(least_across, least_across + min(threads, 32))
    )
    return min(candidates, key=duration)


@functools.lru_cache(maxsize=512)
def partition_product(
    batch: int, m: int, n: int, k: int, by_panels: bool, by_columns: bool, threads: int
) -> ProductPartition:
    """Return the tasks of a product, and the layout of their scratch.

    `by_panels` and `by_columns` say that the left and the right operand are column-major."""
    depth = _PANEL_DEPTH if by_panels else _DEPTH
    most_columns = _MOST_COLUMNS
    if m <= 2 * TILE_ROWS and by_columns:
        depth, most_columns = _ALONG_COLUMNS
    # The depth fixes the order of each sum, so unlike a task's size it must not depend on the threads.
    depth = round_up(ceil_div(k, max(1, round(k / depth))), LANES)
    threads = 1 if batch * m * n * k < _LEAST_SHARED else threads
    kept_columns = min(most_columns, _MOST_KEPT // k // TILE_COLUMNS * TILE_COLUMNS)
    if keeps := m > STRIP_ROWS and kept_columns >= min(n, _LEAST_KEPT_COLUMNS):
        task_rows, task_columns = _strips(batch, m, n, kept_columns, threads)
    else:
        task_rows, task_columns = _rectangles(batch, m, n, most_columns, threads)
    panel = panel_size(depth)
    strip = np.arange(STRIP_ROWS)
    if by_panels:
        rows, steps = strip // LANES * panel + strip % LANES, np.arange(depth) * LANES
    else:
        rows = strip * (depth + LANES)
        steps = np.arange(depth)
    b_start, b_size = SPARE + STRIP_ROWS * (depth + LANES), task_columns // LANES * panel
    c_start = b_start + b_size * (ceil_div(k, depth) if keeps else 1)
    scratch = c_start + (task_rows if k > depth else STRIP_ROWS) * (task_columns + LANES)
    tasks = batch * ceil_div(m, task_rows) * ceil_div(n, task_columns)
    sizes = task_rows, task_columns, depth, panel, by_panels, b_start, b_size * keeps, c_start
    return ProductPartition(tasks, scratch, offsets(rows), offsets(steps), sizes)
