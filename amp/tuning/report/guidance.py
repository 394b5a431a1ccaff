"""What a report is about, and what to do next: the lines to paste, or the commands to run."""

from __future__ import annotations

import shlex
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from amp.policy.policy import Policy
from amp.steps.protocol import Backward, Step
from amp.support.dtypes import FLOAT16
from amp.support.messages import printable
from amp.tuning.analysis.findings import Cure
from amp.tuning.analysis.serving import o2_setup
from amp.tuning.report import words

POLICY_FILE = "policy.toml"


class Origin(NamedTuple):
    """The model that was run, and where."""

    name: str = ""
    location: str = "cpu"
    has_modules: bool = True  # False for a nest of weights
    setup: str = ""  # a call that the replays imitated, and that the user has yet to make

    @staticmethod
    def of(step: Step, policy: Policy) -> Origin:
        return Origin(step.name, step.location, step.has_tape, o2_setup(step, policy))


class Command(NamedTuple):
    """The command that asked for a report, in the words that another command needs."""

    target: tuple[str, ...]
    options: tuple[str, ...] = ()
    script: tuple[str, ...] = ()  # what `amp run` takes after its policy; empty if the target is no script
    arguments: tuple[str, ...] = ()  # of the script

    def tune(self, *more: str) -> str:
        arguments = ("--", *self.arguments) if self.arguments else ()
        return shlex.join(["amp", "tune", *self.target, *self.options, *more, *arguments])

    def run(self, policy_file: str) -> str:
        return shlex.join(["amp", "run", "--policy", policy_file, *self.script, *self.arguments])


class Action(NamedTuple):
    """A sentence, and the lines that it introduces."""

    text: str
    lines: tuple[str, ...] = ()


def python_lines(policy: Policy, origin: Origin, backward: Backward) -> tuple[str, ...]:
    """Return the lines that run a step as it was replayed under the policy."""
    scales = backward.takes_scale and (policy.dtype == FLOAT16 or policy.loss_scale not in (None, 1))
    policy = policy if scales else replace(policy, loss_scale=None)
    model = ", model=model" if origin.has_modules else ""
    work = "the model's call" if backward is Backward.INFERENCE else "the forward pass and the loss"
    settings = repr(policy).replace(", use_promote=True", "")
    lines = ["import amp", f"policy = amp.{settings}", *filter(None, [origin.setup])]
    if origin.has_modules:
        lines.append(f"# Below, `model` stands for your {origin.name}.")
    if scales:
        lines.append(
            "scaler = amp.GradScaler(policy=policy)  # once, in place of your scaler, and used alike"
        )
    return (*lines, f"with amp.auto_cast(policy=policy{model}):  # around {work}, in place of any autocast")


def after_diagnosis(
    cure: Cure | None, paste: tuple[str, ...] | None, command: Command | None
) -> list[Action]:
    """Return what to do about the first harm's cure. `paste` has its lines, if a replay has borne it out."""
    if cure is None:
        return [Action("Nothing: on these batches the model works with these settings.")]
    if not paste and cure.kind != "tune":
        return [Action(f"{cure.text[0].upper()}{cure.text[1:]}.")]
    in_code = [Action("Put the cure into your program:", paste)] if paste else []
    if command is None:
        return in_code or [Action("Call amp.tune with the same arguments, which searches further.")]
    tune = command.tune(*("--dtype", "bfloat16") * (cure.kind == "bfloat16"), "-o", POLICY_FILE)
    what = "the cure, with headroom," if paste else "what a longer search finds"
    if not command.script:
        return [*in_code, Action(f"{'Or write' if paste else 'Write'} {what} to a policy file:", (tune,))]
    note = ". All after -- goes to the script" * bool(command.arguments)
    return [
        Action(f"Write {what} to a policy file{note}:", (tune,)),
        Action("Then run the unedited script under it:", (command.run(POLICY_FILE),)),
    ]


def closing_lines(text: str, named: Iterable[str], actions: list[Action]) -> list[str]:
    """Return the end of a report in the terminal: the words that it uses, and then what to do."""
    todo = [line for each in actions for line in (f"  {each.text}", *(f"    {x}" for x in each.lines))]
    meanings = words.meanings(" ".join([text, *todo]), named)
    lines = ["", "Words in this report", *(f"  {word}: {meaning}" for word, meaning in meanings)]
    return [*lines, *(["", "What to do next", *map(printable, todo)] if todo else [])]
