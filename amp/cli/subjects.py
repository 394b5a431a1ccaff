"""A script, `FILE.py:FUNCTION` or `hf:NAME`, from which `diagnose` and `tune` get what they judge."""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeVar

import typer

from amp.cli import hub, model_file
from amp.cli.options import PolicyOptions
from amp.cli.scripts import Script
from amp.cli.terminal import BAD_INPUT, progress, warnings_shown_once
from amp.policy import devices
from amp.policy.policy import Policy
from amp.scripts import handover

if TYPE_CHECKING:
    from amp.tuning.arguments import Progress
    from amp.tuning.report.guidance import Command

Target = Annotated[
    str,
    typer.Argument(
        metavar="SCRIPT|FILE.py:FUNCTION|hf:NAME",
        help="An unedited PyTorch or Paddle script, which is run for a few steps. Or a function that returns "
        "(model, loss_fn, batches), and an optimizer if you like. Or a Hugging Face model, by its name or "
        "folder.",
    ),
]
Tolerance = Annotated[
    float | None,
    typer.Option(
        help="A fixed limit for the relative error of all gradients, or else of the loss or the outputs. "
        "Each weight and each output is also judged by itself."
    ),
]
Steps = Annotated[
    int | None,
    typer.Option(help="Also train a copy for this many steps, cycling the batches, and judge along the way."),
]
Inference = Annotated[
    bool | None,
    typer.Option(
        "--inference/--training",
        help="Judge the outputs alone, or the gradients. It is --training unless a script only serves.",
        show_default=False,
    ),
]
Text = Annotated[
    list[str] | None,
    typer.Option("--text", help="For hf: a sample, or a file with one on each line. Repeat for more."),
]
Images = Annotated[Path | None, typer.Option("--images", help="For hf: a folder of images to classify.")]
Audio = Annotated[Path | None, typer.Option("--audio", help="For hf: a folder of recordings to transcribe.")]
RemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="For hf: run the Python code that comes with the model.")
]
Html = Annotated[Path | None, typer.Option("--html", help="Also write the report as one HTML page.")]


Result = TypeVar("Result")
_NOT_FOR_TUNE = ("device", "loss_scale", "html", "as_json", "is_module", "output", "save")


class Subject(NamedTuple):
    """What is judged: that which a file's function returns, and what the options or a script say of it."""

    model: Any
    loss_fn: Any
    batches: Any
    optimizer: Any = None
    inference: bool = False
    dtype: str | None = None  # of a script's regions
    level: str | None = None
    remarks: Sequence[str] = ()

    def options(self, given: PolicyOptions) -> PolicyOptions:
        """Return the options, with the dtype and the level of the script's regions unless they name those."""
        dtype = given.dtype if given.name_a_dtype else self.dtype
        return dataclasses.replace(
            given, dtype=dtype, level=given.level if given.name_a_level else self.level
        )


def require_writable(*paths: Path | None, target: str = "") -> None:
    """Raise now if writing an output would fail after the work is done, or would destroy another file."""
    taken = {Path(target).resolve(), Path(target.rpartition(":")[0]).resolve()}
    for path in filter(None, paths):
        if not path.resolve().parent.is_dir():
            raise FileNotFoundError(f"cannot write {path}: its folder does not exist; create it first")
        if path.is_dir():
            raise IsADirectoryError(f"cannot write {path}: it is a folder; name a file")
        if path.resolve() in taken:
            raise ValueError(f"{path} is the model's file or another output; choose a different name")
        taken.add(path.resolve())


def token_multiple(policy: Policy) -> int:
    """Return what the number of tokens must be a multiple of, for the policy's recipe to take a layer."""
    return 1 if policy.quantisation is None else policy.quantisation.multiples.tokens


@contextmanager
def chosen(policy: Policy, *, has_settings: bool) -> Iterator[Policy | None]:
    """Yield the policy.

    If the options name only a device, select it and yield None: the model's dtype rules."""
    if has_settings:
        yield policy
        return
    before = devices.chosen_device()
    devices.set_device(policy.device or before)
    try:
        yield None
    finally:
        devices.set_device(before)


def names_a_script(target: str, is_module: bool) -> bool:
    return is_module or (not target.startswith(hub.PREFIX) and (":" not in target or os.path.exists(target)))


