"""The rules that say whether a run's results are harmed. docs/verdicts.md has the evidence for each."""

from __future__ import annotations

import math
from typing import NamedTuple

from amp.policy.vocabulary import having
from amp.steps.protocol import Backward
from amp.support.messages import printable
from amp.tuning.replay.comparison import Comparison
from amp.tuning.replay.distance import FEWEST_VALUES, WHOLE, Distance, Gap, Part
from amp.tuning.replay.output_distance import CHANCE

GRADIENT_TOLERANCE = 0.1
_VECTOR_TOLERANCE = 0.5
# A step rounds weights, activations and gradients, where a control run moves only the weights.
NOISES = 4.0
_MOST_VANISHED = 0.15  # of a weight's rows
_WORSE_LOSS = 0.1
_MENDED = 3.0
_FEW_NATS = 0.02  # a classifier that has its batches by heart has a loss near 0, whose ratio says nothing
_IN_NATS = having("in_nats")
_LOSS = Part("whole", "loss")


class Harm(NamedTuple):
    """A part of the results that is further from fp32's than it may be."""

    part: Part
    error: float
    limit: float
    text: str


def percent(share: float) -> str:
    """Format a share or an error for a report."""
    return f"{share:.2%}" if math.isfinite(share) else "not finite"


def _error_of(part: Part, distance: Distance) -> float:
    return distance.error if part == WHOLE else distance.parts.get(part, Gap(0.0)).error


def sensitivity(comparison: Comparison, part: Part = WHOLE) -> float | None:
    """Return how far one rounding of the weights moves a part in fp32, if that was measured."""
    return max((_error_of(part, x.distance) / abs(x.roundings) for x in comparison.controls), default=None)


def _is_chance(comparison: Comparison, harm: Harm) -> bool:
    """Return whether a harm goes away at nearby weights, as it does if one near tie has turned."""
    again = comparison.repeated
    if again is None or again.error == math.inf or harm.part == _LOSS:
        return False
    return _error_of(harm.part, again) <= harm.limit


def allowed_error(comparison: Comparison) -> float:
    """Return the error that the results may have as a whole."""
    tolerance = comparison.tolerance
    return tolerance.value + (NOISES * (sensitivity(comparison) or 0.0) if tolerance.is_default else 0.0)


def _judge_part(comparison: Comparison, part: Part, gap: Gap) -> tuple[float, float, str]:
    """Return a part's error, its limit, and what to say if it is over that."""
    tolerance, name = comparison.tolerance.for_each_part, printable(part.name)
    output = f"the output {name!r}" if name else "the output"
    if part.kind == "decision":
        expected = CHANCE * gap.decisions
        limit = max(tolerance, (expected + 3 * math.sqrt(expected) + 1) / gap.decisions)
        differing = f"{round(gap.error * gap.decisions):,} of {gap.decisions:,}"
        return gap.error, limit, f"{differing} decisions in {output} differ from fp32's"
    if part.kind == "output":
        error = gap.error if gap.trimmed is None or not comparison.has_other_choices else gap.trimmed
        return error, tolerance, f"{output} is {percent(error)} off, measured against its spread"
    rounding = comparison.rounding_noise(part.name)
    # A vector's gradient is a plain sum over the batch, whose terms often cancel: a short one's by chance.
    is_vector = gap.length is not None
    is_short = gap.length is not None and gap.length < FEWEST_VALUES
    is_short = is_short and (part.kind, gap.length) != ("vanished", 1)  # a scalar may be a gate that is stuck
    if is_short or rounding > (GRADIENT_TOLERANCE if is_vector else NOISES):
        return gap.error, math.inf, ""
    if part.kind == "gradient":
        tolerance = max(tolerance, _VECTOR_TOLERANCE * is_vector)
        limit = tolerance / gap.step + NOISES * max(rounding, sensitivity(comparison, part) or 0.0)
        return gap.error, limit, f"the gradient of {name} is {percent(gap.error)} off"
    # Where the weights' own noise also removes those rows, they are a unit that is nearly dead anyway.
    limit = _MOST_VANISHED + max(
        (_error_of(part, each.distance) for each in comparison.controls), default=0.0
    )
    where = "" if gap.error == 1 else f" in {gap.error:.0%} of its rows"
    return gap.error, limit, f"the gradient of {name} vanishes{where}"


