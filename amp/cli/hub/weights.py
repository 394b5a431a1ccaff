"""Which weights a checkpoint for serving stores in 16 bits."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch

from amp.casting.context import auto_cast
from amp.casting.weights import lowered_parameters
from amp.frontends.events import Event, observe
from amp.policy.policy import Policy


def _dtype(policy: Policy) -> Any:
    return getattr(torch, policy.dtype.name)


def kept_modules(model: Any, run: Callable[[], object], policy: Policy) -> list[str]:
    """Return the paths of the modules with a weight that an entry reads in fp32, or that 16 bits cannot hold.

    Entries name ops, so `run` is watched to see which weights those ops read."""
    wide: set[int] = set()

    def note(event: Event) -> None:
        if event.decision.reads_masters_whole:  # by its storage, since the op may read a view of it
            wide.update(each.untyped_storage().data_ptr() for each in event.inputs if torch.is_tensor(each))

    def is_kept(weight: Any) -> bool:
        overflows = (weight.to(_dtype(policy)).isinf() & weight.isfinite()).any()
        return weight.untyped_storage().data_ptr() in wide or bool(overflows)

    with torch.no_grad():
        with observe(note), auto_cast(policy=policy, model=model):
            run()
        return [path for path, each in model.named_modules() if any(map(is_kept, each.parameters(False)))]


def state_for_serving(model: Any, kept: Collection[str], policy: Policy) -> dict[str, Any]:
    """Return the state dict in 16 bits, but for norms, `kept` and what transformers itself loads in fp32."""
    own = set(model._keep_in_fp32_modules_strict or ())
    own |= set(model._keep_in_fp32_modules or ()) if _dtype(policy) == torch.float16 else set()
    modules = [
        module
        for path, module in model.named_modules()
        if path in kept or any(f".{name}." in f".{path}." for name in own)
    ]
    lowered = {id(each): each.detach().to(_dtype(policy)) for each in lowered_parameters([model], modules)}
    state = model.state_dict(keep_vars=True)  # so that tied weights stay one tensor
    return {name: lowered.get(id(each), each.detach()) for name, each in state.items()}
