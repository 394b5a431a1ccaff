"""How far the outputs of an inference run are from fp32's: floats less their offsets, and decisions."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from amp.steps.protocol import Outcome
from amp.support.dtypes import FLOAT16, FLOATS, LARGEST, NDArray
from amp.tuning.replay.distance import Agreement, Distance, Gap, Part, relative

CHANCE = 0.05  # the share of decisions that are near ties, which any rounding may turn
_MASKED = -LARGEST[FLOAT16]  # a mask's fill is its dtype's lowest value, or -inf
_FEWEST_ROWS = 4  # that show a spread
_FEW = 8  # so many rows show that of one column, and so many decisions which answer is the usual one
_MOST_COLUMNS = 32  # an output with more is one vector, and no table of quantities
_WIDEST_KEPT = 1 << 13
_FARTHEST_SHIFT = 4
_SHIFTED = 0.1  # a shift leaves more error than this, and undoing it leaves less than this share of that
_RUINED = 0.5
_MOST_MATCHED = 1 << 26  # differences that are taken to pair up the rows of two selections
_NO_SPREAD = 1e-6  # of the offset: such values are one constant, but for fp32's own rounding
_NEAR_TIE = -math.log(0.8)  # in logits: the runner-up has four fifths of the probability


class _Sums(NamedTuple):
    """Sums of squares of one output."""

    difference: float
    trimmed: float  # without the worst values
    spread: float


def _offset(values: NDArray, kept: NDArray, axis: int | None) -> NDArray:
    """Return the mean of the kept values along an axis. The others are zero."""
    mean: NDArray = values.sum(axis, np.float64, keepdims=True) / np.maximum(kept.sum(axis, keepdims=True), 1)
    return mean.astype(values.dtype)


def _sums(gap: NDArray, centred: NDArray, exact: NDArray) -> _Sums:
    """Return the sums for errors and for fp32's values, with and without their offset."""
    errors = np.square(gap, dtype=np.float64).reshape(-1)
    kept = math.ceil((1 - CHANCE) * errors.size)
    spread, whole = (float(np.square(each, dtype=np.float64).sum()) for each in (centred, exact))
    trimmed = np.partition(errors, kept - 1)[:kept].sum()
    return _Sums(float(errors.sum()), float(trimmed), spread if spread > _NO_SPREAD**2 * whole else whole)


def _with_shifts(sums: _Sums, gap: NDArray, exact: NDArray) -> _Sums:
    """Lower the trimmed error if the rows are right but a few places off, as after a choice that turned."""
    if len(exact) < _FEW or sums.trimmed < _SHIFTED**2 * sums.spread:
        return sums
    found, shifts = exact + gap, range(-_FARTHEST_SHIFT, _FARTHEST_SHIFT + 1)
    nearest = np.min([np.square(np.roll(found, shift, 0) - exact).sum(1) for shift in shifts], 0)
    trimmed = np.sort(nearest)[: math.ceil((1 - CHANCE) * len(exact))].sum()
    return sums._replace(trimmed=trimmed) if trimmed < _SHIFTED**2 * sums.trimmed else sums


def _float_sums(
    name: str, gap: NDArray, exact: NDArray, kept: NDArray, is_logits: bool, others: NDArray | None
) -> Iterator[tuple[str, _Sums]]:
    """Yield the sums of an output, and of any column that its neighbours would hide. All are matrices.

    Logits lose each row's mean, which softmax ignores. Other outputs lose each column's, which no input
    changes. `others` has this output's rows from all batches, if each has too few to show a spread."""
    rows, columns = exact.shape
    if is_logits:
        centred = (exact - _offset(exact, kept, 1)) * kept
        yield name, _sums((gap - _offset(gap, kept, 1)) * kept, centred, exact)
        return
    if others is not None and others.shape[1] == columns and len(others) >= _FEWEST_ROWS:
        rows, centred = len(others), np.nan_to_num(others.std(0)) * kept
    elif exact.size >= _FEWEST_ROWS:
        centred = (exact - _offset(exact, kept, 0 if rows >= _FEWEST_ROWS else None)) * kept
    else:
        centred = exact
    yield name, _with_shifts(_sums(gap, centred, exact), gap, exact)
    if 1 < columns <= _MOST_COLUMNS and rows >= _FEW:
        errors, spreads, sizes = (
            np.sqrt(np.square(x, dtype=np.float64).mean(0)) for x in (gap, centred, exact)
        )
        usual = math.sqrt(np.square(spreads).mean())
        has_offset = (sizes > _FEW * spreads) & (columns <= _FEW)
        # The rest of a small column may be a tail, such as that of a probability, which nobody reads.
        is_ruined = (errors > _RUINED * spreads) & (spreads > 1e-4 * usual)
        for at in np.flatnonzero((4 * spreads < usual) & (has_offset | is_ruined)):
            yield f"{name}[..., {at}]", _sums(gap[:, at], centred[:, at], exact[:, at])


