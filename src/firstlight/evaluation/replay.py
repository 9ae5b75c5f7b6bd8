"""Held-out requests, replayed through the real funnel while the bandit and graduation advance."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from scipy.stats import binom

from firstlight.errors import FirstlightError
from firstlight.evaluation.holdout import Holdout
from firstlight.evaluation.judge import Judge
from firstlight.features.history import is_positive
from firstlight.features.user_state import UserState
from firstlight.funnel.inputs import Policy, Request
from firstlight.funnel.slot import Fill
from firstlight.runtime.engine import NOMINATORS, Engine
from firstlight.runtime.items import ItemState
from firstlight.schema import Array

# Feedback is applied this many times over the window. The judge is too slow to ask after every request.
ROUNDS = 24


class ModelFault(FirstlightError):
    """A model raised an error, or gave scores that are not finite."""


@dataclass(frozen=True)
class Replay:
    """For each of the holdout's requests, the row served (-1 for none) and the judge's estimate of its dwell."""

    served: Array
    dwell_s: Array


class PopularityList(Engine):
    """The baseline for coverage: always the eligible item with the most positives."""

    def __init__(self, state: ItemState, policy: Policy) -> None:
        super().__init__(state, {}, policy.model_copy(update={"nominated": 1, "prescored": 1}))

    def refresh(self, now: float, until: float = np.inf, changed: Array | None = None) -> None:
        super().refresh(now, until, changed)
        rows = self.funnel.servable
        self._order = rows[(-self.state.table["positives"][rows]).argsort(kind="stable")]

    def fill(self, user: UserState, request: Request, rng: np.random.Generator, lap: object = None) -> Fill:
        def search(k: int) -> tuple[Array, Array]:
            return self._order[:k], np.zeros(1)

        return self.funnel.fill(request, dict.fromkeys(NOMINATORS, search), None, rng)


def replay(holdout: Holdout, judge: Judge, engine: Engine, draw: int) -> Replay:
    """`engine` runs on a copy of the holdout's state. Under one `draw`, a request has the same luck in every replay."""
    state, requests, seed = engine.state, holdout.requests, holdout.settings.seed
    entries, users = holdout.dataset.timelines.entries, holdout.dataset.timelines.user
    served, dwell_s = np.full(len(requests), -1), np.zeros(len(requests))
    shown: defaultdict[int, list[int]] = defaultdict(list)
    feed, feed_times, fed = holdout.main_feed, holdout.times[holdout.main_feed], 0
    luck = np.random.default_rng([seed, draw]).random(len(requests))

    for batch in np.array_split(np.arange(len(requests)), min(ROUNDS, len(requests))):
        first, last = holdout.schedule[batch[[0, -1]]]
        due = int(feed_times.searchsorted(first))
        logged, fed = entries[feed[fed:due]], due
        _advance(state, state.rows(logged["item"]), 1, is_positive(logged["flags"]))
        engine.refresh(first, until=last + 1)

        for n in batch.tolist():
            row, now = requests[n], holdout.schedule[n]
            user = holdout.user(row, now)
            request = engine.request(user, now, just_seen=shown[users[row]])
            request.regions = None  # the log does not say where a request came from
            fill = engine.fill(user, request, np.random.default_rng([seed, draw, n]))
            if fill.errors:
                raise ModelFault(str(fill.errors[0])) from fill.errors[0]
            engine.served(fill, request)
            for pick in fill.picks:
                served[n] = pick.row
                shown[users[row]].append(int(state.table["key"][pick.row]))

        filled = batch[served[batch] >= 0]
        good_click, dwell_s[filled] = judge.predict(requests[filled], state.table["key"][served[filled]])
        _advance(state, served[filled], holdout.weight, binom.ppf(luck[filled], holdout.weight, good_click))
    return Replay(served, dwell_s)


def _advance(state: ItemState, rows: Array, impressions: int, positives: Array) -> None:
    known = rows >= 0
    np.add.at(state.table["impressions"], rows[known], impressions)
    np.add.at(state.table["positives"], rows[known], positives[known].astype(np.int32))
