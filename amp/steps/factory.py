"""Choosing the kind of `Step` for what the user passes as a model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from amp.frontends.groups import MODELS, as_module
from amp.frontends.protocol import frontend_of
from amp.steps.modules import ModuleStep
from amp.steps.programs import ProgramStep
from amp.steps.protocol import Backward, LossFunction, Step
from amp.steps.training import float_leaves


def make_step(model: Any, loss_fn: LossFunction, *, inference: bool = False) -> Step:
    """Return the step that `diagnose` and `tune` replay: with gradients, or with `inference` its outputs.

    A script's step comes ready-made, in the model's place."""
    if inference not in (True, False):
        raise TypeError(f"inference must be True or False, not {inference!r}")
    if isinstance(model, ModuleStep):
        return model
    if not _has_modules(model):
        return ProgramStep(model, loss_fn, inference=inference)
    return ModuleStep(model, loss_fn, Backward.INFERENCE if inference else Backward.TAPE)


def make_forward_step(model: Any, loss_fn: LossFunction) -> Step:
    """Return the step that `watch` runs and replays: a module's forward pass exactly as training runs it."""
    if not _has_modules(model):
        return ProgramStep(model, loss_fn, inference=False)
    step = ModuleStep(model, loss_fn, Backward.ABSENT)
    if any(map(frontend_of(step.model).is_sharded, step.model.modules())):
        raise ValueError(
            "watch replays a batch on one rank, which a sharded model cannot do; run it inside "
            "auto_cast, and give amp.diagnose an unsharded copy"
        )
    return step


def _has_modules(model: Any) -> bool:
    """Return True for a module or a group of them, False for a nest of weights, and raise for all else."""
    if isinstance(model, type):
        raise TypeError(f"model is the class {model.__name__}; pass an instance, {model.__name__}(...)")
    is_nest = isinstance(model, Mapping | list | tuple | np.ndarray)
    if as_module(model) is not None:
        return True
    if is_nest and float_leaves(model):
        return False
    kind = type(model).__name__
    if is_nest:
        found = f"and this {kind} holds none"
    else:
        found = f"not {kind}; for a class of your own, pass a dict of its weights"
    raise TypeError(f"model must be {MODELS}, or a dict, list or tuple of NumPy float arrays, {found}")