def _nearest(rows: NDArray, among: NDArray) -> NDArray:
    """Return the squared distances of the rows, or of a sample, from their nearest among the others."""
    chosen = rows[:: math.ceil(len(rows) * among.size / _MOST_MATCHED)].astype(np.float64)
    return np.array([np.square(among - each).sum(1).min() for each in chosen])


def _selection_sums(found: NDArray, exact: NDArray) -> _Sums | None:
    """Return the sums of two selections of different lengths, with each row held against its nearest."""
    axes = [
        at for at, sizes in enumerate(zip(found.shape, exact.shape, strict=False)) if sizes[0] != sizes[1]
    ]
    if found.ndim != exact.ndim or len(axes) != 1 or min(found.shape[axes[0]], exact.shape[axes[0]]) < _FEW:
        return None
    found, exact = (np.moveaxis(x, axes[0], 0).reshape(x.shape[axes[0]], -1) for x in (found, exact))
    if not found.size or not np.isfinite(exact).all():
        return None
    # What only one of them holds has no partner. The decision on their lengths judges that.
    paired = (1 - CHANCE) * min(len(found), len(exact)) / max(len(found), len(exact))
    distances = (np.sort(_nearest(*each)) for each in ((found, exact), (exact, found)))
    error = len(exact) * max(each[: math.ceil(paired * len(each))].mean() for each in distances)
    return _sums(np.sqrt([error]), exact - exact.mean(0), exact)


def _as_matrix(array: NDArray) -> NDArray:
    return array.reshape(-1, array.shape[-1] if array.ndim > 1 else 1)


