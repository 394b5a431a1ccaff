"""`amp demo`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from amp.cli import options
from amp.cli.terminal import console, print_json, print_table, progress
from amp.demo import TrainingResult, load_text, train
from amp.policy.policy import Policy
from amp.support.dtypes import SHORT_NAMES, NDArray
from amp.support.messages import printable


def _train_both(text: NDArray, policies: dict[str, Policy], steps: int) -> list[TrainingResult]:
    with progress() as bars:

        def run(name: str, policy: Policy) -> TrainingResult:
            bar = bars.add_task(name, total=steps)

            def on_step(loss: float) -> None:
                bars.update(bar, advance=1, description=f"{name}, loss {loss:.2f}")

            return train(text, policy, steps, on_step)

        return [run(name, policy) for name, policy in policies.items()]


def _print_tables(name: str, mixed: TrainingResult, plain: TrainingResult) -> None:
    rows = [
        (label, f"{run.held_out_loss:.4f}", run.skipped_steps, f"{run.loss_scale:g}", f"{run.step_ms:.1f} ms")
        for label, run in ((name, mixed), ("fp32", plain))
    ]
    print_table(("run", "held-out loss", "skipped steps", "loss scale", "step time"), rows)
    counts = [
        (kind, sum(ops.values()), ", ".join(f"{op} {n}" for op, n in ops.items()))
        for kind, ops in mixed.op_counts.items()
    ]
    print_table(("dtype", "ops", "in one forward pass"), counts)


def demo(
    device: options.Device = None,
    dtype: options.Dtype = None,
    level: options.Level = None,
    white: options.White = None,
    black: options.Black = None,
    recipe: options.Recipe = None,
    keep_16bit: options.Keep16Bit = None,
    policy: options.PolicyFile = None,
    steps: Annotated[int, typer.Option(min=1, help="Training steps in each of the two runs.")] = 220,
    text: Annotated[
        Path | None, typer.Option(help="Train on this text file, not on Python's reference.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Train a small GPT on text in 16 bits or under a recipe, and in fp32 to compare."""
    chosen = options.PolicyOptions(policy, dtype, level, white, black, recipe, keep_16bit).on(device)
    recipe_name = None if chosen.quantisation is None else chosen.quantisation.name
    profile = chosen.profile
    chosen.require_support(profile)
    formats = " in ".join(filter(None, (recipe_name, SHORT_NAMES[chosen.dtype])))
    name = printable(f"{formats} {chosen.level} on {profile.name}")
    mixed, plain = _train_both(load_text(text), {name: chosen, "fp32": Policy("cpu", level="O0")}, steps)
    gap = mixed.held_out_loss / plain.held_out_loss - 1
    emulated = not profile.describes_cpu or recipe_name is not None
    if as_json:
        settings = {"device": profile.name, "dtype": chosen.dtype.name, "level": chosen.level, "steps": steps}
        results = {**asdict(mixed), "fp32": asdict(plain), "loss_gap": gap}
        print_json({**settings, "recipe": recipe_name, "emulated": emulated, **results})
        return
    _print_tables(name, mixed, plain)
    console().print(f"After {steps} steps the held-out loss, in nats a byte, is {gap:+.2%} from fp32's.")
    if emulated:
        what = printable(" on ".join(filter(None, (recipe_name, profile.name))))
        console().print(f"{what} was emulated on this CPU: its lists and numerics, not its speed.")
