"""The offline gate: coverage, estimated dwell and the rank of logged positives must all hold."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from firstlight.evaluation.holdout import Holdout
from firstlight.evaluation.judge import Judge
from firstlight.evaluation.logged_rank import LoggedRank
from firstlight.evaluation.metrics import daily_impressions
from firstlight.evaluation.replay import ModelFault, PopularityList, Replay, replay
from firstlight.evaluation.verdict import Check, Verdict, compare, floor
from firstlight.funnel.inputs import Policy
from firstlight.runtime.engine import Engine
from firstlight.runtime.items import ItemState
from firstlight.runtime.model import Model
from firstlight.schema import DAY, TIME, Array

MIN_POSITIVES = 100
# What it takes to beat a baseline. Exactly zero would leave a useless model inconclusive half of the time.
_LEAD = 0.02
_MAX_DRAWS = 4


@dataclass(frozen=True)
class Showing:
    """How one contestant did. Each metric is an array over independent units, whose sum is the figure."""

    impressions: Array
    """For each item on each day of the replay, with the item's provider in `providers`."""
    providers: Array
    dwell: Array
    rank: Array


class Gate:
    """Judges any number of candidates for the model `name` against the same champions."""

    def __init__(
        self,
        holdout: Holdout,
        policy: Policy,
        name: str,
        champions: Mapping[str, Model],
        reference: Model | None = None,
    ) -> None:
        """Models need no vectors yet. `reference` is left out when it is the champion."""
        self._holdout, self._rules, self._name = holdout, holdout.settings.gate, name
        self._policy, self._champion, self._reference = _route(policy, name), champions.get(name), reference
        # A nominator is judged with the Thompson order, so that no ranker hides or causes its faults.
        self._others = {other: model for other, model in champions.items() if other not in ("ranker", name)}

    def judge(self, candidate: Model) -> Verdict:
        holdout, rules = self._holdout, self._rules
        window = {"end": holdout.dataset.at, "exposures": len(holdout.rows), "requests": len(holdout.requests)}
        if lacking := self._lacking():
            return Verdict(window, lacking=lacking)
        window |= {"start": float(holdout.times[holdout.rows[0]]), "replay_start": float(holdout.schedule[0])}
        rivals = self._rivals
        try:
            ours = self._play(candidate)
        except ModelFault as error:
            return Verdict(window, fault=f"The candidate failed in the replay: {error}.")
        if not len(ours.impressions):
            return Verdict(window, lacking="No item was eligible for the slot at any of the held-out requests.")

        chance = self._ranks(None)
        checks = [compare("rank", "random", ours.rank, chance, _LEAD)]
        if self._champion:
            checks += self._no_worse(ours, "the champion", 1) + self._in_slices(ours)
        else:
            checks.append(compare("duic", "popularity", self._duic(ours), self._duic(rivals["popularity"]), _LEAD))
        if self._reference:
            duic, dwell, rank = self._no_worse(ours, "the reference", rules.reference_factor)
            # An ageing reference drifts toward random, whose coverage no sound model can match.
            checks += [dwell, rank] if (rank.low or 0) > rules.rank_margin else [duic, dwell, rank]
        floors = [("duic", self._duic(ours), rules.min_duic), ("dwell", ours.dwell, rules.min_dwell_s)]
        checks += [floor(metric, units.sum(), least) for metric, units, least in floors if least]

        standard = "the reference" if self._reference else "the champion"
        matches = all(
            check.value >= check.baseline for check in checks if check.against == standard and not check.users
        )
        coverage = {side: self._coverage(shown) for side, shown in {"the candidate": ours, **rivals}.items()}
        return Verdict(window, checks, self._k * holdout.weight, coverage, matches)

    def _lacking(self) -> str | None:
        rules, exposures = self._rules, len(self._holdout.rows)
        if exposures < rules.min_exposures:
            return (
                f"The held-out users have {exposures:,} exposures in the widest window, and the gate needs "
                f"{rules.min_exposures:,}: a log of about {rules.min_exposures / rules.holdout_share:,.0f}."
            )
        if len(self._rank.rows) < MIN_POSITIVES:
            return f"The held-out users have {len(self._rank.rows)} positives, and the gate needs {MIN_POSITIVES}."
        return None

    def _no_worse(self, ours: Showing, against: str, factor: float) -> list[Check]:
        theirs, rules = self._rivals[against], self._rules
        return [
            compare("duic", against, self._duic(ours), self._duic(theirs), -rules.duic_margin * factor),
            compare("dwell", against, ours.dwell, theirs.dwell, -rules.dwell_margin * factor),
            compare("rank", against, ours.rank, theirs.rank, -rules.rank_margin * factor),
        ]

    def _in_slices(self, ours: Showing) -> list[Check]:
        theirs, rules, checks = self._rivals["the champion"], self._rules, []
        metrics = [
            ("dwell", ours.dwell, theirs.dwell, rules.dwell_margin, self._requests),
            ("rank", ours.rank, theirs.rank, rules.rank_margin, 2 * self._ranks(None)),
        ]
        for users, mask in self._holdout.slices.items():
            for metric, new, old, margin, shares in metrics:
                # Dividing by the slice's share makes its figures means, like everyone's.
                if share := shares[mask].sum():
                    bar = -margin * rules.slice_factor
                    check = compare(metric, "the champion", new[mask] / share, old[mask] / share, bar)
                    checks.append(replace(check, users=users))
        return checks

    @cached_property
    def _judge(self) -> Judge:
        return Judge(self._holdout.dataset, self._holdout.settings)

    @cached_property
    def _rank(self) -> LoggedRank:
        return LoggedRank(self._holdout)

    @cached_property
    def _items(self) -> pa.Table:
        return self._holdout.items(self._rank.keys)

    @cached_property
    def _requests(self) -> Array:
        return self._by_request(np.ones(len(self._holdout.requests)))

    @cached_property
    def _rivals(self) -> dict[str, Showing]:
        for model in self._others.values():
            model.add(self._holdout.state(), self._items)
        if not self._champion:
            return {"popularity": self._showing(lambda state: PopularityList(state, self._policy), None)}
        models = {"the champion": self._champion, "the reference": self._reference}
        return {side: self._play(model) for side, model in models.items() if model}

    def _play(self, model: Model) -> Showing:
        model.add(self._holdout.state(), self._items)
        if self._name == "realtime":
            # Both cover the whole middle funnel. A stale one would otherwise fall back, and take the two-tower's DUIC.
            model.learned[:] = True
        if not np.isfinite(model.vectors).all():
            raise ModelFault("its item vectors are not all finite")
        return self._showing(lambda state: Engine(state, {**self._others, self._name: model}, self._policy), model)

    def _showing(self, engine: Callable[[ItemState], Engine], model: Model | None) -> Showing:
        holdout = self._holdout
        replays = [replay(holdout, self._judge, engine(holdout.state()), draw) for draw in range(self._draws)]
        daily = pa.concat_tables(map(self._daily, replays))
        dwell = self._by_request(np.mean([replayed.dwell_s for replayed in replays], axis=0))
        providers = self._providers[daily["item_id"].to_numpy()]
        return Showing(daily["impressions"].to_numpy(), providers, dwell, self._ranks(model))

    def _daily(self, replayed: Replay) -> pa.Table:
        # Days are counted back from the end, so that a window of 24 hours is one whole day.
        filled, ago = replayed.served >= 0, self._holdout.dataset.at - self._holdout.schedule
        times = pa.array((ago[filled] * 1e6).astype(np.int64), TIME)
        return daily_impressions(pa.table({"timestamp": times, "item_id": replayed.served[filled]}))

    @cached_property
    def _draws(self) -> int:
        """Few requests are replayed several times, so that the bandit's luck does not decide a close comparison."""
        return min(_MAX_DRAWS, self._rules.requests // len(self._holdout.requests) or 1) if self._champion else 1

    @cached_property
    def _providers(self) -> Array:
        return self._holdout.state().table["provider"]

    @cached_property
    def _k(self) -> float:
        """K in replayed impressions, each of which stands for `weight` real ones."""
        if self._rules.duic_k != "auto":
            return self._rules.duic_k / self._holdout.weight
        impressions = self._rivals["the champion"].impressions if self._champion else np.empty(0)
        return max(2.0, float(np.median(impressions))) if len(impressions) else 2.0

    def _duic(self, shown: Showing, k: float | None = None) -> Array:
        days = max(1.0, float(np.ptp(self._holdout.schedule)) / DAY)
        covered = shown.providers[shown.impressions >= (k or self._k)]
        return np.bincount(covered, minlength=self._providers.max() + 1) / days / self._draws

    def _coverage(self, shown: Showing) -> dict[str, float]:
        levels = np.unique(np.ceil(self._k * 2.0 ** np.arange(-2, 4)).astype(int)).tolist()
        return {str(k * self._holdout.weight): float(self._duic(shown, k).sum()) for k in levels}

    def _by_request(self, values: Array) -> Array:
        return self._holdout.by_user(self._holdout.requests, values / len(values))

    def _ranks(self, model: Model | None) -> Array:
        rank = self._rank
        shares = rank.percentiles(model, self._policy.dwell_weight) if model else 0.5
        return self._holdout.by_user(rank.rows, shares * rank.weights / rank.weights.sum())


def _route(policy: Policy, name: str) -> Policy:
    """Every request goes down the candidate's route, and none is spent on a uniform draw."""
    changes: dict[str, object] = {"uniform_share": 0.0}
    if name != "ranker":
        alone = policy.nominators in ("two_tower", "realtime")
        changes |= {"nominators": name if alone else "multi_funnel", "core_realtime_share": None}
        changes["two_tower_share"] = float(name == "two_tower")
    return policy.model_copy(update=changes)