def _without_masks(found: NDArray, exact: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """Return both arrays as matrices with zeros where both hold a mask's fill, and where they do not."""
    found, exact = _as_matrix(found), _as_matrix(exact)
    if exact.min() > _MASKED:
        return found, exact, np.broadcast_to(True, exact.shape)
    is_other_fill = (found == _MASKED) | ((exact <= -1e9) & (found <= _MASKED))
    kept = ~((exact <= _MASKED) & ((found == exact) | is_other_fill))
    return np.where(kept, found, 0), np.where(kept, exact, 0), kept


def _id_columns(exact: NDArray) -> list[int]:
    """Return the columns of a float matrix that hold ids: whole numbers, beyond those of pixels."""
    columns = exact.T if exact.shape[1] <= _FEW <= len(exact) else ()
    return [at for at, each in enumerate(columns) if each.max() > 256 and np.array_equal(each, each.round())]


def _is_ranking(ids: NDArray) -> bool:
    """Return whether each row lists distinct ids, as `topk` and `argsort` give them."""
    return ids.dtype.kind in "iu" and ids.size > 2 and ids.shape[-1] > 2 and bool(np.diff(np.sort(ids)).all())


def _misplaced(found: NDArray, exact: NDArray) -> NDArray:
    """Return which ids of a ranking have moved by over a quarter of their place. Neighbours swap freely."""
    length = exact.shape[-1]
    found, exact = (each.reshape(-1, length).astype(np.int64) for each in (found, exact))
    rows = np.arange(len(exact))[:, None] * (np.ptp([found, exact]) + 1)  # which make all ids distinct
    order = np.argsort(listed := (found + rows).reshape(-1))
    at = order[np.searchsorted(listed, exact + rows, sorter=order).clip(max=listed.size - 1)]
    places = np.where(listed[at] == exact + rows, at % length, length)
    moved: NDArray = np.abs(places - np.arange(length)) > np.ceil(np.arange(length) / 4)
    return moved


def _decisions(name: str, found: NDArray, exact: NDArray) -> Iterator[tuple[str, int, int]]:
    """Yield how many of an array's decisions differ, and of how many.

    Where both runs give the usual answer, such as "background", nothing is counted."""
    if found.shape != exact.shape:  # a selection of another length, or a text that ends elsewhere
        yield name, *_resized(found, exact)
    elif _is_ranking(exact) and found.dtype == exact.dtype:
        yield name, int(_misplaced(found, exact).sum()), exact.size
        yield f"{name}[..., 0]", int(np.sum(found[..., 0] != exact[..., 0])), exact[..., 0].size
    elif exact.size < _FEW:
        yield name, int(np.sum(found != exact)), exact.size
    else:
        labels, counts = np.unique(exact, return_counts=True)
        usual = labels[counts.argmax()]
        yield name, int(np.sum(found != exact)), int(np.sum((found != usual) | (exact != usual)))


def _resized(found: NDArray, exact: NDArray) -> tuple[int, int]:
    """Return how many items one selection has that the other lacks, and how many the longer has."""
    if exact.dtype in FLOATS or found.dtype in FLOATS or exact.ndim != 1 or found.ndim != 1:
        lengths = next((x for x in zip(found.shape, exact.shape, strict=False) if x[0] != x[1]), None)
        fewer, more = sorted(lengths or (found.size, exact.size))
        return more - fewer, more
    longer = max(found.size, exact.size)
    return longer - (Counter(found.tolist()) & Counter(exact.tolist())).total(), longer


def _top_tokens(found: NDArray, exact: NDArray) -> tuple[Agreement, int]:
    """Return how often logits pick fp32's token, and how often they pick one that is no near tie with it."""
    picked = found.argmax(-1)
    same = (picked == exact.argmax(-1)) & ~np.isnan(found.max(-1))
    regret = exact.max(-1) - np.take_along_axis(exact, picked[..., None], -1)[..., 0]
    return Agreement(int(same.sum()), same.size), int(np.sum(regret > _NEAR_TIE))


def _by_name(outcome: Outcome) -> dict[tuple[str, bool, int], tuple[int, NDArray]]:
    """Return each output with its position, under a key that is the same in every run."""
    seen: Counter[tuple[str, bool]] = Counter()
    found = {}
    for position, (name, array) in enumerate(zip(outcome.names, outcome.results, strict=True)):
        assert array is not None
        key = name, array.dtype in FLOATS
        found[*key, seen[key]] = position, array
        seen[key] += 1
    return found


def lone_rows(outcome: Outcome) -> dict[str, NDArray]:
    """Return, as matrices, the float outputs that have too few rows to show their spread within one batch."""
    matrices = {key[0]: _as_matrix(x) for key, (_, x) in _by_name(outcome).items() if key[1] and x.size}
    few = {name: x for name, x in matrices.items() if len(x) < _FEWEST_ROWS and x.shape[1] <= _WIDEST_KEPT}
    return {name: np.asarray(x) for name, x in few.items()}


@np.errstate(all="ignore")
def of_outputs(found: Outcome, exact: Outcome, all_batches: Mapping[str, NDArray] | None = None) -> Distance:
    """Return the distance between two inference runs. `all_batches` has the `lone_rows` of all."""
    ours, theirs = _by_name(found), _by_name(exact)
    floats: defaultdict[str, NDArray] = defaultdict(lambda: np.zeros(3))
    decisions: defaultdict[str, NDArray] = defaultdict(lambda: np.zeros(2, int))
    whole, tokens, top = np.zeros(2), np.zeros(2, int), np.zeros(2, int)
    for key in {**theirs, **ours}:
        name, is_float, _ = key
        (_, low), (position, wanted) = (each.get(key, (-1, np.zeros(0, int))) for each in (ours, theirs))
        if is_float and not np.all(low < math.inf):
            return Distance(math.inf)
        if not is_float or low.shape != wanted.shape:
            judged = list(_decisions(name, low, wanted))
            for label, *counts in judged:
                decisions[label] += counts
            size = max(judged[0][2], wanted.size if low.shape == wanted.shape else 0)
            tokens += size - judged[0][1], size
            if is_float and (sums := _selection_sums(low, wanted)):
                floats[name] += sums
                whole += sums.difference, np.square(wanted, dtype=np.float64).sum()
        elif wanted.size:
            if position in exact.maybe_logits:
                agreement, lost = _top_tokens(low, wanted)
                top += agreement
                if position in exact.logits:
                    decisions[f"{name}.argmax(-1)"] += lost, agreement.positions
            low, wanted, kept = _without_masks(low, wanted)
            for at in _id_columns(wanted):
                decisions[f"{name}[..., {at}]"] += np.sum(low[:, at] != wanted[:, at]), len(wanted)
            gap, others = low - wanted, (all_batches or {}).get(name)
            whole += [np.square(each, dtype=np.float64).sum() for each in (gap, wanted)]
            for label, sums in _float_sums(name, gap, wanted, kept, position in exact.logits, others):
                floats[label] += sums
    if not math.isfinite(whole[0]):
        return Distance(math.inf)
    parts = {
        Part("output", name): Gap(relative(difference, spread), trimmed=relative(trimmed, spread))
        for name, (difference, trimmed, spread) in floats.items()
    }
    parts |= {Part("decision", name): Gap(k / n, int(n)) for name, (k, n) in decisions.items() if n}
    if whole[1] or whole[0] or (floats and not tokens[1]):
        return Distance(relative(*whole), parts, Agreement(*map(int, top)))
    return Distance(
        float(1 - tokens[0] / tokens[1]) if tokens[1] else 0.0, parts, Agreement(*map(int, tokens))
    )
