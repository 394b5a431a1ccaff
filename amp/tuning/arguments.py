"""The arguments that `diagnose` and `tune` share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from numbers import Real
from typing import Any

import numpy as np

from amp.support.foreign import refuse_paddle
from amp.support.nests import leaves
from amp.tuning.replay.inference import InferenceSubject, ProgramInference
from amp.tuning.replay.modules import ModuleSubject, TrainingSubject
from amp.tuning.replay.programs import ProgramSubject, weight_sizes
from amp.tuning.replay.single_rank import single_rank
from amp.tuning.replay.state import own_generators, random_state
from amp.tuning.replay.subject import LossFunction, Subject

# Told what is being done, how many steps of it are finished, and how many there are.
Progress = Callable[[str, int, int], None]


def silent(activity: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""


def positive_or_none(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number above 0, not {value!r}")
    return float(value)


def is_module(model: Any) -> bool:
    """True for a module, and False for a nest of weights. Anything else is refused."""
    if isinstance(model, type):
        raise TypeError(f"model is the class {model.__name__}; pass an instance, {model.__name__}(...)")
    if hasattr(model, "named_modules"):
        return True
    _require_weights(model)
    return False


@contextmanager
def replaying(
    model: Any, loss_fn: LossFunction, batches: Iterable[Any], kind: type[ModuleSubject]
) -> Iterator[Subject]:
    """A module as a subject of this kind, or a nest as its counterpart. The random state is put back."""
    with ExitStack() as undos:
        if is_module(model):
            undos.enter_context(single_rank(model))
            undos.callback(random_state())
            yield kind(model, loss_fn, batches)
        else:
            generators = own_generators()
            undos.callback(random_state(generators))
            program = ProgramInference if kind is InferenceSubject else ProgramSubject
            yield program(model, loss_fn, batches, generators)


def kind_of_step(inference: bool) -> type[ModuleSubject]:
    if inference not in (True, False):
        raise TypeError(f"inference must be True or False, not {inference!r}")
    return InferenceSubject if inference else TrainingSubject


def _require_weights(model: Any) -> None:
    is_nest = isinstance(model, Mapping | list | tuple | np.ndarray)
    if is_nest and weight_sizes(model):
        return
    refuse_paddle(model, *(leaves(model) if is_nest else ()))
    kind = type(model).__name__
    if is_nest:
        found = f"and this {kind} holds none"
    else:
        found = f"not {kind}; for a class of your own, pass a dict of its weights"
    raise TypeError(
        "model must be a module of amp.nn or PyTorch, or a dict, list or tuple of NumPy float arrays, "
        f"{found}"
    )
