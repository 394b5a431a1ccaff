"""A policy as a target will run it, so that `tune` can verify that and nothing else."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from amp.export.paddle import classes_in_paddle
from amp.export.translation import Behaviour, Classification, behaviour, class_of, classify, joined, table
from amp.policy import documents
from amp.policy.policy import Policy


@dataclass(frozen=True)
class Target:
    name: str
    classes: Callable[[Classification], Mapping[str, Behaviour]]  # what it makes of the wishes, by its names

    def can_name(self, op: str) -> bool:
        return op in table(self.name)["names"]

    def _namesakes(self, op: str) -> set[str]:
        names = table(self.name)["names"]
        return {other for other in names if other != op and set(names[other]) & set(names[op])}

    def as_run(self, policy: Policy, ops: Collection[str]) -> tuple[Policy, dict[str, str]]:
        """A policy that exports with no widening, and does to `ops` what the target will; and why each entry
        was added."""
        given = policy
        reasons = dict[str, str]()
        while True:
            classified = classify(policy, self.name, widen=True)
            policy = classified.policy
            classes = self.classes(classified)
            white = {op for op in policy.custom_white_list if self.can_name(op)}
            black = set(policy.custom_black_list)
            for op in sorted(table(self.name)["names"]):
                namesakes = self._namesakes(op)
                wished = behaviour(policy, op)
                matters = op in ops or wished == Behaviour.WHITE or {op, *namesakes} & (white | black)
                if not matters or class_of(op, self.name, classes) == wished:
                    continue
                safer = {other for other in namesakes if behaviour(policy, other) > wished}
                if wished == Behaviour.WHITE and safer and not safer & {*ops, *white, *black}:
                    white |= safer
                    reasons |= dict.fromkeys(safer, f"unused, and {self.name} runs it under {op}'s name")
                else:
                    white, black = white - {op}, black | {op}
                    reasons[op] = (
                        f"{self.name} runs it under the same name as {joined(safer)}"
                        if safer
                        else f"{self.name} cannot let it follow its inputs"
                    )
            changed = replace(policy, custom_white_list=frozenset(white), custom_black_list=frozenset(black))
            if changed == policy:
                widened = dict.fromkeys(
                    black - given.custom_black_list, f"{self.name}'s lists have no scopes"
                )
                return policy, {**widened, **reasons}
            policy = changed


_TARGETS = {
    "paddle": Target("Paddle", classes_in_paddle),
    "ascend": Target("Ascend", lambda classified: classified.classes),
}


def target_named(name: str) -> Target:
    return _TARGETS[documents.choice("target", name, tuple(_TARGETS))]
