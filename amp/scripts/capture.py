"""Capturing a few steps of a running script, and ending it once they have been judged.

A backward pass gives a case: the recorded calls that led to its loss. In a script that only serves, a case
is a run of calls up to the next of a module that it already holds.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from amp.compat.scaler import GradScaler
from amp.frontends.protocol import parameters_of
from amp.scripts import handover, overwrites
from amp.scripts.calls import Calls
from amp.scripts.cases import Case, as_subject
from amp.scripts.handover import Captured
from amp.scripts.hooks import Call
from amp.scripts.models import has_weights
from amp.scripts.recording import Node, Recorder, Result, nodes_behind, switches_of
from amp.scripts.scaling import Scaling
from amp.steps.inventory import Holders
from amp.steps.outputs import is_broken
from amp.steps.state import Snapshot, size_of, smallest
from amp.support.blocks import Undos
from amp.support.patches import patch

_FEW = 4
# Cases with nothing new, after which a model that has not run is no longer waited for.
_TRAINING_PATIENCE, _SERVING_PATIENCE = 32, 256
_SKIPPED_AFTER = 16  # runs of calls since a loss that is not finite, with no backward pass


@dataclass
class _Collection:
    """The cases of one kind: the first few, and any later one that reaches something new."""

    cases: list[Case] = field(default_factory=list)
    covered: set[int] = field(default_factory=set)
    idle: int = 0  # cases in a row that reached nothing new
    steps: Counter[int] = field(default_factory=Counter)  # by optimizer; the highest counts

    @property
    def step(self) -> int:
        return max(self.steps.values(), default=0)

    def offer(self, case: Case, reached: set[int], *, is_needed: bool = False) -> None:
        is_new = not reached <= self.covered
        if is_new or is_needed or len(self.cases) < _FEW:
            self.cases.append(case)
        self.covered |= reached
        self.idle = 0 if is_new else self.idle + 1


class Capture:
    """Listens to a script until it has shown enough."""

    def __init__(self, calls: Calls, scaling: Scaling, undos: Undos) -> None:
        self._calls, self._scaling, self._request = calls, scaling, calls.regions.request
        self._hooks, self._recorder = calls.hooks, Recorder(calls)
        self._training, self._serving = _Collection(), _Collection()
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._called: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # models
        self._trained: set[Any] = set()
        self._run: list[Node] = []  # the calls of the step that is under way
        self._broken_loss: Result | None = None  # the last scalar among them that is inf or NaN
        self._fault: Case | None = None  # the first case that is not finite
        self._serving_fault: Case | None = None  # the same, among those with no backward pass
        self._passes = self._waited = 0
        self._expects_backward = self._has_broken_output = self._is_passed_over = False
        calls.listener, scaling.before_backward = self._on_call, self._on_backward
        calls.keeps_showing_functions = True
        scaling.after_scaling = self._recorder.note_scaling
        self._hooks.prepare_capture(calls, self._optimizers.add, self._count_step, undos)
        for kind in (*self._hooks.scalers, GradScaler):
            patch(undos, kind, "step", self._counting_skips(kind.step))
        overwrites.before_any(self._before_overwrite, self._hooks.writers, undos)
        # Unlike `atexit`, it runs while threads can be started, and in the children of `multiprocessing`.
        threading._register_atexit(self._at_exit)  # type: ignore[attr-defined]

    def _count_step(self, optimizer: Any) -> None:
        self._training.steps[id(optimizer)] += 1

    def _counting_skips(self, step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(step)
        def count_skipped_too(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            before = self._training.steps.total()
            result = step(scaler, optimizer, *args, **kwargs)
            self._training.steps[id(optimizer)] += before == self._training.steps.total()
            return result

        return count_skipped_too

    @property
    def _trains(self) -> bool:
        chosen = self._request.inference
        return bool(self._passes or self._optimizers) if chosen is None else not chosen

    @property
    def _step(self) -> int:
        """Return how many steps are done. With no optimizer, each backward pass is one."""
        if not self._trains:
            return self._serving.step
        return self._training.step if self._optimizers else self._passes

    @property
    def _first_step(self) -> int:
        return 0 if self._fault or self._serving_fault else self._request.first_step or 0

    def _on_call(self, call: Call) -> Any:
        is_model = isinstance(call.function, self._hooks.module) and has_weights(call.function)
        before = self._before_model(call.function) if is_model else None
        result, node = self._recorder.record(call)
        if node is None:
            return result
        self._run.append(node)
        tensors = self._calls.tensors_by_path(result)
        self._expects_backward |= is_model and any(each.requires_grad for each in tensors.values())
        for path, each in tensors.items():
            if each.requires_grad and not each.ndim and is_broken(each):
                self._broken_loss = Result(node, path)
        if before is not None and is_broken(result):
            before.restore(random_state=False)  # a replay must not start from NaN statistics
            self._has_broken_output = True
        return result

    def _before_model(self, module: Any) -> Snapshot:
        """Prepare for a call of a model or of a part of one, and return its buffers as they are."""
        if any(node.function is module for node in self._run):
            self._end_run()
        self._called.update({id(each): each for each in self._calls.models.behind(module)})
        self._trained.update(each for each in module.parameters() if each.requires_grad)
        buffers = Snapshot()
        held = (each for part in module.modules() for each in self._hooks.frontend.own_buffers(part))
        buffers.add(Holders(), Holders(), smallest(held), [])
        return buffers

    def _on_backward(self, outputs: Any, gradients: Any) -> None:
        self._passes += 1
        if self._request.inference:
            return
        groups = [set(map(id, parameters_of(each))) for each in self._optimizers]
        found = zip(map(self._recorder.result_of, outputs), outputs, gradients, strict=True)
        if losses := [
            (loss, None if size_of(x) == 1 else gradient.detach()) for loss, x, gradient in found if loss
        ]:
            case = self._training_case(losses, self._step - (not self._optimizers))
            leaves = (leaf for each in outputs for leaf in self._hooks.frontend.leaves_of(each))
            weights = {
                id(x)
                for x in leaves
                if isinstance(x, self._hooks.parameter) or any(id(x) in y for y in groups)
            }
            if self._fault is None and (broken := self._broken_loss) is not None:
                if is_broken(outputs):
                    self._note_fault(case)
                elif broken.node.epoch < self._recorder.epoch and broken.node not in case.nodes:
                    self._note_skipped_fault()
            if self._fault is case or (case.step >= self._first_step and not self._follows_from_fault(case)):
                self._training.offer(case, weights, is_needed=self._fault is case)
            else:
                self._training.idle += self._fault is not None
        self._broken_loss, self._has_broken_output, self._run = None, False, []
        self._waited = 0
        self._recorder.epoch += 1
        self._finish_if_enough(self._training, groups, _TRAINING_PATIENCE)

    def _note_fault(self, case: Case) -> None:
        """Hold the weights as they are, and go on to see the step's other models and a few more batches."""
        self._fault, self._scaling.holds_weights = case, True
        self._is_chosen()  # before the NaN reaches another rank's weights

    def _note_skipped_fault(self) -> None:
        """Take as the fault a loss that is not finite, and on which the script has run no backward pass."""
        assert self._broken_loss is not None
        self._note_fault(case := self._training_case([(self._broken_loss, None)], self._step))
        self._training.cases.append(case)

    def _follows_from_fault(self, case: Case) -> bool:
        return self._fault is not None and any(node.is_tainted for node in case.nodes)

    def _is_chosen(self) -> bool:
        return handover.claim(self._request.scratch, os.getpid())

    def _training_case(self, losses: list[tuple[Result, Any]], step: int) -> Case:
        switches = [each for model in self._called.values() for each in switches_of(self._hooks, model)]
        return Case(step, nodes_behind(loss.node for loss, _ in losses), losses, switches=switches)

    def _end_run(self, *, is_last: bool = False) -> None:
        """Close the calls since the last such end, which no backward pass has followed."""
        run, self._run = self._run, []
        self._recorder.epoch += 1
        if self._broken_loss is not None and self._trains:  # it may be one term, of a loss yet to come
            self._waited += 1
            if is_last or self._waited >= _SKIPPED_AFTER:
                if self._fault is None:
                    self._note_skipped_fault()
                self._finish(self._training.cases)
            return
        used = {each for node in run for each in node.needs}
        ends = [node for node in run if node.is_module or (node.has_region and node not in used)]
        if not (ends or self._serving_fault):
            return
        case = Case(self._serving.step, nodes_behind(ends), outputs=ends)
        is_final = is_last or not (self._trains and self._expects_backward)  # no loss will follow
        if self._has_broken_output and is_final and not (self._fault or self._serving_fault):
            self._serving_fault, self._scaling.holds_weights = case, True
            self._serving.cases.append(case)
        # A script that trains may evaluate first. Its training is the better test, if that goes wrong too.
        waited = self._serving.step - self._serving_fault.step if self._serving_fault else None
        if waited is not None and (is_last or not self._trains or waited >= _SERVING_PATIENCE):
            return self._finish([])
        modules = [node.function for node in ends if node.is_module]
        if self._serving.step >= self._first_step and waited is None:
            self._serving.offer(
                case, {id(x) for each in modules for x in (each, self._calls.models.owner(each))}
            )
        self._serving.steps[0] += 1
        if not (self._trains or is_last):
            awaited = [{id(each)} for each in self._calls.models.with_weights()]
            may_train = self._expects_backward and self._request.inference is None
            self._finish_if_enough(self._serving, [*awaited, *[set[int]()] * may_train], _SERVING_PATIENCE)

    def _finish_if_enough(self, found: _Collection, awaited: Iterable[set[int]], patience: int) -> None:
        """Finish once a few cases reach something in each of the awaited sets, or no longer seem about to."""
        is_whole = len(found.cases) >= _FEW and all(each & found.covered for each in awaited)
        if is_whole or found.idle >= patience:
            self._finish(found.cases)

    def _before_overwrite(self) -> None:
        if self._is_passed_over:
            handover.wait_to_be_ended(self._request)
        if self._calls.is_at_top_level():
            if self._serving_fault or self._broken_loss or self._has_broken_output or not self._trains:
                self._end_run(is_last=True)
            if cases := (self._training if self._trains else self._serving).cases:
                self._finish(cases)

    def _at_exit(self) -> None:
        """Judge what a script that ends by itself has shown, unless it has failed for another reason."""
        if self._calls.listener is None or self._hooks.is_in_worker() or not (self._called or self._passes):
            return
        self._end_run(is_last=True)
        may_serve = not self._passes and self._request.inference is not False
        cases = self._training.cases or (self._serving.cases if may_serve or not self._trains else [])
        if cases and (self._fault or not hasattr(sys, "last_value")):
            self._finish(cases, is_ending=self._fault is None)
        else:
            handover.note_steps(self._request, self._step)

    def _finish(self, cases: list[Case], *, is_ending: bool = False) -> None:
        """Have the cases judged. If another rank's are, go on, since that one may be waiting for this."""
        self._calls.listener, self._scaling.before_backward = None, lambda *_: None
        if self._serving_fault is not None:
            cases = self._training.cases if self._fault else self._serving.cases
            self._fault = self._fault or self._serving_fault
        if not self._is_chosen():
            self._is_passed_over = True
            return
        adopt_devices = self._hooks.default_devices()

        def subject() -> Captured:
            adopt_devices()
            for each in self._trained:  # a GAN or an adapter may have frozen them since
                each.requires_grad_(True)
            return as_subject(self._calls, cases, list(self._called.values()), self._optimizers, self._fault)

        with self._hooks.alone():
            handover.deliver(self._request, subject, ends_script=not is_ending)
