"""The funnel that fills the slot: the paper's Figure 2."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from firstlight.funnel.bandit import thompson
from firstlight.funnel.inputs import Policy, Prior, Request
from firstlight.funnel.routing import Route, route
from firstlight.funnel.rules import passing, violations
from firstlight.schema import Array

# Given k, the rows of the best k items and their scores. Fewer than k means that there are no more.
Search = Callable[[int], tuple[Array, Array]]
# Given rows, a score for each.
Ranker = Callable[[Array], Array]

_UNIFORM_SAMPLE = 2_000


class Pick(NamedTuple):
    row: int
    nominator: str
    score: float
    probability: float | None = None


class Nomination(NamedTuple):
    found: Array
    scores: Array
    eligible: Array


@dataclass(slots=True)
class Fill:
    """One request's way through the funnel. Each stage leaves its candidates here, which makes explanations free."""

    nominations: dict[str, Nomination] = field(default_factory=dict)
    prescored: Array = field(default_factory=lambda: np.empty(0, np.int64))
    rewards: Array = field(default_factory=lambda: np.empty(0))
    ranker_scores: Array | None = None
    picks: list[Pick] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)
    errors: list[Exception] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Funnel:
    items: Array
    """Every item's state. Stages pass rows of it."""
    servable: Array
    """The rows that may still be eligible for someone."""
    policy: Policy
    prior: Prior

    def fill(
        self, request: Request, nominators: Mapping[str, Search], ranker: Ranker | None, rng: np.random.Generator
    ) -> Fill:
        fill = self.shortlist(request, nominators, rng)
        self.rank(fill, ranker)
        return self.choose(fill, request, rng)

    def shortlist(self, request: Request, nominators: Mapping[str, Search], rng: np.random.Generator) -> Fill:
        """Route, nominate, filter and pre-score: all that comes before the ranker."""
        fill = Fill()
        candidates = self._nominate(fill, route(self.policy, request, rng), nominators, request)
        best, fill.rewards = thompson(self.items.take(candidates), self.prior, self._keep(request), rng)
        fill.prescored = candidates[best]
        return fill

    def rank(self, fill: Fill, ranker: Ranker | None) -> None:
        """Score the shortlist. Where that fails, the Thompson order stands."""
        if not len(fill.prescored):
            return
        if ranker is None:
            fill.fallbacks.append("ranker_missing")
            return
        try:
            fill.ranker_scores = _finite(ranker(fill.prescored))
        except Exception as error:
            fill.fallbacks.append("ranker_failed")
            fill.errors.append(error)

    def choose(self, fill: Fill, request: Request, rng: np.random.Generator) -> Fill:
        """Fill each slot with the best candidate left or, now and then, with a uniform draw."""
        scores = fill.rewards if fill.ranker_scores is None else fill.ranker_scores
        order = (-scores).argsort(kind="stable")
        ranked = iter(zip(fill.prescored[order].tolist(), scores[order].tolist(), strict=True))
        for _ in range(request.slots):
            if rng.random() < self.policy.uniform_share:
                self._draw_uniformly(fill, request, rng)
                continue
            for row, score in ranked:
                if not fill.picks or self._distinct(np.array([row]), fill.picks)[0]:
                    nominator = next(
                        name for name, nomination in fill.nominations.items() if row in nomination.eligible
                    )
                    fill.picks.append(Pick(row, nominator, score))
                    break
        return fill

    def eligible(self, rows: Array, request: Request) -> Array:
        kept: Array = rows[passing(violations(self.items.take(rows), self.policy, request))]
        return kept

    def _draw_uniformly(self, fill: Fill, request: Request, rng: np.random.Generator) -> None:
        """A large corpus is sampled first. That keeps the draw uniform, and one over its probability unbiased."""
        total, size = len(self.servable), _UNIFORM_SAMPLE
        while True:
            rows = self.eligible(self.servable if size >= total else rng.choice(self.servable, size, False), request)
            rows = rows[self._distinct(rows, fill.picks)]
            if size >= total or len(rows) >= _UNIFORM_SAMPLE // 4:
                break
            size *= 8
        if len(rows):
            fill.picks.append(Pick(int(rng.choice(rows)), "uniform", 0.0, min(size / total, 1) / len(rows)))

    def _nominate(self, fill: Fill, steps: Route, nominators: Mapping[str, Search], request: Request) -> Array:
        """Eligible candidates from the route's first step, topped up from later ones while slots would stay empty."""
        candidates = fill.prescored
        for step in steps:
            for name in step:
                if name not in nominators:
                    fill.fallbacks.append(f"{name}_missing")
                    continue
                try:
                    fill.nominations[name] = nomination = self._search(nominators[name], request)
                except Exception as error:
                    fill.fallbacks.append(f"{name}_failed")
                    fill.errors.append(error)
                    continue
                candidates = np.union1d(candidates, nomination.eligible) if len(candidates) else nomination.eligible
                if len(nomination.eligible) < request.slots and name != "bandit":
                    fill.fallbacks.append(f"{name}_exhausted")
            if len(candidates) >= request.slots:
                break
        return candidates

    def _search(self, search: Search, request: Request) -> Nomination:
        """An index cannot filter, so the search widens until the rules leave enough."""
        wanted = max(self.policy.nominated, self._keep(request))
        k = wanted + wanted // 4
        while True:
            found, scores = search(k)
            kept = eligible = self.eligible(found, request)
            if self.policy.provider_cap is not None and request.slots > 1:
                # Only one item of a provider can be picked, so a prolific one must not fill the shortlist.
                kept = eligible[np.sort(np.unique(self.items["provider"][eligible], return_index=True)[1])]
            if (len(eligible) >= wanted and len(kept) >= request.slots) or len(found) < k:
                return Nomination(found, _finite(scores), kept[:wanted])
            k = min(4 * k, 3 * k * wanted // (2 * len(eligible) + 1)) if len(eligible) < wanted else 4 * k

    def _keep(self, request: Request) -> int:
        return self.policy.prescored + request.slots - 1

    def _distinct(self, rows: Array, picks: list[Pick]) -> Array:
        """Which rows may join the picks: no item twice and, under a provider cap, no provider twice."""
        taken = [pick.row for pick in picks]
        if self.policy.provider_cap is None:
            return ~np.isin(rows, taken)
        return ~np.isin(self.items["provider"][rows], self.items["provider"][taken])


def _finite(scores: Array) -> Array:
    if not np.isfinite(scores).all():
        raise ValueError("the scores are not all finite")
    return scores
