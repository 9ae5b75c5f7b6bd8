"""The main recommender, bound to an engine's item state and models: generate, score, re-rank."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from firstlight.features.user_state import UserState
from firstlight.funnel.inputs import Policy, Request
from firstlight.funnel.page import best_eligible, diversify, freshness, likeness, main_rules, pool
from firstlight.funnel.rules import passing
from firstlight.funnel.slot import Pick, Search
from firstlight.index.building import EXACT_BELOW
from firstlight.runtime.arms import Arms
from firstlight.runtime.engine import Engine
from firstlight.runtime.items import ItemState
from firstlight.runtime.model import Model
from firstlight.runtime.pool import Pool
from firstlight.runtime.towers import Towers
from firstlight.schema import Array
from firstlight.settings.page import PageSettings

# Given rows, which of them may be shown.
Mask = Callable[[Array], Array]
# Sorting by popularity is repeated after a second, and in a larger catalogue as much less often as it takes longer.
_ITEMS_PER_SECOND = 20_000


def listed(state: ItemState, policy: Policy, now: float) -> Array:
    """The rows that the main list may show to someone."""
    known = np.isfinite(state.table["published"])
    rules = (rule for rule in main_rules(state.table, policy, Request(now)) if rule[0] != "not_published")
    return np.flatnonzero(known & passing(rules))


def page_corpus(arms: Arms, user_id: str) -> Mask | None:
    """While a co-diverted experiment covers the page, a main list keeps to its user's part of the corpus."""
    return partial(arms.holds, arms.of(user_id).part) if arms.cover_page else None


def corpus_beside(arms: Arms, row: int) -> Mask | None:
    """Related items likewise keep to their item's part, which is that of whoever was shown it."""
    return partial(arms.holds, arms.parts_of(row)) if arms.cover_page else None


@dataclass(slots=True)
class MainList:
    picks: list[Pick] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)
    errors: list[Exception] = field(default_factory=list)

    def failed(self, name: str, error: Exception) -> None:
        self.fallbacks.append(f"{name}_failed")
        self.errors.append(error)


class _Sources(NamedTuple):
    made_from: tuple[object, ...]
    popular: Array
    pools: dict[str, Pool]


