"""The search for the fewest fp32 sites: follow the diagnosis, fall back on all sites, then prune."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from amp.debugging.places import place
from amp.policy import Policy
from amp.policy.vocabulary import OPS
from amp.support.dtypes import FLOAT16, LOW
from amp.tuning import erosion, overflow
from amp.tuning.comparison import Pair, Site, peak
from amp.tuning.findings import HEADROOM, number
from amp.tuning.lists import family, with_black
from amp.tuning.scales import USUAL_SCALE, fit_scale
from amp.tuning.trials import Bench, Trial

_GUIDED_ROUNDS = 8
_SEARCHED = "found by search: in 16 bits the gradient error is over the tolerance"
_UNTESTED = "kept in fp32 when the trials ran out"


class Search:
    def __init__(self, bench: Bench, base: Policy, max_trials: int) -> None:
        self.bench, self.base, self.max_trials = bench, base, max_trials
        self.needed: dict[Site, str] = {}  # for range, which a trial that passes does not vouch for
        self.suspected: dict[Site, str] = {}  # for accuracy, which pruning may take back
        self.lowered: dict[str, str] = {}
        self.least_error: float | None = None  # with every op in fp32, if that was tried
        self._heeds_underflow = False
        self.best = bench.run(base, USUAL_SCALE if base.dtype == FLOAT16 else 1.0)
        self.sites, self._flops = self.best.sites(), self.best.flops()

    @property
    def has_trials(self) -> bool:
        return self.bench.count < self.max_trials - 1  # the last one verifies

    def policy(self, suspected: dict[Site, str]) -> tuple[Policy, dict[str, str]]:
        return with_black(self.base, {**suspected, **self.needed}, self.sites)

    def _try(self, suspected: dict[Site, str], scale: float) -> Trial:
        trial = self.bench.run(self.policy(suspected)[0], scale)
        self.sites = {**trial.sites(), **self.sites}
        return trial

    def _suspect(self, pairs: Iterable[Pair], reason: str) -> None:
        for pair in pairs:
            if pair.listable:
                self.suspected.setdefault(pair.site, reason)

    def _learn(self, trial: Trial) -> float:
        """Take in what the trial shows, and return the scale for the next one."""
        self.needed = {**trial.demands, **self.needed}
        self._extend_to_siblings(trial)
        tolerance = self.bench.tolerance
        for comparison in trial.comparisons:
            origins = overflow.forward_origins(comparison)
            broken = [origin.pair for origin in origins if origin.pair.magnitude <= comparison.limit]
            if not origins and (pair := overflow.backward_origin(comparison, predicted=False)):
                broken += [pair] * (peak(pair.narrow_gradients) * trial.scale <= comparison.limit / 2)
            for pair in broken:
                reason = f"its rounding makes {place(*pair.site)} give inf or NaN"
                self._suspect([pair, *erosion.rounders(comparison, pair)], reason)
            if not trial.overflows and trial.error > tolerance and comparison.gradient_error > tolerance:
                self._heeds_underflow = True
                for loss in erosion.precision_losses(comparison, tolerance):
                    reason = f"its rounding puts {place(*loss.magnifier.site)} {min(loss.error, 100):.0%} off"
                    self._suspect(loss.cure, reason)
        fit = fit_scale(trial.comparisons, tolerance if self._heeds_underflow else None)
        for pair in fit.too_large:
            self.needed.setdefault(pair.site, f"its gradient reaches {number(peak(pair.narrow_gradients))}")
        self._suspect(fit.too_small, "its gradient underflows")
        return fit.scale

    def _extend_to_siblings(self, trial: Trial) -> None:
        """Where half of a family lacks headroom, a few batches do not clear the rest of it."""
        families: dict[str, list[Site]] = {}
        for site in self.sites:
            families.setdefault(family(site), []).append(site)
        for members in families.values():
            crowded = sum(site in trial.demands for site in members)
            if crowded > 2 and 2 * crowded >= len(members):
                for site in members:
                    self.needed.setdefault(site, "half or more of its siblings lack headroom")

    def run(self, lower: bool) -> None:
        self._follow_diagnosis()
        if not self.best.passes:
            self._fall_back()
        if self.best.passes:
            self._drop_followers()
            self._prune()
        if self.best.passes and lower:
            self._lower()

    def _follow_diagnosis(self) -> None:
        for _ in range(min(_GUIDED_ROUNDS, self.max_trials - 3)):
            before = len(self.needed), len(self.suspected), self.best.scale
            scale = self._learn(self.best)
            if (len(self.needed), len(self.suspected), scale) == before:
                return
            self.best = self._try(self.suspected, scale)
            if self.best.passes:
                return

    def _fall_back(self) -> None:
        """Put every site in fp32. If even that misses the tolerance, no list meets it."""
        everything = {**dict.fromkeys(self.sites, _UNTESTED), **self.suspected}
        trial = self._try(everything, self.best.scale)
        self.least_error = trial.error
        if trial.passes or (trial.overflows, 2 * trial.error) < (self.best.overflows, self.best.error):
            self.best, self.suspected = trial, everything

    def _drop_followers(self) -> None:
        """An op that follows its operands needs no entry of its own once they are all fp32."""
        fed_low = {
            pair.site
            for comparison in self.best.comparisons
            for pair in comparison.pairs
            if any(each.dtype in LOW for each in pair.low.operands)
        }
        kept = {site: why for site, why in self.needed.items() if self.sites.get(site) or site in fed_low}
        if len(kept) < len(self.needed) and self.has_trials:
            needed, self.needed = self.needed, kept
            if (trial := self._try(self.suspected, self.best.scale)).passes:
                self.best = trial
            else:
                self.needed = needed

    def _prune(self) -> None:
        """Release groups of sites, the most FLOPs first, and split a group that cannot go."""
        order = {site: position for position, site in enumerate(self.sites)}
        free = sorted(self.suspected.keys() - self.needed.keys(), key=lambda site: order.get(site, 0))
        groups = _split(free) if len(free) > 1 else []
        while groups and self.has_trials:
            group = max(
                groups, key=lambda sites: (sum(self._flops.get(site, 0) for site in sites), len(sites))
            )
            groups.remove(group)
            rest = {site: reason for site, reason in self.suspected.items() if site not in group}
            trial = self._try(rest, self.best.scale)
            if trial.passes:
                self.best, self.suspected = trial, rest
            elif len(group) > 1 and not self._is_settled(group):
                groups += _split(group)
            else:
                self.suspected.update(
                    {site: _SEARCHED for site in group if self.suspected[site] == _UNTESTED}
                )

    def _is_settled(self, group: list[Site]) -> bool:
        """Diagnosed sites of one kind are each a culprit, and halving them would only say so again."""
        reasons = {self.suspected[site] for site in group}
        return len(reasons) == 1 and _UNTESTED not in reasons and len(set(map(family, group))) == 1

    def _lower(self) -> None:
        """Try in 16 bits each op that the device's list keeps in fp32 although it is given 16-bit values."""
        safe: dict[str, bool] = {}
        for comparison in self.best.comparisons:
            for pair in comparison.pairs:
                if pair.low.decision.rule == "black" and pair.op in comparison.policy.profile.black:
                    largest = max(peak(pair.exact.outputs), peak(pair.exact.operands))
                    narrow = any(comparison.pairs[position].stores_low for position in pair.low.producers)
                    is_loss = pair.exact.outputs[0].size == 1  # its gradient is the loss scale itself
                    fits = narrow and not is_loss and largest * HEADROOM < comparison.limit
                    safe[pair.op] = safe.get(pair.op, True) and fits
        for op in (op for op, fits in safe.items() if fits and op in OPS):
            if not self.has_trials or op in self.best.policy.custom_black_list:
                continue
            base = self.base
            self.base = replace(base, custom_white_list=base.custom_white_list | {op})
            trial = self.bench.run(self.policy(self.suspected)[0], self.best.scale)
            if trial.passes and fit_scale(trial.comparisons, None).scale >= min(trial.scale, USUAL_SCALE):
                self.best, self.lowered[op] = trial, "safe in 16 bits on these batches"
            else:
                self.base = base


def _split(sites: list[Site]) -> list[list[Site]]:
    """Coarse to fine: matrix products from other ops, then by op, then halves in the order that they run."""
    by_op: dict[str, list[Site]] = {}
    for site in sites:
        by_op.setdefault(site.op, []).append(site)
    if len(by_op) == 1:
        return [sites[: len(sites) // 2], sites[len(sites) // 2 :]]
    ops = sorted(by_op, key=lambda op: OPS[op].kind not in ("matmul", "conv"))
    middle = sum(OPS[op].kind in ("matmul", "conv") for op in ops) % len(ops) or len(ops) // 2
    return [[site for site in sites if site.op in half] for half in (ops[:middle], ops[middle:])]
