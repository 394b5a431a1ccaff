"""The `amp` command line."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import amp
from amp.cli.commands import demo, devices, diagnose, export, launch, ops, probe, run, tune
from amp.cli.terminal import BAD_INPUT, complain, warnings_shown_once


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"amp {amp.__version__}")
        raise typer.Exit


def build_app() -> typer.Typer:
    # Plain help, since the boxed kind cuts long option names short at 80 columns.
    app = typer.Typer(
        no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )

    @app.callback()
    def options(
        version: Annotated[
            bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
        ] = False,
    ) -> None:
        """Automatic mixed precision for NumPy, PyTorch and Paddle."""

    app.command()(demo.demo)
    app.command()(devices.devices)
    app.command()(diagnose.diagnose)
    app.command()(export.export)
    app.command(context_settings={"allow_interspersed_args": False})(launch.launch)
    app.command()(ops.ops)
    app.command()(probe.probe)
    app.command(context_settings={"allow_interspersed_args": False})(run.run)
    app.command()(tune.tune)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit. Bad input prints one message, with no traceback, and exits 2."""
    with warnings_shown_once():
        try:
            build_app()(args=arguments, prog_name="amp")
        except BAD_INPUT as error:
            complain("error", error)
            sys.exit(2)
