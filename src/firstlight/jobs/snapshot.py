"""The log as one run sees it: fixed at one arrival and one time, and read once for all of the run's steps."""

import logging
from collections.abc import Iterable
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from firstlight.data.records import Records
from firstlight.features.dataset import Dataset, build_dataset
from firstlight.features.history import by_user
from firstlight.features.user_state import UserState
from firstlight.funnel.inputs import Policy
from firstlight.home import Home
from firstlight.runtime import thresholds
from firstlight.runtime.items import ItemState

log = logging.getLogger(__name__)


class Snapshot:
    def __init__(self, home: Home, at: float | None = None) -> None:
        self.home, self.settings, self.records = home, home.settings, Records(home)
        self.arrival = self.records.log.head()
        self.at = self.records.at(at)
        self._datasets: dict[str, Dataset] = {}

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
