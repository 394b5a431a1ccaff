"""Translating a policy to the op lists of a target, which have no scopes and give several ops one name."""

from __future__ import annotations

import functools
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

from amp.policy import entries, vocabulary
from amp.policy.policy import Policy
from amp.support.dtypes import FLOAT32


class Translation(NamedTuple):
    """A policy in a target's own terms, as JSON data, and each way in which the target will still differ."""

    settings: dict[str, Any]
    notes: list[str]


class Behaviour(IntEnum):
    """An op's class: 16 bits, its inputs' dtype, or fp32. The larger value is the safer."""

    WHITE = 0
    FOLLOWS = 1
    BLACK = 2


@dataclass
class Classification:
    """The class of each of a target's op names under one policy."""

    policy: Policy  # without scoped entries
    classes: dict[str, Behaviour] = field(default_factory=dict)  # by the target's names
    notes: list[str] = field(default_factory=list)
    was_widened: bool = False


class _Obstacle(NamedTuple):
    """Something in the policy that the target cannot express."""

    cause: str
    widening: str | None  # what widening does about it, if anything can


@functools.cache
def table(target: str) -> dict[str, Any]:
    """Return the target's data file, which holds its op names, lists and recipes."""
    return tomllib.loads(Path(__file__).with_name(f"{target.lower()}.toml").read_text("utf-8"))


def joined(names: Iterable[str]) -> str:
    """Return the names sorted and separated by commas."""
    return ", ".join(sorted(names))


def behaviour(policy: Policy, op: str) -> Behaviour:
    """Return the op's class under the policy, counting the device's lists, missing kernels and the level."""
    if policy.level == "O0" or policy.explain(op, policy.dtype).dtype == FLOAT32:
        return Behaviour.BLACK
    return Behaviour.FOLLOWS if policy.explain(op, FLOAT32).dtype == FLOAT32 else Behaviour.WHITE


def unlisted_behaviour(policy: Policy) -> Behaviour:
    """Return the class of an op that is on no list."""
    if policy.level in ("O0", "OD"):
        return Behaviour.BLACK
    return Behaviour.WHITE if policy.level == "O2" and not policy.use_promote else Behaviour.FOLLOWS


def class_of(op: str, target: str, classes: Mapping[str, Behaviour]) -> Behaviour:
    """Return the safest class among the target's names for the op."""
    return max(classes[name] for name in table(target)["names"][op])


def _computing_ops() -> list[str]:
    """Return every op but the views, which are never cast."""
    return [op for op, info in vocabulary.OPS.items() if info.kind != "view"]


def _product_ops() -> frozenset[str]:
    return frozenset(op for op, info in vocabulary.OPS.items() if info.kind in ("matmul", "conv"))


def _without_scopes(policy: Policy, target: str, obstacles: list[_Obstacle]) -> Policy:
    """Return the policy with its scoped entries widened or dropped, adding an obstacle for each change."""
    scoped = policy.scoped_entries
    white, black = policy.custom_white_list - scoped, policy.custom_black_list - scoped
    bare = replace(policy, custom_white_list=white, custom_black_list=black)
    level = policy.level
    for entry in sorted(scoped) if level != "O0" else ():
        op = entries.split(entry)[0]
        cause = f"{entry!r} names modules, and {target}'s lists are global"
        wanted = Behaviour.WHITE if entry in policy.custom_white_list else Behaviour.BLACK
        if op in vocabulary.OPS and (op not in _computing_ops() or behaviour(bare, op) == wanted):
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


