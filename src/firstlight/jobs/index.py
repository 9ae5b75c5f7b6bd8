"""Build a nominator's or a generator's index, and refresh the champions'."""

import logging
import shutil
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from firstlight.evaluation.holdout import SALT
from firstlight.index import Index, build_index
from firstlight.jobs.promote import promotion_lock
from firstlight.jobs.snapshot import Snapshot
from firstlight.runtime import releases
from firstlight.runtime.assignment import buckets
from firstlight.runtime.engine import Engine
from firstlight.runtime.model import INDEXED, Model
from firstlight.runtime.page import listed
from firstlight.runtime.spaces import Factors
from firstlight.runtime.towers import Towers, load_towers
from firstlight.settings.page import GENERATORS

log = logging.getLogger(__name__)

_TUNING_USERS = 400


def write_index(snapshot: Snapshot, name: str, folder: Path) -> Index:
    """Index the items that the nominator in `folder` may serve, and save the index there."""
    log.debug("Indexing %s", name)
    state, model = snapshot.state, Model(load_towers(folder), "")
    model.add(state, snapshot.catalogue)
    models = {name: model}
    if name == "two_tower" and (realtime := releases.champions(snapshot.records).get("realtime")):
        models["realtime"] = Model(Towers(releases.folder_of(snapshot.records, realtime)), realtime["version"])
        models["realtime"].add(state, snapshot.catalogue)
    engine = Engine(state, models, snapshot.policy)
    engine.refresh(snapshot.at)
    rows = listed(state, snapshot.policy, snapshot.at) if name in GENERATORS else engine.covered(name)

    users = snapshot.sample_users(_TUNING_USERS)
    queries = np.array([model.query(user, state.rows(user.history[0]["item"]), snapshot.at) for user in users])
    index = build_index(model.vectors[rows], queries.reshape(-1, model.towers.dim), snapshot.policy.nominated)
    index.save(folder / "index")
    np.save(folder / "indexed.npy", state.table[list(INDEXED.names or ())][rows].astype(INDEXED))
    return index


def refresh_indexes(snapshot: Snapshot) -> dict[str, dict[str, Any]]:
    """Give each champion an index of the items that are eligible now. The towers do not change."""
    records, results = snapshot.records, {}
    for name, release in releases.champions(records).items():
        if name == "ranker":
            continue
        with TemporaryDirectory() as scratch:
            folder = Path(scratch) / name
            shutil.copytree(releases.folder_of(records, release), folder, ignore=shutil.ignore_patterns("index"))
            if isinstance(towers := load_towers(folder), Factors):
                _fold_in(snapshot, towers)
            index = write_index(snapshot, name, folder)
            with promotion_lock(snapshot.home):
                # A promotion during the build wins, and so does an index of later data.
                current = releases.champions(records)[name]
                if current["version"] != release["version"] or current["index_at"] > snapshot.at:
                    log.info("%s already has a newer index.", name)
                    continue
                releases.publish(records, name, folder, {**current, "index_at": snapshot.at, "indexed": time.time()})
        results[name] = {"version": release["version"], "items": len(index), "recall": index.recall}
    return results


def _fold_in(snapshot: Snapshot, factors: Factors) -> None:
    """Solve for the items that have had their first positives since training, from users whom the gate does not use."""
    liked = snapshot.exposures.filter(snapshot.exposures["positive"])
    fans = liked["user_id"].filter(~factors.knows(liked["item"].to_numpy()))
    fans = fans.filter(buckets(SALT, fans) >= snapshot.settings.gate.holdout_share)
    factors.fold_in_items((user.profile, user.history[0]) for user in snapshot.users(fans.to_pylist()).values())
