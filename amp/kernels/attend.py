"""Scaled dot-product attention, a block of queries at a time, which skips the keys that causality masks.

Scores and probabilities stay in fp32 scratch. Backward computes them again, so only q, k and v are kept.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from amp.kernels import memory, settings
from amp.kernels.layout import ceil_div, round_up
from amp.kernels.native.host import LANES, TILE_ROWS
from amp.kernels.native.kernel import kernel
from amp.kernels.native.language import (
    NOTHING,
    Buffer,
    Floats,
    Ints,
    at,
    full,
    get,
    head,
    inline,
    lanewise,
    larger,
    largest,
    load,
    present,
    put,
    shape,
    stride,
    total,
)
from amp.kernels.packing import (
    SPARE,
    pack_panels,
    panel_size,
    rounding,
    store_rows,
)
from amp.kernels.probabilities import exponentiate
from amp.kernels.tiles import multiply, offsets
from amp.support.dtypes import FLOAT32, Array, DType

_BLOCK = 48  # whole tiles of rows, and whole vectors
# A row with every key masked attends to nothing, as in PyTorch, and gives zeros.
_finite_top = lanewise(lambda top: np.where(top == -math.inf, 0.0, top))
_inverse_or_zero = lanewise(lambda x: np.where(x == 0, 0.0, 1 / x))

# Regions of scratch and tables of offsets, by their place in the plan.
_Q, _K_T, _V, _SCORES, _SUMS, _G, _K, _V_T, _SLOPES, _K_SUMS, _V_SUMS = range(11)
_COUNTING, _BY_SCORE_ROW, _BY_PANEL_ROW, _BY_PANEL_COLUMN = range(4)


class _Plan(NamedTuple):
    regions: Array
    tables: Array
    sizes: tuple[int, ...]  # of a panel by queries, by keys and by features; the pitch of scores and of sums


@functools.lru_cache(maxsize=64)
def _plan(keys: int, features: int) -> _Plan:
    key_panels, feature_panels = ceil_div(keys, LANES), ceil_div(features, LANES)
    by_queries, by_keys, by_features = panel_size(_BLOCK), panel_size(keys), panel_size(features)
    score_pitch, sum_pitch = (key_panels * LANES) | LANES, (feature_panels * LANES) | LANES
    block, upright, transposed = (
        feature_panels * by_queries,
        feature_panels * by_keys,
        key_panels * by_features,
    )
    scores, sums = _BLOCK * score_pitch + LANES, (keys + TILE_ROWS) * sum_pitch
    forward = [block, transposed, upright, scores, _BLOCK * sum_pitch]
    regions = SPARE + np.cumsum([0, *forward, block, upright, transposed, scores, sums, sums], dtype=np.int64)
    i = np.arange(round_up(max(keys, features, _BLOCK), TILE_ROWS))
    tables = [i, i * score_pitch, i * LANES, i // LANES * by_queries + i % LANES]
    sizes = by_queries, by_keys, by_features, score_pitch, sum_pitch
    return _Plan(regions, np.stack([offsets(table) for table in tables]), sizes)


@inline
def _rows_of(x: Buffer, index: int, top: int) -> Buffer:
    """One head's matrix from row `top` on, with heads counted across the batch."""
    sample, own = divmod(index, shape(x, 1))
    return at(x, sample * stride(x, 0) + own * stride(x, 1) + top * stride(x, 2))


@inline
def _pack(
    x: Buffer, rows: int, transposed: int, out: Floats, panel: int, spare: Floats, rounding: Floats
) -> None:
    depth, columns, down, across = rows, shape(x, 3), stride(x, 2), stride(x, 3)
    if transposed:
        depth, columns, down, across = columns, depth, across, down
    grid, peak = int(get(rounding, 0)), np.float64(get(rounding, 1))
    pack_panels(x, down, across, depth, columns, out, panel, spare, grid, peak)


@inline
def _store(sums: Floats, pitch: int, rows: int, out: Buffer) -> None:
    store_rows(sums, pitch, rows, shape(out, 3), sums, 0, out, stride(out, 2), 0)


@inline
def _normalise(
    scores: Floats, pitch: int, rows: int, keys: int, first_visible: int, mask: Buffer, scale: float
) -> None:
    """Turn scores into probabilities in place. Row i sees `first_visible + i` keys, and gets zeros beyond."""
    for i in range(rows):
        row, visible, top = at(scores, i * pitch), min(keys, first_visible + i), full(-math.inf)
        for j in range(0, visible, LANES):
            value = load(row, j) * scale
            if present(mask):
                value += load(mask, i * stride(mask, 2) + j * stride(mask, 3), visible - j, stride(mask, 3))
            value = head(value, visible - j, -math.inf)
            put(row, j, value)
            top = larger(value, top)
        inverse = _inverse_or_zero(exponentiate(row, visible, _finite_top(largest(top))))
        for j in range(0, keys, LANES):
            put(row, j, load(row, j) * inverse if j < visible else full(0.0))


@inline
def _softmax_slopes(
    probabilities: Floats, slopes: Floats, pitch: int, rows: int, keys: int, scale: float
) -> None:
    """Turn the gradient of the probabilities into that of the unscaled scores, in place."""
    for start in range(0, rows * pitch, pitch):
        mean = full(0.0)
        for j in range(start, start + keys, LANES):
            mean += head(load(probabilities, j) * load(slopes, j), start + keys - j, 0.0)
        mean = total(mean)
        for j in range(start, start + keys, LANES):
            put(slopes, j, (load(slopes, j) - mean) * load(probabilities, j) * scale)


