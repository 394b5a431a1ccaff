"""The layers that `tune` gives a recipe in a pretrained model, against the customary choice.

That one keeps the head and the first and last blocks in 16 bits. Both are judged by plain steps on text that
`tune` never saw. torchao then converts the model with the exported filter. It takes a few minutes a recipe.
"""

from __future__ import annotations

import argparse
import copy
import statistics
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torchao.float8 import convert_to_float8_training
from torchao.float8.float8_linear import Float8Linear

import amp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CUSTOMARY = {"linear@lm_head", "linear@model.layers.0", "linear@model.layers.29"}
ROWS, LENGTH = 2, 64


def batches_of(text: str, count: int) -> list[torch.Tensor]:
    """Rows from all over the text."""
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(" ".join(text.split())).input_ids
    rows = torch.tensor(tokens).unfold(0, LENGTH, len(tokens) // (count * ROWS + 1))
    return list(rows[: count * ROWS].contiguous().split(ROWS))


def loss_fn(model: Any, batch: torch.Tensor) -> torch.Tensor:
    return model(batch, labels=batch).loss


def gradient(model: Any, batch: torch.Tensor, policy: amp.Policy | None) -> tuple[torch.Tensor, ...]:
    with amp.auto_cast(policy is not None, policy=policy):
        loss = loss_fn(model, batch)
    return torch.autograd.grad(loss, list(model.parameters()))


def errors(model: Any, batch: torch.Tensor, policies: list[amp.Policy]) -> list[float]:
    def length(tensors: Any) -> float:
        return torch.stack([each.square().sum() for each in tensors]).sum().sqrt().item()

    exact = gradient(model, batch, None)
    return [length(map(torch.sub, gradient(model, batch, each), exact)) / length(exact) for each in policies]


def observe(model: Any, batch: torch.Tensor, policy: amp.Policy) -> tuple[float, set[str]]:
    """The share of matrix FLOPs in the recipe, and the layers that took it."""
    events = []
    with amp.observe(lambda event: events.append((event.decision.recipe, event.module, event.flops))):
        gradient(model, batch, policy)
    share = sum(flops for recipe, _, flops in events if recipe) / sum(flops for *_, flops in events)
    return share, {module for recipe, module, _ in events if recipe}


def converted_by_torchao(model: Any, policy: amp.Policy) -> set[str]:
    """Always to its fp8 layer, as its NVFP4 layer needs a GPU."""
    chosen = amp.export.to_torchao(policy).module_filter_fn
    converted = convert_to_float8_training(copy.deepcopy(model), module_filter_fn=chosen)
    return {path for path, module in converted.named_modules() if isinstance(module, Float8Linear)}


def compare(model: Any, recipe: str, html: Path | None) -> None:
    seen = batches_of(topics["execmodel"], 1)
    fresh = batches_of((Path(__file__).parents[1] / "LICENSE").read_text("utf-8"), 2)
    fresh += batches_of(topics["formatstrings"], 2)
    customary = amp.Policy("gpu-blackwell", "bfloat16", recipe=recipe, keep_16bit=CUSTOMARY)
    share, _ = observe(model, seen[0], customary)
    everywhere = amp.Policy("gpu-blackwell", "bfloat16", recipe=recipe)
    tuned = amp.tune(model, loss_fn, seen, policy=everywhere, share=share)
    print(tuned, flush=True)
    if html is not None:
        tuned.save_html(html / f"{recipe}.html")

    tuned_share, layers = observe(model, fresh[0], tuned.policy)
    measured = zip(*(errors(model, batch, [customary, tuned.policy]) for batch in fresh), strict=True)
    for name, part, found in zip(("customary", "tuned"), (share, tuned_share), measured, strict=True):
        each = ", ".join(f"{error:.1%}" for error in found)
        print(f"{recipe}, {name}: {part:.1%} of FLOPs, mean error {statistics.fmean(found):.1%} ({each})")
    if not recipe.startswith("fp8"):  # torchao's nvfp4 takes no layer of this model's width
        return
    same = converted_by_torchao(model, tuned.policy) == layers
    print(f"torchao converts {'exactly' if same else 'NOT'} the {len(layers)} tuned layers\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=["fp8-rowwise", "nvfp4"])
    parser.add_argument("--html", type=Path, help="a folder for each tuning's page")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for recipe in options.recipes:
        torch.manual_seed(0)
        compare(model, recipe, options.html)


if __name__ == "__main__":
    main()
