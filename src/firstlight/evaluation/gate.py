"""The offline gate: coverage, estimated dwell and the rank of logged positives must all hold."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from firstlight.evaluation.holdout import Holdout
from firstlight.evaluation.judge import Judge
from firstlight.evaluation.logged_rank import LoggedRank
from firstlight.evaluation.metrics import daily_impressions
from firstlight.evaluation.replay import PopularityList, Replay, replay
from firstlight.evaluation.verdict import Check, Verdict, compare, floor
from firstlight.funnel.inputs import Policy
from firstlight.runtime.engine import Engine
from firstlight.runtime.model import Model
from firstlight.schema import DAY, TIME, Array

MIN_POSITIVES = 100
# What it takes to beat a baseline. Exactly zero would leave a useless model inconclusive half of the time.
_LEAD = 0.02


@dataclass(frozen=True)
class Gate:
    holdout: Holdout
    policy: Policy

    @cached_property
    def _judge(self) -> Judge:
        return Judge(self.holdout.dataset, self.holdout.settings)

    @cached_property
    def _rank(self) -> LoggedRank:
        return LoggedRank(self.holdout)

    def judge(self, name: str, candidate: Model, champions: Mapping[str, Model]) -> Verdict:
        """Judge a candidate for the model `name`. Models need no vectors yet: the gate embeds the catalogue."""
        holdout, rules = self.holdout, self.holdout.settings.gate
        window = {"start": holdout.start, "end": holdout.dataset.at, "exposures": len(holdout.rows)}
        window["requests"] = len(holdout.requests)
        if lacking := self._lacking():
            return Verdict(window, lacking=lacking)

        state = holdout.state()
        for model in (candidate, *champions.values()):
            model.add(state, holdout.dataset.catalogue)
        # A nominator is judged with the Thompson order, so that no ranker hides or causes its faults.
        others = {other: model for other, model in champions.items() if other != "ranker"}
        policy, champion = self._policy_for(name), champions.get(name)
        ours = self._replay({**others, name: candidate}, policy)
        if not (ours.served >= 0).any():
            return Verdict(window, lacking="No item was eligible for the slot at any of the held-out requests.")
        if champion:
            theirs = self._replay({**others, name: champion}, policy)
        else:
            theirs = replay(holdout, self._judge, PopularityList(holdout.state(), policy))

        k = self._k(theirs if champion else None)
        duic, dwell, rank = self._duic(ours, k), self._dwell(ours), self._ranks(candidate)
        checks: list[Check] = [compare("rank", "random", rank, self._ranks(None), _LEAD)]
        if champion:
            checks += [
                compare("duic", "the champion", duic, self._duic(theirs, k), -rules.duic_margin),
                compare("dwell", "the champion", dwell, self._dwell(theirs), -rules.dwell_margin),
                compare("rank", "the champion", rank, self._ranks(champion), -rules.rank_margin),
            ]
        else:
            checks.append(compare("duic", "popularity", duic, self._duic(theirs, k), _LEAD))
        floors = [("duic", duic, rules.min_duic), ("dwell", dwell, rules.min_dwell_s)]
        checks += [floor(metric, units.sum(), least) for metric, units, least in floors if least]
        return Verdict(window, checks, k)

    def _lacking(self) -> str | None:
        rules, exposures = self.holdout.settings.gate, len(self.holdout.rows)
        if exposures < rules.min_exposures:
            return (
                f"The held-out users have {exposures:,} exposures in the whole log, and the gate needs "
                f"{rules.min_exposures:,}: a log of about {rules.min_exposures / rules.holdout_share:,.0f}."
            )
        if len(self._rank.rows) < MIN_POSITIVES:
            return f"The held-out users have {len(self._rank.rows)} positives, and the gate needs {MIN_POSITIVES}."
        return None

    def _policy_for(self, name: str) -> Policy:
        """Every request goes down the candidate's route, and none is spent on a uniform draw."""
        changes: dict[str, object] = {"uniform_share": 0.0}
        if name != "ranker":
            alone = self.policy.nominators in ("two_tower", "realtime")
            changes |= {"nominators": name if alone else "multi_funnel", "core_realtime_share": None}
            changes["two_tower_share"] = float(name == "two_tower")
        return self.policy.model_copy(update=changes)

    def _replay(self, models: Mapping[str, Model], policy: Policy) -> Replay:
        return replay(self.holdout, self._judge, Engine(self.holdout.state(), models, policy))

    def _daily(self, replayed: Replay) -> pa.Table:
        filled = replayed.served >= 0
        times = (self.holdout.times[self.holdout.requests[filled]] * 1e6).astype(np.int64)
        return daily_impressions(pa.table({"timestamp": pa.array(times, TIME), "item_id": replayed.served[filled]}))

    def _k(self, champion: Replay | None) -> float:
        """K in replayed impressions, each of which stands for `weight` real ones."""
        setting = self.holdout.settings.gate.duic_k
        if setting != "auto":
            return setting / self.holdout.weight
        impressions = self._daily(champion)["impressions"].to_numpy() if champion else []
        return max(2.0, float(np.median(impressions))) if len(impressions) else 2.0

    # Each metric is an array over independent units, whose sum is the figure.

    def _duic(self, replayed: Replay, k: float) -> Array:
        daily, table = self._daily(replayed), self.holdout.state().table
        covered = daily["item_id"].to_numpy()[daily["impressions"].to_numpy() >= k]
        days = len(np.unique(self.holdout.times[self.holdout.requests] // DAY))
        return np.bincount(table["provider"][covered], minlength=table["provider"].max() + 1) / days

    def _dwell(self, replayed: Replay) -> Array:
        return self._by_user(self.holdout.requests, replayed.dwell_s / len(replayed.dwell_s))

    def _ranks(self, model: Model | None) -> Array:
        rank = self._rank
        shares = rank.percentiles(model, self.policy.dwell_weight) if model else 0.5
        return self._by_user(rank.rows, shares * rank.weights / rank.weights.sum())

    def _by_user(self, rows: Array, values: Array) -> Array:
        return np.bincount(np.unique(self.holdout.dataset.timelines.user[rows], return_inverse=True)[1], values)
