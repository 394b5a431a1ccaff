"""What `tune` returns: a policy, and the evidence for it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from amp.export.shares import as_comment
from amp.policy.policy import Policy
from amp.steps.protocol import Backward
from amp.support.dtypes import BFLOAT16
from amp.support.files import PathLike, write_text
from amp.support.messages import printable
from amp.tuning.analysis.findings import recipe_name
from amp.tuning.analysis.harm import percent
from amp.tuning.report import charts
from amp.tuning.report.diagnosis import FORMAT_VERSION, Report
from amp.tuning.report.guidance import POLICY_FILE, Action, Command, closing_lines, python_lines
from amp.tuning.report.markup import Html, folded, table, tag
from amp.tuning.report.page import banner, document, next_steps, section

_REPLAYED = (
    "model",
    "emulated",
    "policy",
    "backward",
    "loss_error",
    "output_error",
    "top_token_agreement",
    "tolerance",
)
_PRECISIONS = {"black": "keep in fp32", "white": "run in 16 bits", "keep_16bit": "keep out of the recipe"}


class Point(NamedTuple):
    """The share of FLOPs under a recipe, and the error, of one choice of layers that was run."""

    share: float
    error: float


@dataclass(frozen=True, repr=False)
class Tuning:
    """What `tune` found. Print it for the verdict and each added entry's reason."""

    policy: Policy
    loss_scale: float  # to start a GradScaler from
    gradient_error: float  # relative L2 over all gradients, the median over batches; NaN if there are none
    low_precision_share: float  # of matrix FLOPs
    trials: int
    ok: bool  # whether `after` is, and its values have headroom
    reasons: dict[str, str]  # of each entry that was added
    before: Report  # of the policy as given
    after: Report  # of the last replay
    least_error: float | None = None  # with every op in fp32, if that was tried
    failure: str = ""  # why it is not ok
    target: str | None = None
    remarks: tuple[str, ...] = ()
    curve: tuple[Point, ...] = ()  # under a recipe: the error at each share that was run
    is_accurate: bool = True  # False where `share` was met only past the default tolerance
    passes_in_bfloat16: bool = False  # if fp16 does not
    is_saved: bool = False  # whether that command goes on to save the model, and says how to load it
    file: str | None = None  # to which its command writes the policy

    @property
    def command(self) -> Command | None:
        """Return the command that asked for it, if one did."""
        return self.after.command

    @property
    def recipe_share(self) -> float:
        """Return the share of matrix FLOPs in the recipe. They count in `low_precision_share` too."""
        return self.after.recipe_share

    def list_of(self, entry: str) -> str:
        """Return the list that an entry of `reasons` is on."""
        lists = {"black": self.policy.custom_black_list, "keep_16bit": self.policy.keep_16bit}
        return next((name for name, entries in lists.items() if entry in entries), "white")

    @property
    def output_error(self) -> float:
        """Return the output error under the tuned policy; NaN unless `inference` was set."""
        return self.after.output_error

    @property
    def top_token_agreement(self) -> float | None:
        """Return how often the logits pick fp32's token under the tuned policy, or None."""
        return self.after.top_token_agreement

    @property
    def shares(self) -> dict[str, float]:
        """Return the share of all matrix FLOPs that each op runs in 16 bits."""
        return {
            op: flops / self.after.total_flops for op, flops in self.after.low_precision_flops.most_common()
        }

    @property
    def verdict(self) -> str:
        """Return the verdict in one line."""
        work = f"{self.low_precision_share:.1%} of matrix FLOPs in {self.policy.dtype.name}"
        if recipe := recipe_name(self.policy):
            rest = f"{self.low_precision_share - self.recipe_share:.1%} in {self.policy.dtype.name}"
            work = f"{self.recipe_share:.1%} of matrix FLOPs in {recipe} and {rest}"
        figures = f"{work}, {self.after.backward.measure} {percent(self.after.error)}"
        if self.top_token_agreement is not None:
            figures += f", top token agrees at {self.top_token_agreement:.1%}"
        if not self.ok:
            return f"{self.failure or 'No policy meets the tolerance.'} The nearest: {figures}"
        if not self.is_accurate:
            limit = f"the default tolerance of {self.after.tolerance:.0%}"
            return f"The best found at that share, which is over {limit}: {figures}"
        return f"Verified for {self.target}: {figures}" if self.target else f"Verified: {figures}"

    @property
    def advice(self) -> str:
        """Return how to run the policy as it was verified."""
        backward, policy, origin = self.after.backward, self.policy, self.after.origin
        if self.command is not None and self.command.script:  # without its arguments, which may be secret
            return f"Run it as {self.command._replace(arguments=()).run(self.file or 'FILE')} ARGS"
        block = f"amp.auto_cast(policy=policy{', model=model' if origin.has_modules else ''})"
        setup = f"Call {origin.setup}. " if origin.setup else ""
        if backward is Backward.INFERENCE:
            return f"{setup}Serve it inside {block}"
        if not backward.takes_scale:
            return f"{setup}Run it inside {block}. amp applied no loss scale. {backward.why_unscaled}"
        if self.loss_scale == 1 and policy.dtype == BFLOAT16:
            return f"{setup}Train inside {block}. bfloat16 needs no loss scale here"
        return f"{setup}Train inside {block}, with GradScaler(init_loss_scaling={self.loss_scale:.0f})"

    @property
    def actions(self) -> list[Action]:
        """Return what to do next."""
        command = self.command
        if self.ok and self.is_saved:
            return []
        if not self.ok:
            retry = ("--dtype", "bfloat16") if self.passes_in_bfloat16 else ()
            if command is not None and retry:
                return [Action("Tune in bfloat16:", (command.tune(*retry, "-o", self.file or POLICY_FILE),))]
            return []
        if command is None or not command.script:
            lines = python_lines(self.policy, self.after.origin, self.after.backward)
            return [Action("Put the policy into your program:", lines)]
        run = Action("Run the unedited script under the policy:", (command.run(self.file or POLICY_FILE),))
        return [run] if self.file else [Action("Write the policy:", (command.tune("-o", POLICY_FILE),)), run]

    @property
    def notes(self) -> list[str]:
        """Return what the figures rest on, and further advice."""
        return [*self.after.notes, *self.remarks]

    def save(self, path: PathLike) -> None:
        """Write the policy file, with each entry's reason as a comment."""
        header = [self.verdict, self.after.setting, self.advice]
        if self.policy.recipe is None:  # for the exports that have no recipes
            header.append(as_comment(self.shares))
        self.policy.save(path, reasons=self.reasons, header="\n".join(header))

    def save_html(self, path: PathLike) -> None:
        """Write one self-contained page: the fix, then the diagnoses before and after it."""
        write_text(path, document(self.verdict, _page(self), self.reasons))

    def to_dict(self) -> dict[str, Any]:
        """Return what `amp tune --json` prints."""
        names = ("ok", "verdict", "loss_scale", "gradient_error", "low_precision_share", "trials", "reasons")
        figures = {name: getattr(self, name) for name in (*names, "target", "notes", "recipe_share")}
        figures["curve"] = [point._asdict() for point in self.curve]
        after = self.after.to_dict()
        replayed = {name: after[name] for name in _REPLAYED}
        replayed["keep_in_fp32"] = list(self.before.keep_in_fp32)
        return {"format_version": FORMAT_VERSION, **replayed, **figures}

    def __repr__(self) -> str:
        lines = [self.verdict, f"({_setting(self)})", ""]
        for entry, reason in self.reasons.items():
            lines.append(f"{_PRECISIONS[self.list_of(entry)]}: {printable(entry)}  # {reason}")
        if self.curve:
            points = ", ".join(f"{percent(error)} at {share:.1%}" for share, error in self.curve)
            lines.append(f"Error at each share in the recipe, to choose by share= (--share): {points}")
        if self.ok and not self.reasons:
            lines.append("The lists need no change.")
        if self.ok and not (self.is_saved or (self.command and self.command.script)):
            lines.append(self.advice)
        text = "\n".join([*lines, *(f"\n{note}" for note in self.notes)]).rstrip()
        return "\n".join([text, *closing_lines(text, self.reasons, self.actions)])


