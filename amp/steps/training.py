"""Training for a while in fp32, to learn where the weights are going and how large their updates are."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

import numpy as np

from amp.debugging.values import kept
from amp.frontends.protocol import as_optimizer, frontend_of, is_optimizer, parameters_of
from amp.support.dtypes import FLOAT32, LOW, NDArray
from amp.support.nests import leaves, map_with_paths

DEFAULT_RATE = 1e-3
ADAM_EPSILON = 1e-8
_BETAS = 0.9, 0.999

Weights = Mapping[str, NDArray]


class Checkpoint(NamedTuple):
    """The values of all that training changes, after some steps."""

    step: int
    values: Sequence[tuple[Any, NDArray]]  # each tensor, or its key path, with a copy of its values


class Learner(Protocol):
    """A model in training. It lives in a sandbox, which undoes all that it does."""

    def weights(self) -> Weights:
        """Return the trained weights by name. They are valid until the next update."""

    def checkpoint(self, step: int) -> Checkpoint: ...

    def update(self, batch: Any) -> None:
        """Take one step."""


class _Adam:
    """Adam with its usual settings, on the arrays of any front end, for a user who gives no optimizer."""

    def __init__(self) -> None:
        self._state: dict[str, tuple[int, NDArray, NDArray]] = {}

    def updated(self, name: str, weight: NDArray, gradient: NDArray) -> NDArray:
        """Return the weight after one step."""
        count, mean, square = self._state.get(name) or (0, np.zeros_like(weight), np.zeros_like(weight))
        first, second = _BETAS
        mean = first * mean + (1 - first) * gradient
        square = second * square + (1 - second) * gradient * gradient
        self._state[name] = (count := count + 1), mean, square
        direction = mean / (1 - first**count) / (np.sqrt(square / (1 - second**count)) + ADAM_EPSILON)
        return (weight - DEFAULT_RATE * direction).astype(weight.dtype, copy=False)


class ModuleLearner:
    """A module and its optimizer."""

    def __init__(
        self,
        model: Any,
        trained: Mapping[str, Any],
        optimizer: Any,
        loss_of: Callable[[Any], Any],
        undos: ExitStack,
    ) -> None:
        """Until `undos` is closed, the model's tensors and the optimizer's are stored in at least fp32."""
        self._frontend = frontend = frontend_of(model)
        self._trained, self._loss_of, self._undos = trained, loss_of, undos
        self._optimizers = _checked(optimizer, trained)
        self._adam = _Adam()
        stepped = (each for optimizer in self._optimizers for each in parameters_of(optimizer))
        self._leaves = {id(each): each for each in (*trained.values(), *stepped)}
        self._changing = {id(each): each for each in model.buffers()} | self._leaves
        for each in self._optimizers:
            frontend.skip_warm_up(each)
        moments = (moment for each in self._optimizers for moment in _prepare(as_optimizer(each)))
        for each in {id(x): x for x in (*model.parameters(), *self._changing.values(), *moments)}.values():
            if hasattr(each, "requires_grad") and "float16" in str(each.dtype):
                undos.callback(frontend.substitute(each, frontend.cast(each, FLOAT32)))

    def weights(self) -> Weights:
        return {name: self._frontend.values(each) for name, each in self._trained.items()}

    def checkpoint(self, step: int) -> Checkpoint:
        return Checkpoint(step, [(x, kept(self._frontend.values(x).copy())) for x in self._changing.values()])

    def update(self, batch: Any) -> None:
        frontend, steps = self._frontend, [each.step for each in self._optimizers]
        if len(steps) == 1 and "closure" in inspect.signature(steps[0]).parameters:
            steps[0](closure=lambda: self._differentiate(batch))
            return
        self._differentiate(batch)
        for step in steps:
            step()
        if steps:
            return
        with frontend.grad_mode(False):
            for name, each in self._trained.items():
                if each.grad is not None:
                    values = self._adam.updated(name, frontend.values(each), frontend.values(each.grad))
                    each.copy_(frontend.from_numpy(values, each))

    def _differentiate(self, batch: Any) -> Any:
        """Return the loss, and give each leaf its gradient."""
        loss = self._loss_of(batch)
        for leaf in self._frontend.leaves_of(loss):  # also those that the sandbox could not find
            if id(leaf) not in self._leaves:
                self._undos.callback(self._frontend.set_gradient_aside(leaf))
        for leaf in self._leaves.values():
            leaf.grad = None
        loss.backward()
        return loss


def _checked(given: Any, trained: Mapping[str, Any]) -> list[Any]:
    """Return the optimizer, or several, as a list. Raise if they are no optimizers of these weights."""
    optimizers = list(leaves(given))
    for each in optimizers:
        if isinstance(each, type) or not is_optimizer(each):
            raise TypeError(
                "optimizer must be an optimizer of the model's parameters, or a list of them, not "
                f"{getattr(each, '__name__', type(each).__name__)}; pass the one that you train with, or "
                "leave it out for Adam"
            )
    stepped = {id(parameter) for each in optimizers for parameter in parameters_of(each)}
    if optimizers and stepped.isdisjoint(map(id, trained.values())):
        raise ValueError("the optimizer holds none of the model's parameters; pass the one that trains it")
    return optimizers


def _prepare(optimizer: Any) -> list[Any]:
    """Make the state of an optimizer in a sandbox safe to change, and return what it holds."""
    states = list(getattr(optimizer, "state", {}).values())
    for state in (each for each in states if isinstance(each, dict)):
        # The sandbox cannot save a sparse tensor, but it puts the original back into the dict.
        state |= {key: each.clone() for key, each in state.items() if getattr(each, "is_sparse", False)}
    return list(leaves(states))


class ProgramLearner:
    """A nest of weights, and a function that updates it from its gradients."""

    def __init__(self, nest: Any, optimizer: Any, gradients_of: Callable[[Any, Any], Any]) -> None:
        """`nest` is a copy in fp32, and `gradients_of(nest, batch)` returns a nest of gradients."""
        if optimizer is not None and (isinstance(optimizer, type) or not callable(optimizer)):
            raise TypeError(
                "for a nest of weights, optimizer is a function (weights, gradients) that updates them in "
                f"place or returns new ones, not {optimizer!r:.80}; or leave it out for Adam"
            )
        self._nest, self._gradients_of = nest, gradients_of
        self._optimizer = optimizer or self._step_with_adam
        self._adam = _Adam()

    def weights(self) -> Weights:
        return float_leaves(self._nest)

    def checkpoint(self, step: int) -> Checkpoint:
        return Checkpoint(step, [(path, np.array(each)) for path, each in self.weights().items()])

    def update(self, batch: Any) -> None:
        updated = self._optimizer(self._nest, self._gradients_of(self._nest, batch))
        self._nest = self._nest if updated is None else updated

    def _step_with_adam(self, nest: Any, gradients: Any) -> None:
        weights, found = float_leaves(nest), float_leaves(gradients)
        if not found.keys() <= weights.keys() and len(found) == len(weights):
            found = dict(zip(weights, found.values(), strict=True))
        if any(path not in weights or weights[path].shape != each.shape for path, each in found.items()):
            raise ValueError(
                "amp cannot tell which gradient is whose; return them under the weights' keys or in their "
                "order, or pass optimizer=, a function (weights, gradients) that updates them"
            )
        for path, gradient in found.items():
            weights[path][...] = self._adam.updated(path, weights[path], gradient)


def float_leaves(nest: Any) -> dict[str, NDArray]:
    """Return the float arrays of a nest as plain ones, by their key paths."""
    found: dict[str, NDArray] = {}

    def note(path: str, leaf: Any) -> None:
        if isinstance(leaf, np.ndarray) and leaf.size and (leaf.dtype.kind == "f" or leaf.dtype in LOW):
            found[path] = np.asarray(leaf)

    map_with_paths(note, nest)
    return found
