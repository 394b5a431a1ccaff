"""A policy as the arguments of `paddle.amp.auto_cast`."""

from __future__ import annotations

from amp.casting.context import as_policy
from amp.export.lists import Behaviour, Translation, behaviour_off_the_lists, joined, plan_for, table
from amp.policy import Policy
from amp.support.files import PathLike

_TARGET = "Paddle"


def _built_in(name: str, policy: Policy) -> Behaviour:
    lists = table(_TARGET)["built_in"]
    if policy.level == "O0":
        return Behaviour.BLACK
    if name in lists["white"]:
        return Behaviour.WHITE
    if name in lists["black_at_o1_and_o2"] or (policy.level == "O1" and name in lists["black_at_o1"]):
        return Behaviour.BLACK
    return behaviour_off_the_lists(policy)


def to_paddle(policy: Policy | PathLike, *, widen: bool = False) -> Translation:
    """Keyword arguments for `paddle.amp.auto_cast` that turn Paddle's own lists into the policy's.

    An entry that Paddle cannot express raises, unless `widen` allows more ops in fp32 in its place.
    """
    plan = plan_for(as_policy(policy), _TARGET, widen)
    policy = plan.policy
    changes = {name: wanted for name, wanted in plan.classes.items() if wanted != _built_in(name, policy)}
    # A custom list moves an op to the other list, never off both. fp32 is the safe stand-in for that.
    if stuck := [name for name, wanted in changes.items() if wanted == Behaviour.FOLLOWS]:
        plan.notes.append(
            "Paddle cannot take an op off its lists, so these will run in fp32 where the policy "
            f"follows their inputs: {joined(stuck)}"
        )
    if policy.level == "O2":
        plan.notes.append(f"for 16-bit weights, call paddle.amp.decorate(level='O2', dtype='{policy.dtype}')")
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
    return Translation(settings, plan.notes)
