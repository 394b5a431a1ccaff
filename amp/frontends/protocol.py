"""What a front end provides, and how one is found."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from amp.policy.status import Latch
from amp.support.dtypes import Array, DType

Undo = Callable[[], None]


class Frontend(Protocol):
    """Tensors, modules and optimizers of both front ends also share PyTorch's everyday methods:
    `.grad`, `.shape`, `backward`, `named_parameters`, `named_modules`, `param_groups`, `state_dict`."""

    name: str

    def owns(self, value: object) -> bool:
        """Whether `value` is a tensor, a module or an optimizer of this front end."""

    def attach(self) -> Undo:
        """Start intercepting this thread's ops. Calls nest, and may be undone in any order."""

    def dtype(self, tensor: Any) -> DType: ...

    def to_numpy(self, tensor: Any) -> Array:
        """The values in their own dtype, off the tape; shared, not copied, where they are on the CPU."""

    def from_numpy(self, array: Array) -> Any: ...

    def unwrap(self, module: Any) -> Any:
        """The module inside any data-parallel or compile wrappers."""

    def scale(self, loss: Any, factor: float, on_backward: Callable[[], Latch]) -> Any:
        """`loss * factor` in at least fp32, seen by no policy or observer.

        Backward calls `on_backward` on reaching it, and reports that pass's saturation to the latch."""

    def all_finite(self, tensors: Sequence[Any]) -> bool: ...

    def unscale(self, tensors: Sequence[Any], inverse: float) -> bool:
        """Multiply in place, each buffer once, and return whether the stored results are finite."""

    def gradients_to_unscale(self, parameters: Sequence[Any]) -> list[Any]:
        """Each parameter's gradient, in a form that `unscale` can write without losing small values."""

    def on_gradient(self, parameter: Any, callback: Callable[[Any], None]) -> Undo:
        """Call `callback(parameter)` whenever backward has added to its gradient."""

    def is_norm_layer(self, module: Any) -> bool: ...

    def lower_parameters(
        self, parameters: Sequence[Any], dtype: DType, *, master: bool, master_grad: bool
    ) -> None:
        """Store the parameters in `dtype`, keeping their identity. With `master`, copy them to fp32 first."""

    def use_master_weights(self, optimizer: Any) -> None:
        """Make the optimizer keep fp32 state, and update the master copies of lowered parameters."""

    def save_as(self, model: Any, dtype: DType) -> None:
        """Make `model.state_dict()` give its float entries in `dtype`."""

    def random_state(self) -> Any:
        """The state of the generators, as a nest of arrays and numbers."""

    def set_random_state(self, state: Any) -> None: ...

    def grad_mode(self, enabled: bool) -> AbstractContextManager[Any]: ...


@functools.cache
def _load(name: str) -> Frontend:
    frontend: Frontend = importlib.import_module(f"amp.frontends.{name}.frontend").FRONTEND
    return frontend


def available() -> list[Frontend]:
    """The NumPy front end, and PyTorch's once the program has imported torch."""
    return [_load("numpy"), _load("torch")] if sys.modules.get("torch") else [_load("numpy")]


def find_frontend(value: object) -> Frontend | None:
    return next((frontend for frontend in available() if frontend.owns(value)), None)


def frontend_of(value: object) -> Frontend:
    if (frontend := find_frontend(value)) is None:
        raise TypeError(
            f"expected an array, tensor, module or optimizer of amp or PyTorch, not {type(value).__name__}"
        )
    return frontend


def stored_array(value: Any, name: str) -> Array:
    """The values of a state-dict entry, which may be a tensor of either front end."""
    if (frontend := find_frontend(value)) is None or not hasattr(value, "shape"):
        raise TypeError(f"{name!r} must be an array or a tensor, not {type(value).__name__}")
    return frontend.to_numpy(value)


def by_frontend(values: Iterable[Any]) -> dict[Frontend, list[Any]]:
    groups: dict[Frontend, list[Any]] = {}
    owners: dict[type, Frontend] = {}
    for value in values:
        if type(value) not in owners:
            owners[type(value)] = frontend_of(value)
        groups.setdefault(owners[type(value)], []).append(value)
    return groups


def attach_all() -> Undo:
    undos = [frontend.attach() for frontend in available()]

    def detach() -> None:
        for undo in reversed(undos):
            undo()

    return detach