def command_of(context: typer.Context, script: Script, has_region: bool, *device: str) -> Command:
    """Return the running command, with the options that were given and that `amp tune` takes too."""
    from amp.tuning.report.guidance import Command

    options = [word for each in device for word in ("--device", each)]
    for parameter in context.command.params:
        value, flag = context.params[str(parameter.name)], parameter.opts[0]
        if parameter.name in _NOT_FOR_TUNE or not flag.startswith("-") or value == parameter.default:
            continue
        if isinstance(value, bool):
            options.append(flag if value else parameter.secondary_opts[0])
        else:
            values = value if isinstance(value, list | tuple) else [value]
            options += [word for each in values for word in (flag, str(each))]
    runs = names_a_script(script.name, script.is_module)
    words = (*["--cast-modules"] * (not has_region), *script.words) if runs else ()
    return Command(script.words, tuple(options), words, script.arguments)


@contextmanager
def _with_progress() -> Iterator[Progress]:
    """Yield a progress bar's callback. What the user's code prints meanwhile goes to standard error."""
    with redirect_stdout(sys.stderr), progress() as bars:
        task = bars.add_task("starting", total=None)
        yield lambda activity, done, total: bars.update(
            task, description=activity, completed=done, total=total
        )


def _in_script(work: Callable[[Subject, Progress], Result], captured: handover.Captured) -> Result:
    """Do the work in the script's own process."""
    try:
        with warnings_shown_once(), _with_progress() as advance:
            return work(Subject(**captured._asdict()), advance)
    except BAD_INPUT:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise ValueError(f"the script's step failed when amp replayed it: {cause}") from error


class Source(NamedTuple):
    """Where a command gets its subject from."""

    script: Script  # the target, whatever it names
    hub_options: hub.HubOptions
    inference: bool | None
    first_step: int | None

    def judge(
        self, work: Callable[[Subject, Progress], Result], given: PolicyOptions, device: str | None
    ) -> Result:
        """Return what `work` makes of the subject. For a script, both must be fit to go between processes.

        Until its steps are captured, a script runs under the given policy."""
        script, asked = self.script, self.hub_options
        has_samples = asked.texts or asked.images or asked.audio or asked.trust_remote_code
        if has_samples and not script.name.startswith(hub.PREFIX):
            raise ValueError(
                "--text, --images, --audio and --trust-remote-code are for hf:NAME; a script has its batches"
            )
        if not names_a_script(script.name, script.is_module):
            if script.arguments or self.first_step is not None:
                raise ValueError(
                    f"--step and arguments are for a script, and {script.name} is none; leave them out"
                )
            return _judge_loaded(script.name, asked, work)
        if asked.trains:
            raise ValueError(
                "a script trains by itself; in place of --steps, pass --step N to judge it from there"
            )
        request = script.request(given, device)._replace(
            first_step=self.first_step or 0, inference=self.inference
        )
        result: Result = handover.judge(script.for_python(), request, functools.partial(_in_script, work))
        return result


def _judge_loaded(
    target: str, request: hub.HubOptions, work: Callable[[Subject, Progress], Result]
) -> Result:
    """Load a function's or the hub's subject, and do the work. An error is reported with the user's line."""
    file, _, name = target.rpartition(":")
    path = Path(file).expanduser()
    arguments = sys.argv
    if target.startswith(hub.PREFIX):
        load: Callable[[], tuple[Any, ...]] = functools.partial(
            hub.load, target.removeprefix(hub.PREFIX), request
        )
    elif not file or not name.isidentifier():
        raise ValueError(
            f"expected a script, FILE.py:FUNCTION as in model.py:build, or hf:NAME, not {target!r}"
        )
    else:
        load = functools.partial(model_file.load, path, name)
    sys.argv = [str(path)]  # a file that parses its own options must not see ours
    try:
        with redirect_stdout(sys.stderr):
            subject = Subject(*load())._replace(inference=request.inference)
        with _with_progress() as advance:
            return work(subject, advance)
    except (Exception, SystemExit) as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename == str(path)]
        if frames:
            raise ValueError(f"{path}, line {frames[-1].lineno}: {type(error).__name__}: {error}") from error
        if isinstance(error, BAD_INPUT):
            raise
        raise ValueError(f"the step failed: {type(error).__name__}: {error}") from error
    finally:
        sys.argv = arguments
