"""Running a case in fp32 once more, which shows whether the step repeats and how noisy its gradients are."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from amp.steps.protocol import Backward, Outcome, Results
from amp.support.messages import place, printable
from amp.tuning.replay.distance import Distance, Part, of_gradients
from amp.tuning.replay.output_distance import of_outputs
from amp.tuning.replay.trace import Trace

_PROBE_SCALE = 65536.0  # a power of two, so that in fp32 it changes no digit
_UNEVEN_SCALE = 0.7  # which turns every rounding of a backward pass, and so shows fp32's own noise
# It leaves room for an accelerator's atomic sums, and is a tenth of the least error that is traced to an op.
_REPEATS_WITHIN = 1e-3

RunAgain = Callable[[float, Trace | None], Outcome]  # at a loss scale, with or without a trace


class UnrepeatableStep(ValueError):
    """Two fp32 runs of one batch disagree, so no run can be compared with another."""


class Repeat(NamedTuple):
    """What a second run showed."""

    is_scaled: bool  # whether hand-written gradients come out scaled
    noise: dict[str, float]  # how far each weight's gradient moves with fp32's own rounding


def shapes(results: Results) -> list[object]:
    return [None if each is None else each.shape for each in results]


def repeat(run: RunAgain, first: Outcome, trace: Trace, *, finite: bool, takes_scaler: bool) -> Repeat:
    """Run again at another scale, and raise if the runs disagree.

    For a function with a scaler the scale is high, which shows the trace which values are gradients."""
    has_tape = first.backward is Backward.TAPE
    if not (finite or takes_scaler):  # the step fails in fp32, and nothing will be compared
        return Repeat(False, {})
    scale = _PROBE_SCALE if takes_scaler else _UNEVEN_SCALE if has_tape else 1.0
    probe = type(trace)(reference=True)
    second = run(scale, probe if takes_scaler else None)
    if takes_scaler:
        trace.find_gradients(probe)
    if not finite:
        return Repeat(first.backward.has_gradients, {})
    has_same_loss = not abs(second.loss - first.loss) > _REPEATS_WITHIN * abs(first.loss)
    factors = (1.0, scale) if takes_scaler else (scale,)  # the function may unscale its gradients itself
    for factor in factors if has_same_loss else ():
        if (apart := _agreement(second, first, factor)) is not None:
            return Repeat(factor == _PROBE_SCALE and first.backward.has_gradients, _noise(first, apart))
    third = run(1.0, probe := type(trace)(reference=True))
    repeats = scale != 1 and _agreement(third, first, 1.0) is not None
    if repeats and has_tape and has_same_loss:  # a hook clips the gradients, or all of them are noise
        return Repeat(False, {})
    if repeats and takes_scaler:
        raise UnrepeatableStep(
            "the gradients change with the loss scale by more than that factor; scale the loss's "
            "gradient once, and call scaler.unscale_(gradients) before clipping or a weight decay"
            if has_same_loss
            else "the loss changes with the loss scale; return the loss unscaled"
        )
    raise UnrepeatableStep(_why_unrepeatable(first, second, trace, probe))


def _agreement(second: Outcome, first: Outcome, factor: float) -> Distance | None:
    """Return the distance between two fp32 runs, or None if they disagree."""
    if shapes(second.results) != shapes(first.results):
        return None
    is_inference = first.backward is Backward.INFERENCE
    apart = of_outputs(second, first) if is_inference else of_gradients(second, first, factor)
    return apart if apart.error <= _REPEATS_WITHIN else None


def _noise(outcome: Outcome, repeated: Distance) -> dict[str, float]:
    """Return the noise of each weight's gradient. A negligible one is all noise."""
    gaps = {name: repeated.parts.get(Part("gradient", name)) for name in outcome.names}
    if outcome.backward is not Backward.TAPE:  # nothing was measured, and a vector's terms may cancel
        return {name: math.inf if gap is None or gap.length else 0.0 for name, gap in gaps.items()}
    return {name: math.inf if gap is None else gap.error for name, gap in gaps.items()}


def _why_unrepeatable(first: Outcome, second: Outcome, trace: Trace, other: Trace) -> str:
    """Return the message for two fp32 runs that disagree, with the first op at which they part."""
    what = "different gradients" if first.backward.has_gradients else "different outputs"
    if abs(second.loss - first.loss) > 0:
        what = f"the losses {first.loss:.6g} and {second.loss:.6g}"
    opening = f"two fp32 runs of one batch gave {what}, so no run can be compared with another"
    if (record := trace.first_difference(other)) is None:
        return (
            f"{opening}. Their ops agree, so look for noise or state in a gradient hook or after the last "
            "op, and start hand-written gradients from zero in each call"
        )
    line = f" ({printable(record.source)})" if record.source else ""
    return (
        f"{opening}. They first differ at {place(record.op, record.module)}{line}, which most likely depends "
        "on a generator that is unseeded or out of amp's reach, or on a counter, a clock or an iterator "
        "outside the model. Keep such state, and a seeded generator, in the model or the batch"
    )
