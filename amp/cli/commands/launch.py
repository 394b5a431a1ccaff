"""`amp launch`."""

from __future__ import annotations

import functools
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from amp.cli import scripts
from amp.cli.terminal import complain


def _option(name: str, text: str, *aliases: str) -> Any:
    """Return an option that is spelt both with underscores, as in Paddle, and with dashes."""
    return typer.Option(*dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}", *aliases]), help=text)


def launch(
    script: Annotated[str, typer.Argument(help="The Python script that each rank runs.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="Passed on to the script.")] = None,
    is_module: scripts.IsModule = False,
    devices: Annotated[str | None, _option("devices", "Ids, such as 0,1, of this machine's devices.")] = None,
    gpus: Annotated[str | None, _option("gpus", "GPU ids.")] = None,
    xpus: Annotated[str | None, _option("xpus", "Kunlun XPU ids.")] = None,
    npus: Annotated[str | None, _option("npus", "Ascend NPU ids.", "--ascend_npus")] = None,
    rank_table: Annotated[Path | None, _option("rank_table", "Ascend's HCCL rank table.")] = None,
    nproc_per_node: Annotated[int | None, _option("nproc_per_node", "Ranks on this node.")] = None,
    profile: Annotated[str | None, _option("profile", "A profile from `amp devices`, or a file.")] = None,
    backend: Annotated[str | None, _option("backend", "auto, gloo, mpi, nccl or hccl.")] = None,
    log_dir: Annotated[Path, _option("log_dir", "The folder for workerlog.N.")] = Path("log"),
    log_overwrite: Annotated[bool, _option("log_overwrite", "Start the logs afresh.")] = False,
    nnodes: Annotated[int | None, _option("nnodes", "How many nodes the job has.")] = None,
    master: Annotated[str | None, _option("master", "host:port on node 0, where the nodes meet.")] = None,
    rank: Annotated[int | None, _option("rank", "This node's number, from 0.", "--node_rank")] = None,
    timeout: Annotated[float | None, _option("timeout", "Seconds to wait for a rank or node (600).")] = None,
) -> None:
    """Run a script on several ranks. Without the hardware, each device id gets a CPU rank."""
    if sys.platform == "win32":
        raise OSError(
            "amp launch needs fork, which Windows lacks; use amp.distributed.spawn, or run it in WSL"
        )
    from amp.distributed.launcher import job, layout

    flags = {"devices": devices, "gpus": gpus, "xpus": xpus, "npus": npus}
    node = layout.plan_node(
        {flag: ids for flag, ids in flags.items() if ids is not None},
        nproc_per_node,
        backend=backend,
        timeout=timeout,
        profile=profile,
        nnodes=nnodes,
        node_rank=rank,
        table=rank_table,
    )
    script = scripts.file_of_module(script) if is_module else script
    notify = functools.partial(complain, "note")
    if node.notice:
        notify(node.notice)
    if failure := job.run(node, [script, *(arguments or ())], master, log_dir, log_overwrite, notify):
        complain("error", f"{failure.summary}, so the job was stopped. {failure.details}".strip())
        raise typer.Exit(failure.exit_code)
