"""From a policy to one class for each op name of a target that has no scopes, and whose ops share names."""

from __future__ import annotations

import functools
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

from amp.policy import Policy, entries, vocabulary
from amp.support.dtypes import FLOAT32


class Translation(NamedTuple):
    """A policy in a target's own terms, as JSON data, and each way in which the target will still differ."""

    settings: dict[str, Any]
    notes: list[str]


class Behaviour(IntEnum):
    """What happens to an op, ordered so that the larger is the safer."""

    WHITE = 0
    FOLLOWS = 1
    BLACK = 2


@dataclass
class Plan:
    policy: Policy  # without scoped entries
    classes: dict[str, Behaviour] = field(default_factory=dict)  # by the target's names
    notes: list[str] = field(default_factory=list)


class _Obstacle(NamedTuple):
    cause: str
    widening: str | None  # what widening does about it, if anything can


@functools.cache
def table(target: str) -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name(f"{target.lower()}.toml").read_text("utf-8"))


def joined(names: Iterable[str]) -> str:
    return ", ".join(sorted(names))


def behaviour(policy: Policy, op: str) -> Behaviour:
    """Found by asking, so the device's lists, its missing kernels and the level all count."""
    if policy.level == "O0" or policy.explain(op, policy.dtype).dtype == FLOAT32:
        return Behaviour.BLACK
    return Behaviour.FOLLOWS if policy.explain(op, FLOAT32).dtype == FLOAT32 else Behaviour.WHITE


def behaviour_off_the_lists(policy: Policy) -> Behaviour:
    if policy.level in ("O0", "OD"):
        return Behaviour.BLACK
    return Behaviour.WHITE if policy.level == "O2" and not policy.use_promote else Behaviour.FOLLOWS


def _computing_ops() -> list[str]:
    return [op for op, info in vocabulary.OPS.items() if info.kind != "view"]


def _without_scopes(policy: Policy, target: str, obstacles: list[_Obstacle]) -> Policy:
    scoped = policy.scoped_entries
    white, black = policy.custom_white_list - scoped, policy.custom_black_list - scoped
    bare = replace(policy, custom_white_list=white, custom_black_list=black)
    level = policy.level
    for entry in sorted(scoped) if level != "O0" else ():
        op, cause = entries.split(entry)[0], f"{entry!r} names modules, and {target}'s lists are global"
        wanted = Behaviour.WHITE if entry in policy.custom_white_list else Behaviour.BLACK
        if op != entries.ANY_OP and (op not in _computing_ops() or behaviour(bare, op) == wanted):
            continue  # it changes nothing
        if wanted == Behaviour.WHITE:
            obstacles.append(_Obstacle(cause, "the entry is left out"))
        elif op == entries.ANY_OP:
            obstacles.append(_Obstacle(cause, "every op runs in fp32, which turns mixed precision off"))
            level = "O0"
        else:
            obstacles.append(_Obstacle(cause, f"{op} runs in fp32 in every module"))
            white, black = white - {op}, black | {op}
    return replace(bare, level=level, custom_white_list=white, custom_black_list=black)


def _classify_names(plan: Plan, target: str, custom: frozenset[str], obstacles: list[_Obstacle]) -> None:
    """A name that several ops share takes the safest of their classes."""
    sharing: dict[str, dict[str, Behaviour]] = {}
    for op, names in table(target)["names"].items():
        for name in names:
            sharing.setdefault(name, {})[op] = behaviour(plan.policy, op)
    disputed: dict[frozenset[str], list[str]] = {}
    for name, wishes in sharing.items():
        plan.classes[name] = max(wishes.values())
        if len(set(wishes.values())) > 1:
            disputed.setdefault(frozenset(wishes), []).append(name)
    for ops, names in disputed.items():
        safest = plan.classes[names[0]]
        overruled = joined(op for op in ops if sharing[names[0]][op] != safest)
        cause = f"{target} runs {joined(ops)} all as {joined(names)}, and the policy treats them differently"
        outcome = (
            f"{overruled} will {'run in fp32' if safest == Behaviour.BLACK else 'follow the inputs'} too"
        )
        if ops & custom:
            obstacles.append(_Obstacle(f"{cause} (put them on one list)", outcome))
        else:
            plan.notes.append(f"{cause}: {outcome}")


def _report_nameless(plan: Plan, target: str, custom: frozenset[str], obstacles: list[_Obstacle]) -> None:
    nameless = set(_computing_ops()) - table(target)["names"].keys()
    for op in sorted(nameless & custom):
        widening = "the entry is left out" if op in plan.policy.custom_white_list else None
        obstacles.append(_Obstacle(f"{op!r} has no known name in {target}", widening))
    usual = behaviour_off_the_lists(plan.policy)
    if listed := [op for op in nameless - custom if behaviour(plan.policy, op) != usual]:
        plan.notes.append(
            f"{plan.policy.profile.name} lists ops with no known name in {target}, "
            f"which are left to its own rules: {joined(listed)}"
        )


def _refusal(target: str, obstacles: list[_Obstacle]) -> ValueError:
    lines = [
        f"- {cause}. " + (f"Widened, {widening}." if widening else "No widening helps; remove the entry.")
        for cause, widening in obstacles
    ]
    way_out = "Change the policy, or accept the widening with --widen (widen=True in Python)."
    can_widen = any(obstacle.widening for obstacle in obstacles)
    return ValueError("\n".join([f"{target} cannot express this policy:", *lines, *[way_out] * can_widen]))


def plan_for(policy: Policy, target: str, widen: bool) -> Plan:
    """Widening only ever moves an op towards fp32, so what the policy keeps safe stays safe."""
    policy.require_support(policy.profile)
    obstacles: list[_Obstacle] = []
    plan = Plan(_without_scopes(policy, target, obstacles))
    custom = plan.policy.custom_white_list | plan.policy.custom_black_list
    if plan.policy.level == "O0":
        custom = frozenset()
    _classify_names(plan, target, custom, obstacles)
    _report_nameless(plan, target, custom, obstacles)
    if refused := [obstacle for obstacle in obstacles if not (widen and obstacle.widening)]:
        raise _refusal(target, refused)

    plan.notes[:0] = [f"widened: {cause}, so {widening}" for cause, widening in obstacles]
    caveats: Mapping[str, str] = table(target).get("caveats", {})
    for op in sorted(custom):
        if op not in _computing_ops():
            plan.notes.append(f"{op!r} is left out: {op} is never cast, so the entry has no effect")
        elif op in plan.policy.custom_white_list and behaviour(plan.policy, op) == Behaviour.BLACK:
            plan.notes.append(f"{op!r} is exported as black: {plan.policy.explain(op).reason}")
        elif op in caveats:
            plan.notes.append(f"{op!r}: {caveats[op]}")
    return plan
