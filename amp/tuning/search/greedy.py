"""The search for the fewest fp32 sites: follow the diagnosis, fall back on all sites, then prune."""

from __future__ import annotations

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
from amp.tuning.analysis.scales import USUAL_SCALE, first_scale, fit_scale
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
        self, runner: TrialRunner, base: Policy, max_trials: int, target: ExportTarget | None = None
    ) -> None:
        self.runner = runner
        self.base = base
        self.max_trials = max_trials
        self.target = target
        self.needed: dict[Site, Reason] = {}  # for range, so a trial that passes does not release them
        self.suspected: dict[Site, Reason] = {}  # for accuracy, which pruning may take back
        self.whitelisted: dict[str, str] = {}
        self.least_error: float | None = None  # with every op in fp32, if that was tried
        self.ran_out = False  # whether trials were lacking for something that was left to try
        self._heeds_underflow = False
        self.first = self.best = runner.run(base, first_scale(base.dtype), settle=True)
        self.sites = self.best.sites()
        self._flops = self.best.flops()

    @property
    def has_trials_left(self) -> bool:
        return self.runner.count < self.max_trials - 1  # the last one verifies

    def policy(self, suspected: dict[Site, Reason]) -> tuple[Policy, dict[str, str]]:
        """Return the policy with the needed sites and these in fp32, and each new entry's reason."""
        chosen = {**suspected, **self.needed}
        if self.target is None:
            return with_black(self.base, chosen, self.sites, self.runner.evaluator.replayer.step.roots)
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
            if not trial.overflows and not trial.is_accurate:
                self._heeds_underflow |= not comparison.is_accurate or precision.suffers_underflow(comparison)
                for loss in precision.precision_losses(comparison):
                    details = place(*loss.magnifier.site), f"{min(loss.error, 100):.0%}"
                    reason = Reason("its rounding puts {} {} off", details)
                    self._suspect(loss.cure, reason)
        fit = fit_scale(trial.comparisons, tolerance if self._heeds_underflow else None)
        for pair in fit.too_large:
            largest = number(peak(pair.narrow_gradients))
            self.needed.setdefault(pair.site, Reason("its gradient reaches {}", (largest,)))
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
            scale = self._learn(self.best)
            if (self.policy(self.suspected)[0], scale) == (self.best.policy, self.best.scale):
                return
            self.best = self._try(self.suspected, scale)
            if self.best.passes:
                return

    def _fall_back(self) -> None:
        """Put every site in fp32. If even that misses the tolerance, no list meets it.

        Ops that follow their operands need no entry, unless something else feeds them 16-bit values."""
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
        while groups and self.has_trials_left:
            group = max(groups, key=self._cost)
            groups.remove(group)
            rest = {site: reason for site, reason in self.suspected.items() if site not in group}
            if len(self.policy(rest)[1]) > max(_MOST_ENTRIES, len(self.policy(self.suspected)[1])):
                self._explain(group, _UNSPLIT)
            elif (trial := self._try(rest, self.best.scale)).passes:
                self.best, self.suspected = trial, rest
            elif self._can_split(group) and not self._has_one_diagnosis(group):
                groups += _split(group)
            else:
                self._explain(group, _SEARCHED if len(group) == 1 else _SEARCHED_TOGETHER)
        self.ran_out |= bool(groups)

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
            keeps_scale = fit_scale(trial.comparisons, None).scale >= min(trial.scale, USUAL_SCALE)
            if trial.passes and keeps_scale and op in trial.policy.custom_white_list:
                self.best = trial
                self.whitelisted[op] = "safe in 16 bits on these batches"
            else:
                self.base = base


def _split(sites: list[Site]) -> list[list[Site]]:
    """Split the sites in two: products from other ops, else by op, else in the order that they run."""
    ops = list(dict.fromkeys(site.op for site in sites))
    if len(ops) == 1:
        return [sites[: len(sites) // 2], sites[len(sites) // 2 :]]
    ops.sort(key=lambda op: not OPS[op].is_product)
    middle = sum(OPS[op].is_product for op in ops) % len(ops) or len(ops) // 2
    return [[site for site in sites if site.op in half] for half in (ops[:middle], ops[middle:])]
