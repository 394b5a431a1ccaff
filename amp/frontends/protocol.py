"""What a front end provides, and how one is found."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, cast

from amp.frontends.values import Place
from amp.frontends.weights import WeightSettings
from amp.policy.status import FoundInf
from amp.support.blocks import Undos
from amp.support.dtypes import FLOAT8S, FLOAT32, DType, NDArray
from amp.support.peers import Peers

Undo = Callable[[], None]


class Frontend(Protocol):
    """Tensors, modules and optimizers of both front ends also share PyTorch's everyday methods:
    `.grad`, `.shape`, `backward`, `named_parameters`, `named_modules`, `param_groups`, `state_dict`."""

    name: str

    def owns(self, value: object) -> bool:
        """Whether `value` is a tensor, a module or an optimizer of this front end."""

    def attach(self, undos: Undos) -> None:
        """Start intercepting this thread's ops, until `undos` is run. Calls may overlap."""

    def dtype(self, tensor: Any) -> DType:
        """The tensor's dtype, as NumPy's."""

    def to_numpy(self, tensor: Any) -> NDArray:
        """The values in their own dtype, off the tape; shared, not copied, where they are on the CPU."""

    def from_numpy(self, array: NDArray) -> Any:
        """A tensor with the array's values and dtype."""

    def locate(self, tensor: Any) -> Place | None:
        """Return where the tensor lies in memory."""

    def unwrap(self, module: Any) -> Any:
        """The module inside any data-parallel, compile, checkpoint or peft wrappers."""

    def named_parameters(self, model: Any) -> list[tuple[str, Any]]:
        """With a shared parameter under each of its names."""

    def own_parameters(self, module: Any) -> Iterable[Any]:
        """Those that the module holds itself, and not through a child."""

    def is_sharded(self, tensor: Any) -> bool:
        """Whether this rank holds only a part of it, which is all that `all_finite` and `unscale` see."""

    def shard_peers(self, tensors: Iterable[Any]) -> list[Peers]:
        """Return the groups of ranks that the sharded ones among these tensors live on."""

    def job_peers(self, tensors: Iterable[Any]) -> Peers | None:
        """Return the ranks of a job that the framework itself started, talking on the tensors' device."""

    def scale(self, loss: Any, factor: float, on_backward: Callable[[], FoundInf]) -> Any:
        """`loss * factor` in at least fp32, seen by no policy or observer.

        Backward calls `on_backward` on reaching it, and reports that pass's saturation to the latch."""

    def all_finite(self, tensors: Sequence[Any]) -> bool:
        """Whether none of the tensors holds an inf or NaN."""

    def unscale(self, tensors: Sequence[Any], inverse: float) -> bool:
        """Multiply in place, each buffer once, and return whether the stored results are finite."""

    def stuck_in_float16(self, tensors: Sequence[Any]) -> Iterable[NDArray]:
        """The values of those that `unscale` would leave in fp16."""

    def widen_gradients(self, optimizer: Any, parameters: Sequence[Any]) -> None:
        """Store these parameters' gradients so that `unscale` keeps small values. fp16 weights that were
        never decorated become masters."""

    def leaves_of(self, loss: Any) -> Iterable[Any]:
        """The tensors that a backward pass from the loss gives a gradient to."""

    def on_gradient(self, parameter: Any, callback: Callable[[Any], None]) -> Undo:
        """Call `callback(parameter)` whenever backward has added to its gradient."""

    def is_norm_layer(self, module: Any) -> bool:
        """Whether `decorate` keeps this module in fp32."""

    def require_decoratable(
        self, models: Sequence[Any], optimizers: Sequence[Any], lowered: list[Any], settings: WeightSettings
    ) -> None:
        """Raise if `decorate` could not serve them."""

    def decorate(
        self, models: Sequence[Any], optimizers: Sequence[Any], lowered: list[Any], settings: WeightSettings
    ) -> None:
        """Mark the `lowered` ones of the models' parameters, and store them as the settings say."""

    def prepare_optimizer(self, optimizer: Any) -> None:
        """Make it load a state with fp32 moments, or with stored masters, without a loss."""

    def substitute(self, tensor: Any, values: Any) -> Undo:
        """Give the tensor the memory and dtype of `values`, and no gradient, until the result is called."""

    def random_state(self) -> Any:
        """The state of the generators, as a nest of arrays and numbers."""

    def set_random_state(self, state: Any) -> None:
        """Put the generators back to what `random_state` gave."""

    def is_grad_enabled(self) -> bool:
        """Whether ops are being recorded for backward."""

    def grad_mode(self, enabled: bool) -> AbstractContextManager[Any]:
        """A block in which ops are, or are not, recorded for backward."""


class ArrayFrontend(Frontend, Protocol):
    """What only NumPy needs: its programs have no modules."""

    def wrap_weights(self, nest: Any) -> Any:
        """`amp.asarray`."""


class PyTorchFrontend(Frontend, Protocol):
    """What only PyTorch needs: it has an autocast, custom autograd functions and wrappers of its own."""

    def is_autocast_suspended(self) -> bool:
        """Whether the model has switched casting off with PyTorch's own `autocast(enabled=False)`."""


@functools.cache
def _load(name: str) -> Frontend:
    frontend: Frontend = importlib.import_module(f"amp.frontends.{name}.frontend").FRONTEND
    return frontend


def numpy_frontend() -> ArrayFrontend:
    return cast(ArrayFrontend, _load("numpy"))


def pytorch() -> PyTorchFrontend:
    """Imports torch, so it is for code that was handed one of PyTorch's objects."""
    return cast(PyTorchFrontend, _load("torch"))


def available() -> list[Frontend]:
    """The NumPy front end, and PyTorch's once the program has imported torch."""
    return [_load("numpy"), _load("torch")] if sys.modules.get("torch") else [_load("numpy")]


def find_frontend(value: object) -> Frontend | None:
    return next((frontend for frontend in available() if frontend.owns(value)), None)


def frontend_of(value: object) -> Frontend:
    """The front end that owns an array, a tensor, a module or an optimizer."""
    if (frontend := find_frontend(value)) is None:
        raise TypeError(
            f"expected an array, tensor, module or optimizer of amp or PyTorch, not {type(value).__name__}"
        )
    return frontend


def stored_array(value: Any, name: str) -> NDArray:
    """The values of a state-dict entry, which may be a tensor of either front end. fp8 becomes fp32."""
    if (frontend := find_frontend(value)) is None or not hasattr(value, "shape"):
        raise TypeError(f"{name!r} must be an array or a tensor, not {type(value).__name__}")
    array = frontend.to_numpy(value)
    return array.astype(FLOAT32) if array.dtype in FLOAT8S else array


def same_values(first: Any, second: Any) -> bool:
    """Whether two state-dict entries are equal, with a NaN equal to a NaN."""
    one, other = stored_array(first, "an entry"), stored_array(second, "an entry")
    return one.shape == other.shape and bool(((one == other) | ((one != one) & (other != other))).all())


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]]


def by_frontend(values: Iterable[Any]) -> dict[Frontend, list[Any]]:
    groups: dict[Frontend, list[Any]] = {}
    owners: dict[type, Frontend] = {}
    for value in values:
        if type(value) not in owners:
            owners[type(value)] = frontend_of(value)
        groups.setdefault(owners[type(value)], []).append(value)
    return groups


def attach_all(undos: Undos) -> None:
    for frontend in available():
        frontend.attach(undos)
