"""`amp run --watch` and `--cure`: a top-level call that gives inf or NaN is replayed, cured and repeated."""

from __future__ import annotations

import contextlib
import functools
import shlex
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from amp.policy import active
from amp.policy.policy import Policy
from amp.scripts.calls import SCALARS, Calls, Setting
from amp.scripts.hooks import Call, Hooks
from amp.scripts.models import class_name, has_weights, side_by_side
from amp.scripts.notices import tell
from amp.scripts.regions import Asked, with_own_choices
from amp.scripts.scaling import Scaling
from amp.steps.live import LiveState
from amp.steps.modules import ModuleStep
from amp.steps.outputs import is_broken
from amp.steps.protocol import Backward
from amp.steps.state import Snapshot
from amp.support.messages import first_line
from amp.support.warnings import PerformanceWarning
from amp.tuning.replay.comparison import Site
from amp.tuning.report.diagnosis import Report
from amp.tuning.watcher import Addition, Faults, SaturationLog, Symptoms, cause_of

_ATTRIBUTE = "_amp_watched"
_LOCK_SECONDS = 10
_MASK = Site("a result with -inf", None)


class _Watched:
    """What is kept for a module between its calls. It lives on the module, and no copy or pickle has it."""

    def __init__(self, function: Any) -> None:
        self.state = LiveState(function, [])
        self.faults = Faults()
        self.calls = 0
        self.edits_arguments = False  # if so, they are copied before each call

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class _Attempt(NamedTuple):
    result: Any
    is_finite: bool
    suspects: set[Site]  # where the device saturated
    is_cast: bool  # whether a region is around the call, or inside it

    @property
    def symptoms(self) -> Symptoms:
        return Symptoms(self.is_finite, self.suspects, has_loss=False)


def _versions(hooks: Hooks, call: Call) -> list[int | None] | None:
    """Return what shows a write to any of the arguments, or None if one may change unseen."""
    with hooks.unseen():
        given = (each for each in (*call.args, *call.kwargs.values()) if not isinstance(each, SCALARS))
        versions = [hooks.version_of(each) if isinstance(each, hooks.tensor) else None for each in given]
    return None if None in versions else versions


def _what_broke(report: Report, call: str) -> str:
    emulated = f" A CPU emulates {report.policy.profile.name} here." * report.is_emulated
    return f"{call}: {cause_of(report)}.{emulated}"


