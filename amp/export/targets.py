"""The policy that Paddle or Ascend will really run after an export, which is what `tune` must verify."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from amp.export.paddle import classes_in_paddle
from amp.export.translation import Behaviour, Classification, behaviour, class_of, joined
from amp.policy import documents
from amp.policy.policy import Policy
from amp.policy.targets import table


@dataclass(frozen=True)
class ExportTarget:
    """A framework whose op lists have no scopes, and give several ops one name."""

    name: str
    classes: Callable[[Classification], Mapping[str, Behaviour]]  # gives the class of each of its op names

    def can_name(self, op: str) -> bool:
        """Return whether the target's lists have a name for the op."""
        return op in table(self.name)["names"]

    def _ops_sharing_a_name(self, op: str) -> set[str]:
        names = table(self.name)["names"]
        return {other for other in names if other != op and set(names[other]) & set(names[op])}

    def as_run(self, policy: Policy, ops: Collection[str]) -> tuple[Policy, dict[str, str]]:
        """Return a policy that treats `ops` as the target will, and the reason for each entry that was added.

        The policy exports with no widening."""
        given = policy
        reasons = dict[str, str]()
        while True:
            classified = Classification(policy, self.name, widen=True)
            policy = classified.policy
            classes = self.classes(classified)
            white = {op for op in policy.custom_white_list if self.can_name(op)}
            black = set(policy.custom_black_list)
            for op in sorted(table(self.name)["names"]):
                sharing = self._ops_sharing_a_name(op)
                wanted = behaviour(policy, op)
                matters = op in ops or wanted == Behaviour.WHITE or {op, *sharing} & (white | black)
                if not matters or class_of(op, self.name, classes) == wanted:
                    continue
                safer = {other for other in sharing if behaviour(policy, other) > wanted}
                if wanted == Behaviour.WHITE and safer and not safer & {*ops, *white, *black}:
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
    "paddle": ExportTarget("Paddle", classes_in_paddle),
    "ascend": ExportTarget("Ascend", lambda classified: classified.classes),
}


def target_named(name: str) -> ExportTarget:
    return _TARGETS[documents.choice("target", name, tuple(_TARGETS))]
