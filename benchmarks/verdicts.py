"""How far the verdicts of `amp.diagnose` and `amp.tune` can be trusted, on small models of known fate.

Each case is really trained or served in fp32 and in 16 bits, and `verdict_suite.truth.judge` calls it harmed,
healthy or unclear. A case that does not measure as it declares is flagged, and left out of the counts.
A harmed case is then run again under the policy that `tune` finds. The held-out cases are counted apart: they
are for checking a change to the verdicts, not for developing one.
"""

from __future__ import annotations

import argparse
import statistics
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from verdict_suite.case import Case, Serving, all_cases
from verdict_suite.truth import judge, measure, prepare

import amp

BATCHES = 4


@dataclass
class Outcome:
    """What became of one case. The defaults are the wrong answers, which an exception leaves in place."""

    case: Case
    counted: bool = True
    right_verdict: bool = False
    right_culprit: bool = False
    tuned_ok: bool = False
    restored: bool = False
    notes: list[str] = field(default_factory=list)


def ask(tool: Callable[..., Any], case: Case, with_steps: bool) -> Any:
    """Call `diagnose` or `tune` at the case's starting weights."""
    task = case.build(seed=0)
    batches, policy = [task.batch() for _ in range(BATCHES)], case.policy(task)
    if isinstance(task, Serving):
        return tool(task.model, task.serve, batches, policy=policy, inference=True)
    optimizer = prepare(task, policy)
    training = {"optimizer": optimizer, "steps": task.steps} if with_steps else {}
    return tool(task.model, task.loss, batches, policy=policy, inference=False, **training)


def check_truth(outcome: Outcome, reference: list[float]) -> None:
    case = outcome.case
    scores = measure(case, case.policy(case.build(seed=0)))
    truth = judge(scores, reference, case.slack)
    outcome.counted = truth == case.expected
    outcome.notes.append(f"metric {statistics.median(reference):.3g} -> {statistics.median(scores):.3g}")
    if not outcome.counted:
        outcome.notes.append(f"LEFT OUT: measured {truth}")


def check_diagnosis(outcome: Outcome, with_steps: bool) -> None:
    case = outcome.case
    report = ask(amp.diagnose, case, with_steps)
    outcome.right_verdict = report.ok == (case.expected == "healthy")
    note = "passed" if report.ok else "failed"
    cause = next((finding for finding in report.findings if finding.harmful), None)
    if cause is not None:
        outcome.right_culprit = case.is_culprit(None if cause.kind == "drift" else cause.op, cause.module)
        note += f": {cause.kind} {cause.op}@{cause.module or ''}"
    if not outcome.right_verdict:
        note += " FALSE PASS" if report.ok else " FALSE ALARM"
    elif not report.ok and not outcome.right_culprit:
        note += " WRONG CULPRIT"
    outcome.notes.append(note)


def check_cure(outcome: Outcome, with_steps: bool, reference: list[float] | None) -> None:
    case = outcome.case
    result = ask(amp.tune, case, with_steps)
    outcome.tuned_ok = result.ok
    outcome.notes.append(
        f"tune {'ok' if result.ok else 'not ok'}, {result.low_precision_share:.0%} in 16 bits"
    )
    if reference is not None:
        scores = measure(case, result.policy, result.loss_scale)
        outcome.restored = judge(scores, reference, case.slack) != "harmed"
        word = "restored" if outcome.restored else "NOT RESTORED"
        outcome.notes.append(f"{word} ({statistics.median(scores):.3g})")


def attempt(check: Callable[..., None], outcome: Outcome, *arguments: Any) -> None:
    try:
        check(outcome, *arguments)
    except Exception as error:
        outcome.notes.append(f"{check.__name__} RAISED {error!r}")


def run(case: Case, options: argparse.Namespace) -> Outcome:
    outcome, reference = Outcome(case), None
    if not options.verdicts_only:
        reference = measure(case, None)
        check_truth(outcome, reference)
    if not options.truth_only:
        attempt(check_diagnosis, outcome, not options.no_steps)
        if case.expected == "harmed":
            attempt(check_cure, outcome, not options.no_steps, reference)
    return outcome


def count(label: str, among: list[Outcome], test: Callable[[Outcome], bool], named: bool = True) -> None:
    names = [outcome.case.name for outcome in among if test(outcome)]
    print(f"  {label:<30}{len(names):>3} of {len(among):<3} {' '.join(names) if named else ''}".rstrip())


def summarise(title: str, outcomes: list[Outcome], options: argparse.Namespace) -> None:
    print(f"\n{title}")
    if not options.verdicts_only:
        count("left out", outcomes, lambda each: not each.counted)
    if options.truth_only:
        return
    harmed = [each for each in outcomes if each.counted and each.case.expected == "harmed"]
    healthy = [each for each in outcomes if each.counted and each.case.expected == "healthy"]
    count("false passes", harmed, lambda each: not each.right_verdict)
    count("false alarms", healthy, lambda each: not each.right_verdict)
    count(
        "wrong culprits", [each for each in harmed if each.right_verdict], lambda each: not each.right_culprit
    )
    count("called ok by tune", harmed, lambda each: each.tuned_ok, named=False)
    if not options.verdicts_only:
        count("restored", harmed, lambda each: each.restored, named=False)
        count("restored, and called ok", harmed, lambda each: each.restored and each.tuned_ok, named=False)
        count("called ok, but not restored", harmed, lambda each: each.tuned_ok and not each.restored)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the cases to run; by default, all that are not held out")
    parser.add_argument("--held-out", action="store_true", help="run the held-out cases too")
    parser.add_argument("--no-steps", action="store_true", help="give the tools no optimizer and no steps")
    parts = parser.add_mutually_exclusive_group()
    parts.add_argument("--verdicts-only", action="store_true", help="trust the declared truth; measure none")
    parts.add_argument("--truth-only", action="store_true", help="measure the truth; call neither tool")
    options = parser.parse_args()
    cases = all_cases()
    if unknown := [name for name in options.names if name not in cases]:
        parser.error(f"no case named {', '.join(unknown)}; there are {', '.join(cases)}")
    names = options.names or [name for name, case in cases.items() if options.held_out or not case.held_out]

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    outcomes = []
    for case in (cases[name] for name in names):
        outcomes.append(outcome := run(case, options))
        print(f"{case.name:<34}{case.dtype:<9}{case.expected:<8}{' | '.join(outcome.notes)}", flush=True)
    for title, held_out in (("Development cases", False), ("Held-out cases", True)):
        if part := [outcome for outcome in outcomes if outcome.case.held_out == held_out]:
            summarise(title, part, options)


if __name__ == "__main__":
    main()
