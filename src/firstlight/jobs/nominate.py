"""One model's top k for many users, in batch."""

import logging

import numpy as np
import pyarrow as pa

from firstlight.errors import InputError
from firstlight.features.user_state import UserState
from firstlight.funnel.rules import among
from firstlight.index import ExactIndex
from firstlight.jobs.snapshot import Snapshot
from firstlight.runtime import releases
from firstlight.runtime.engine import Engine
from firstlight.runtime.model import Model
from firstlight.schema import Array, key_of

log = logging.getLogger(__name__)


def nominate(
    snapshot: Snapshot, name: str, users: list[str], k: int, candidates: list[str] | None, version: str | None
) -> pa.Table:
    return top_k(snapshot, _load(snapshot, name, version), users, k, candidates)


def top_k(snapshot: Snapshot, model: Model, users: list[str], k: int, candidates: list[str] | None) -> pa.Table:
    """`user_id`, `item_id`, `rank` and `score`, without what each user has seen."""
    state = snapshot.state
    model.add(state, snapshot.catalogue)
    rows = _eligible(snapshot) if candidates is None else _listed(snapshot, candidates)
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

    log.debug("Nominating for %s users", f"{len(users):,}")
    states = snapshot.users(users)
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


def _load(snapshot: Snapshot, name: str, version: str | None) -> Model:
    """The version asked for; or the champion; or, before there is one, the latest."""
    if version is None and (release := releases.champions(snapshot.records).get(name)):
        return releases.load(snapshot.records, release)
    from firstlight.registry.versions import Registry

    registry = Registry(snapshot.home)
    version = str(registry.get(name, version or "latest").version)
    log.info("Using %s version %s.", name, version)
    with registry.download(name, version) as folder:
        return Model.load(folder, version)


def _eligible(snapshot: Snapshot) -> Array:
    engine = Engine(snapshot.state, {}, snapshot.policy)
    engine.refresh(snapshot.at)
    rows = engine.funnel.eligible(engine.funnel.servable, engine.request(UserState(), snapshot.at))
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
