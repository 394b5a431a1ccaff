"""Which layers take a recipe: those that buy the most FLOPs with the least error."""

from __future__ import annotations

import math
import statistics
from collections.abc import Collection
from dataclasses import replace

from amp.policy.policy import Policy
from amp.tuning.analysis import layers
from amp.tuning.analysis.globs import by_family, merged
from amp.tuning.replay.comparison import NOT_FINITE, Site
from amp.tuning.report.tuning import Point
from amp.tuning.search.trials import Trial, TrialRunner

_FINAL_TRIALS = 9  # for the choice itself, and for the points of the plot
_PLOTTED = (0.5, 0.75, 0.25, 0.9)  # of the largest possible share


def _squared_error(trial: Trial) -> float:
    return statistics.fmean(each.error**2 for each in trial.comparisons)


def _rank(trial: Trial) -> tuple[bool, float]:
    """Return a sort key by which the better trial comes first."""
    return trial.overflows, _squared_error(trial)


class RecipeSearch:
    """Searches for the layers that take a recipe.

    Squared errors roughly add up. So groups of layers are measured alone, one run ranks the layers within
    each group, and layers join the recipe in the order of error per FLOP."""

    def __init__(self, runner: TrialRunner, plain: Trial, given: Policy, max_trials: int) -> None:
        self.runner = runner
        self.plain = plain
        self.max_trials = max_trials
        kept = given.keep_16bit - plain.policy.custom_black_list
        self.base = replace(plain.policy, recipe=given.recipe, keep_16bit=kept)
        self.whole = runner.measure(self.base, plain)
        self.layers = self.whole.layers()
        self._tried: dict[frozenset[Site], Trial] = {frozenset(self.layers): self.whole}
        self._total = sum(each.total_flops for each in self.whole.comparisons)

    @property
    def has_trials_left(self) -> bool:
        return self.runner.count < self.max_trials

    @property
    def curve(self) -> tuple[Point, ...]:
        """Return the shares and errors that were run, without those that another beats on both."""
        trials = [each for each in (self.plain, *self._tried.values()) if math.isfinite(each.error)]
        points = {Point(each.recipe_share, each.error) for each in trials}
        return tuple(
            point
            for point in sorted(points)
            if not any(other.share >= point.share and other.error < point.error for other in points)
        )

    def reasons(self, chosen: Collection[Site]) -> dict[str, str]:
        """Return the entries that keep the other layers in 16 bits."""
        whole = self._blame(self.layers) or math.inf
        reasons = {}
        for entry, sites in merged([site for site in self.layers if site not in chosen], self.layers).items():
            blame = self._blame(sites) / whole
            cost = f"{self._share(sites):.1%} of FLOPs"
            reasons[entry] = f"about {blame:.1%} of the squared error, for {cost}"
        return reasons

    def _blame(self, sites: Collection[Site]) -> float:
        """Return the squared error that these layers are estimated to cause."""
        return sum(self.layers[site].blame for site in sites)

    def _share(self, sites: Collection[Site]) -> float:
        """Return these layers' share of matrix FLOPs."""
        return sum(self.layers[site].flops for site in sites) / self._total

    def _policy(self, chosen: Collection[Site]) -> Policy:
        """Return the policy under which only the chosen layers take the recipe."""
        kept = self.base.keep_16bit | set(self.reasons(chosen))
        return replace(self.base, keep_16bit=kept - self.base.custom_black_list)

    def _try(self, chosen: Collection[Site]) -> Trial:
        """Return the trial of this choice of layers, running it if it is new."""
        if (key := frozenset(chosen)) not in self._tried:
            self._tried[key] = self.runner.run(self._policy(key), self.whole.scale)
        return self._tried[key]

    def _groups(self, count: int) -> list[list[Site]]:
        """Return `count` groups of like-named layers, halving the costliest or joining the cheapest."""
        groups = sorted(by_family(self.layers), key=self._share)
        while len(groups) > count:
            groups = sorted([groups[0] + groups[1], *groups[2:]], key=self._share)
        while len(groups) < count and (large := [group for group in groups if len(group) > 1]):
            group = max(large, key=self._blame)
            groups.remove(group)
            groups += [group[: len(group) // 2], group[len(group) // 2 :]]
        return groups

    def _measure_groups(self) -> None:
        """Correct each layer's estimate by a trial of its group alone."""
        count = self.max_trials - self.runner.count - _FINAL_TRIALS
        if count < 2 or len(self.layers) < 2:
            return
        for group in self._groups(count):
            measured = _squared_error(self._try(group))
            own = max(measured - _squared_error(self.plain), measured / 20) * len(self.plain.comparisons)
            layers.apportion((self.layers[site] for site in group), min(own, NOT_FINITE))

    def _by_error_per_flop(self) -> list[Site]:
        return sorted(self.layers, key=lambda site: self.layers[site].blame / (self.layers[site].flops or 1))

    def _cheapest_cover(self, order: list[Site], share: float) -> list[Site]:
        """Return layers that reach the share at a small estimated error, taken in order.

        One that would pass the share may end the choice, or be passed over."""
        if share <= 0:
            return []
        taken: list[Site] = []
        covers = [order]
        for site in order:
            if self._share([*taken, site]) >= share:
                covers.append([*taken, site])
            else:
                taken.append(site)
        for cover in covers[1:]:  # a large last layer may have made some of the first needless
            spare = self._share(cover) - share
            for site in sorted(cover, key=lambda each: -self.layers[each].blame):
                if (size := self._share([site])) < spare:
                    cover.remove(site)
                    spare -= size
        return min(covers, key=self._blame)

    def _best_at(self, order: list[Site], share: float) -> frozenset[Site]:
        """Return the choice with the least error among those that were run and reach the share.

        The largest layer, often a head, decides much of the choice, so it is tried both in and out."""
        largest = max(order, key=lambda site: self.layers[site].flops)
        rest = [site for site in order if site != largest]
        self._try(self._cheapest_cover(order, share))
        if self.has_trials_left and self._share(rest) >= share:
            self._try(self._cheapest_cover(rest, share))
        if self.has_trials_left:
            self._try([largest, *self._cheapest_cover(rest, share - self._share([largest]))])
        reaching = [chosen for chosen, trial in self._tried.items() if trial.recipe_share >= share]
        return min(reaching, key=lambda each: _rank(self._tried[each]), default=frozenset(order))

    def _most_layers_that_fit(self, order: list[Site]) -> list[Site]:
        """Return as many layers, in order, as stay within the tolerance.

        It bisects. The first layer that does not fit is then left out, and later ones are tried."""
        good = 0
        while good < len(order) and self.has_trials_left:
            bad = len(order) + 1
            while bad - good > 1 and self.has_trials_left:
                middle = (good + bad) // 2
                good, bad = (middle, bad) if self._try(order[:middle]).passes else (good, middle)
            order = order[:good] + order[good + 1 :]
        return order[:good]

    def _fill_curve(self, order: list[Site]) -> None:
        """Spend the remaining trials on further points for the plot."""
        for part in _PLOTTED:
            wanted = part * self.whole.recipe_share
            if self.has_trials_left and all(abs(point.share - wanted) > 0.05 for point in self.curve):
                self._try(self._cheapest_cover(order, wanted))

    def run(self, share: float | None) -> tuple[Trial, dict[str, str]]:
        """Return the trial with the most FLOPs within the tolerance, or the least error at `share`."""
        if not self.layers:
            return self.whole, {}
        chosen: Collection[Site]
        if share is None and self.whole.passes:
            chosen = order = self._by_error_per_flop()
        else:
            self._measure_groups()
            order = self._by_error_per_flop()
            chosen = self._most_layers_that_fit(order) if share is None else self._best_at(order, share)
        if not chosen:
            return replace(self.plain, policy=self._policy(())), self.reasons(())
        trial = self._try(chosen)
        self._fill_curve(order)
        return trial, self.reasons(chosen)
