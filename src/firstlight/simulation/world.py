"""A simulated platform that steps through time, and lets a caller fill one slot of each page."""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from firstlight.errors import InputError
from firstlight.schema import DAY, KINDS, SOURCES, Array, conform
from firstlight.simulation.behaviour import Expected, Responses, expect, respond
from firstlight.simulation.config import Luck, WorldConfig
from firstlight.simulation.main_feed import GOOD_CLICK_S, MainFeed, retrieve
from firstlight.simulation.population import draw_providers, draw_users, names
from firstlight.simulation.uploads import draw_drafts, drive, times_of

__all__ = ["Step", "World", "WorldConfig"]

Ids: TypeAlias = Sequence[str | None] | pa.Array | pa.ChunkedArray
# Given a table of users or of items, returns the number of each row's arm.
ArmOf = Callable[[pa.Table], Array]
EMPTY = -1


class Step(NamedTuple):
    items: pa.Table
    """Published during the step. They can be shown from the next one."""
    events: pa.Table


class World:
    """No array is changed in place, which is what makes `copy` cheap."""

    def __init__(self, config: WorldConfig) -> None:
        self.config = config
        self._tick = 0
        self._users, self._providers = draw_users(config), draw_providers(config)
        self._drafts, self._records = draw_drafts(config, self._providers, -1, 0)
        self._published = np.ones(len(self._drafts), bool)
        self._main = MainFeed.established(config, self._users, self._providers, self._drafts)
        self._seen = np.array([np.iinfo(np.int64).max])  # sorted pairs; the sentinel keeps every search in range
        self.divert(one_arm, one_arm)

    @property
    def now(self) -> float:
        """The start of the coming step, in epoch seconds."""
        return self.config.start.timestamp() + self._tick * self.config.step_s

    @property
    def users(self) -> pa.Table:
        return self._users.table

    @property
    def items(self) -> pa.Table:
        """Everything published so far."""
        return self._records.filter(self._published)

    def copy(self) -> Self:
        """A branch that goes on independently, with the same luck."""
        return copy.copy(self)

    def divert(self, user_arm: ArmOf, item_arm: ArmOf) -> None:
        """From now on, a user's main list holds only items of the user's arm."""
        self._arm_of_items = item_arm
        self._user_arm, self._item_arm = user_arm(self.users), item_arm(self._records)

    def requests(self) -> pa.Table:
        """The coming step's pages in time order, the same under every policy: `timestamp`, `user_id`, `request_id`."""
        return self._requests(*self._visits())

    def step(self, slot: Ids | None = None, main: Sequence[Sequence[str]] | None = None) -> Step:
        """Show the pages of `requests()`. `slot` gives an item ID for each, or None to leave it to the main list.

        `main` gives each a list of item IDs, in place of the world's own recommender.
        """
        user, times = self._visits()
        chosen = np.full(len(user), EMPTY) if slot is None else self._item_rows(slot)
        if len(chosen) != len(user):
            raise InputError(f"The step has {len(user)} requests and {len(chosen)} slots. Give an ID or None for each.")
        if self._tick % self.config.steps_per_day == 0:
            self._draft_day()
        pages = self._pages(user, chosen, main)
        page, position = np.nonzero(pages != EMPTY)
        shown = pages[page, position]
        luck = self.config.rng(Luck.RESPONSES, self._tick).random((*pages.shape, 3))[page, position]
        luck[self._has_seen(user[page], shown), 0] = 1  # nobody clicks an item that they were shown before
        responses = respond(self._users, user[page], self._drafts[shown], position, luck)

        in_slot = (position == self.config.slot_position) & (chosen[page] != EMPTY)
        exposures = self._requests(user, times).take(page).append_column("item_id", names("i", shown))
        events = _events(exposures, position, in_slot, responses)
        pairs = np.sort(_pairs(user[page], shown))
        self._seen = np.insert(self._seen, self._seen.searchsorted(pairs), pairs)
        self._main = self._main.updated(shown, responses.dwell_s, self.config.step_s)
        return Step(self._advance(), events)

    def warm_up(self, days: float) -> tuple[pa.Table, pa.Table, pa.Table]:
        """Run the main list alone. Returns every item so far, the users, and the events of these days."""
        events = [self.step().events for _ in range(round(days * self.config.steps_per_day))]
        return self.items, self.users, pa.concat_tables([conform(pa.table({}), "events"), *events]).combine_chunks()

    def expected(self, user_ids: Ids, item_ids: Ids, good_click_s: float = GOOD_CLICK_S) -> Expected:
        """The true chance of a good click, and mean dwell, of each pair on a first showing in the slot."""
        user, item = _rows(user_ids, self.users["user_id"]), self._item_rows(item_ids)
        if len(user) != len(item) or EMPTY in user or EMPTY in item:
            raise InputError("Each pair needs a user and an item. Give two lists of one length, without None.")
        return expect(self._users, user, self._drafts[item], self.config.slot_position, good_click_s)

    def _item_rows(self, ids: Ids) -> Array:
        return _rows(ids, pc.if_else(self._published, self._records["item_id"], None))

    def _visits(self) -> tuple[Array, Array]:
        rng = self.config.rng(Luck.VISITS, self._tick)
        evening = 1 + 0.5 * np.cos(2 * np.pi * ((self.now + self.config.step_s / 2) / DAY - 20 / 24))
        chance = self._users.pages_per_day * evening / self.config.steps_per_day
        user = rng.permutation(np.flatnonzero(rng.random(len(chance)) < chance))
        return user, self.now + np.sort(rng.random(len(user))) * self.config.step_s

    def _requests(self, user: Array, times: Array) -> pa.Table:
        ids = {"user_id": names("u", user), "request_id": names(f"r{self._tick}-", user)}
        return pa.table({"timestamp": times_of(times), **ids})

    def _has_seen(self, user: Array, item: Array) -> Array:
        pairs = _pairs(user, item)
        seen: Array = self._seen[self._seen.searchsorted(pairs)] == pairs
        return seen

    def _pages(self, user: Array, chosen: Array, main: Sequence[Sequence[str]] | None) -> Array:
        """The main lists, with the slot's items pushed in."""
        size, at, filled = self.config.page_size, self.config.slot_position, chosen != EMPTY
        if main is None:
            pages = self._main_lists(user, chosen)
        else:
            padded = [item for items in main for item in [*items, *[None] * size][:size]]
            pages = self._item_rows(padded).reshape(len(user), size).copy()
        pages[filled] = np.insert(pages[filled], at, chosen[filled], axis=1)[:, :-1]
        return pages

    def _main_lists(self, user: Array, chosen: Array) -> Array:
        rng, size = self.config.rng(Luck.MAIN_FEED, self._tick), self.config.page_size
        popularity = self._main.popularity(self._providers, self._drafts, self.now)
        weights = popularity + rng.gumbel(size=len(popularity))
        # One draw for each item, read from an offset for each page: a pair keeps its noise when the candidates differ.
        noise, offset = rng.gumbel(size=len(popularity)), rng.integers(len(popularity), size=(len(user), 1))
        lists = np.full((len(user), size), EMPTY)
        for arm in np.unique(self._user_arm[user]):
            page = np.flatnonzero(self._user_arm[user] == arm)
            rows = np.sort(retrieve(np.flatnonzero(self._published & (self._item_arm == arm)), weights))
            scores = self._main.scores(self._users, user[page], self._drafts, rows)
            scores += 0.3 * popularity[rows] + 0.7 * noise.take(offset[page] + rows, mode="wrap")
            scores[self._has_seen(user[page, None], rows) | (rows == chosen[page, None])] = -np.inf
            best = np.argsort(-scores, axis=1)[:, :size]
            lists[page, : best.shape[1]] = np.where(np.take_along_axis(scores, best, 1) > -np.inf, rows[best], EMPTY)
        return lists

    def _draft_day(self) -> None:
        day = self._tick // self.config.steps_per_day
        drafts, records = draw_drafts(self.config, self._providers, day, len(self._drafts))
        self._drafts = np.concatenate([self._drafts, drafts])
        self._records = pa.concat_tables([self._records, records]).combine_chunks()
        self._published = np.pad(self._published, (0, len(drafts)))
        self._item_arm = np.concatenate([self._item_arm, self._arm_of_items(records)])
        self._main = self._main.grown(len(drafts))

    def _advance(self) -> pa.Table:
        """End the step, and publish those of its drafts whose providers have the drive."""
        began, self._tick = self.now, self._tick + 1
        due = np.arange(*self._drafts["published_at"].searchsorted([began, self.now]))
        provider = self._drafts["provider"]
        traction = np.bincount(provider, self._main.recent)
        rows = due[self._drafts["reluctance"][due] < drive(traction[provider[due]])]
        self._published = self._published.copy()
        self._published[rows] = True
        return self._records.take(rows)


