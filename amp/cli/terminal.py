"""Output that the commands share. Results go to standard output, and everything else to standard error."""

from __future__ import annotations

import json
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich import progress as rich_progress
from rich.console import Console
from rich.progress import Progress, TaskID
from rich.table import Table
from rich.text import Text

from amp.kernels import settings
from amp.support.messages import printable
from amp.support.nests import map_leaves

# What the toolkit raises for input that it refuses. Its messages name the cause and the way out.
BAD_INPUT = (ValueError, TypeError, OSError, ModuleNotFoundError)


def console(*, stderr: bool = False) -> Console:
    """Return a console with no markup, emoji or highlighting. Into a pipe it does not fold at 80 columns."""
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = max(made.width, 200)
    return made


def complain(kind: str, message: object) -> None:
    """Print an error, a warning or a note to standard error."""
    lines = "\n".join(map(printable, str(message).split("\n")))
    console(stderr=True).print(Text.assemble((f"{kind}: ", "bold red"), lines), soft_wrap=True)


@contextmanager
def warnings_shown_once() -> Iterator[None]:
    """Print each distinct warning of the block once, as a plain line."""
    shown: set[str] = set()

    def show_once(message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            complain("warning", message)

    with warnings.catch_warnings():
        warnings.showwarning = show_once
        yield


def print_result(result: object, ok: bool) -> None:
    """Print a report's text, with its first line in colour."""
    verdict, _, rest = str(result).partition("\n")
    console().print(Text.assemble((verdict, "bold green" if ok else "bold red"), "\n", rest), soft_wrap=True)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column in columns:
        table.add_column(Text(printable(column)), overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    output = console()
    if output.measure(table, options=output.options.update_width(10_000)).maximum > output.width:
        table.padding = 0  # give up the gaps before folding a word
    output.print(table)
    output.line()


def print_json(document: Any) -> None:
    """Print strict JSON, in which an inf or NaN becomes null."""
    finite = map_leaves(
        lambda leaf: None if isinstance(leaf, float) and not math.isfinite(leaf) else leaf, document
    )
    print(json.dumps(finite, indent=2))


class _Bars(Progress):
    """Progress bars whose line about compiling lasts until one of the caller's tasks moves again."""

    compiling: TaskID

    def update(self, task_id: TaskID, **changes: Any) -> None:
        super().update(self.compiling, visible=task_id == self.compiling)
        super().update(task_id, **changes)


@contextmanager
def progress() -> Iterator[Progress]:
    """Yield progress bars for the caller's tasks, with one more that appears while kernels compile."""
    columns = (
        rich_progress.SpinnerColumn(),
        rich_progress.TextColumn("{task.description}", markup=False),
        rich_progress.BarColumn(),
        rich_progress.MofNCompleteColumn(),
        rich_progress.TimeElapsedColumn(),
    )
    errors = console(stderr=True)
    with _Bars(*columns, console=errors, transient=True, disable=not errors.is_terminal) as bars:
        bars.compiling = bars.add_task("", total=None, visible=False)

        def on_compile(kernel: str) -> None:
            bars.update(bars.compiling, description=f"compiling kernels, once: {kernel}", advance=1)

        settings.compile_listeners.append(on_compile)
        try:
            yield bars
        finally:
            settings.compile_listeners.remove(on_compile)
