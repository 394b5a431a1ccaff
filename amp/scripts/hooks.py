"""What running a script needs of its framework, beyond the front end."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

from amp.frontends.protocol import Frontend
from amp.scripts.regions import Regions
from amp.support.blocks import Undos
from amp.support.dtypes import DType


class Call(NamedTuple):
    """One call of a module or a function."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class TopLevel(Hashable, Protocol):
    """Who is shown a script's top-level calls."""

    def is_at_top_level(self) -> bool: ...

    def hand_over(self, call: Call) -> Any: ...


# Runs a backward pass: it gets the outputs, their gradients, and what runs the engine on other outputs.
Backward = Callable[[Sequence[Any], Sequence[Any], Callable[[Any], Any]], Any]
# Gets an optimizer and the arguments of its step, from itself on, and may return other arguments.
BeforeStep = Callable[[Any, Any, Any], tuple[Any, Any] | None]


class Hooks(Protocol):
    """The `HOOKS` of `amp.scripts.NAME.hooks`. Methods with a body suit a framework with no compiler."""

    frontend: Frontend
    tensor: Any  # the classes
    parameter: Any
    module: Any
    data_parallel: Any
    shared: tuple[type, ...]  # those of arguments that a recorded call keeps, and does not copy
    scalers: tuple[Any, ...]  # those that a script may use, apart from amp's own
    writers: tuple[tuple[Any, str], ...]  # functions that write a file unseen by Python, and their owners
    is_traced: Callable[[], bool]  # whether a compiler is reading the caller

    def install(self, regions: Regions, undos: Undos) -> None:
        """Put the script's own regions and scalers under the policy."""

    def follow_children(self, note: Callable[[Any], None], undos: Undos) -> None:
        """Call `note` with each module that gets a child, also by being copied or loaded."""

    def follow_backward(self, backward: Backward, undos: Undos) -> None:
        """Leave each backward pass that the script itself starts to `backward`."""

    def before_steps(self, callback: BeforeStep, undos: Undos) -> None:
        """Call `callback` before each step of an optimizer, which passes over weights with no gradient."""

    def show_functions(self, calls: TopLevel, undos: Undos) -> None:
        """Hand this thread's top-level calls of functions over, at least until `undos` is run."""

    def prepare_capture(
        self,
        calls: TopLevel,
        on_optimizer: Callable[[Any], None],
        on_step: Callable[[Any], None],
        undos: Undos,
    ) -> None:
        """Hand over all else that a replay must repeat, and report each new optimizer and each step."""

    def is_busy(self) -> bool:
        """Return whether the framework is what makes calls now, as in backward or in a loader's worker."""

    def is_in_worker(self) -> bool:
        """Return whether this process only loads data."""

    def inside_call(self) -> AbstractContextManager[Any]:
        """Return the block in which a listener has a call in hand."""
        return nullcontext()

    def unseen(self) -> AbstractContextManager[Any]:
        """Return a block whose ops are neither cast nor observed."""

    def alone(self) -> AbstractContextManager[Any]:
        """Return a block in which this process talks to no other rank."""

    def keep_from_compiler(self, function: Any) -> None:
        """Have a function of amp's compiled only as a part of its caller."""
        return None

    def own_flags(self, dtype: DType) -> Any:
        """Return what a region of the framework's own has changed inside amp's, or None."""
        return None

    def with_flags(self, own: Any) -> AbstractContextManager[Any]:
        """Return a block under what `own_flags` gave."""
        return nullcontext()

    def op_of(self, call: Call) -> str | None:
        """Return the name of the op, if the call is one that computes a new result."""

    def written_by(self, call: Call) -> Any:
        """Return the tensor that the call changes and does not return, if there is one."""

    def is_narrow(self, value: Any) -> bool:
        """Return True for a 16-bit tensor or dtype."""

    def widened(self, value: Any) -> Any:
        """Return a 16-bit tensor, on the tape, or such a dtype, in fp32."""

    def all_finite(self, tensors: Sequence[Any]) -> bool:
        """Return whether the floats among a call's results are finite."""
        return self.frontend.all_finite(tensors)

    def copy_of(self, tensor: Any) -> Any:
        """Return a copy off the tape, which a later pass may differentiate through."""
        return tensor.detach().clone()

    def version_of(self, tensor: Any) -> int | None:
        """Return a number that each write to the tensor changes, if it has one."""

    def owner_of(self, tensor: Any) -> Any:
        """Return the object that a tensor and its views share."""

    def add_weights(self, module: Any, weights: dict[str, Any]) -> None:
        """Make the tensors parameters of the module."""

    def mark_masters(self, model: Any, weights: list[Any]) -> None:
        """Have ops read these weights in 16 bits, and leave no record that a pickle would need amp for."""

    def before_repeat(self, wrapper: Any) -> None:
        """Prepare a data-parallel wrapper for a second call, which the other ranks do not make."""
        return None

    def default_devices(self) -> Callable[[], None]:
        """Return a function that gives another thread the devices of this one."""
        return lambda: None