def _loss_harm(comparison: Comparison) -> Harm | None:
    """Return harm if the loss has sunk into the noise of rounding, so that training can gain no more.

    Sensitivity is large near any minimum. What tells a harmless one apart is that the loss stays as low."""
    exact, low = comparison.exact.loss, comparison.low.loss
    pairs = zip(comparison.controls, comparison.controls[1:], strict=False)
    # Opposite noise moves a chaotic model's loss both ways, and one at its floor only up.
    swings = [abs(a.loss - b.loss) / a.roundings for a, b in pairs if a.roundings == -b.roundings > 0]
    least = _FEW_NATS * any(pair.op in _IN_NATS for pair in comparison.pairs)
    limit = _WORSE_LOSS + (max(swings, default=0.0) + least) / (abs(exact) or math.inf)
    error = (low - exact) / (abs(exact) or math.inf)
    text = f"the loss is {low:.3g} where fp32 reaches {exact:.3g}"
    return Harm(_LOSS, error, limit, text) if error > limit else None


def harms(comparison: Comparison) -> list[Harm]:
    """Return what is harmed, the worst first. Further control runs can only shorten the list."""
    tolerance, backward = comparison.tolerance, comparison.exact.backward
    found = []
    error = comparison.error if comparison.finite else math.inf
    # Outputs are judged each by itself. A recipe's error is far larger, and is judged only as a whole.
    has_recipe = comparison.policy.recipe is not None
    is_judged_whole = backward is not Backward.INFERENCE or has_recipe or not tolerance.is_default
    if error == math.inf or (is_judged_whole and error > allowed_error(comparison)):
        found.append(
            Harm(WHOLE, error, allowed_error(comparison), f"the {backward.measure} is {percent(error)}")
        )
    for part, gap in comparison.distance.parts.items():
        if has_recipe and part.kind != "vanished":
            continue
        error, limit, text = _judge_part(comparison, part, gap)
        if 0 < error <= limit and part in comparison.all_decisions:
            error, limit, text = _judge_part(comparison, part, comparison.all_decisions[part])
        if error > limit:
            found.append(Harm(part, error, limit, text))
    is_in_doubt = backward.has_gradients and not has_recipe and is_strained(comparison)
    if is_in_doubt and (harm := _loss_harm(comparison)):
        found.append(harm)
    found = [each for each in found if not _is_chance(comparison, each)]
    return sorted(found, key=lambda each: (each.part.kind != "vanished", -each.error / each.limit))


def worst_part_error(comparison: Comparison) -> float:
    """Return the largest error of a weight matrix's gradient or of an output, or NaN if none is judged."""
    parts = (each for each in comparison.distance.parts.items() if each[0].kind in ("gradient", "output"))
    judged = (_judge_part(comparison, part, gap) for part, gap in parts if gap.length is None)
    return max((error for error, limit, _ in judged if limit < math.inf), default=math.nan)


def is_mended(before: Comparison, after: Comparison) -> bool:
    """Return whether the worst harm is far smaller in another run, and not merely under its limit."""
    harm = next(iter(harms(before)), None)
    if harm is not None and harm.part == _LOSS:
        return _MENDED * (after.low.loss - after.exact.loss) <= before.low.loss - before.exact.loss
    return harm is None or _MENDED * _error_of(harm.part, after.distance) <= harm.error


def severity(comparison: Comparison) -> float:
    """Return a figure that falls as harms shrink or go, and is 0 with none."""
    return sum(math.log(min(each.error / each.limit, 1e6)) for each in harms(comparison))


def is_strained(comparison: Comparison) -> bool:
    """Return whether the error as a whole is past the tolerance, so that only sensitivity can excuse it."""
    return comparison.error > comparison.tolerance.for_each_part
