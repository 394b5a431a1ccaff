"""A `llama` training step under each recipe, against amp's bf16 step and against torchao's emulation.

python benchmarks/recipes.py [RECIPE ...] [--threads 2] [--rounds 7] [--json]
"""

from __future__ import annotations

import argparse
import json
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import harness

# torchao trains with these on a CPU. Its blockwise and NVFP4 layers need a GPU, and it has none of the rest.
EMULATED_BY_TORCHAO = ("fp8-tensorwise", "fp8-rowwise", "mxfp8")


def _convert_with_torchao(model: Any, recipe: str) -> None:
    import torch
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    from torchao.prototype.moe_training import mxfp8_linear as mx

    if recipe != "mxfp8":
        config = Float8LinearConfig.from_recipe_name(recipe.removeprefix("fp8-"))
        convert_to_float8_training(model, config=replace(config, emulate=True))
        return
    kernels = mx.MXFP8Dim0CastKernelChoice.TORCH, mx.MXFP8Dim1CastKernelChoice.TORCH
    settings = (
        *[torch.float8_e4m3fn] * 3,
        32,
        mx.KernelPreference.EMULATED,
        *kernels,
        mx.ScaleCalculationMode.RCEIL,
    )
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.forward = lambda x, w=layer.weight: mx.mx_mm.apply(
                x.bfloat16(), w.bfloat16(), *settings, False
            )


def prepare(case: str, recipe: str | None, caster: str) -> Callable[[], float]:
    """Every linear layer takes the recipe, the head included."""
    import real_models
    import torch
    import workloads

    import amp

    warnings.filterwarnings("error", ".*stays in 16 bits")
    model, batch = real_models.build(case)
    if caster == "amp":
        context = amp.auto_cast(dtype="bfloat16", device="cpu", recipe=recipe)
        scaler = amp.GradScaler(init_scale=workloads.LOSS_SCALE)
    else:
        _convert_with_torchao(model, recipe)
        context, scaler = (
            torch.autocast("cpu", torch.bfloat16),
            torch.amp.GradScaler("cpu", workloads.LOSS_SCALE),
        )
    optimizer = torch.optim.AdamW(model.parameters(), lr=workloads.LEARNING_RATE, fused=True)

    def step() -> float:
        with context:
            loss = model(**batch).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if scaler.get_scale() < workloads.LOSS_SCALE:
            raise RuntimeError("a skipped step does less work, so it must not be timed")
        return loss.item()

    return step


def _require_same_loss(losses: dict[str, float]) -> None:
    if max(losses.values()) > 1.01 * min(losses.values()):
        raise RuntimeError(f"the contenders disagree on the first loss: {losses}")


def measure(arena: harness.Arena, recipe: str, rounds: int) -> dict[str, float | None]:
    entries = {
        "recipe": ("recipes", {"recipe": recipe, "caster": "amp"}),
        "bf16": ("recipes", {"recipe": None, "caster": "amp"}),
    }
    if recipe in EMULATED_BY_TORCHAO:
        entries["torchao"] = "recipes", {"recipe": recipe, "caster": "torchao"}
    timings = arena.race("llama", entries, rounds, _require_same_loss)
    return {
        "step_ms": timings["recipe"].median_ms,
        "time_over_bf16": timings["bf16"].speed,
        "speed_over_torchao": 1 / timings["torchao"].speed if "torchao" in timings else None,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recipes", nargs="*", help="names or files; by default all that ship with amp")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args()
    harness.use_threads(options.threads)
    from amp.policy.recipes import builtin_recipes

    arena = harness.Arena()
    report = {name: measure(arena, name, options.rounds) for name in options.recipes or builtin_recipes()}
    if options.json:
        print(
            json.dumps({"cpu": harness.cpu_name(), "threads": options.threads, "recipes": report}, indent=2)
        )
        return
    print(f"{harness.cpu_name()}, {options.threads} threads\n")
    print("| Recipe | Step | Time over amp's bf16 | Speed over torchao's emulation |\n|---|---|---|---|")
    for name, row in report.items():
        against = "" if row["speed_over_torchao"] is None else f"{row['speed_over_torchao']:.2f}"
        print(f"| `{name}` | {row['step_ms']:.0f} ms | {row['time_over_bf16']:.2f} | {against} |")


if __name__ == "__main__":
    main()
