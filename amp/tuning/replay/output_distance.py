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
_FEW = 8  # so many rows show a column's spread, and up to so many columns are each an output of their own
_FEWEST_VALUES = 4  # that show a spread at all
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


def _float_sums(
    name: str, gap: NDArray, exact: NDArray, kept: NDArray, is_logits: bool, others: NDArray | None
) -> Iterator[tuple[str, _Sums]]:
    """Yield the sums of an output, and of each column if it has few. All arrays are matrices.

    Logits lose each row's mean, which softmax ignores. Other outputs lose each column's, which no input
    changes. `others` has the values of this output in all batches, if each has too few to show a spread."""
    rows, columns = exact.shape
    if is_logits:
        centred = (exact - _offset(exact, kept, 1)) * kept
        yield name, _sums((gap - _offset(gap, kept, 1)) * kept, centred, exact)
    elif exact.size < _FEWEST_VALUES:
        has_spread = others is not None and len(others) >= _FEWEST_VALUES
        yield name, _sums(gap, others.std(0) if others is not None and has_spread else exact, exact)
    else:
        centred = (exact - _offset(exact, kept, 0 if rows >= _FEW else None)) * kept
        yield name, _sums(gap, centred, exact)
        for at in range(columns if 1 < columns <= _FEW <= rows else 0):
            spread = exact[:, at].std()
            if (
                _FEW * spread < abs(exact[:, at].mean()) and 4 * spread < centred.std()
            ):  # its neighbours hide it
                yield f"{name}[..., {at}]", _sums(gap[:, at], centred[:, at], exact[:, at])


def _without_masks(found: NDArray, exact: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """Return both arrays as matrices with zeros where both hold a mask's fill, and where they do not."""
    found, exact = (each.reshape(-1, each.shape[-1] if each.ndim > 1 else 1) for each in (found, exact))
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
    return ids.dtype.kind in "iu" and ids.ndim > 0 and ids.shape[-1] > 2 and bool(np.diff(np.sort(ids)).all())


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
    elif exact.size:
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


def lone_values(outcome: Outcome) -> dict[str, NDArray]:
    """Return the float outputs that have too few values to show their spread within one batch."""
    outputs = _by_name(outcome).items()
    return {key[0]: x.reshape(-1) for key, (_, x) in outputs if key[1] and 0 < x.size < _FEWEST_VALUES}


@np.errstate(all="ignore")
def of_outputs(found: Outcome, exact: Outcome, all_batches: Mapping[str, NDArray] | None = None) -> Distance:
    """Return the distance between two inference runs. `all_batches` has `lone_values`, a row a batch."""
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
            for label, *counts in _decisions(name, low, wanted):
                decisions[label] += counts
            different, size = _resized(low, wanted) if low.shape != wanted.shape else (0, wanted.size)
            tokens += size - (different or (low.shape == wanted.shape and np.sum(low != wanted))), size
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
    if floats:
        return Distance(relative(*whole), parts, Agreement(*map(int, top)))
    return Distance(
        float(1 - tokens[0] / tokens[1]) if tokens[1] else 0.0, parts, Agreement(*map(int, tokens))
    )
