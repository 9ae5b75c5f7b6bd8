"""The funnel, bound to item state, loaded models and a policy. The server, the gate and the simulator each run one."""

from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from firstlight.features.user_state import UserState
from firstlight.funnel.bandit import fresh_prior
from firstlight.funnel.inputs import Policy, Prior, Request
from firstlight.funnel.routing import funnel_of
from firstlight.funnel.rules import passing, retirements
from firstlight.funnel.slot import Fill, Funnel, Ranker, Search
from firstlight.runtime.items import ItemState
from firstlight.runtime.keymap import grown
from firstlight.runtime.model import Model
from firstlight.runtime.pool import Pool
from firstlight.schema import Array, key_of

NOMINATORS = ("two_tower", "realtime")
# The provider cap is a share of this many recent slots.
CAP_WINDOW = 1_000
PRIOR_REFIT_S = 600
SWEEP = 10_000


class Engine:
    """`refresh` must follow any change to the state or the models, before the next request."""

    def __init__(
        self,
        state: ItemState,
        models: Mapping[str, Model],
        policy: Policy,
        corpus: Callable[[Array], Array] | None = None,
    ) -> None:
        """`corpus` masks the rows that this engine may serve, for an arm of a co-diverted experiment."""
        self.state, self.models, self.policy, self.corpus = state, dict(models), policy, corpus
        self.pools: dict[str, Pool] = {}
        self.funnel = Funnel(state.table, np.empty(0, np.int64), policy, Prior(1, 1))
        self._fitted_at, self._fitted_on, self._recounts = -np.inf, 0, state.recounts
        self._servable, self._swept = np.zeros(1, bool), 0
        self._recent: deque[int] = deque()
        self._recent_counts: Counter[int] = Counter()

    def refresh(self, now: float, until: float = np.inf, changed: Array | None = None) -> None:
        """Work out what each nominator may serve from `now` on, among the items published by `until`.

        With `changed`, the caller vouches that only those rows have changed since the last call, and the work does not
        grow with the corpus.
        """
        table = self.state.table
        rows = np.arange(len(table)) if changed is None else np.union1d(changed, self._sweep())
        items = table if changed is None else table.take(rows)
        servable = passing(retirements(items, self.policy, now)) & (items["published"] < until)
        if self.corpus:
            servable &= self.corpus(rows)
        self._servable = grown(self._servable, len(table))
        self._servable[rows] = servable
        self.funnel = Funnel(table, self._servable.nonzero()[0], self.policy, self._prior(now))

        for model in self.models.values():
            model.reserve(self.state)
        kept = {name: pool for name, pool in self.pools.items() if pool.model is self.models.get(name)}
        self.pools = {n: kept.get(n) or Pool(self.models[n], self.state) for n in NOMINATORS if n in self.models}
        for name, pool in self.pools.items():
            pool.update(rows, items, servable & self._in_funnel(name, rows, items))

    def covered(self, nominator: str) -> Array:
        """The servable rows in a nominator's funnel."""
        rows = self.funnel.servable
        covered: Array = rows[self._in_funnel(nominator, rows, self.state.table.take(rows))]
        return covered

    def _in_funnel(self, nominator: str, rows: Array, items: Array) -> Array:
        realtime = self.models.get("realtime")
        learned = realtime.learned[rows] if realtime else np.zeros(len(rows), bool)
        return funnel_of(nominator, items, self.policy, learned)

    def _sweep(self) -> Array:
        """The next rows in turn. Time changes no row, so this is how expired items leave the pools."""
        size = len(self.state.ids)
        start = self._swept if self._swept < size else 0
        self._swept = min(start + SWEEP, size)
        return np.arange(start, self._swept)

    def _prior(self, now: float) -> Prior:
        table, exposures = self.state.table, self.state.exposures
        # A server that is starting reads the items before their counts, and must not keep that first fit.
        stale = abs(now - self._fitted_at) >= PRIOR_REFIT_S or exposures > 2 * self._fitted_on
        if not stale and self._recounts == self.state.recounts and len(self.funnel.servable):
            return self.funnel.prior
        self._fitted_at, self._fitted_on, self._recounts = now, exposures, self.state.recounts
        # An arm's prior comes from its own items, or the other arms' feedback would reach it.
        own = table[self.corpus(np.arange(len(table)))] if self.corpus else table
        return fresh_prior(own, self.policy.max_age_days, now)

    def request(
        self,
        user: UserState,
        now: float,
        slots: int = 1,
        *,
        just_seen: Sequence[int] = (),
        exclude: Sequence[str] = (),
        region: str | None = None,
        languages: Sequence[str] = (),
        categories: Sequence[str] = (),
    ) -> Request:
        """`just_seen` holds the keys of items that the user's entries do not show yet."""
        seen = user.entries["item"]
        seen = np.concatenate([seen, np.array(just_seen, np.uint64)]) if just_seen else seen
        request = Request(now, slots, seen=np.sort(seen), regions=self.state.admitting(region))
        if self.policy.core_realtime_share is not None:
            request.core_user = user.activity(now, self.policy) == "core"
        if exclude:
            request.excluded = np.array(sorted(map(key_of, exclude)), np.uint64)
        if languages:
            request.languages = self.state.languages.find(map(str.lower, languages))
        if categories:
            request.categories = self.state.categories.find(categories)
        if self.policy.provider_cap is not None:
            allowance = max(1, int(self.policy.provider_cap * min(len(self._recent) + 1, CAP_WINDOW)))
            request.capped = np.array(sorted(code for code, count in self._recent_counts.items() if count >= allowance))
        return request

    def fill(
        self, user: UserState, request: Request, rng: np.random.Generator, lap: Callable[[str], None] | None = None
    ) -> Fill:
        """`lap` is called with each stage's name as it ends, for a caller that times them."""
        bound = _ForUser(self, user, request.now, rng)
        if lap is None:
            return self.funnel.fill(request, bound.nominators(), bound.ranker(), rng)
        fill = self.funnel.shortlist(request, bound.nominators(), rng)
        lap("shortlist")
        self.funnel.rank(fill, bound.ranker())
        lap("rank")
        return self.funnel.choose(fill, request, rng)

    def shortlist(self, user: UserState, request: Request, rng: np.random.Generator) -> Fill:
        """The funnel up to the ranker, for a caller that has its own."""
        return self.funnel.shortlist(request, _ForUser(self, user, request.now, rng).nominators(), rng)

    def served(self, fill: Fill, request: Request) -> None:
        """Count a shown fill toward the provider cap. Empty slots count too, or a capped provider would stay so."""
        if self.policy.provider_cap is None:
            return
        providers = [int(self.state.table["provider"][pick.row]) for pick in fill.picks]
        for provider in providers + [-1] * (request.slots - len(providers)):
            self._recent.append(provider)
            self._recent_counts[provider] += 1
            if len(self._recent) >= CAP_WINDOW:
                oldest = self._recent.popleft()
                self._recent_counts[oldest] -= 1
                if not self._recent_counts[oldest]:
                    del self._recent_counts[oldest]

    def versions(self) -> dict[str, str]:
        return {name: model.version for name, model in self.models.items()}


