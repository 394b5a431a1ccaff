"""Translating a policy to the op lists of a target, which have no scopes and give several ops one name."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple

from amp.policy import entries
from amp.policy.policy import Policy
from amp.policy.targets import table
from amp.policy.vocabulary import OPS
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


class _Obstacle(NamedTuple):
    """Something in the policy that the target cannot express."""

    cause: str
    widening: str | None  # what widening does about it, if anything can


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


def _refusal_error(target: str, obstacles: list[_Obstacle]) -> ValueError:
    lines = [
        f"- {cause}. " + (f"Widened, {widening}." if widening else "No widening helps; remove the entry.")
        for cause, widening in obstacles
    ]
    if any(obstacle.widening for obstacle in obstacles):
        lines.append("Change the policy, or accept the widening with --widen (widen=True in Python).")
    return ValueError("\n".join([f"{target} cannot express this policy:", *lines]))


class Classification:
    """The class of each of a target's op names under one policy. It raises if the target cannot express that.

    With `widen`, ops may move towards fp32 instead, so what the policy keeps safe stays safe."""

    def __init__(self, policy: Policy, target: str, widen: bool) -> None:
        policy.require_support(policy.profile)
        self.target = target
        self.classes: dict[str, Behaviour] = {}  # by the target's names
        self.notes: list[str] = []
        self.obstacles: list[_Obstacle] = []  # those that widening got round
        if policy.quantisation is not None:
            cause = f"{target}'s lists have no recipes, such as {policy.quantisation.name}"
            self.obstacles.append(_Obstacle(cause, "its layers run in 16 bits"))
        policy = self._without_scopes(replace(policy, recipe=None, keep_16bit=frozenset()))
        self.policy = policy  # without scoped entries
        custom = frozenset() if policy.level == "O0" else policy.custom_white_list | policy.custom_black_list
        self._classify_names(custom)
        self._handle_unnamed_ops(custom)
        if refused := [obstacle for obstacle in self.obstacles if not (widen and obstacle.widening)]:
            raise _refusal_error(target, refused)
        self.notes[:0] = [f"widened: {cause}, so {widening}" for cause, widening in self.obstacles]
        self._note_caveats(custom)

    def _without_scopes(self, policy: Policy) -> Policy:
        """Return the policy with its scoped entries widened or dropped, adding an obstacle for each."""
        scoped = policy.scoped_entries
        white, black = policy.custom_white_list - scoped, policy.custom_black_list - scoped
        bare = replace(policy, custom_white_list=white, custom_black_list=black)
        level = policy.level
        for entry in sorted(scoped) if level != "O0" else ():
            op = entries.split(entry)[0]
            wanted = Behaviour.WHITE if entry in policy.custom_white_list else Behaviour.BLACK
            if op in OPS and (OPS[op].kind == "view" or behaviour(bare, op) == wanted):
                continue  # it changes nothing
            if wanted == Behaviour.WHITE:
                widening = "the entry is left out"
            elif op == entries.ANY_OP:
                widening = "every op runs in fp32, which turns mixed precision off"
                level = "O0"
            else:
                widening = f"{op} runs in fp32 in every module"
                white, black = white - {op}, black | {op}
            cause = f"{entry!r} names modules, and {self.target}'s lists are global"
            self.obstacles.append(_Obstacle(cause, widening))
        return replace(bare, level=level, custom_white_list=white, custom_black_list=black)

    def _classify_names(self, custom: frozenset[str]) -> None:
        """Fill in the class of each of the target's names. A shared name takes the safest of its ops'."""
        sharing: dict[str, dict[str, Behaviour]] = {}
        for op, names in table(self.target)["names"].items():
            for name in names:
                sharing.setdefault(name, {})[op] = behaviour(self.policy, op)
        conflicts: dict[frozenset[str], list[str]] = {}
        for name, wanted_by in sharing.items():
            self.classes[name] = max(wanted_by.values())
            if len(set(wanted_by.values())) > 1:
                conflicts.setdefault(frozenset(wanted_by), []).append(name)
        for ops, names in conflicts.items():
            wanted_by, safest = sharing[names[0]], self.classes[names[0]]
            overruled = {op for op in ops if wanted_by[op] != safest}
            shared = f"{self.target} runs {joined(ops)} all as {joined(names)}"
            cause = f"{shared}, and the policy treats them differently"
            action = "run in fp32" if safest == Behaviour.BLACK else "follow the inputs"
            outcome = f"{joined(overruled)} will {action} too"
            is_implied = overruled <= set(table(self.target).get("composite", ())) - custom
            if (ops & custom and not is_implied) or any(
                OPS[op].is_product and wanted_by[op] == Behaviour.WHITE for op in ops
            ):
                self.obstacles.append(_Obstacle(f"{cause} (put them on one list)", outcome))
            else:
                self.notes.append(f"{cause}: {outcome}")

    def _handle_unnamed_ops(self, custom: frozenset[str]) -> None:
        """Pass on entries for the target's own ops, and report listed ops that it has no name for."""
        policy, target = self.policy, self.target
        own = table(target).get("own", ())
        foreign = custom - OPS.keys()  # names of another framework, for ops that amp never runs
        for name in foreign.intersection(own):
            self.classes[name] = Behaviour.WHITE if name in policy.custom_white_list else Behaviour.BLACK
        computing = {op for op, info in OPS.items() if info.kind != "view"}  # views are never cast
        unnamed = (computing | foreign).difference(table(target)["names"], own)
        for op in sorted(unnamed & custom):
            widening = "the entry is left out" if op in policy.custom_white_list else None
            self.obstacles.append(_Obstacle(f"{op!r} has no known name in {target}", widening))
        if listed := [op for op in unnamed - custom if behaviour(policy, op) != unlisted_behaviour(policy)]:
            self.notes.append(
                f"{policy.profile.name} lists ops with no known name in {target}, "
                f"which are left to its own rules: {joined(listed)}"
            )

    def _note_caveats(self, custom: frozenset[str]) -> None:
        """Add a note for each entry that will not do in the target what it seems to say."""
        caveats: Mapping[str, str] = table(self.target).get("caveats", {})
        for op in sorted(custom & OPS.keys()):
            if OPS[op].kind == "view":
                self.notes.append(f"{op!r} is left out: {op} is never cast, so the entry has no effect")
            elif op in self.policy.custom_white_list and behaviour(self.policy, op) == Behaviour.BLACK:
                self.notes.append(f"{op!r} is exported as black: {self.policy.explain(op).reason}")
            elif op in caveats:
                self.notes.append(f"{op!r}: {caveats[op]}")
