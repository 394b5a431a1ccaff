"""What a front end provides, and how one is found."""

from __future__ import annotations

import enum
import functools
import importlib
import os
import pkgutil
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol, cast

from amp.frontends.values import Place
from amp.frontends.weights import WeightSettings
from amp.policy.status import FoundInf
from amp.support.blocks import Undos
from amp.support.dtypes import FLOAT8S, FLOAT32, DType, NDArray
from amp.support.peers import Peers

Undo = Callable[[], None]


class Kind(enum.Enum):
    """What an object is to the front end that owns it."""

    TENSOR = enum.auto()
    MODULE = enum.auto()
    OPTIMIZER = enum.auto()
    GENERATOR = enum.auto()  # of random numbers, with `get_state` and `set_state`


class Backup(Protocol):
    """A copy of a tensor's values and shape. It is made and used under `no_interception`."""

    def has_changed(self) -> bool: ...

    def write_back(self) -> None:
        """Give the tensor the copy's values, in a way that no tape notices."""


class ScaleCounts(NamedTuple):
    """The state of a scaler, as a device holds it."""

    scale: float
    clean_streak: int
    overflow_streak: int
    skipped_steps: int


class DeviceScale(Protocol):
    """A loss scale in an accelerator's memory. Only `read` waits for the device."""

    factor: Any  # a tensor, for `Eager.scale`

    def serves(self, tensor: Any) -> bool:
        """Return whether this is a plain tensor on the scale's device."""

    def is_capturing(self) -> bool:
        """Return whether the device records a graph, in place of running kernels."""

    def write(self, counts: ScaleCounts, earlier: ScaleCounts | None) -> None:
        """Store the numbers that differ from the `earlier` ones."""

    def read(self) -> ScaleCounts: ...

    def peek(self) -> ScaleCounts | None:
        """Start a copy to the host, and return the last one if it has arrived."""

    def lets_skip(self, optimizer: Any) -> bool:
        """Return whether the optimizer, with its present gradients, can skip a step on the device."""

    def unscale(self, tensors: Sequence[Any]) -> Any:
        """Divide in place, and return whether the values are finite, as an object that is read late."""

    def step(self, optimizer: Any, finite: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Step the optimizer, which skips by itself unless `finite`, from `unscale`, is true."""

    def advance(self, checks: Sequence[Any], rule: Any, still_scaled: Sequence[Any]) -> None:
        """Move the scale by a `ScaleRule`, after these results of `unscale`, and some gradients with it."""


class Arrays(Protocol):
    """What amp does with a front end's tensors."""

    def dtype(self, tensor: Any) -> DType:
        """Return the tensor's dtype, as NumPy's."""

    def location(self, tensor: Any) -> str:
        """Return the tensor's device, such as "cpu" or "cuda:0"."""
        return "cpu"

    def locate(self, tensor: Any, /) -> Place | None:
        """Return where the tensor lies in memory."""

    def to_numpy(self, tensor: Any) -> NDArray:
        """Return the values in their own dtype, off the tape. On the CPU they are shared, not copied."""

    def values(self, tensor: Any) -> NDArray:
        """Return what `to_numpy` does, but for an accelerator's tensor a stand-in that stays there.

        NumPy's functions compute on it in place of an array. `np.asarray` copies it to the host."""
        return self.to_numpy(tensor)

    def from_numpy(self, array: NDArray, like: Any = None) -> Any:
        """Return a tensor with the array's values and dtype, on the device of `like` or else the CPU."""

    def cast(self, tensor: Any, dtype: DType) -> Any:
        """Return the values in another dtype, off the tape and seen by no policy or observer."""

    def all_finite(self, tensors: Sequence[Any], /) -> bool:
        """Return whether none of the tensors holds an inf or NaN."""

    def unscale(self, tensors: Sequence[Any], inverse: float, /) -> bool:
        """Multiply in place, each buffer once, and return whether the stored results are finite."""

    def stuck_in_float16(self, tensors: Sequence[Any]) -> Iterable[NDArray]:
        """Return the values of the tensors that `unscale` would leave in fp16."""

    def substitute(self, tensor: Any, values: Any) -> Undo:
        """Give the tensor the memory and dtype of `values`, and no gradient, until the result is called."""

    def backup(self, tensor: Any, *, is_large: bool = False) -> Backup | None:
        """Copy the tensor's values, or return None if it has none that can be compared and written."""

    def isolate(self, tensor: Any) -> Undo:
        """Cut the tensor off from its gradient and its tapes, until the result is called."""


class Eager(Protocol):
    """What amp does with a framework that runs ops one by one: its modules, tape, optimizers and ranks.

    Its objects also have PyTorch's everyday members, such as `.grad`, `backward`, `parameters`, `buffers`,
    `modules`, `named_children` and `state_dict`."""

    def attach(self, undos: Undos) -> None:
        """Start intercepting this thread's ops, until `undos` is run. Calls may overlap."""
        return None

    def unwrap(self, module: Any) -> Any:
        """Return the module inside any data-parallel, compile, checkpoint or peft wrappers."""

    def container(self, members: Mapping[str, Any]) -> Any:
        """Return a new module that holds these, each under its key, and computes nothing."""

    def named_parameters(self, model: Any) -> list[tuple[str, Any]]:
        """Return the model's parameters, with a shared one under each of its names."""

    def own_parameters(self, module: Any) -> Iterable[Any]:
        """Return the parameters that the module holds itself, and not through a child."""

    def own_buffers(self, module: Any) -> list[Any]:
        """Return the buffers that the module holds itself, and not through a child."""

    def is_norm_layer(self, module: Any) -> bool:
        """Return whether `decorate` keeps this module in fp32."""

    def is_lazy(self, module: Any) -> bool:
        """Return whether the module makes its weights in its first call, which is yet to come."""
        return False

    def require_decoratable(
        self, models: Sequence[Any], given: Sequence[Any], lowered: list[Any], settings: WeightSettings, /
    ) -> None:
        """Raise if `decorate` could not serve these models and the given optimizers."""
        return None

    def decorate(
        self, models: Sequence[Any], optimizers: Sequence[Any], lowered: list[Any], settings: WeightSettings
    ) -> None:
        """Mark the `lowered` ones of the models' parameters, and store them as the settings say."""

    def load_weights(self, model: Any, state: Mapping[str, Any]) -> None:
        """Load a state dict that fits the model, in whichever float dtypes it has."""
        model.load_state_dict(state)

    def optimizer_view(self, optimizer: Any) -> Any:
        """Return an optimizer that has no `param_groups` as an object with those, and with PyTorch's layout
        in `state`, `state_dict` and `load_state_dict`."""
        return optimizer

    def skip_warm_up(self, optimizer: Any) -> None:
        """Give an optimizer that has not begun its schedule's peak rate, for training with no scheduler."""
        for group in optimizer.param_groups:
            if "lr" in group and not (getattr(optimizer, "state", None) and group["lr"]):
                group["lr"] = max(group.get(key, 0) for key in ("lr", "initial_lr", "max_lr"))

    def prepare_optimizer(self, optimizer: Any) -> None:
        """Make the optimizer load a state with fp32 moments, or with stored masters, without a loss."""
        return None

    def is_grad_enabled(self) -> bool:
        """Return whether ops are being recorded for backward."""

    def grad_mode(self, enabled: bool) -> AbstractContextManager[Any]:
        """Return a block in which ops are, or are not, recorded for backward."""

    def scale(self, loss: Any, factor: Any, on_backward: Callable[[], FoundInf]) -> Any:
        """Return `loss * factor` in at least fp32, seen by no policy or observer.

        Backward calls `on_backward` on reaching it, and reports that pass's saturation to what it returns."""

    def scale_on_device(self, loss: Any) -> DeviceScale | None:
        """Return a new scale on the loss's device, if that is an accelerator which can hold one."""
        return None

    def leaves_of(self, loss: Any) -> Iterable[Any]:
        """Return the tensors that a backward pass from the loss gives a gradient to."""

    def on_gradient(self, parameter: Any, callback: Callable[[Any], None]) -> Undo:
        """Call `callback(parameter)` whenever backward has added to its gradient."""

    def gradient_buffer(self, gradient: Any) -> Any:
        """Return the one object that stands for a gradient's memory, however often `.grad` is read."""
        return gradient

    def set_gradient_aside(self, leaf: Any, /) -> Undo:
        """Take the leaf's gradient away, until the result is called."""
        undo = functools.partial(setattr, leaf, "grad", leaf.grad)
        leaf.grad = None
        return undo

    def widen_gradients(self, optimizer: Any, parameters: Sequence[Any], /) -> None:
        """Store gradients so that `unscale` keeps small values. Undecorated fp16 weights become masters."""

    def random_state(self) -> Any:
        """Return the state of the global generators, as a nest of arrays and numbers."""

    def set_random_state(self, state: Any) -> None:
        """Put the global generators back to what `random_state` gave."""

    def is_sharded(self, value: Any) -> bool:
        """Return whether this rank holds only a part of a tensor, or of a module's weights."""
        return False

    def shard_peers(self, tensors: Iterable[Any]) -> list[Peers]:
        """Return the groups of ranks that the sharded ones among these tensors live on."""
        return []

    def replica_peers(self, parameters: Iterable[Any]) -> Peers | None:
        """Return the ranks that must skip a step of these parameters together, though amp joined no job."""
        return None

    def job_peers(self, tensors: Iterable[Any], /) -> Peers | None:
        """Return the ranks of a job that the framework itself started, talking on the tensors' device."""
        return None

    def comparable(self, exact: bool, rounding: Iterable[str]) -> AbstractContextManager[Any]:
        """Return a block for a replay, whose random masks do not depend on the dtypes.

        If `exact`, fp32 products are not rounded, as to TF32, but for the kinds of op in `rounding`."""
        return nullcontext()

    def isolate_module(self, module: Any) -> AbstractContextManager[Any]:
        """Return a block for a replay, in which a data-parallel wrapper talks to no other rank."""


class Frontend(Arrays, Eager, Protocol):
    """The `FRONTEND` of `amp.frontends.NAME.frontend`, which serves the Python package of that name.

    Methods with a body give the answer for a framework without devices, shards, lazy modules or hooks."""

    name: str

    def kind_of(self, kind: type) -> Kind | None:
        """Return what instances of a class are to this front end, or None if they are not its own."""


class PyTorchFrontend(Frontend, Protocol):
    """What only PyTorch needs, as it has an autocast of its own."""

    def is_autocast_suspended(self) -> bool:
        """Return whether the model has switched casting off with PyTorch's own `autocast(enabled=False)`."""


_NAMES = [each.name for each in pkgutil.iter_modules([os.path.dirname(__file__)]) if each.ispkg]
# How the version starts, where a front end rests on the private names of one release.
_RELEASES = {"paddle": "3.3."}


@functools.cache
def _load(name: str) -> Frontend:
    frontend: Frontend = importlib.import_module(f"amp.frontends.{name}.frontend").FRONTEND
    return frontend


def numpy_frontend() -> Frontend:
    return _load("numpy")


def pytorch() -> PyTorchFrontend:
    """Return PyTorch's front end. It imports torch, so it is for code that was handed PyTorch's objects."""
    return cast(PyTorchFrontend, _load("torch"))


def available() -> list[Frontend]:
    """Return the front ends of the packages that the program has imported."""
    return [_load(name) for name in _NAMES if sys.modules.get(name) and _is_served(name)]


def _is_served(name: str) -> bool:
    return name not in _RELEASES or getattr(sys.modules[name], "__version__", "").startswith(_RELEASES[name])


def unserved_release() -> str:
    """Return a sentence on a package that is imported in a release which amp does not serve, or else ""."""
    names = (name for name in _RELEASES if sys.modules.get(name) and not _is_served(name))
    return "".join(f". amp serves only release {_RELEASES[name]}x of {name}; install that" for name in names)


def classify(kind: type) -> tuple[Frontend, Kind] | None:
    """Return the front end that owns a class and what its instances are there, or None."""
    for frontend in available():
        if (found := frontend.kind_of(kind)) is not None:
            return frontend, found
    return None


def find_frontend(value: object) -> Frontend | None:
    """Return the front end that owns an array, a tensor, a module or an optimizer, or None."""
    found = classify(type(value))
    return None if found is None or found[1] is Kind.GENERATOR else found[0]


def frontend_of(value: object) -> Frontend:
    """Return the front end that owns an array, a tensor, a module or an optimizer, or raise."""
    if (frontend := find_frontend(value)) is None:
        raise TypeError(
            "expected an array, tensor, module or optimizer of amp, PyTorch or Paddle, "
            f"not {type(value).__name__}{unserved_release()}"
        )
    return frontend


def stored_array(value: Any, name: str) -> NDArray:
    """Return the values of a state-dict entry of any front end, with fp8 as fp32."""
    if (frontend := find_frontend(value)) is None or not hasattr(value, "shape"):
        raise TypeError(f"{name!r} must be an array or a tensor, not {type(value).__name__}")
    array = frontend.to_numpy(value)
    return array.astype(FLOAT32) if array.dtype in FLOAT8S else array


def same_values(first: Any, second: Any) -> bool:
    """Return whether two state-dict entries are equal, with a NaN equal to a NaN."""
    one, other = stored_array(first, "an entry"), stored_array(second, "an entry")
    return one.shape == other.shape and bool(((one == other) | ((one != one) & (other != other))).all())


def as_optimizer(value: Any) -> Any:
    """Return an optimizer as one with PyTorch's members, or None if the value is no optimizer."""
    if hasattr(value, "param_groups"):
        return value
    found = classify(type(value))
    return found[0].optimizer_view(value) if found and found[1] is Kind.OPTIMIZER else None


def is_optimizer(value: Any) -> bool:
    return as_optimizer(value) is not None


def parameters_of(optimizer: Any) -> list[Any]:
    groups = getattr(as_optimizer(optimizer), "param_groups", ())
    return [parameter for group in groups for parameter in group["params"]]


def by_frontend(values: Iterable[Any]) -> dict[Frontend, list[Any]]:
    """Group the values by the front end that owns them."""
    groups: dict[Frontend, list[Any]] = {}
    owners: dict[type, Frontend] = {}
    for value in values:
        if type(value) not in owners:
            owners[type(value)] = frontend_of(value)
        groups.setdefault(owners[type(value)], []).append(value)
    return groups


def attach_all(undos: Undos) -> None:
    """Start intercepting ops on every available front end, until `undos` is run."""
    for frontend in available():
        frontend.attach(undos)