class _ForUser:
    """An engine's models as the functions that the funnel calls. Each runs only if the request's route reaches it."""

    def __init__(self, engine: Engine, user: UserState, now: float, rng: np.random.Generator) -> None:
        self._engine, self._user, self._now, self._rng = engine, user, now, rng
        self._queries: dict[str, Any] = {}

    @cached_property
    def _history_rows(self) -> Array:
        return self._engine.state.rows(self._user.history[0]["item"])

    def nominators(self) -> dict[str, Search]:
        return {"bandit": self._sample, **{name: partial(self._search, name) for name in self._engine.pools}}

    def ranker(self) -> Ranker | None:
        return self._rank if "ranker" in self._engine.models else None

    def _search(self, name: str, k: int) -> tuple[Array, Array]:
        pool = self._engine.pools[name]
        if name not in self._queries:
            self._queries[name] = pool.model.query(self._user, self._history_rows, self._now)
        return pool.search(self._queries[name], k)

    def _sample(self, k: int) -> tuple[Array, Array]:
        servable = self._engine.funnel.servable
        rows = self._rng.choice(servable, min(k, len(servable)), replace=False)
        return rows, np.zeros(len(rows))

    def _rank(self, rows: Array) -> Array:
        engine = self._engine
        items, weight = engine.funnel.items.take(rows), engine.policy.dwell_weight
        return engine.models["ranker"].score(self._user, self._history_rows, self._now, rows, items, weight)
