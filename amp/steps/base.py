"""What all kinds of `Step` share: running in a sandbox under an observer, and running live."""

from __future__ import annotations

import copy
import functools
import itertools
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Self

import numpy as np

from amp.casting.context import auto_cast
from amp.frontends.events import Observer, ignore, observe
from amp.frontends.paths import result_listener
from amp.frontends.protocol import available, find_frontend
from amp.policy import active, status
from amp.policy.policy import Policy
from amp.primitives import histories
from amp.steps import outputs
from amp.steps.jitter import Jitter
from amp.steps.live import LiveState
from amp.steps.protocol import LivePass, LossFunction, Outcome, Start
from amp.steps.sandbox import Sandbox
from amp.steps.state import Snapshot, save_random_state
from amp.steps.training import Checkpoint, Learner
from amp.support.blocks import assigned
from amp.support.dtypes import FLOAT32, DType
from amp.support.warnings import OverflowWarning, UnusedPolicyWarning

_CRITERIA = ("amp.nn.", "amp.frontends.", "torch.nn.")  # where the ready-made losses live


class RunSettings(NamedTuple):
    """The arguments of `Step.run` that differ by the kind of step."""

    policy: Policy | None
    scale: Callable[[], float] | None
    exact: bool
    jitter: Jitter | None
    logits: Sequence[Any]  # of each step of a generation, for this run to follow
    checkpoint: Checkpoint | None


