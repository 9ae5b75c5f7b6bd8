"""The log as one run sees it: fixed at one arrival and one time, and read once for all of the run's steps."""

import json
import logging
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import feather

from firstlight.data.records import Records
from firstlight.features.dataset import Dataset, build_dataset
from firstlight.features.history import Timelines, by_user
from firstlight.features.user_state import UserState
from firstlight.funnel.inputs import Policy
from firstlight.home import Home
from firstlight.runtime import thresholds
from firstlight.runtime.items import ItemState

log = logging.getLogger(__name__)

_TABLES = ("exposures", "items", "users")


class Snapshot:
    def __init__(self, home: Home, at: float | None = None) -> None:
        self.home, self.settings, self.records = home, home.settings, Records(home)
        self.arrival = self.records.log.head()
        self.at = self.records.at(at)
        self._datasets: dict[str, Dataset] = {}

    def save(self, folder: Path) -> None:
        """For a later step, in another process: the place in the log, and the features joined so far."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "snapshot.json").write_text(json.dumps({"arrival": self.arrival, "at": self.at}))
        for model, dataset in self._datasets.items():
            _save_dataset(dataset, folder / model)

    @classmethod
    def load(cls, home: Home, folder: Path) -> Self:
        place = json.loads((folder / "snapshot.json").read_text())
        snapshot = cls(home, place["at"])
        snapshot.arrival = place["arrival"]
        snapshot._datasets = {each.name: _load_dataset(each, snapshot.at) for each in folder.iterdir() if each.is_dir()}
        return snapshot

    @cached_property
    def exposures(self) -> pa.Table:
        return self.records.exposures(self.at, until=self.arrival)

    @cached_property
    def catalogue(self) -> pa.Table:
        return self.records.current("items", until=self.arrival)

    @cached_property
    def state(self) -> ItemState:
        state = ItemState(self.settings.events.feedback_delay_s)
        state.update(self.catalogue)
        state.count(self.exposures)
        for field in ("hidden", "graduated"):
            state.mark(field, self.records.log.controls(field))
        return state

    @property
    def policy(self) -> Policy:
        return thresholds.current_policy(self.records)

    def resolve_thresholds(self) -> None:
        table = self.state.table
        thresholds.resolve_auto(self.records, table["positives"][table["published"] <= self.at])
        thresholds.enforce(self.records)
        self.state.mark("graduated", self.records.log.controls("graduated"))

    def dataset(self, model: str) -> Dataset:
        """The exposures, joined by Feast to the features of the model's service."""
        if model not in self._datasets:
            log.debug("Joining features for %s", model)
            from firstlight.features.store import point_in_time

            join = point_in_time(self.records, self.arrival, model)
            self._datasets[model] = build_dataset(self.exposures, self.catalogue, join, self.at)
        return self._datasets[model]

    def users(self, user_ids: Iterable[str]) -> dict[str, UserState]:
        wanted = pa.array(list(dict.fromkeys(user_ids)), pa.string())
        entries = dict(by_user(self.exposures.filter(pc.is_in(self.exposures["user_id"], wanted))))
        users = self.records.current("users", until=self.arrival)
        profiles = {user["user_id"]: user for user in users.filter(pc.is_in(users["user_id"], wanted)).to_pylist()}
        nothing = UserState().entries
        return {user: UserState(profiles.get(user, {}), entries.get(user, nothing)) for user in wanted.to_pylist()}

    def sample_users(self, count: int) -> list[UserState]:
        """Users drawn as requests would bring them: the active ones more often."""
        size = min(count, len(self.exposures))
        rows = np.random.default_rng(self.settings.seed).choice(len(self.exposures), size, replace=False)
        return list(self.users(self.exposures["user_id"].take(rows).to_pylist()).values())


def _save_dataset(dataset: Dataset, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for name in _TABLES:
        feather.write_feather(getattr(dataset, name), folder / f"{name}.arrow")
    rows = {name: getattr(dataset, name) for name in ("catalogue_size", "item_row", "user_row", "labelled")}
    np.savez(folder / "rows.npz", entries=dataset.timelines.entries, user=dataset.timelines.user, **rows)


def _load_dataset(folder: Path, at: float) -> Dataset:
    with np.load(folder / "rows.npz") as file:
        rows = dict(file)
    timelines, size = Timelines(rows.pop("entries"), rows.pop("user")), int(rows.pop("catalogue_size"))
    tables = {name: feather.read_table(folder / f"{name}.arrow") for name in _TABLES}
    return Dataset(at, timelines=timelines, catalogue_size=size, **tables, **rows)