@kernel
def _attend(
    task: int, scratch: Floats, q: Buffer, k: Buffer, v: Buffer, mask: Buffer, out: Buffer, g: Buffer,
    dk: Buffer, dv: Buffer, regions: Ints, tables: Ints, roundings: Floats,
    by_queries: int, by_keys: int, by_features: int, pitch: int, sum_pitch: int,
    shares: int, causal: int, scale: float,
) -> None:  # fmt: skip
    """Without the gradient `g`, `out` is the result. With it, `out`, `dk` and `dv` are the gradients."""
    queries, keys, features, values = shape(q, 2), shape(k, 2), shape(q, 3), shape(v, 3)
    (index, share), length = divmod(task, shares), stride(tables, 0)
    counting, score_rows = at(tables, _COUNTING * length), at(tables, _BY_SCORE_ROW * length)
    lines, columns = at(tables, _BY_PANEL_ROW * length), at(tables, _BY_PANEL_COLUMN * length)
    q_block, g_block = at(scratch, get(regions, _Q)), at(scratch, get(regions, _G))
    k_upright, k_transposed = at(scratch, get(regions, _K)), at(scratch, get(regions, _K_T))
    v_upright, v_transposed = at(scratch, get(regions, _V)), at(scratch, get(regions, _V_T))
    scores, slopes = at(scratch, get(regions, _SCORES)), at(scratch, get(regions, _SLOPES))
    k_sums, v_sums = at(scratch, get(regions, _K_SUMS)), at(scratch, get(regions, _V_SUMS))
    sums, k, v = at(scratch, get(regions, _SUMS)), _rows_of(k, index, 0), _rows_of(v, index, 0)

    _pack(k, keys, 1, k_transposed, by_features, scratch, at(roundings, 2))
    if present(g):
        _pack(k, keys, 0, k_upright, by_keys, scratch, at(roundings, 2))
        _pack(v, keys, 1, v_transposed, by_features, scratch, at(roundings, 4))
        for j in range(0, 2 * (get(regions, _V_SUMS) - get(regions, _K_SUMS)), LANES):
            put(k_sums, j, 0.0)
    else:
        _pack(v, keys, 0, v_upright, by_keys, scratch, at(roundings, 4))

    for top in range(share * _BLOCK, queries, shares * _BLOCK):
        rows = min(_BLOCK, queries - top)
        seen = min(keys, top + rows) if causal else keys
        _pack(_rows_of(q, index, top), rows, 0, q_block, by_queries, scratch, roundings)
        multiply(q_block, lines, rows, columns, features, k_transposed, by_features, seen, scores, pitch, 0)
        own_mask = _rows_of(mask, index, top) if present(mask) else mask
        _normalise(scores, pitch, rows, seen, top + 1 if causal else keys, own_mask, scale)
        if present(g):
            _pack(_rows_of(g, index, top), rows, 0, g_block, by_queries, scratch, at(roundings, 6))
            multiply(g_block, lines, rows, columns, values, v_transposed, by_features, seen, slopes, pitch, 0)
            _softmax_slopes(scores, slopes, pitch, rows, seen, scale)
            multiply(
                scores, counting, seen, score_rows, rows, g_block, by_queries, values, v_sums, sum_pitch, 1
            )
            multiply(
                slopes, counting, seen, score_rows, rows, q_block, by_queries, features, k_sums, sum_pitch, 1
            )
            multiply(
                slopes, score_rows, rows, counting, seen, k_upright, by_keys, features, sums, sum_pitch, 0
            )
        else:
            multiply(scores, score_rows, rows, counting, seen, v_upright, by_keys, values, sums, sum_pitch, 0)
        _store(sums, sum_pitch, rows, _rows_of(out, index, top))

    if present(g):
        _store(k_sums, sum_pitch, keys, _rows_of(dk, index, 0))
        _store(v_sums, sum_pitch, keys, _rows_of(dv, index, 0))


def _heads_inside(like: Array, features: int, dtype: DType) -> Array:
    """Laid out as (batch, positions, heads, features), so that merging the heads afterwards copies
    nothing."""
    batch, heads, positions, _ = like.shape
    return memory.empty((batch, positions, heads, features), dtype).transpose(0, 2, 1, 3)


def attention(
    q: Array, k: Array, v: Array, mask: Array | None, causal: bool, scale: float, dtype: DType,
    arithmetic: str | None, gradient: Array | None = None,
) -> tuple[Array, ...]:  # fmt: skip
    """The result, or given `gradient` the gradients of q, k and v.

    Operands are non-empty, 4-D and in `dtype` or narrower. `mask` is added to the scores and has their shape.
    """
    plan, heads = _plan(k.shape[2], max(q.shape[3], v.shape[3])), q.shape[0] * q.shape[1]
    if gradient is None:
        results = [_heads_inside(q, v.shape[3], dtype)]
        shares = min(ceil_div(q.shape[2], _BLOCK), ceil_div(settings.threads, heads))
        floats, outputs = int(plan.regions[_G]), [*results, NOTHING, NOTHING, NOTHING]
    else:
        results = [_heads_inside(each, each.shape[3], dtype) for each in (q, k, v)]
        shares, floats, outputs = 1, int(plan.regions[-1]), [results[0], gradient, *results[1:]]
    roundings = [(0, 0) if x is None else rounding(x, dtype, arithmetic) for x in (q, k, v, gradient)]
    arrays = q, k, v, NOTHING if mask is None else mask, *outputs, plan.regions, plan.tables
    _attend(heads * shares, floats, *arrays, np.array(roundings, FLOAT32), *plan.sizes, shares, causal, scale)
    return tuple(results)
