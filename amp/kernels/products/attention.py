"""Scaled dot-product attention, a run of queries at a time, which skips the keys that causality masks.

Scores and probabilities stay in fp32 scratch. Backward computes them again, so only q, k and v are kept.
Dropout draws each run's mask from a key, or reads it from one bit a score.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from amp.kernels import memory, settings
from amp.kernels.layout import ceil_div, dense_strides, round_up
from amp.kernels.native.functions import inline
from amp.kernels.native.host import LANES
from amp.kernels.native.kernel import kernel_calling
from amp.kernels.native.language import (
    NOTHING,
    Buffer,
    Floats,
    Ints,
    at,
    at_least,
    full,
    get,
    head,
    holds_floats,
    lanewise,
    larger,
    largest,
    load,
    load_bits,
    present,
    put,
    shape,
    stride,
    total,
    uniform,
)
from amp.kernels.native.tile import DOT_ROWS, TILE_ROWS
from amp.kernels.pointwise.elementwise import constant
from amp.kernels.products.few_rows import (
    LINES,
    factor_pitch,
    multiply_by_columns,
    multiply_by_rows,
    pack_factors,
)
from amp.kernels.products.packing import (
    SPARE,
    pack_panels,
    pack_rows,
    panel_size,
    store_rows,
)
from amp.kernels.products.rounding import Arithmetic, formats_of, rounding
from amp.kernels.products.tiles import multiply, offsets
from amp.kernels.rows.probabilities import exponentiate
from amp.support.dtypes import FLOAT32, DType, NDArray

_FEW_QUERIES = 4  # up to which reading the keys for each is faster than packing them
_QUERIES = 48  # whole tiles of rows, and whole vectors
# A row with every key masked attends to nothing, as in PyTorch, and gives zeros.
_finite_top = lanewise(lambda top: np.where(top == -math.inf, 0.0, top))
_inverse_or_zero = lanewise(lambda x: np.where(x == 0, 0.0, 1 / x))
_as_added = lanewise(lambda attends: np.where(attends == 0, -math.inf, 0.0))

# Regions of scratch and tables of offsets, by their place in `_Scratch`.
_Q, _K_T, _V, _SCORES, _SUMS, _G, _K, _V_T, _SLOPES, _K_SUMS, _V_SUMS = range(11)
_COUNTING, _BY_SCORE_ROW, _BY_PANEL_ROW, _BY_PANEL_COLUMN = range(4)


class _Scratch(NamedTuple):
    regions: NDArray
    tables: NDArray
    sizes: tuple[int, ...]  # of a panel by queries, by keys and by features; the pitch of scores and of sums


@functools.lru_cache(maxsize=64)
def _lay_out_scratch(keys: int, features: int) -> _Scratch:
    """Return where each region lies in a thread's scratch, and the tile's tables of offsets."""
    key_panels, feature_panels = ceil_div(keys, LANES), ceil_div(features, LANES)
    by_queries = panel_size(_QUERIES)
    by_keys = panel_size(keys)
    by_features = panel_size(features)
    score_pitch, sum_pitch = (key_panels * LANES) | LANES, (feature_panels * LANES) | LANES
    query_run = feature_panels * by_queries
    upright = feature_panels * by_keys
    transposed = key_panels * by_features
    scores, sums = _QUERIES * score_pitch + LANES, (keys + TILE_ROWS) * sum_pitch
    forward = [query_run, transposed, upright, scores, _QUERIES * sum_pitch]
    regions = SPARE + np.cumsum(
        [0, *forward, query_run, upright, transposed, scores, sums, sums], dtype=np.int64
    )
    i = np.arange(round_up(max(keys, features, _QUERIES), TILE_ROWS))
    tables = [i, i * score_pitch, i * LANES, i // LANES * by_queries + i % LANES]
    sizes = by_queries, by_keys, by_features, score_pitch, sum_pitch
    return _Scratch(regions, np.stack([offsets(table) for table in tables]), sizes)


@inline
def _rows_of(x: Buffer, sample: int, head: int, heads: int, top: int) -> Buffer:
    """Return one head's matrix from row `top` on. If `x` has fewer than `heads`, neighbours share one."""
    if not present(x):
        return x
    return at(x, sample * stride(x, 0) + head * shape(x, 1) // heads * stride(x, 1) + top * stride(x, 2))


@inline
def _pack(
    x: Buffer, rows: int, transposed: int, out: Floats, panel: int, spare: Floats, rounding: Floats
) -> None:
    """Round `rows` rows of one head's matrix, or their transpose, and pack them as panels."""
    depth = rows
    columns = shape(x, 3)
    down = stride(x, 2)
    across = stride(x, 3)
    if transposed:
        depth, columns, down, across = columns, depth, across, down
    grid = int(get(rounding, 0))
    peak = np.float64(get(rounding, 1))
    pack_panels(x, down, across, depth, columns, out, LANES, panel, spare, grid, peak)


@inline
def _multiply(
    a: Floats, rows: Ints, m: int, steps: Ints, depth: int, b: Floats, panel: int, n: int, c: Floats,
    pitch: int, add: int,
) -> None:  # fmt: skip
    """Call `multiply` without prefetching. Probabilities stay in fp32, so no product is of bf16 pairs."""
    multiply(a, rows, m, steps, depth, b, panel, n, c, pitch, add, False, a, 0, 0, 0)


@inline
def _store(sums: Floats, pitch: int, rows: int, out: Buffer) -> None:
    store_rows(sums, pitch, rows, shape(out, 3), sums, 0, out, stride(out, 2), 0)


@inline
def _normalise(
    scores: Floats, pitch: int, rows: int, keys: int, first_visible: int, mask: Buffer, scale: float
) -> None:
    """Turn scores into probabilities in place. Row i sees `first_visible + i` keys, and gets zeros beyond."""
    for i in range(rows):
        row = at(scores, i * pitch)
        visible = min(keys, first_visible + i)
        top = full(-math.inf)
        for j in range(0, visible, LANES):
            value = load(row, j) * scale
            if present(mask):
                added = load(mask, i * stride(mask, 2) + j * stride(mask, 3), visible - j, stride(mask, 3))
                value += added if holds_floats(mask) else _as_added(added)
            value = head(value, visible - j, -math.inf)
            put(row, j, value)
            top = larger(value, top)
        inverse = _inverse_or_zero(exponentiate(row, visible, _finite_top(largest(top))))
        for j in range(0, keys, LANES):
            put(row, j, load(row, j) * inverse if j < visible else full(0.0))


@inline
def _drop(
    values: Floats, pitch: int, rows: int, seen: int, first: int, keys: int, bits: Buffer, key: int, p: float
) -> None:
    """Apply dropout in place, to rows of `keys` scores that start at the `first` of all."""
    factor = 1 / (1 - p) if p < 1 else 0.0
    for i in range(rows):
        for j in range(0, seen, LANES):
            place = first + i * keys + j
            kept = load_bits(bits, place) if present(bits) else at_least(uniform(0.0, place, key), p)
            put(values, i * pitch + j, load(values, i * pitch + j) * (kept * factor))


@inline
def _softmax_slopes(
    probabilities: Floats, slopes: Floats, pitch: int, rows: int, keys: int, scale: float, by_mask: Buffer
) -> None:
    """Turn the gradient of the probabilities into that of the unscaled scores, in place."""
    for i in range(rows):
        own = at(probabilities, i * pitch)
        row = at(slopes, i * pitch)
        mean = full(0.0)
        for j in range(0, keys, LANES):
            mean += head(load(own, j) * load(row, j), keys - j, 0.0)
        mean = total(mean)
        for j in range(0, keys, LANES):
            slope = (load(row, j) - mean) * load(own, j)
            put(row, j, slope * scale)
            if present(by_mask):
                put(by_mask, i * stride(by_mask, 2) + j, slope, keys - j)


@kernel_calling(pack_rows, pack_panels, multiply, store_rows)
def _attend(
    task: int, scratch: Floats, q: Buffer, k: Buffer, v: Buffer, mask: Buffer, bits: Buffer, g: Buffer,
    out: Buffer, dk: Buffer, dv: Buffer, by_mask: Buffer, regions: Ints, tables: Ints, roundings: Floats,
    by_queries: int, by_keys: int, by_features: int, pitch: int, sum_pitch: int,
    shares: int, causal: int, scale: float, p: float, key: int,
) -> None:  # fmt: skip
    """Compute one head's result into `out`, or given the gradient `g` its gradients, `out` to `by_mask`."""
    heads = shape(q, 1)
    queries = shape(q, 2)
    features = shape(q, 3)
    keys = shape(k, 2)
    values = shape(v, 3)
    index, share = divmod(task, shares)
    length = stride(tables, 0)
    sample, own = divmod(index, heads)
    counting, score_rows = at(tables, _COUNTING * length), at(tables, _BY_SCORE_ROW * length)
    lines, columns = at(tables, _BY_PANEL_ROW * length), at(tables, _BY_PANEL_COLUMN * length)
    q_panels, g_panels = at(scratch, get(regions, _Q)), at(scratch, get(regions, _G))
    k_upright, k_transposed = at(scratch, get(regions, _K)), at(scratch, get(regions, _K_T))
    v_upright, v_transposed = at(scratch, get(regions, _V)), at(scratch, get(regions, _V_T))
    scores, slopes = at(scratch, get(regions, _SCORES)), at(scratch, get(regions, _SLOPES))
    k_sums, v_sums = at(scratch, get(regions, _K_SUMS)), at(scratch, get(regions, _V_SUMS))
    sums = at(scratch, get(regions, _SUMS))
    k, v = _rows_of(k, sample, own, heads, 0), _rows_of(v, sample, own, heads, 0)

    _pack(k, keys, 1, k_transposed, by_features, scratch, at(roundings, 2))
    if present(g):
        _pack(k, keys, 0, k_upright, by_keys, scratch, at(roundings, 2))
        _pack(v, keys, 1, v_transposed, by_features, scratch, at(roundings, 4))
        for j in range(0, 2 * (get(regions, _V_SUMS) - get(regions, _K_SUMS)), LANES):
            put(k_sums, j, 0.0)
    else:
        _pack(v, keys, 0, v_upright, by_keys, scratch, at(roundings, 4))

    for top in range(share * _QUERIES, queries, shares * _QUERIES):
        rows = min(_QUERIES, queries - top)
        first = (index * queries + top) * keys
        seen = min(keys, top + rows) if causal else keys
        _pack(_rows_of(q, sample, own, heads, top), rows, 0, q_panels, by_queries, scratch, roundings)
        _multiply(q_panels, lines, rows, columns, features, k_transposed, by_features, seen, scores, pitch, 0)
        own_mask = _rows_of(mask, sample, own, heads, top)
        _normalise(scores, pitch, rows, seen, top + 1 if causal else keys, own_mask, scale)
        if present(g):
            _pack(
                _rows_of(g, sample, own, heads, top), rows, 0, g_panels, by_queries, scratch, at(roundings, 6)
            )
            _multiply(
                g_panels, lines, rows, columns, values, v_transposed, by_features, seen, slopes, pitch, 0
            )
            if p:
                _drop(slopes, pitch, rows, seen, first, keys, bits, key, p)
            _softmax_slopes(
                scores, slopes, pitch, rows, seen, scale, _rows_of(by_mask, sample, own, heads, top)
            )
        if p:
            _drop(scores, pitch, rows, seen, first, keys, bits, key, p)
        if present(g):
            _multiply(
                scores, counting, seen, score_rows, rows, g_panels, by_queries, values, v_sums, sum_pitch, 1
            )
            _multiply(
                slopes,
                counting,
                seen,
                score_rows,
                rows,
                q_panels,
                by_queries,
                features,
                k_sums,
                sum_pitch,
                1,
            )
            _multiply(
                slopes, score_rows, rows, counting, seen, k_upright, by_keys, features, sums, sum_pitch, 0
            )
        else:
            _multiply(
                scores, score_rows, rows, counting, seen, v_upright, by_keys, values, sums, sum_pitch, 0
            )
        _store(sums, sum_pitch, rows, _rows_of(out, sample, own, heads, top))

    if present(g):
        _store(k_sums, sum_pitch, keys, _rows_of(dk, sample, own, heads, 0))
        _store(v_sums, sum_pitch, keys, _rows_of(dv, sample, own, heads, 0))


@kernel_calling(pack_rows, multiply_by_columns, multiply_by_rows, store_rows)
def _attend_in_place(
    task: int, scratch: Floats, q: Buffer, k: Buffer, v: Buffer, mask: Buffer, out: Buffer, roundings: Floats,
    group: int, row_pitch: int, pitch: int, causal: int, scale: float,
) -> None:  # fmt: skip
    """Compute one query's results for a `group` of heads that share keys and values, and copy neither."""
    heads, features, values = shape(q, 1), shape(q, 3), shape(v, 3)
    index, query = divmod(task, shape(q, 2))
    sample, first = divmod(index * group, heads)
    seen = min(shape(k, 2), query + 1) if causal else shape(k, 2)
    rows = group + -group % DOT_ROWS
    factors = at(scratch, LINES * row_pitch)
    scores = at(factors, rows * row_pitch)
    grid, peak = int(get(roundings, 0)), np.float64(get(roundings, 1))
    own = _rows_of(q, sample, first, heads, query)
    pack_factors(own, stride(q, 1), stride(q, 3), group, features, factors, row_pitch, grid, peak, False)
    multiply_by_columns(
        factors, row_pitch, group, _rows_of(k, sample, first, heads, 0), stride(k, 2), stride(k, 3), seen,
        features, scores, pitch, scratch, int(get(roundings, 2)), np.float64(get(roundings, 3)), False,
    )  # fmt: skip
    for i in range(group):
        own_mask = _rows_of(mask, sample, first + i, heads, query)
        _normalise(at(scores, i * pitch), pitch, 1, seen, seen, own_mask, scale)
    sums = factors
    for j in range(0, group * row_pitch, LANES):
        put(sums, j, 0.0)
    multiply_by_rows(
        scores, pitch, group, _rows_of(v, sample, first, heads, 0), stride(v, 2), stride(v, 3), values, seen,
        sums, row_pitch, scratch, int(get(roundings, 4)), np.float64(get(roundings, 5)),
    )  # fmt: skip
    target = _rows_of(out, sample, first, heads, query)
    store_rows(sums, row_pitch, group, values, sums, 0, target, stride(out, 1), 0)


def _attend_few(operands: Sequence[NDArray], roundings: NDArray, causal: bool, scale: float) -> None:
    """Launch `_attend_in_place` on the queries, keys, values, mask and result."""
    q, k, v = operands[:3]
    batch, heads, queries, features = q.shape
    group = math.gcd(heads // k.shape[1], heads // v.shape[1])
    while batch * heads // group * queries < settings.thread_count() and group % 2 == 0:
        group //= 2
    row_pitch, pitch = factor_pitch(max(features, v.shape[3])), factor_pitch(k.shape[2])
    floats = LINES * row_pitch + round_up(group, DOT_ROWS) * (row_pitch + pitch)
    numbers = group, row_pitch, pitch, causal, scale
    _attend_in_place(batch * heads // group * queries, floats, *operands, roundings, *numbers)


def _per_head(like: NDArray, heads: int, features: int, dtype: DType, order: Sequence[int]) -> NDArray:
    shape = len(like), heads, like.shape[2], features
    return memory.empty(shape, dtype, dense_strides(shape, order, dtype.itemsize))


def attention(
    q: NDArray, k: NDArray, v: NDArray, mask: NDArray | None, causal: bool, scale: float, dtype: DType,
    arithmetic: Arithmetic, gradient: NDArray | None = None, *,
    dropout: tuple[float, int | NDArray] = (0.0, 0), order: Sequence[int] = (0, 2, 1, 3),
    sums_outside: Sequence[bool] = (False, False, False), mask_learns: bool = False,
) -> tuple[NDArray, ...]:  # fmt: skip
    """Return the result, or given `gradient` the gradients of q, k, v and, in fp32, a mask that learns.

    Operands are non-empty and 4-D. `k` and `v` may have fewer heads than `q`, but their gradients
    have as many. `sums_outside` says which to leave in fp32, for the caller to add up further.
    `mask` has the scores' shape, and is added to them or says which attend. `dropout` is a probability, and a
    key or the packed bits of the scores to keep. `order` is that of the results' axes in memory."""
    batch, heads, queries, _ = q.shape
    keys = k.shape[2]
    p, source = dropout
    operand_format, gradient_format = formats_of(arithmetic)
    roundings = [rounding(x, dtype, operand_format) for x in (q, k, v)]
    roundings += [] if gradient is None else [rounding(gradient, dtype, gradient_format)]
    mask = NOTHING if mask is None else mask
    if queries <= _FEW_QUERIES and gradient is None and not p:
        out = _per_head(q, heads, v.shape[3], dtype, order)
        _attend_few((q, k, v, mask, out), constant(tuple(roundings)), causal, scale)
        return (out,)
    layout = _lay_out_scratch(keys, max(q.shape[3], v.shape[3]))
    by_mask = NOTHING
    if gradient is None:
        results = [_per_head(q, heads, v.shape[3], dtype, order)]
        shares = min(ceil_div(queries, _QUERIES), ceil_div(settings.thread_count(), batch * heads))
        floats = int(layout.regions[_G])
        outputs = [NOTHING, *results, NOTHING, NOTHING, NOTHING]
    else:
        results = [
            _per_head(x, heads, x.shape[3], FLOAT32 if wide else dtype, order)
            for x, wide in zip((q, k, v), sums_outside, strict=True)
        ]
        if mask_learns:
            by_mask = memory.zeros((batch, heads, queries, keys), FLOAT32)
        shares = 1
        floats = int(layout.regions[-1])
        outputs = [gradient, *results, by_mask]
    bits, key = (NOTHING, source) if isinstance(source, int) else (source, 0)
    arrays = q, k, v, mask, bits, *outputs, layout.regions, layout.tables
    numbers = *layout.sizes, shares, causal, scale, p, key
    _attend(batch * heads * shares, floats, *arrays, constant(tuple(roundings)), *numbers)
    return (*results, by_mask) if mask_learns else tuple(results)
