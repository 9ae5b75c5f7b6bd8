"""Every item's state in arrays, kept in step with the log."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from firstlight.features.history import is_positive, pack
from firstlight.features.trend import LiveTrend
from firstlight.funnel.inputs import ITEM
from firstlight.runtime.keymap import KeyMap, grown
from firstlight.schema import Array, key_of, seconds

_COUNTED = 128  # a ledger flag, beside those of `history`
_TOPICS = 4


class Codes(dict[Any, int]):
    """Numbers each distinct value from 1."""

    def encode(self, values: Iterable[Hashable]) -> list[int]:
        return [self.setdefault(value, len(self) + 1) if value else 0 for value in values]

    def find(self, values: Iterable[Hashable]) -> Array:
        return np.array(sorted(self[value] for value in values if value in self), np.int32)


class ItemState:
    def __init__(self, feedback_delay_s: float) -> None:
        self.ids: list[str] = []
        self.providers, self.languages, self.categories, self.regions = Codes(), Codes(), Codes(), Codes()
        self.embedding_length: int | None = None
        self.recounts = 0
        # What only the main list reads stays out of the table, whose records the slot copies on every request.
        self.trend, self.topics, self._topic_codes = LiveTrend(), np.zeros((1, _TOPICS), np.int32), Codes()
        self.revision = 0
        self.exposures = 0
        self._table = np.zeros(0, ITEM)
        self._rows = KeyMap(np.int64, missing=-1)
        # Keys are hashes, so their last bits find most rows in one step, where the map's search takes twenty.
        self._guesses, self._keys = np.zeros(0, np.int64), np.zeros(0, np.uint64)
        # What each exposure has already added to the counts, so that repeats and late halves count once.
        self._ledger = KeyMap(np.uint8, missing=0)
        self._pending: list[tuple[Array, Array]] = []
        self._feedback_delay_s = feedback_delay_s
        self._settled_until = -np.inf

    @property
    def table(self) -> Array:
        return self._table[: len(self.ids)]

    def rows(self, keys: Array) -> Array:
        """Each key's row, or -1."""
        if not self.ids:
            return np.full(len(keys), -1)
        rows: Array = self._guesses.take(self._cell(keys))
        if len(wrong := (self._keys.take(rows) != keys).nonzero()[0]):
            rows[wrong] = self._rows.get(keys[wrong])
        return rows

    def _cell(self, keys: Array) -> Array:
        cells: Array = keys.view(np.int64) & (len(self._guesses) - 1)
        return cells

    def row(self, item_id: str) -> int | None:
        """The row of an item whose record has arrived."""
        (row,) = self.rows(np.array([key_of(item_id)], np.uint64)).tolist()
        return row if row >= 0 and np.isfinite(self._table["published"][row]) else None

    def update(self, items: pa.Table) -> Array:
        """Take in rows of `Records.current`, but for those older than what is held. Returns the rows changed."""
        rows = self._admit(items["key"].to_numpy(), items["item_id"])
        newer = seconds(items["valid_from"]) >= self._table["valid_from"][rows]
        items, rows, table = items.filter(newer), rows[newer], self._table
        table["valid_from"][rows] = seconds(items["valid_from"])
        table["published"][rows] = seconds(items["published_at"])
        table["expires"][rows] = np.nan_to_num(seconds(items["expires_at"]), nan=np.inf)
        table["rating"][rows] = items["avg_rating"].to_numpy()
        # An item with no provider is its own.
        table["provider"][rows] = self.providers.encode(pc.coalesce(items["provider_id"], items["item_id"]).to_pylist())
        table["language"][rows] = self.languages.encode(pc.utf8_lower(items["language"]).to_pylist())
        table["category"][rows] = self.categories.encode(items["category"].to_pylist())
        regions = (names and frozenset(map(str.upper, names)) for names in items["regions"].to_pylist())
        table["regions"][rows] = self.regions.encode(regions)
        self.embedding_length = self.embedding_length or pc.max(pc.list_value_length(items["embedding"])).as_py()
        topics = pc.list_slice(items["topics"].fill_null([]), 0, _TOPICS, return_fixed_size_list=True)
        coded = pc.list_flatten(topics).combine_chunks().fill_null("").dictionary_encode()
        codes = np.array(self._topic_codes.encode(coded.dictionary.to_pylist()), np.int32)
        self.topics[rows] = codes[coded.indices.to_numpy()].reshape(-1, _TOPICS)
        self.revision += 1
        return rows

    def admitting(self, region: str | None) -> Array | None:
        """The codes of the region sets that admit a request. With no region, only unrestricted items do."""
        if not self.regions:
            return None
        return np.array([0, *(code for names, code in self.regions.items() if region and region.upper() in names)])

    def mark(self, field: str, values: dict[str, Any]) -> Array:
        """Set `hidden` or `graduated` by item ID, even for an item that is yet to arrive."""
        rows = self._admit(np.array([key_of(item_id) for item_id in values], np.uint64), pa.array(values, pa.string()))
        self._table[field][rows] = [bool(value) for value in values.values()]
        self.revision += 1
        return rows

    def count(self, exposures: pa.Table) -> Array:
        """Add exposures to the counts. One that was counted before only adds what is new about it."""
        entries = pack(exposures)
        rows = self._admit(entries["item"], exposures["item_id"])
        before = self._ledger.get(entries["exposure"])
        after = (before | entries["flags"] | _COUNTED).astype(np.uint8)
        self._ledger.set(entries["exposure"], after)

        new = before == 0
        self.exposures += int(np.count_nonzero(new))
        for field in ("impressions", "pending"):
            np.add.at(self._table[field], rows[new], 1)
        positive = is_positive(after) & ~is_positive(before)
        np.add.at(self._table["positives"], rows[positive], 1)
        self.trend.add(rows[positive], entries["time"][positive])
        if new.any():
            self._pending.append((entries["time"][new], rows[new]))
        if (newest_click := pc.max(exposures["clicked_at"]).value) is not None:
            self._settled_until = max(self._settled_until, newest_click / 1e6 - self._feedback_delay_s)
        self._settle()
        return rows

    def recount(self, exposures: pa.Table) -> None:
        """Forget every count, and start again from these exposures."""
        for field in ("impressions", "pending", "positives"):
            self._table[field] = 0
        self._ledger, self._pending, self._settled_until = KeyMap(np.uint8, missing=0), [], -np.inf
        self.trend = LiveTrend()
        self.recounts += 1
        self.count(exposures)

    def _settle(self) -> None:
        """Clicks show how far feedback has got: an impression older than the newest one has had its chance."""
        waiting = []
        for times, rows in self._pending:
            due = times.searchsorted(self._settled_until, "right") if times[0] <= self._settled_until else 0
            if due:
                np.subtract.at(self._table["pending"], rows[:due], 1)
            if due < len(times):
                waiting.append((times[due:], rows[due:]))
        self._pending = waiting

    def _admit(self, keys: Array, ids: pa.ChunkedArray) -> Array:
        """Each key's row, adding rows for new ones."""
        rows = self.rows(keys)
        unknown = (rows < 0).nonzero()[0]
        if len(unknown):
            new, first, inverse = np.unique(keys[unknown], return_index=True, return_inverse=True)
            added = len(self.ids) + np.arange(len(new))
            self._table = grown(self._table, len(self.ids) + len(new))
            self.topics = grown(self.topics, len(self.ids) + len(new))
            self._table["key"][added] = new
            self._table["published"][added] = self._table["expires"][added] = np.inf
            self._table["valid_from"][added] = -np.inf
            self._rows.set(new, added)
            self.ids += ids.take(unknown[first]).to_pylist()
            rows[unknown] = added[inverse]
            self._keys = grown(self._keys, len(self.ids))
            self._keys[added] = new
            if len(self._guesses) < 2 * len(self.ids):
                self._guesses, added = np.zeros(4 << len(self.ids).bit_length(), np.int64), np.arange(len(self.ids))
            self._guesses[self._cell(self._keys[added])] = added
        return rows
