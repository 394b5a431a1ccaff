"""The search for the fewest fp32 sites: follow the diagnosis, fall back on all sites, then prune."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

from amp.export.targets import ExportTarget
from amp.policy.policy import Policy
from amp.policy.vocabulary import OPS
from amp.support.dtypes import LOW
from amp.support.messages import place
from amp.tuning.analysis import overflow, precision
from amp.tuning.analysis.findings import HEADROOM, number
from amp.tuning.analysis.globs import Reason, by_family, family, with_black
from amp.tuning.analysis.harm import harms, severity
from amp.tuning.analysis.scales import SCALES, USUAL_SCALE, first_scale, fit_scale
from amp.tuning.replay.comparison import Pair, Site, peak
from amp.tuning.search.trials import Trial, TrialRunner

_GUIDED_ROUNDS = 8
_MOST_ENTRIES = 16  # pruning makes no list longer than this
_SEARCHED = Reason("found by search: in 16 bits the error is over the tolerance")
_SEARCHED_TOGETHER = Reason("searched together: with all of these in 16 bits the error is over the tolerance")
_UNTESTED = Reason("not tried in 16 bits by itself before the trials ran out")
_UNSPLIT = Reason("left in fp32 to keep this list short")
_LAST_RESORT = Reason("put in fp32 with every other op, as a last resort")


class Search:
    """Searches for the fewest sites that need fp32.

    `first` is the trial of the policy as given, and `best` that of the policy found so far."""

    def __init__(
        self,
        runner: TrialRunner,
        base: Policy,
        max_trials: int,
        target: ExportTarget | None = None,
        scale: float | None = None,
    ) -> None:
        """Run the policy as given: at `scale`, or else where a dynamic scaler settles."""
        self.runner = runner
        self.base = base
        self.max_trials = max_trials
        self.target = target
        self.needed: dict[Site, Reason] = {}  # for range, so a trial that passes does not release them
        self.suspected: dict[Site, Reason] = {}  # for accuracy, which pruning may take back
        self.whitelisted: dict[str, str] = {}
        self.least_error: float | None = None  # with every op in fp32, if that was tried
        self.ran_out = False  # whether trials were lacking for something that was left to try
        self._most_underflow = precision.NOTABLE_UNDERFLOW
        self.first = self.best = runner.run(base, scale or first_scale(base), settle=scale is None)
        harmed = (each.part for comparison in self.first.comparisons for each in harms(comparison))
        self._harmed_outputs = {part for part in harmed if part.kind in ("output", "decision")}
        self._highest_scale = math.inf
        self.sites = self.best.sites()
        self._flops = self.best.flops()

    @property
    def has_trials_left(self) -> bool:
        return self.runner.count < self.max_trials - 1  # the last one verifies

    def policy(self, suspected: dict[Site, Reason]) -> tuple[Policy, dict[str, str]]:
        """Return the policy with the needed sites and these in fp32, and each new entry's reason."""
        chosen = {**suspected, **self.needed}
        if self.target is None:
            return with_black(self.base, chosen, self.sites, self.runner.step.roots)
        reasons: dict[str, str] = {}
        for site, reason in chosen.items():
            if self.target.can_name(site.op):
                reasons.setdefault(site.op, f"{place(*site)}: {reason}" if site.module else str(reason))
        white = self.base.custom_white_list - set(reasons)
        black = self.base.custom_black_list | set(reasons)
        listed = replace(self.base, custom_white_list=white, custom_black_list=black)
        policy, consequences = self.target.as_run(listed, {site.op for site in self.sites})
        return policy, {**reasons, **consequences}

    def _try(self, suspected: dict[Site, Reason], scale: float) -> Trial:
        """Run a trial with the needed sites and these in fp32."""
        trial = self.runner.run(self.policy(suspected)[0], scale)
        self.sites = {**trial.sites(), **self.sites}
        return trial

    def _suspect(self, pairs: Iterable[Pair], reason: Reason) -> None:
        """Mark these ops as candidates for fp32."""
        for pair in pairs:
            if pair.listable:
                self.suspected.setdefault(pair.site, reason)

    def _learn(self, trial: Trial) -> float:
        """Mark the sites that the trial shows to need fp32, and return the scale for the next trial."""
        self.needed = {**trial.demands, **self.needed}
        self._extend_to_siblings(trial)
        tolerance = trial.tolerance.for_one_op
        for comparison in trial.comparisons:
            origins = overflow.forward_origins(comparison)
            broken = [origin.pair for origin in origins if origin.pair.magnitude <= comparison.limit]
            backward = None if origins else overflow.backward_origin(comparison, predicted=False)
            if backward is not None and peak(backward.narrow_gradients) * trial.scale <= comparison.limit / 2:
                broken.append(backward)  # the scale is not to blame
            for pair in broken:
                reason = Reason("its rounding makes {} give inf or NaN", (place(*pair.site),))
                self._suspect([pair, *precision.upstream_low_precision_ops(comparison, pair)], reason)
            if not trial.overflows and not precision.is_sound(comparison):
                self._most_underflow = tolerance / 2
                for loss in precision.precision_losses(comparison):
                    details = place(*loss.magnifier.site), f"{min(loss.error, 100):.0%}"
                    self._suspect(loss.suspects, Reason("its rounding puts {} {} off", details))
        fit = fit_scale(trial.comparisons, self._most_underflow)
        if trial.passes and fit.scale > SCALES[0]:  # a scaler that comes down gives what headroom it lacks
            return fit.scale
        for pair in fit.too_large:
            largest = number(peak(pair.narrow_gradients))
            self.needed.setdefault(pair.site, Reason("its gradient reaches {}", (largest,)))
        if not trial.overflows and not trial.is_accurate and fit.scale <= trial.scale:  # a scale comes first
            self._suspect(fit.too_small, Reason("its gradient underflows"))
        return fit.scale

    def _extend_to_siblings(self, trial: Trial) -> None:
        """Mark all repeated layers of a kind as needing fp32, if half of them come near the limit."""
        for members in by_family(self.sites):
            crowded = sum(site in trial.demands for site in members)
            if crowded > 2 and 2 * crowded >= len(members):
                for site in members:
                    self.needed.setdefault(site, Reason("most layers like it come near the limit"))

    def run(self, lower: bool) -> None:
        """Run the whole search. With `lower`, also try the device's fp32 ops in 16 bits."""
        if self.policy({})[0] != self.base:  # the target will not run it as it is
            self.best = self._try({}, self.best.scale)
        self._follow_diagnosis()
        if not self.best.passes:
            self._fall_back()
        if self.best.passes:
            self._drop_followers()
            self._prune()
        if self.best.passes and lower:
            self._lower()

    def cure_overflows(self) -> None:
        """Put in fp32 only what the diagnosis names, which takes a few trials."""
        self._follow_diagnosis()
        if self.best.passes:
            self._drop_followers()

    def _follow_diagnosis(self) -> None:
        """Put in fp32 what each trial blames, until one passes or nothing new is blamed."""
        for _ in range(min(_GUIDED_ROUNDS, self.max_trials - 2 - self.runner.count)):
            best, needed, suspected = self.best, dict(self.needed), dict(self.suspected)
            scale = min(self._learn(best), self._scale_that_fits(best))
            if (self.policy(self.suspected)[0], scale) == (best.policy, best.scale):
                return
            trial = self._try(self.suspected, scale)
            if not (trial.passes or best.overflows or best.demands or _is_progress(best, trial)):
                self.needed, self.suspected = needed, suspected  # they were not the cause
                return
            self.best = trial
            if trial.passes:
                return

    def _scale_that_fits(self, trial: Trial) -> float:
        """Return the highest loss scale that is known to be of use.

        No observer sees the backward of a derivative inside the loss, so there a scaler has to find it."""
        hides_gradients = any(pair.low.is_derivative for pair in trial.pairs)
        is_skipped = any(not x.finite and x.low.finite for x in trial.comparisons)
        if hides_gradients and is_skipped and self.has_trials_left:
            settled = self.runner.run(trial.policy, trial.scale, settle=True)
            if not settled.overflows:
                self._highest_scale = max(settled.scale / 2, SCALES[0])
        return self._highest_scale

    def _fall_back(self) -> None:
        """Put in fp32 the ops with no FLOPs, then the products, then all. If that fails too, no list will do.

        Ops that follow their operands need no entry beside the products, unless fed 16 bits by another."""
        free = {site: _UNTESTED for site in self.sites if not self._flops[site]}
        if free.keys() - self.suspected.keys() and self.runner.count < self.max_trials - 3:
            trial = self._try(chosen := {**free, **self.suspected}, self.best.scale)
            if trial.passes and not trial.share_is_too_small:
                self.best, self.suspected = trial, chosen
                return
        everything = {**{site: _UNTESTED for site, forced in self.sites.items() if forced}, **self.suspected}
        trial = self._try(everything, self.best.scale)
        if not trial.passes and (left := trial.sites().keys() - everything.keys() - self.needed.keys()):
            self.ran_out = not self.has_trials_left
            if self.has_trials_left:
                everything = {**{site: _UNTESTED for site in self.sites if site in left}, **everything}
                trial = self._try(everything, self.best.scale)
        self.least_error = None if trial.sites() else trial.error
        if trial.passes:
            self.best, self.suspected = trial, everything
        elif (trial.overflows, 2 * trial.error) < (self.best.overflows, self.best.error):
            self.best = trial
            self.suspected = {**dict.fromkeys(everything, _LAST_RESORT), **self.suspected}

    def _keeps_the_cure(self, trial: Trial) -> bool:
        """Return whether a trial with fewer entries passes, with the harmed outputs well within their limit.

        A list that is pruned until they only just pass would fail on the next batch."""

        def worst(trial: Trial) -> float:
            gaps = (
                each.distance.parts.get(part) for each in trial.comparisons for part in self._harmed_outputs
            )
            return max((gap.error for gap in gaps if gap), default=0.0)

        return trial.passes and worst(trial) <= max(trial.tolerance.for_each_part / 2, 2 * worst(self.best))

    def _drop_followers(self) -> None:
        """Drop the entries of ops that take their operands' dtype, once those are all fp32."""
        fed_low = {
            pair.site for pair in self.best.pairs if any(each.dtype in LOW for each in pair.low.operands)
        }
        kept = {site: why for site, why in self.needed.items() if self.sites.get(site) or site in fed_low}
        if len(kept) < len(self.needed) and self.has_trials_left and self.target is None:
            needed, self.needed = self.needed, kept
            if (trial := self._try(self.suspected, self.best.scale)).passes:
                self.best = trial
            else:
                self.needed = needed

    def _prune(self) -> None:
        """Release groups of sites, the most FLOPs first, and split a group that cannot go."""
        order = {site: position for position, site in enumerate(self.sites)}
        free = sorted(self.suspected.keys() - self.needed.keys(), key=lambda site: order.get(site, 0))
        if self.target is not None:  # it lists whole ops, so none can go that is needed anywhere
            free = [site for site in free if all(site.op != other.op for other in self.needed)]
        groups = _split(free) if self._can_split(free) else []
        if not groups and free and not self.needed:
            self._explain(free, _SEARCHED)  # the policy as given failed
        elif not groups and any(self.suspected[site] == _UNTESTED for site in free):
            groups = [free]
        narrow = None  # a choice that passed with little margin
        while groups and self.has_trials_left:
            group = max(groups, key=self._cost)
            groups.remove(group)
            rest = {site: reason for site, reason in self.suspected.items() if site not in group}
            if len(self.policy(rest)[1]) > max(_MOST_ENTRIES, len(self.policy(self.suspected)[1])):
                self._explain(group, _UNSPLIT)
                continue
            trial = self._try(rest, self.best.scale)
            if trial.passes and not trial.share_is_too_small:
                narrow = trial, rest
            if self._keeps_the_cure(trial):
                self.best, self.suspected = trial, rest
            elif self._can_split(group) and not self._has_one_diagnosis(group):
                groups += _split(group)
            else:
                self._explain(group, _SEARCHED if len(group) == 1 else _SEARCHED_TOGETHER)
        self.ran_out |= bool(groups)
        if self.best.share_is_too_small and narrow is not None:  # better than no mixed precision at all
            self.best, self.suspected = narrow

    def _cost(self, group: list[Site]) -> tuple[int, int]:
        """Return what keeping the group in fp32 costs: its FLOPs, and then its size."""
        return sum(self._flops[site] for site in group), len(group)

    def _can_split(self, group: list[Site]) -> bool:
        return len(group if self.target is None else {site.op for site in group}) > 1

    def _explain(self, group: list[Site], reason: Reason) -> None:
        """Give this reason to the sites of the group that have none yet."""
        self.suspected.update({site: reason for site in group if self.suspected[site] == _UNTESTED})

    def _has_one_diagnosis(self, group: list[Site]) -> bool:
        """Return whether each site of the group was diagnosed alike, so that halving it shows nothing."""
        reasons = {self.suspected[site] for site in group}
        return len(reasons) == 1 and _UNTESTED not in reasons and len(set(map(family, group))) == 1

    def _lower(self) -> None:
        """Try in 16 bits each op that the device's list keeps in fp32 although it is given 16-bit values."""
        safe: dict[str, bool] = {}
        for comparison in self.best.comparisons:
            for pair in comparison.pairs:
                if pair.low.decision.rule == "black" and pair.op in comparison.policy.profile.black:
                    largest = max(peak(pair.exact.outputs), peak(pair.exact.operands))
                    narrow = any(each.stores_low for each in comparison.producers(pair))
                    is_loss = pair.exact.results[0].size == 1  # its gradient is the loss scale itself
                    fits = narrow and not is_loss and largest * HEADROOM < comparison.limit
                    safe[pair.op] = safe.get(pair.op, True) and fits
        for op in (op for op, fits in safe.items() if fits and op in OPS):
            if self.target is not None and not self.target.can_name(op):
                continue
            if not self.has_trials_left or op in self.best.policy.custom_black_list:
                continue
            base = self.base
            self.base = replace(base, custom_white_list=base.custom_white_list | {op})
            trial = self.runner.run(self.policy(self.suspected)[0], self.best.scale)
            keeps_scale = fit_scale(trial.comparisons, self._most_underflow).scale >= min(
                trial.scale, USUAL_SCALE
            )
            if trial.passes and keeps_scale and op in trial.policy.custom_white_list:
                self.best = trial
                self.whitelisted[op] = "safe in 16 bits on these batches"
            else:
                self.base = base


def _is_progress(before: Trial, after: Trial) -> bool:
    """Return whether a trial that fails is clearly less harmed than the one before it."""
    old, new = (sum(map(severity, each.comparisons)) for each in (before, after))
    return new < 0.9 * old or (not old and not new and not before.passes)


def _split(sites: list[Site]) -> list[list[Site]]:
    """Split the sites in two: products from other ops, else by op, else in the order that they run."""
    ops = list(dict.fromkeys(site.op for site in sites))
    if len(ops) == 1:
        return [sites[: len(sites) // 2], sites[len(sites) // 2 :]]
    ops.sort(key=lambda op: not OPS[op].is_product)
    middle = sum(OPS[op].is_product for op in ops) % len(ops) or len(ops) // 2
    return [[site for site in sites if site.op in half] for half in (ops[:middle], ops[middle:])]