def _classify_names(
    classified: Classification, target: str, custom: frozenset[str], obstacles: list[_Obstacle]
) -> None:
    """Fill in the class of each of the target's names. A shared name takes the safest of its ops' classes."""
    sharing: dict[str, dict[str, Behaviour]] = {}
    for op, names in table(target)["names"].items():
        for name in names:
            sharing.setdefault(name, {})[op] = behaviour(classified.policy, op)
    conflicts: dict[frozenset[str], list[str]] = {}
    for name, wanted_by in sharing.items():
        classified.classes[name] = max(wanted_by.values())
        if len(set(wanted_by.values())) > 1:
            conflicts.setdefault(frozenset(wanted_by), []).append(name)
    for ops, names in conflicts.items():
        safest = classified.classes[names[0]]
        overruled = joined(op for op in ops if sharing[names[0]][op] != safest)
        cause = f"{target} runs {joined(ops)} all as {joined(names)}, and the policy treats them differently"
        outcome = (
            f"{overruled} will {'run in fp32' if safest == Behaviour.BLACK else 'follow the inputs'} too"
        )
        loses_product = any(sharing[names[0]][op] == Behaviour.WHITE for op in ops & _product_ops())
        if ops & custom or loses_product:
            obstacles.append(_Obstacle(f"{cause} (put them on one list)", outcome))
        else:
            classified.notes.append(f"{cause}: {outcome}")


def _handle_unnamed_ops(
    classified: Classification, target: str, custom: frozenset[str], obstacles: list[_Obstacle]
) -> None:
    """Pass on entries for the target's own ops, and report listed ops that it has no name for."""
    own = table(target).get("own", ())
    foreign = custom - vocabulary.OPS.keys()  # names of another framework, for ops that amp never runs
    for name in foreign.intersection(own):
        is_white = name in classified.policy.custom_white_list
        classified.classes[name] = Behaviour.WHITE if is_white else Behaviour.BLACK
    unnamed = ({*_computing_ops(), *foreign} - table(target)["names"].keys()).difference(own)
    for op in sorted(unnamed & custom):
        widening = "the entry is left out" if op in classified.policy.custom_white_list else None
        obstacles.append(_Obstacle(f"{op!r} has no known name in {target}", widening))
    usual = unlisted_behaviour(classified.policy)
    if listed := [op for op in unnamed - custom if behaviour(classified.policy, op) != usual]:
        classified.notes.append(
            f"{classified.policy.profile.name} lists ops with no known name in {target}, "
            f"which are left to its own rules: {joined(listed)}"
        )


def _refusal_error(target: str, obstacles: list[_Obstacle]) -> ValueError:
    lines = [
        f"- {cause}. " + (f"Widened, {widening}." if widening else "No widening helps; remove the entry.")
        for cause, widening in obstacles
    ]
    if any(obstacle.widening for obstacle in obstacles):
        lines.append("Change the policy, or accept the widening with --widen (widen=True in Python).")
    return ValueError("\n".join([f"{target} cannot express this policy:", *lines]))


def classify(policy: Policy, target: str, widen: bool) -> Classification:
    """Return the class of each of the target's op names, or raise if it cannot express the policy.

    With `widen`, ops may move towards fp32 instead, so what the policy keeps safe stays safe."""
    policy.require_support(policy.profile)
    obstacles: list[_Obstacle] = []
    if policy.quantisation is not None:
        cause = f"{target}'s lists have no recipes, such as {policy.quantisation.name}"
        obstacles.append(_Obstacle(cause, "its layers run in 16 bits"))
    policy = replace(policy, recipe=None, keep_16bit=frozenset())
    classified = Classification(_without_scopes(policy, target, obstacles))
    custom = classified.policy.custom_white_list | classified.policy.custom_black_list
    if classified.policy.level == "O0":
        custom = frozenset()
    _classify_names(classified, target, custom, obstacles)
    _handle_unnamed_ops(classified, target, custom, obstacles)
    if refused := [obstacle for obstacle in obstacles if not (widen and obstacle.widening)]:
        raise _refusal_error(target, refused)

    classified.was_widened = bool(obstacles)
    classified.notes[:0] = [f"widened: {cause}, so {widening}" for cause, widening in obstacles]
    caveats: Mapping[str, str] = table(target).get("caveats", {})
    for op in sorted(custom):
        if op not in vocabulary.OPS:
            continue
        if op not in _computing_ops():
            classified.notes.append(f"{op!r} is left out: {op} is never cast, so the entry has no effect")
        elif (
            op in classified.policy.custom_white_list and behaviour(classified.policy, op) == Behaviour.BLACK
        ):
            classified.notes.append(f"{op!r} is exported as black: {classified.policy.explain(op).reason}")
        elif op in caveats:
            classified.notes.append(f"{op!r}: {caveats[op]}")
    return classified
