"""What `diagnose`, `tune` and `watch` know of a model and its loss function."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from amp.frontends.events import Observer
from amp.frontends.protocol import Undo
from amp.frontends.values import Source
from amp.policy.policy import Policy
from amp.policy.status import StatusFlag
from amp.steps.jitter import Jitter
from amp.steps.state import Snapshot
from amp.steps.training import Checkpoint, Learner, Weights
from amp.support.dtypes import DType, NDArray

LossFunction = Callable[..., Any]
Results = list[NDArray | None]  # what a run is judged by: the gradients, or else the loss or the outputs


class Backward(enum.Enum):
    """Where a step's gradients come from."""

    TAPE = "tape"
    SCALED = "hand-written, scaled"  # through the `scaler` that the loss function is given
    UNSCALED = "hand-written"
    ABSENT = "none"
    INFERENCE = "inference"  # no loss either

    @property
    def has_gradients(self) -> bool:
        return self not in (Backward.ABSENT, Backward.INFERENCE)

    @property
    def takes_scale(self) -> bool:
        return self in (Backward.TAPE, Backward.SCALED)

    @property
    def measure(self) -> str:
        """Return the name of the error that the tolerance applies to."""
        return {Backward.ABSENT: "loss error", Backward.INFERENCE: "output error"}.get(self, "gradient error")

    @property
    def why_unscaled(self) -> str:
        """Return a sentence on why no loss scale was applied."""
        if not self.has_gradients:
            return "There are no gradients, so only the forward pass was checked"
        return "To have a scale chosen, write loss_fn(params, batch, scaler) and use scaler.scale()"


class Start(NamedTuple):
    """What two runs of a batch must share to be comparable."""

    random: Undo  # sets the generators
    logits: Sequence[Any] = ()  # of each step of a generation, which a later run is made to follow


class Outcome(NamedTuple):
    """What one run gave."""

    loss: float  # NaN in inference
    results: Results
    backward: Backward  # hand-written gradients are UNSCALED until a replay shows that they take the scale
    finite: bool  # whether the loss, or else the outputs, are
    scale: float = 1.0
    loss_source: Source | None = None
    names: Sequence[str] = ()  # of the results: each gradient's weight, or each output's key path
    logits: Sequence[int] = ()  # the positions of the results that are known to be logits
    maybe_logits: Sequence[int] = ()  # those, or else an unnamed result that is shaped like logits
    generated: int = 0  # how many of the first results are the logits of the steps of a generation
    found_inf: bool = False  # whether the function's scaler met an inf or NaN
    start: Start | None = None  # repeats this run
    end: Start | None = None  # continues the random numbers after it


class LivePass(NamedTuple):
    """What a forward pass of real training gave."""

    returned: Any
    finite: bool
    trains: bool  # False under `no_grad`
    has_loss: bool  # False for outputs alone


class Step(Protocol):
    """A model, its loss function, and the state that they touch."""

    name: str  # of the model, for reports
    part: str  # what a path names: a "module" or a "weight"
    path_hint: str  # a sentence on how paths are written
    location: str  # the device of the weights
    roots: set[str]  # the paths of the model's parts that were called from outside any module
    own_policy: Policy | None  # what `amp.apply` has bound to the model
    stored_in: DType | None  # the weights' 16-bit dtype, if they have one
    is_decorated: bool
    is_servable: bool  # whether it infers with a model that could be loaded in 16 bits with no autocast
    has_tape: bool  # if not, both passes are forward ops to an observer, and writes in place are not observed
    takes_scaler: bool  # whether the function is given a scaler, to scale its gradients by hand

    def paths(self) -> list[str]:
        """Return what a scoped entry may name."""

    def weights(self) -> Weights:
        """Return the weights that training would update, by name. They are not copied on the CPU."""

    def rounded_weights(self) -> dict[str, DType]:
        """Return the dtypes of those that are stored in 16 bits, with each update rounded to nearest."""

    def run(
        self,
        batch: Any,
        *,
        policy: Policy | None,
        observer: Observer,
        scale: Callable[[], float] | None,
        start: Start | None = None,
        exact: bool = False,
        jitter: Jitter | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> Outcome:
        """Run one batch, and leave no trace in the model, the batch, or anything else that it reaches.

        `scale` is asked as late as it can be: after the forward pass, if there is a tape. Without it a
        tape's backward pass is left out. With `exact` the weights are read in fp32, and `policy` serves only
        to give a device's own fp32 arithmetic."""

    def train(self, batches: Sequence[Any], optimizer: Any, goes_on: Callable[[int, Learner], bool]) -> None:
        """Train in fp32, cycling the batches, and leave no trace. With no optimizer it uses Adam.

        Before each step, `goes_on` is given the number of those done."""

    def halved(self) -> Step:
        """Return the step with all of the model and the batch in an O2 policy's dtype, as after `.half()`."""

    def is_finite_in_float64(self, batch: Any) -> bool:
        """Return whether amp narrows the step from float64, and it is finite when left as it was written."""

    def snapshot(self, batch: Any) -> Snapshot:
        """Return the state that a live pass on this batch may change. It is cheap enough for every step."""

    def run_live(self, batch: Any, policy: Policy, flag: StatusFlag, snapshot: Snapshot) -> LivePass:
        """Run a forward pass of real training, whose effects stay. Saturation sets `flag`."""
