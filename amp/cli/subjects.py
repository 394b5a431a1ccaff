"""`FILE.py:FUNCTION` or `hf:NAME`, from which `diagnose` and `tune` get a model, a loss and batches."""

from __future__ import annotations

import ast
import functools
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
import webencodings

from amp.cli import hub
from amp.cli.terminal import BAD_INPUT, progress
from amp.policy import devices
from amp.policy.policy import Policy
from amp.support.files import MEGABYTE
from amp.support.messages import unknown

Target = Annotated[
    str,
    typer.Argument(
        metavar="FILE.py:FUNCTION|hf:NAME",
        help="A function that returns (model, loss_fn, batches), and an optimizer if you like. The model is "
        "a module or a nest of NumPy weights. The file is run. Or a Hugging Face model, by its hub name or "
        "its folder.",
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
    bool, typer.Option("--inference", help="Judge the function's outputs, with no loss and no gradients.")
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

_LARGEST_SOURCE = 16 * MEGABYTE


class Subject(NamedTuple):
    """What a file's function returns."""

    model: Any
    loss_fn: Any
    batches: Any
    optimizer: Any = None


def require_writable(*paths: Path | None, target: str = "") -> None:
    """Raise now if writing an output would fail after the work is done, or would destroy another file."""
    taken = {Path(target.rpartition(":")[0]).resolve()}
    for path in filter(None, paths):
        if not path.resolve().parent.is_dir():
            raise FileNotFoundError(f"cannot write {path}: its folder does not exist; create it first")
        if path.is_dir():
            raise IsADirectoryError(f"cannot write {path}: it is a folder; name a file")
        if path.resolve() in taken:
            raise ValueError(f"{path} is the model's file or another output; choose a different name")
        taken.add(path.resolve())


def _parse(path: Path) -> ast.Module:
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}; check the path")
    if path.stat().st_size > _LARGEST_SOURCE:
        raise ValueError(f"{path} is over the limit of {_LARGEST_SOURCE // MEGABYTE} MB for a Python file")
    raw = path.read_bytes()
    try:
        text, encoding = webencodings.decode(raw, "utf-8", errors="surrogateescape")
        return ast.parse(raw if encoding.name == "utf-8" else text, str(path))  # bytes may have a coding line
    except (SyntaxError, UnicodeError) as error:
        raise ValueError(f"{path} is not valid Python: {error}") from None


def _load(path: Path, name: str) -> tuple[Any, ...]:
    """Run the file, and return what its function `name` builds."""
    code = compile(_parse(path), str(path), "exec", dont_inherit=True)
    module = types.ModuleType(path.stem if path.stem not in sys.modules else f"_{path.stem}_for_amp")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and pickle look a class's module up
    sys.path.insert(0, str(path.resolve().parent))  # as `python FILE.py` would
    exec(code, vars(module))
    if not callable(function := getattr(module, name, None)):
        own = [
            key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
        ]
        raise ValueError(f"{path}: {unknown('function', name, own) if own else 'it defines no function'}")
    made = function()
    if not isinstance(made, tuple | list) or len(made) not in (3, 4):
        size = f" of {len(made)}" if isinstance(made, tuple | list) else ""
        raise TypeError(
            f"{name}() must return (model, loss_fn, batches), not a {type(made).__name__}{size}. "
            "An optimizer may follow them"
        )
    return tuple(made)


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


@contextmanager
def loaded(target: str, request: hub.HubOptions) -> Iterator[tuple[Subject, Callable[[str, int, int], None]]]:
    """Yield the subject that `target` names, and a progress bar's callback.

    What the user's code prints goes to standard error, and what it raises is reported with its line."""
    file, _, name = target.rpartition(":")
    path = Path(file).expanduser()
    arguments = sys.argv
    if target.startswith(hub.PREFIX):
        load: Callable[[], tuple[Any, ...]] = functools.partial(
            hub.load, target.removeprefix(hub.PREFIX), request
        )
    elif not file or not name.isidentifier():
        raise ValueError(f"expected FILE.py:FUNCTION, as in model.py:build, or hf:NAME, not {target!r}")
    elif request.texts or request.images or request.audio or request.trust_remote_code:
        raise ValueError(
            "--text, --images, --audio and --trust-remote-code are for hf:NAME; a script has its batches"
        )
    else:
        load = functools.partial(_load, path, name)
    sys.argv = [str(path)]  # a script that parses its own options must not see ours
    try:
        with redirect_stdout(sys.stderr):
            subject = Subject(*load())
            with progress() as bars:
                task = bars.add_task("starting", total=None)

                def advance(activity: str, done: int, total: int) -> None:
                    bars.update(task, description=activity, completed=done, total=total)

                yield subject, advance
    except (Exception, SystemExit) as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename == str(path)]
        if frames:
            raise ValueError(f"{path}, line {frames[-1].lineno}: {type(error).__name__}: {error}") from error
        if isinstance(error, BAD_INPUT):
            raise
        raise ValueError(f"the step failed: {type(error).__name__}: {error}") from error
    finally:
        sys.argv = arguments
