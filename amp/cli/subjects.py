"""`FILE.py:FUNCTION`, the argument from which `diagnose` and `tune` get a model, a loss and batches."""

from __future__ import annotations

import ast
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from amp.cli.terminal import progress
from amp.support.files import MEGABYTE
from amp.support.messages import unknown

Target = Annotated[
    str,
    typer.Argument(
        metavar="FILE.py:FUNCTION", help="A function that returns (model, loss_fn, batches). The file is run."
    ),
]
Tolerance = Annotated[float, typer.Option(help="The largest acceptable relative gradient error.")]
Html = Annotated[Path | None, typer.Option("--html", help="Also write the report as one HTML page.")]

_LARGEST_SOURCE = 16 * MEGABYTE


def require_writable(*paths: Path | None, target: str) -> None:
    """Refuse now what could only fail, or destroy something, after the work is done."""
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
    raw = path.read_bytes()  # Python itself reads a UTF-8 BOM, CRLF and a coding line
    try:
        return ast.parse(raw.decode("utf-16") if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else raw, str(path))
    except (SyntaxError, UnicodeError) as error:
        raise ValueError(f"{path} is not valid Python: {error}") from None


def _load(path: Path, name: str) -> tuple[Any, Any, Any]:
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
    if not isinstance(made, tuple | list) or len(made) != 3:
        size = f" of {len(made)}" if isinstance(made, tuple | list) else ""
        raise TypeError(f"{name}() must return (model, loss_fn, batches), not a {type(made).__name__}{size}")
    model, loss_fn, batches = made
    return model, loss_fn, batches


@contextmanager
def loaded(target: str) -> Iterator[tuple[Any, Any, Any, Callable[[str, int, int], None]]]:
    """The model, loss function and batches, and a progress bar's callback.

    What the user's code prints goes to standard error, and what it raises is reported with its line."""
    file, _, name = target.rpartition(":")
    if not file or not name.isidentifier():
        raise ValueError(f"expected FILE.py:FUNCTION, as in model.py:build, not {target!r}")
    path, arguments = Path(file).expanduser(), sys.argv
    sys.argv = [str(path)]  # a script that parses its own options must not see ours
    try:
        with redirect_stdout(sys.stderr):
            subject = _load(path, name)
            with progress() as bars:
                task = bars.add_task("starting", total=None)
                yield (
                    *subject,
                    lambda what, done, total: bars.update(
                        task, description=what, completed=done, total=total
                    ),
                )
    except (Exception, SystemExit) as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename == str(path)]
        if frames:
            raise ValueError(f"{path}, line {frames[-1].lineno}: {type(error).__name__}: {error}") from error
        if isinstance(error, ValueError | TypeError | OSError):
            raise
        raise ValueError(f"the step failed: {type(error).__name__}: {error}") from error
    finally:
        sys.argv = arguments
