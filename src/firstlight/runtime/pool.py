"""The items that one nominator may serve now, ready to be searched."""

import numpy as np

from firstlight.index import ExactIndex
from firstlight.runtime.items import ItemState
from firstlight.runtime.keymap import grown
from firstlight.runtime.model import Model
from firstlight.schema import Array


class Pool:
    """The model's ScaNN index, less the items that have left, beside an exact index of those that have joined."""

    def __init__(self, model: Model, state: ItemState) -> None:
        """An empty pool."""
        self.model, self._state = model, state
        self._index_rows = state.rows(model.indexed["key"])
        # Which version of each row's item the index holds. NaN, for none, equals no version.
        self._versions = np.full(len(state.ids) + 1, np.nan)
        self._versions[self._index_rows] = model.indexed["valid_from"]
        self._versions[-1] = np.nan
        self._usable, self._is_joined = np.zeros((2, len(state.ids) + 1), bool)
        self._indexed, self._joined, self._exact = 0, np.empty(0, np.int64), ExactIndex(model.vectors[:0])

    def update(self, rows: Array, items: Array, member: Array) -> None:
        """Say for each of these distinct rows, whose state is `items`, whether it is in the pool."""
        size = len(self._state.ids)
        self._usable, self._is_joined = grown(self._usable, size), grown(self._is_joined, size)
        usable = member & (self._versions.take(rows, mode="clip") == items["valid_from"])
        self._indexed += int(np.count_nonzero(usable) - np.count_nonzero(self._usable[rows]))
        self._usable[rows], joined = usable, member & ~usable
        if joined.any() or self._is_joined[rows].any():
            self._is_joined[rows] = joined
            self._joined = self._is_joined.nonzero()[0]
            self._exact = ExactIndex(self.model.vectors.take(self._joined, axis=0))

    def search(self, query: Array, k: int) -> tuple[Array, Array]:
        if not self._indexed:
            return self._search_joined(query, k)
        rows, scores = self._search_index(query, k)
        if len(self._joined):
            rows, scores = map(np.concatenate, zip((rows, scores), self._search_joined(query, k), strict=True))
            best = (-scores).argsort()[:k]
            rows, scores = rows[best], scores[best]
        return rows, scores

    def _search_joined(self, query: Array, k: int) -> tuple[Array, Array]:
        places, scores = self._exact.search(query, k)
        return self._joined[places], scores

    def _search_index(self, query: Array, k: int) -> tuple[Array, Array]:
        assert self.model.index is not None
        width = -(-k * len(self._index_rows) // self._indexed)
        while True:
            places, scores = self.model.index.search(query, width)
            rows = self._index_rows[places]
            usable = self._usable[rows]
            if np.count_nonzero(usable) >= k or len(places) < width:
                return rows[usable][:k], scores[usable][:k]
            width *= 2