class MainRecommender:
    """It does nothing until it is asked, so a home that only uses the slot pays nothing for it."""

    def __init__(self, engine: Engine, settings: PageSettings) -> None:
        self._engine, self._state, self._settings = engine, engine.state, settings
        self._sources = _Sources((), np.empty(0, int), {})
        self._order, self._ordered_at = np.empty(0, int), -np.inf

    def recommend(self, user: UserState, request: Request, size: int, allowed: Mask | None = None) -> MainList:
        main = MainList()
        names, rows, source = self._generate(main, user, request, max(self._settings.candidates, size), allowed)
        items = self._state.table.take(rows)
        scores = self._score(main, user, request.now, rows) * freshness(items, self._settings, request.now)
        order = diversify(scores, self._state.topics[rows], items["provider"], self._settings.diversity, size)
        main.picks = [Pick(int(rows[place]), names[source[place]], float(scores[place])) for place in order]
        return main

    def values(self, user: UserState, now: float, rows: Array) -> Array:
        """The ranker's objective for one showing of each item, which compares the slot with any main list."""
        weight = {"clicks": 0.0, "watch_time": 1.0}.get(self._settings.objective, self._engine.policy.dwell_weight)
        ranker, items = self._engine.models["ranker"], self._state.table.take(rows)
        return ranker.score(user, self._state.rows(user.history[0]["item"]), now, rows, items, weight)

    def related(self, row: int, request: Request, k: int, allowed: Mask | None = None) -> list[Pick]:
        """The items nearest to one, by the first model that reads content, or with none by topics and provider."""
        sources = self._current(request.now)
        name = next((name for name in ("content", "two_tower") if name in sources.pools), "metadata")
        search: Search
        if name == "metadata":
            alike = likeness(self._state.topics[: len(self._state.ids)], self._state.table["provider"], row)
            order = sources.popular[(-alike[sources.popular]).argsort(kind="stable")]
            search = partial(_first, order, alike[order])
        else:
            query = np.append(sources.pools[name].model.vectors[row, :-1], 0)
            search = partial(sources.pools[name].search, query)
        rows, scores = best_eligible(search, lambda rows: self._eligible(request, allowed, rows) & (rows != row), k)
        return [Pick(found, name, score) for found, score in zip(rows.tolist(), scores.tolist(), strict=True)]

    def _generate(
        self, main: MainList, user: UserState, request: Request, wanted: int, allowed: Mask | None
    ) -> tuple[list[str], Array, Array]:
        """A source that fails is counted and skipped. What is popular is always one."""
        sources, eligible = self._current(request.now), partial(self._eligible, request, allowed)
        history_rows, lists = self._state.rows(user.history[0]["item"]), {}
        main.fallbacks += [f"{name}_missing" for name in self._settings.generators if name not in sources.pools]
        for name in ("realtime", *self._settings.generators, "two_tower"):
            if found := sources.pools.get(name):
                try:
                    search = partial(found.search, found.model.query(user, history_rows, request.now))
                    lists[name] = best_eligible(search, eligible, wanted)[0]
                except Exception as error:
                    main.failed(name, error)
        lists["popular"] = best_eligible(partial(_first, sources.popular, sources.popular), eligible, wanted)[0]
        return list(lists), *pool(list(lists.values()))

    def _score(self, main: MainList, user: UserState, now: float, rows: Array) -> Array:
        """The ranker's scores. Without them, the pool's own order stands."""
        if "ranker" not in self._engine.models:
            main.fallbacks.append("ranker_missing")
        elif len(rows):
            try:
                demand = self._demand(self._engine.models["ranker"], user, now, rows)
                scores: Array = self.values(user, now, rows) * demand**self._settings.demand_weight
                return np.asarray_chkfinite(scores)
            except Exception as error:
                main.failed("ranker", error)
        return 1 / np.arange(1.0, len(rows) + 1)

    def _demand(self, ranker: Model, user: UserState, now: float, rows: Array) -> Array:
        """The ranker's softmax over the pool, with popularity and age as they are now rather than at its training."""
        popularity, published = self._state.trend.popularity(rows), self._state.table["published"][rows]
        bias = cast(Towers, ranker.towers).bias(popularity, published, now)
        taste = ranker.vectors[rows, :-1] @ ranker.query(user, self._state.rows(user.history[0]["item"]), now)[:-1]
        logits = taste.astype(float) + (np.log(popularity.mean(axis=1)) if bias is None else bias)
        chances: Array = np.exp(logits - np.logaddexp.reduce(logits))
        return chances

    def _eligible(self, request: Request, allowed: Mask | None, rows: Array) -> Array:
        mask = passing(main_rules(self._state.table.take(rows), self._engine.policy, request))
        return mask & allowed(rows) if allowed else mask

    def _current(self, now: float) -> _Sources:
        """Requests check every rule themselves, so only a new item or model cannot wait for the next listing."""
        state, names = self._state, (*self._settings.generators, "realtime", "two_tower")
        models = {name: model for name, model in self._engine.models.items() if name in names}
        if abs(now - self._ordered_at) > max(1, len(state.ids) / _ITEMS_PER_SECOND):
            shares = state.trend.popularity(np.arange(len(state.ids))).sum(axis=1)
            self._order, self._ordered_at = np.lexsort((-state.table["published"], -shares)), now
        made_from = (state.revision, self._ordered_at, *models.values())
        if made_from != self._sources.made_from:
            rows = listed(state, self._engine.policy, now)
            order = np.append(self._order, np.arange(len(self._order), len(state.ids)))
            popular = order[np.isin(order, rows, kind="table")]
            # The slot's indexes hold only fresh items, so beyond those its models search just the most popular.
            near, pools = np.union1d(popular[:EXACT_BELOW], self._engine.funnel.servable), {}
            for name, model in models.items():
                own = rows if name in self._settings.generators else near
                pools[name] = Pool(model, state)
                pools[name].update(own, state.table.take(own), np.ones(len(own), bool))
            self._sources = _Sources(made_from, popular, pools)
        return self._sources


def _first(rows: Array, scores: Array, k: int) -> tuple[Array, Array]:
    return rows[:k], scores[:k]
