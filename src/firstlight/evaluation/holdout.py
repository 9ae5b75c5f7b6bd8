"""The users that no model trains on, and their recent requests."""

import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from firstlight.features.dataset import Dataset
from firstlight.features.tokens import PROFILE
from firstlight.features.user_state import UserState
from firstlight.runtime.assignment import buckets
from firstlight.runtime.items import ItemState
from firstlight.schema import DAY, Array, seconds
from firstlight.settings import Settings

SALT = "holdout"


def held_out(dataset: Dataset, settings: Settings) -> Array:
    """A mask of the held-out users' exposures. Holding out users, not the newest minutes, keeps a model current."""
    return buckets(SALT, dataset.exposures["user_id"]) < settings.gate.holdout_share


def from_slot(dataset: Dataset) -> Array:
    mask: Array = pc.equal(dataset.exposures["source"], "fresh").fill_null(False).to_numpy()
    return mask


@dataclass(frozen=True)
class Holdout:
    """Held-out requests, and the stretch of recent traffic that they are replayed as.

    At their own times they would be a thin trickle over a long window: few impressions for each item, on a corpus that
    has since expired. So each takes the place of one of everyone's latest requests.
    """

    dataset: Dataset
    settings: Settings
    rows: Array
    """The held-out exposures in the window, in time order."""
    hidden: tuple[str, ...] = ()

    @classmethod
    def of(cls, dataset: Dataset, settings: Settings, hidden: tuple[str, ...] = (), share: float = 1) -> "Holdout":
        """The window widens on thin traffic, and takes fewer of the held-out users on heavy traffic.

        `share` is what every contestant held out, in case one was trained under a smaller setting.
        """
        gate, times = settings.gate, dataset.timelines.entries["time"]
        bucket = buckets(SALT, dataset.exposures["user_id"])
        held = bucket < min(share, gate.holdout_share)
        opens = dataset.timelines.cut == np.arange(len(times))
        newest = np.sort(times[held & opens])[-gate.requests :]
        held &= times >= min([dataset.at - gate.window_hours * 3600, *newest[:1]])
        if (held & opens).sum() > gate.requests:
            held &= bucket <= np.sort(bucket[held & opens])[gate.requests - 1]
        rows = held.nonzero()[0]
        return cls(dataset, settings, rows[times[rows].argsort(kind="stable")], hidden)

    @cached_property
    def requests(self) -> Array:
        """One row for each moment at which a user was shown something."""
        requests: Array = self.rows[self.dataset.timelines.cut[self.rows] == self.rows]
        return requests

    @cached_property
    def times(self) -> Array:
        return self.dataset.timelines.entries["time"]

    @cached_property
    def _traffic(self) -> tuple[Array, bool]:
        """The times of the requests that the replay stands for, and whether they are the slot's own."""
        opening, count = self.dataset.at - self.settings.gate.window_hours * 3600, len(self.requests)
        slot = self.times[from_slot(self.dataset)]
        launched = len(slot) >= count and bool((slot >= opening).any())
        times = np.sort(slot if launched else self.times[self.dataset.timelines.cut == np.arange(len(self.times))])
        return times[min(times.searchsorted(opening), len(times) - count) :], launched

    @cached_property
    def schedule(self) -> Array:
        """The time at which each of `requests` is replayed."""
        times, _ = self._traffic
        schedule: Array = times[np.linspace(0, len(times) - 1, len(self.requests)).astype(int)]
        return schedule

    @cached_property
    def weight(self) -> int:
        """How many of the slot's real requests each replayed one stands for."""
        times, launched = self._traffic
        return round(len(times) / len(self.requests)) if launched else 1

    @cached_property
    def main_feed(self) -> Array:
        """Everyone's exposures during the replay from outside the slot, in time order. No contestant changes these."""
        rows = (~from_slot(self.dataset) & (self.times >= self.schedule[0])).nonzero()[0]
        ordered: Array = rows[self.times[rows].argsort(kind="stable")]
        return ordered

    @cached_property
    def _state(self) -> ItemState:
        state = ItemState(self.settings.events.feedback_delay_s)
        state.update(self.dataset.catalogue)
        state.mark("hidden", dict.fromkeys(self.hidden, True))
        state.count(self.dataset.exposures.filter(self.times < self.schedule[0]).sort_by("timestamp"))
        state.table["pending"] = 0
        return state

    def state(self) -> ItemState:
        """A fresh copy of the item state at the start of the replay. Every copy has the same rows."""
        return copy.deepcopy(self._state)

    def items(self, also: Array) -> pa.Table:
        """The part of the catalogue that a model must embed: what is fresh, the users' histories, and `also`."""
        catalogue, timelines = self.dataset.catalogue, self.dataset.timelines
        watched = timelines.entries["item"][np.isin(timelines.user, timelines.user[self.rows])]
        fresh = seconds(catalogue["published_at"]) >= self.schedule[0] - self.settings.funnel.max_age_days * DAY
        return catalogue.filter(fresh | np.isin(catalogue["key"].to_numpy(), np.append(watched, also)))

    def user(self, row: int, now: float | None = None) -> UserState:
        """An exposure's user as they were just before it. With `now`, their history is moved along to that time."""
        entries = self.dataset.timelines.before(row)
        if now is not None:
            entries = entries.copy()
            entries["time"] += now - self.times[row]
        return UserState(self._profiles.get(int(self.dataset.user_row[row]), {}), entries)

    @cached_property
    def _profiles(self) -> dict[int, dict[str, object]]:
        rows = np.setdiff1d(self.dataset.user_row[self.rows], [-1])
        return dict(zip(rows.tolist(), self.dataset.users.take(pa.array(rows)).to_pylist(), strict=True))

    @cached_property
    def users(self) -> Array:
        """The held-out users' numbers, sorted. A metric by user is an array that runs parallel to this."""
        return np.unique(self.dataset.timelines.user[self.rows])

    def by_user(self, rows: Array, values: Array) -> Array:
        return np.bincount(self.users.searchsorted(self.dataset.timelines.user[rows]), values, len(self.users))

    @cached_property
    def slices(self) -> dict[str, Array]:
        """A mask over `users` for each slice that is large enough, by what was true at each user's last request."""
        last = np.zeros(len(self.users), int)
        last[self.users.searchsorted(self.dataset.timelines.user[self.requests])] = self.requests
        users = [self.user(row) for row in last]
        levels = [user.activity(self.times[row], self.settings.funnel) for user, row in zip(users, last, strict=True)]
        labels = {name: np.array([user.profile.get(name) or "unknown" for user in users]) for name in PROFILE}
        slices = {}
        for name, values in {"activity": np.array(levels), **labels}.items():
            for value, count in zip(*np.unique(values, return_counts=True), strict=True):
                if self.settings.gate.min_slice_users <= count < len(users):
                    slices[f"{name} {value}"] = values == value
        return slices
