"""One model version, loaded: its towers, every item's vector, and its index."""

from pathlib import Path
from typing import cast

import numpy as np
import pyarrow as pa

from firstlight.features.user_state import UserState
from firstlight.funnel.bandit import trials
from firstlight.index import ExactIndex, Index, load_index
from firstlight.runtime.items import ItemState
from firstlight.runtime.keymap import grown
from firstlight.runtime.spaces import Space
from firstlight.runtime.towers import Towers, load_towers
from firstlight.schema import Array, seconds

# Beside an index: which version of which item each of its rows holds.
INDEXED = np.dtype([("key", "<u8"), ("valid_from", "<f8")])


class Model:
    """Its arrays run parallel to the rows of one `ItemState`."""

    def __init__(self, towers: Towers | Space, version: str) -> None:
        self.towers, self.version = towers, version
        self.vectors = np.zeros((1, towers.dim), np.float32)
        self.learned = np.zeros(1, bool)
        self.index: Index | None = None
        self.indexed = np.empty(0, INDEXED)

    @classmethod
    def load(cls, folder: Path, version: str) -> "Model":
        model = cls(load_towers(folder), version)
        if (folder / "index").is_dir():
            index = load_index(folder / "index")
            # A small corpus is searched exactly, over the items that are eligible now rather than at the build.
            if not isinstance(index, ExactIndex):
                model.index, model.indexed = index, np.load(folder / "indexed.npy")
        return model

    def add(self, state: ItemState, items: pa.Table) -> None:
        """Embed items that `state` has taken in. A new item needs no retrain."""
        self.place(state, items, self.towers.embed_items(items))

    def place(self, state: ItemState, items: pa.Table, vectors: Array) -> None:
        keys = items["key"].to_numpy()
        rows = state.rows(keys)
        current = seconds(items["valid_from"]) == state.table["valid_from"][rows]
        self.reserve(state)
        self.vectors[rows[current]] = vectors[current]
        self.learned[rows] = self.towers.knows(keys)

    def reserve(self, state: ItemState) -> None:
        self.vectors, self.learned = grown(self.vectors, len(state.ids)), grown(self.learned, len(state.ids))

    def query(self, user: UserState, history_rows: Array, now: float) -> Array:
        return self.towers.embed_user(user.profile, *user.history, self.vectors.take(history_rows, axis=0), now)

    def score(
        self, user: UserState, history_rows: Array, now: float, rows: Array, items: Array, dwell_weight: float
    ) -> Array:
        """The model's own score for the items in `rows`, whose state is `items`."""
        candidates = self.vectors.take(rows, axis=0)
        scores: Array
        if self.towers.kind == "ranker":
            past = self.vectors.take(history_rows, axis=0)
            evidence = items["positives"], trials(items)
            good_click, dwell = cast(Towers, self.towers).rank(
                user.profile, *user.history, past, now, candidates, *evidence
            )
            scores = good_click ** (1 - dwell_weight) * dwell**dwell_weight
        else:
            scores = candidates @ self.query(user, history_rows, now)
        return scores