def _setting(tuning: Tuning) -> str:
    """Return the line on the device, formats, batches and trials."""
    return f"{tuning.after.setting}, {tuning.trials} {'trial' if tuning.trials == 1 else 'trials'}"


def _trade_off(tuning: Tuning) -> list[Html]:
    """Return the plot of error against a recipe's share, if there is a recipe."""
    if not tuning.curve:
        return []
    measure = tuning.after.backward.measure
    rows = [(f"{share:.1%}", percent(error)) for share, error in tuning.curve]
    plot = charts.trade_off(tuning.curve, (tuning.recipe_share, tuning.after.error), measure)
    return [plot, folded("The points, to choose one by --share", table(("share", measure), rows))]


def _page(tuning: Tuning) -> list[Html]:
    """Return the parts of the HTML page."""
    details = (
        tag("p", _setting(tuning), class_="note"),
        *(tag("p", line) for line in (() if tuning.ok else tuning.remarks[:1])),
        *next_steps(tuning.actions),
    )
    rows = [
        (tag("code", entry), _PRECISIONS[tuning.list_of(entry)], reason)
        for entry, reason in tuning.reasons.items()
    ]
    return [
        banner("h1", tuning.verdict, tuning.ok, *details),
        *_trade_off(tuning),
        table(("entry", "what to do", "reason"), rows) if rows else tag("p", "No entry was added."),
        section(tuning.before, "h2", "Before. ", has_actions=False),
        section(tuning.after, "h2", "After. ", has_actions=False),
    ]