def one_arm(table: pa.Table) -> Array:
    return np.zeros(len(table), int)


def _pairs(user: Array, item: Array) -> Array:
    pairs: Array = user << 32 | item
    return pairs


def _rows(ids: Ids, known: pa.ChunkedArray) -> Array:
    """Each ID's row in `known`, and `EMPTY` for None."""
    given = ids.cast(pa.string()) if isinstance(ids, pa.Array | pa.ChunkedArray) else pa.array(ids, pa.string())
    rows = pc.index_in(given, known.combine_chunks(), skip_nulls=True)
    if rows.null_count > given.null_count:
        unknown = given.filter(rows.is_null()).drop_null()[0].as_py()
        raise InputError(f"The world has no {unknown!r} yet. Use the IDs of `world.users` and `world.items`.")
    return np.asarray(rows.fill_null(EMPTY), np.int64)


def _events(exposures: pa.Table, position: Array, in_slot: Array, responses: Responses) -> pa.Table:
    """An impression for each exposure, followed by its click and its dislike."""
    row, kind = np.nonzero(np.column_stack([np.ones_like(in_slot), responses.clicked, responses.disliked]))
    columns = {
        "kind": pa.array(KINDS).take(kind.copy()),
        "dwell_s": pa.array(responses.dwell_s[row], mask=kind != KINDS.index("click")),
        "position": position[row],
        "source": pa.array(SOURCES).take(np.where(in_slot[row], SOURCES.index("fresh"), SOURCES.index("main"))),
    }
    repeated = exposures.take(row.copy())
    return conform(pa.table({name: repeated[name] for name in repeated.column_names} | columns), "events")