class BaseStep(ABC):
    """The base of all steps. A subclass supplies `paths`, `weights`, `_run` and `_learner`."""

    name: str
    part: str
    path_hint: str
    location = "cpu"
    own_policy: Policy | None = None
    stored_in: DType | None = None
    is_decorated = False
    is_servable = False
    has_tape = True
    takes_scaler = False

    def __init__(self, model: Any, loss_fn: LossFunction, root: Any) -> None:
        """`model` is what `loss_fn` takes, and `root` the module that paths start from, if there is one."""
        if not callable(loss_fn):
            raise TypeError(
                f"loss_fn must be a function (model, batch) -> loss, not {type(loss_fn).__name__}"
            )
        if str(getattr(loss_fn, "__module__", "")).startswith(_CRITERIA):
            raise TypeError(
                "loss_fn is called with (model, batch), not (output, target); "
                "write lambda model, batch: criterion(model(batch[0]), batch[1])"
            )
        self.model = model if root is None else root
        self._given = model
        self.loss_fn = loss_fn
        self.roots: set[str] = set()
        self._root = root
        self._gives_loss = False
        self._blocks: dict[Policy | None, auto_cast] = {}
        self._holders = [] if self.model is model else [model]  # a pipeline has state besides its modules
        self._live = LiveState(self.model, [loss_fn, *self._holders])

    @abstractmethod
    def paths(self) -> list[str]:
        """Return what a scoped entry may name."""

    @abstractmethod
    def _run(self, batch: Any, settings: RunSettings) -> Outcome:
        """Run one batch, inside the sandbox and under the observer."""

    @abstractmethod
    def _learner(self, optimizer: Any, undos: ExitStack) -> Learner:
        """Return the model ready to train in fp32, inside the sandbox."""

    @functools.cached_property
    def _sandbox(self) -> Sandbox:
        return Sandbox(self._root, [self.loss_fn, *self._holders], self._weights())

    def _weights(self) -> list[Any]:
        """Return the tensors that must be restored after a run, however large they are."""
        return []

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
        """Run one batch without a trace, as `Step.run` describes."""
        with self._apart(batch) as generators:
            if start is not None:
                start.random()
            logits = () if start is None else start.logits
            before = save_random_state(generators)
            with self._comparable(exact, policy), observe(observer):
                outcome = self._run(batch, RunSettings(policy, scale, exact, jitter, logits, checkpoint))
            logits = outcome.results[: outcome.generated]
            return outcome._replace(start=Start(before, logits), end=Start(save_random_state(generators)))

    def train(self, batches: Sequence[Any], optimizer: Any, goes_on: Callable[[int, Learner], bool]) -> None:
        """Train without a trace, as `Step.train` describes."""
        with self._apart(batches, optimizer), observe(ignore), ExitStack() as undos:
            learner = self._learner(optimizer, undos)
            for step, batch in enumerate(itertools.cycle(batches)):
                if not goes_on(step, learner):
                    return
                with self._sandbox.restoring(batch):
                    learner.update(batch)

    def rounded_weights(self) -> dict[str, DType]:
        return {}

    def halved(self) -> Self:
        return self

    def is_finite_in_float64(self, batch: Any) -> bool:
        return False

    @contextmanager
    def _apart(self, batch: Any, optimizer: Any = None) -> Iterator[list[Any]]:
        """Enter the sandbox, and suspend the caller's `auto_cast`, status flag, scalers and warnings."""
        with (
            status.set_aside(),
            histories.set_aside(),
            active.resumed(None),
            warnings.catch_warnings(),
            np.errstate(all="ignore"),
            self._sandbox.isolated(batch, optimizer) as generators,
        ):
            warnings.simplefilter("ignore", OverflowWarning)  # the report says these
            warnings.simplefilter("ignore", UnusedPolicyWarning)
            yield generators

    @contextmanager
    def _comparable(self, exact: bool, policy: Policy | None) -> Iterator[None]:
        """Run so that two runs of a batch differ by their policies alone.

        An exact run with a policy keeps the rounding that its device's profile gives fp32 products."""
        arithmetic = () if policy is None else policy.profile.arithmetic
        rounding = [str(kind) for kind, dtype in arithmetic if dtype == FLOAT32]
        with ExitStack() as blocks:
            for frontend in available():
                blocks.enter_context(frontend.comparable(exact, rounding))
            yield

    @contextmanager
    def _casting(self, policy: Policy | None, is_exact: bool = False) -> Iterator[active.Region]:
        """Put the policy in force, in place of one that the model or the loss function brings."""
        if policy not in self._blocks:
            self._blocks = {policy: auto_cast(policy is not None, policy=policy, model=self._root)}
        with self._blocks[policy]:
            yield active.impose(is_exact=is_exact)

    def snapshot(self, batch: Any) -> Snapshot:
        """Return the state that a live pass on this batch may change."""
        return self._live.snapshot(batch)

    def run_live(self, batch: Any, policy: Policy, flag: status.StatusFlag, snapshot: Snapshot) -> LivePass:
        """Run a forward pass of real training. The snapshot gains the modules that it did not know of.

        Outputs such as images hide a NaN. So until a loss is seen, each model's own results are checked."""
        broken: list[bool] = []
        listener = None if self._gives_loss else lambda result: broken.append(outputs.is_broken(result))
        with (
            self._casting(policy) as region,
            self._live.following_modules(snapshot),
            assigned(result_listener, listener),
        ):
            flag.profile, flag.register = region.status.profile, region.status.register
            region.status = flag
            status.latest.set(flag)
            returned = self.loss_fn(self._given, own_copy(batch))
            if returned is None or isinstance(returned, Iterator):  # whose work would come after the block
                raise TypeError(
                    "loss_fn must return the loss, a tuple that starts with it, an object or dict with a "
                    f"`loss`, or else its outputs, not {type(returned).__name__}"
                )
            loss = loss_in(returned)
            flag.end_forward()
        self._live.learn(snapshot)
        self._gives_loss = loss is not None
        if loss is None:
            return LivePass(returned, not (any(broken) or outputs.is_broken(returned)), False, False)
        finite = math.isfinite(loss if isinstance(loss, float) else loss.item())
        return LivePass(returned, finite, getattr(loss, "requires_grad", True), True)


def own_copy(batch: Any) -> Any:
    """Return a shallow copy of a mapping, from which a loss function may pop its labels."""
    return copy.copy(batch) if isinstance(batch, Mapping) else batch


def loss_in(returned: Any) -> Any:
    """Return the loss in what a watched function returned: itself, its first item or its `loss`, if any."""
    loss = returned
    if isinstance(returned, Mapping):
        loss = returned.get("loss")
    elif isinstance(returned, tuple | list) and returned:
        loss = returned[0]
    elif hasattr(returned, "loss"):
        loss = returned.loss
    if not isinstance(loss, float) and not (outputs.is_float(loss) and find_frontend(loss)):
        return None
    return loss if isinstance(loss, float) or not loss.shape else loss.mean()
