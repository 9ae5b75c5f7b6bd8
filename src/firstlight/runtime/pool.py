"""The items that one nominator may serve now, ready to be searched."""

import numpy as np

from firstlight.index import ExactIndex
from firstlight.runtime.items import ItemState
from firstlight.runtime.model import Model
from firstlight.schema import Array


class Pool:
    """The model's ScaNN index, less the items that have left, beside an exact index of those that have joined."""

    def __init__(self, model: Model, state: ItemState, rows: Array, previous: "Pool | None" = None) -> None:
        self.model, self.size = model, len(rows)
        same = previous is not None and previous.model is model
        self._index_rows: Array = previous._index_rows if previous and same else state.rows(model.indexed["key"])
        member = np.zeros(len(state.ids) + 1, bool)
        member[rows] = True
        self._usable = member[self._index_rows]
        if len(state.ids):
            self._usable &= state.table["valid_from"][self._index_rows] == model.indexed["valid_from"]
        self._indexed = int(self._usable.sum())
        member[self._index_rows[self._usable]] = False
        self._joined = member.nonzero()[0]
        self._exact = ExactIndex(model.vectors.take(self._joined, axis=0))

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
        width = -(-k * len(self._usable) // self._indexed)
        while True:
            places, scores = self.model.index.search(query, width)
            usable = self._usable[places]
            if np.count_nonzero(usable) >= k or len(places) < width:
                return self._index_rows[places[usable][:k]], scores[usable][:k]
            width *= 2
