"""The users that no model trains on, and their recent requests."""

import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from firstlight.features.dataset import Dataset
from firstlight.features.user_state import UserState
from firstlight.runtime.assignment import buckets
from firstlight.runtime.items import ItemState
from firstlight.schema import Array
from firstlight.settings import Settings

SALT = "holdout"


def held_out(dataset: Dataset, settings: Settings) -> Array:
    """A mask of the held-out users' exposures. Holding out users, not the newest minutes, keeps a model current."""
    return buckets(SALT, dataset.exposures["user_id"]) < settings.gate.holdout_share


@dataclass(frozen=True)
class Holdout:
    dataset: Dataset
    settings: Settings
    start: float
    rows: Array
    """The held-out exposures in the window, in time order."""
    hidden: tuple[str, ...] = ()

    @classmethod
    def of(cls, dataset: Dataset, settings: Settings, hidden: tuple[str, ...] = ()) -> "Holdout":
        """The window widens on thin traffic, and takes fewer of the held-out users on heavy traffic."""
        gate, times = settings.gate, dataset.timelines.entries["time"]
        bucket = buckets(SALT, dataset.exposures["user_id"])
        held = bucket < gate.holdout_share
        opens = dataset.timelines.cut == np.arange(len(times))
        newest = np.sort(times[held & opens])[-gate.requests :]
        start = float(min(dataset.at - gate.window_hours * 3600, *newest[:1], dataset.at))
        held &= times >= start
        if (held & opens).sum() > gate.requests:
            held &= bucket <= np.sort(bucket[held & opens])[gate.requests - 1]
        rows = held.nonzero()[0]
        return cls(dataset, settings, start, rows[times[rows].argsort(kind="stable")], hidden)

    @cached_property
    def requests(self) -> Array:
        """One row for each moment at which a user was shown something."""
        requests: Array = self.rows[self.dataset.timelines.cut[self.rows] == self.rows]
        return requests

    @cached_property
    def times(self) -> Array:
        return self.dataset.timelines.entries["time"]

    @cached_property
    def from_slot(self) -> Array:
        from_slot: Array = pc.equal(self.dataset.exposures["source"], "fresh").fill_null(False).to_numpy()
        return from_slot

    @cached_property
    def weight(self) -> float:
        """How many of the slot's real requests each replayed one stands for."""
        return max(1.0, float((self.from_slot & (self.times >= self.start)).sum()) / max(len(self.requests), 1))

    @cached_property
    def main_feed(self) -> Array:
        """Everyone's exposures in the window from outside the slot, in time order. No contestant changes these."""
        rows = (~self.from_slot & (self.times >= self.start)).nonzero()[0]
        return rows[self.times[rows].argsort(kind="stable")]

    def state(self) -> ItemState:
        """A fresh copy of the item state at the start of the window. Every copy has the same rows."""
        return copy.deepcopy(self._state)

    @cached_property
    def _state(self) -> ItemState:
        state = ItemState(self.settings.events.feedback_delay_s)
        state.update(self.dataset.catalogue)
        state.mark("hidden", dict.fromkeys(self.hidden, True))
        state.count(self.dataset.exposures.filter(self.times < self.start).sort_by("timestamp"))
        state.table["pending"] = 0
        return state

    def user(self, row: int) -> UserState:
        """An exposure's user as they were just before it."""
        return UserState(self._profiles.get(int(self.dataset.user_row[row]), {}), self.dataset.timelines.before(row))

    @cached_property
    def _profiles(self) -> dict[int, dict[str, object]]:
        rows = np.setdiff1d(self.dataset.user_row[self.rows], [-1])
        return dict(zip(rows.tolist(), self.dataset.users.take(pa.array(rows)).to_pylist(), strict=True))
