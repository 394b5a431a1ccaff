"""A policy as the arguments of `paddle.amp.auto_cast`."""

from __future__ import annotations

from amp.casting.context import as_policy
from amp.export.shares import Shares, note_on_widening, read_shares
from amp.export.translation import Behaviour, Classification, Translation, joined, unlisted_behaviour
from amp.policy.policy import Policy
from amp.policy.targets import table
from amp.support.dtypes import FLOAT16
from amp.support.files import PathLike

_TARGET = "Paddle"


def _built_in(name: str, policy: Policy) -> Behaviour:
    """Return the class that Paddle's own lists give an op name, at the policy's level and dtype."""
    lists = table(_TARGET)["built_in"]
    if policy.level == "O0":
        return Behaviour.BLACK
    if name in lists["white"] or (policy.dtype == FLOAT16 and name in lists["white_in_float16"]):
        return Behaviour.WHITE
    if name in lists["black_at_o1_and_o2"] or (policy.level == "O1" and name in lists["black_at_o1"]):
        return Behaviour.BLACK
    return unlisted_behaviour(policy)


def classes_in_paddle(classified: Classification) -> dict[str, Behaviour]:
    """Return the class that each op name will really have in Paddle.

    A custom list moves an op to the other list, never off both. fp32 is the safe stand-in for that."""
    return {
        name: Behaviour.BLACK if wanted == Behaviour.FOLLOWS != _built_in(name, classified.policy) else wanted
        for name, wanted in classified.classes.items()
    }


def to_paddle(policy: Policy | PathLike, *, widen: bool = False, shares: Shares | None = None) -> Translation:
    """Return the arguments of `paddle.amp.auto_cast` that turn Paddle's own lists into the policy's.

    An entry that Paddle cannot express raises, unless `widen` allows more ops in fp32 in its place. A note
    then says how much 16-bit work is left, going by `shares`: a tuning's, or those in a tuned policy's file.
    """
    classified = Classification(as_policy(policy), _TARGET, widen)
    notes = classified.notes
    if classified.obstacles:
        notes.append(note_on_widening(_TARGET, classes_in_paddle(classified), shares or read_shares(policy)))
    policy = classified.policy
    changes = {
        name: wanted for name, wanted in classified.classes.items() if wanted != _built_in(name, policy)
    }
    if stuck := [name for name, wanted in changes.items() if wanted == Behaviour.FOLLOWS]:
        notes.append(
            "Paddle cannot take an op off its lists, so these will run in fp32 where the policy "
            f"follows their inputs: {joined(stuck)}"
        )
    if policy.level == "O2":
        notes.append(f"for 16-bit weights, call paddle.amp.decorate(level='O2', dtype='{policy.dtype}')")
    if policy.loss_scale is not None:
        notes.append(f"start from paddle.amp.GradScaler(init_loss_scaling={policy.loss_scale})")
    settings = {
        "custom_white_list": sorted(name for name, wanted in changes.items() if wanted == Behaviour.WHITE),
        "custom_black_list": sorted(
            name
            for name, wanted in changes.items()
            if wanted != Behaviour.WHITE and _built_in(name, policy) != Behaviour.BLACK
        ),
        "level": policy.level,
        "dtype": policy.dtype.name,
        "use_promote": policy.use_promote,
    }
    return Translation(settings, notes)
