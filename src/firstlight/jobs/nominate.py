"""One model's top k for many users, in batch."""

import logging
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa

from firstlight.errors import FirstlightError, InputError
from firstlight.features.user_state import UserState
from firstlight.funnel.page import main_rules
from firstlight.funnel.rules import among, passing
from firstlight.index import ExactIndex
from firstlight.jobs.snapshot import Snapshot
from firstlight.runtime import releases, thresholds
from firstlight.runtime.engine import Engine
from firstlight.runtime.model import Model
from firstlight.runtime.page import MainRecommender
from firstlight.schema import Array, key_of
from firstlight.settings.page import GENERATORS

log = logging.getLogger(__name__)

# Given a user, the rows of their best items and the scores.
Top = Callable[[UserState], tuple[Array, Array]]


def nominate(
    snapshot: Snapshot, name: str, users: list[str], k: int, candidates: list[str] | None, version: str | None
) -> pa.Table:
    thresholds.enforce(snapshot.records)
    if name == "page":
        return main_lists(snapshot, _page_models(snapshot, version), users, k, candidates)
    return top_k(snapshot, _load(snapshot, name, version), users, k, candidates)


def top_k(snapshot: Snapshot, model: Model, users: list[str], k: int, candidates: list[str] | None) -> pa.Table:
    """`user_id`, `item_id`, `rank` and `score`, without what each user has seen."""
    state = snapshot.state
    model.add(state, snapshot.catalogue)
    rows = _eligible(snapshot, model.towers.kind) if candidates is None else _listed(snapshot, candidates)
    keys, index = state.table["key"][rows], ExactIndex(model.vectors[rows])

    def top(user: UserState) -> tuple[Array, Array]:
        history_rows, seen = state.rows(user.history[0]["item"]), np.sort(user.entries["item"])
        if model.towers.kind == "ranker":
            scores = model.score(user, history_rows, snapshot.at, rows, state.table[rows], snapshot.policy.dwell_weight)
            places = (-scores).argsort()
            scores = scores[places]
        else:
            places, scores = index.search(model.query(user, history_rows, snapshot.at), k + len(seen))
        unseen = ~among(keys[places], seen)
        return rows[places[unseen][:k]], scores[unseen][:k]

    return _table(snapshot, top, users)


def main_lists(
    snapshot: Snapshot, models: dict[str, Model], users: list[str], k: int, candidates: list[str] | None
) -> pa.Table:
    """The same for the pooled, ranked and re-ranked list that a server would make from these models."""
    state = snapshot.state
    for model in models.values():
        model.add(state, snapshot.catalogue)
    rows = _eligible(snapshot, "page") if candidates is None else _listed(snapshot, candidates)
    engine, allowed = Engine(state, models, snapshot.policy), np.isin(np.arange(len(state.ids)), rows)
    engine.refresh(snapshot.at)
    recommender = MainRecommender(engine, snapshot.settings.page)

    def top(user: UserState) -> tuple[Array, Array]:
        request = engine.request(user, snapshot.at)
        request.regions = None  # `rows` has settled that
        main = recommender.recommend(user, request, k, allowed.take)
        if main.errors:
            raise FirstlightError(f"The main list failed: {main.errors[0]}") from main.errors[0]
        return np.array([pick.row for pick in main.picks], int), np.array([pick.score for pick in main.picks])

    return _table(snapshot, top, users)


def _table(snapshot: Snapshot, top: Top, users: list[str]) -> pa.Table:
    log.debug("Nominating for %s users", f"{len(users):,}")
    state, states = snapshot.state, snapshot.users(users)
    found, scores = zip(*map(top, states.values()), strict=True)
    lengths = [len(items) for items in found]
    return pa.table(
        {
            "user_id": pa.array(states, pa.string()).take(np.repeat(np.arange(len(states)), lengths)),
            "item_id": pa.array(state.ids, pa.string()).take(np.concatenate(found)),
            "rank": np.concatenate([np.arange(1, length + 1) for length in lengths]),
            "score": np.concatenate(scores),
        }
    )


def _page_models(snapshot: Snapshot, version: str | None) -> dict[str, Model]:
    """The champions, or with `latest` the newest versions."""
    names = ["ranker", "realtime", "two_tower", *snapshot.settings.page.generators]
    if version == "latest":
        from firstlight.registry.versions import Registry

        registry = Registry(snapshot.home)
        names = [name for name in names if name == "content" or next(registry.versions(name), None)]
    elif version:
        raise InputError(f"A page has several models, so version {version} names none. Leave it out, or say `latest`.")
    champions = releases.champions(snapshot.records)
    return {name: _load(snapshot, name, version) for name in names if version or name in champions}


def _load(snapshot: Snapshot, name: str, version: str | None) -> Model:
    """The version asked for; or the champion; or, before there is one, the latest. `content` needs no version."""
    if version is None and (release := releases.champions(snapshot.records).get(name)):
        return releases.load(snapshot.records, release)
    if name == "content" and version in (None, "latest"):
        from firstlight.models.factorisation import write_content

        with TemporaryDirectory() as scratch:
            write_content(snapshot.dataset(name), snapshot.settings, Path(scratch))
            return Model.load(Path(scratch), "untrained")
    from firstlight.registry.versions import Registry

    registry = Registry(snapshot.home)
    version = str(registry.get(name, version or "latest").version)
    log.info("Using %s version %s.", name, version)
    with registry.download(name, version) as folder:
        return Model.load(folder, version)


def _eligible(snapshot: Snapshot, name: str) -> Array:
    engine = Engine(snapshot.state, {}, snapshot.policy)
    request = engine.request(UserState(), snapshot.at)
    if name in (*GENERATORS, "page"):
        return passing(main_rules(snapshot.state.table, snapshot.policy, request)).nonzero()[0]
    engine.refresh(snapshot.at)
    rows = engine.funnel.eligible(engine.funnel.servable, request)
    if not len(rows):
        raise InputError("No item is fresh and tail now. Raise funnel.max_age_days, or list items with --candidates.")
    return rows


def _listed(snapshot: Snapshot, candidates: list[str]) -> Array:
    state = snapshot.state
    rows = state.rows(np.array([key_of(item_id) for item_id in candidates], np.uint64))
    unknown = (np.append(state.table["published"], np.inf)[rows] == np.inf).nonzero()[0]
    if len(unknown):
        example = candidates[unknown[0]]
        raise InputError(f"{len(unknown):,} of the candidates are not imported items, such as {example!r}.")
    rows = np.unique(rows)
    # A hidden item was taken down, which no list overrides.
    visible: Array = rows[~state.table["hidden"][rows]]
    return visible