class Watch:
    """Listens to a script's top-level calls."""

    def __init__(self, calls: Calls, scaling: Scaling) -> None:
        self._calls, self._regions, self._request = calls, calls.regions, calls.regions.request
        self._hooks = calls.hooks
        self._lines: dict[tuple[object, str], _Watched] = {}  # for calls with no weights
        self._saturated: set[Site] = set()
        self._broken_losses: set[str] = set()  # the lines that have been told of
        self._reasons: dict[str, str] = {}
        self._started = time.time()
        self._is_explained = False  # whether an inf or NaN is going round that has been told of
        calls.listener, scaling.before_backward = self._on_call, self._check_loss
        calls.regions.new_flag = functools.partial(SaturationLog, self._saturated)

    def _on_call(self, call: Call) -> Any:
        function, region = call.function, active.current.get()
        is_module = isinstance(function, self._hooks.module)
        if is_module and has_weights(function):
            return self._call_model(function, call)
        if not (region and region.policy and (is_module or self._hooks.op_of(call))):
            return function(*call.args, **call.kwargs)
        attempt = self._attempt(call)
        if attempt.is_finite and not attempt.suspects:
            return attempt.result
        name = class_name(function) if is_module else self._hooks.op_of(call)
        watched = self._lines.setdefault((name, self._calls.setting().source), _Watched(function))
        watched.calls += 1
        return self._look_into(call, attempt, watched, Snapshot(), f"a call of {name}")

    def _call_model(self, module: Any, call: Call) -> Any:
        if (watched := vars(module).get(_ATTRIBUTE)) is None:
            if any(map(self._hooks.frontend.is_sharded, module.modules())):
                raise ValueError(
                    "--watch and --cure replay a call on one rank, which a sharded model cannot do; "
                    "leave them out"
                )
            watched = vars(module)[_ATTRIBUTE] = _Watched(module)
        versions = _versions(self._hooks, call)
        is_copied = watched.edits_arguments or versions is None or not watched.calls
        with self._hooks.unseen():
            before = watched.state.snapshot((call.args, call.kwargs) if is_copied else ())
        attempt = self._attempt(call)
        watched.edits_arguments |= (has_edited := versions != _versions(self._hooks, call))
        watched.state.learn(before)
        watched.calls += 1
        if attempt.is_finite and not attempt.suspects:
            watched.faults.streak, self._is_explained = 0, False
            return attempt.result
        if has_edited and not is_copied:  # for the first time, so only the next call can be replayed
            return attempt.result
        return self._look_into(
            call, attempt, watched, before, f"call {watched.calls} of {class_name(module)}"
        )

    def _attempt(self, call: Call) -> _Attempt:
        """Make the call under the present policy, which a cure may have changed since its region began."""
        self._saturated.clear()
        regions = self._regions.count
        with self._under_present_policy():
            result = call.function(*call.args, **call.kwargs)
        if (region := active.current.get()) is not None:
            region.status.end_forward()
        is_cast = region is not None or self._regions.count > regions
        if self._is_finite(result):
            return _Attempt(result, True, set(self._saturated), is_cast)
        return _Attempt(result, not is_broken(result), self._saturated | {_MASK}, is_cast)

    def _is_finite(self, result: Any) -> bool:
        return self._hooks.all_finite(list(self._calls.tensors_by_path(result).values()))

    def _under_present_policy(self) -> contextlib.AbstractContextManager[Any]:
        region = active.current.get()
        if not self._reasons or region is None or region.stands_for is None:
            return contextlib.nullcontext()
        present = with_own_choices(self._regions.policy_for(region.stands_for), region.stands_for)
        if region.policy in (None, present) or self._calls.setting().own_flags is not None:
            return contextlib.nullcontext()
        return self._regions.block(region.stands_for)

    def _look_into(
        self, call: Call, attempt: _Attempt, watched: _Watched, before: Snapshot, name: str
    ) -> Any:
        """Replay a call that went wrong, and say why. Return its result, or that of a cured repeat."""
        faults, cures = watched.faults, self._request.cure_file is not None
        is_trusted = attempt.is_finite and not faults.suspects(attempt.suspects, watched.calls)
        if is_trusted or (self._is_explained and is_broken([call.args, call.kwargs])):
            return attempt.result
        setting, regions = self._calls.setting(), self._regions
        policy = regions.policy_for(setting.asked or regions.asked or Asked(regions.policy.dtype))
        make_step = functools.partial(self._step, call.function, setting)
        try:
            with before.rewound(), self._hooks.alone(), warnings.catch_warnings():
                warnings.simplefilter("ignore", PerformanceWarning)  # that a replay is not compiled
                report, addition = faults.examine(
                    make_step, (call.args, call.kwargs), policy, watched.calls, attempt.symptoms, cure=cures
                )
        except Exception as error:  # the script goes on, as it would with no watcher
            if not (faults.streak or attempt.is_finite):
                why = first_line(error, 600)
                tell(f"{name} at {setting.source} gave inf or NaN, and could not be replayed: {why}")
            report, addition = None, None
        if addition is not None and report is not None:
            faults.streak = 0
            return self._cure(call, before, policy, addition, report, name)
        faults.streak += 1
        self._is_explained |= not attempt.is_finite
        if report is not None:
            tell(self._uncured_message(report, name, setting, attempt.is_cast))
        return attempt.result

    def _step(self, function: Callable[..., Any], setting: Setting) -> ModuleStep:
        def call_again(_: Any, arguments: Any) -> Any:
            return self._calls.replay(Call(function, *arguments), setting)

        models = self._calls.models.behind(function) if isinstance(function, self._hooks.module) else []
        step = ModuleStep(side_by_side(self._hooks, models), call_again, Backward.INFERENCE)
        step.name, step.is_servable = class_name(models[0]) if models else "", False
        return step

    def _cure(
        self, call: Call, before: Snapshot, policy: Policy, addition: Addition, report: Report, name: str
    ) -> Any:
        """Adopt the entries, save the policy, and repeat the call on this rank alone."""
        self._regions.policy = addition.applied_to(policy)
        self._reasons |= addition.reasons
        path = Path(str(self._request.cure_file))
        try:
            self._save(path, report.subject)
            saved = f"Saved the policy as {path}. To start with it next time:\n  {self._run_command(path)}"
        except (OSError, ValueError) as error:
            saved = f"The policy could not be saved: {error}"
        entries = ", ".join(map(repr, addition.black))
        tell(
            f"{_what_broke(report, name)}\nKeeping {entries} in fp32 cures it, as a replay shows. "
            f"The call is repeated so, and the script goes on.\n{saved}"
        )
        before.restore()
        for each in call.function.modules() if isinstance(call.function, self._hooks.module) else ():
            if isinstance(each, self._hooks.data_parallel):
                self._hooks.before_repeat(each)
        with self._hooks.alone():
            return self._attempt(call).result

    def _save(self, path: Path, subject: str) -> None:
        """Write the policy, with what other ranks have added to that file."""
        with filelock.SoftFileLock(f"{path}.lock", timeout=_LOCK_SECONDS):
            policy = self._regions.policy
            if path.exists() and path.stat().st_mtime > self._started:
                theirs = Policy.load(path).custom_black_list - policy.custom_white_list
                policy = Addition(sorted(theirs), sorted(policy.custom_white_list), {}).applied_to(policy)
            header = f"Found by amp run --cure. Each entry was verified on one call.\n{subject}"
            policy.save(path, reasons=self._reasons, header=header)

    def _run_command(self, path: Path) -> str:
        casts = " --cast-modules" * self._request.casts_modules
        return f"amp run --policy {shlex.quote(str(path))}{casts} {self._request.command}"

    def _uncured_message(self, report: Report, name: str, setting: Setting, is_cast: bool) -> str:
        culprit, whole = report.culprit, "`amp diagnose`, with the same script, judges its whole step."
        if culprit is None:
            return f"{name} at {setting.source} gave inf or NaN, and a replay shows no overflow. {whole}"
        cause = _what_broke(report, name)
        if culprit.kind == "fp32":
            return f"{cause}\nSo the cause lies earlier: in the data, the weights or another call. {whole}"
        if culprit.cure.entries:
            listed = ", ".join(map(repr, culprit.cure.entries))
            return f"{cause}\nKeeping {listed} in fp32 cures it. With --cure, amp does that and goes on."
        if not is_cast:
            return f"{cause}\nNo policy reaches a call outside any region. Add --cast-modules."
        return f"{cause}\nKeeping ops of this call in fp32 does not cure it. {whole}"

    def _check_loss(self, outputs: Any, _: Any) -> None:
        """Tell of a loss that has gone wrong in code which is not watched."""
        if self._is_explained or self._hooks.all_finite(outputs):
            return
        if (source := self._calls.setting().source) not in self._broken_losses:
            self._broken_losses.add(source)
            tell(
                f"the loss at {source} is inf or NaN, though each watched call gave finite values. So it "
                "went wrong outside the regions, or in an op that writes in place. `amp diagnose` names it."
            )
