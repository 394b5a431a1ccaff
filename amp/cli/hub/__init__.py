"""`hf:NAME`: what the commands call. The modules that need PyTorch are imported on use."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from amp.cli.hub import destination
from amp.cli.hub.request import PREFIX as PREFIX
from amp.cli.hub.request import HubOptions as HubOptions
from amp.support.extras import require

if TYPE_CHECKING:
    from amp.cli.hub.saving import Saved
    from amp.policy.policy import Policy
    from amp.tuning.arguments import Progress
    from amp.tuning.report.tuning import Tuning


def load(name: str, request: HubOptions) -> tuple[Any, Any, list[Any], Any]:
    """Return the model in fp32, the function to judge, its batches, and an optimizer if it is to train."""
    if not name.strip():
        raise ValueError(f"{PREFIX} needs a hub name or a folder, as in {PREFIX}google/flan-t5-small")
    for module in ("torch", "transformers"):
        require(module, "hf", f"{PREFIX}NAME")
    from amp.cli.hub import loading

    return loading.load(name, request)


def require_savable(
    folder: Path, target: str, request: HubOptions, policy: Policy, other_outputs: Iterable[Path | None] = ()
) -> None:
    """Raise now if `save` would refuse once the work is done."""
    if not target.startswith(PREFIX):
        raise ValueError(
            f"--save writes a Hugging Face model, so it needs {PREFIX}NAME; -o writes the policy"
        )
    if not request.inference:
        raise ValueError("--save writes a model for serving; add --inference, or write the policy with -o")
    if policy.recipe is not None:
        raise ValueError("--save writes 16-bit weights, and takes no recipe; use -o, and then `amp export`")
    destination.require_free(folder, other_outputs)


def save(
    folder: Path,
    subject: tuple[Any, Any, list[Any]],
    tuning: Tuning,
    tolerance: float | None,
    progress: Progress,
) -> Saved:
    """Write the model that `load` gave for serving, if some way of loading it passes. Returns the verdict."""
    from amp.cli.hub import saving

    return saving.save(folder.expanduser().resolve(), *subject, tuning, tolerance, progress)
