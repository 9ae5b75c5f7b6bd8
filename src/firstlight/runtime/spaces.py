"""The generators that are served by NumPy alone, with the same methods as `Towers`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from firstlight.features.encoder import Encoder, find
from firstlight.features.feedback import fold_in, observation_weights
from firstlight.features.history import DISLIKED
from firstlight.features.tokens import group_tokens, item_tokens, token
from firstlight.index.similarity import Measure
from firstlight.schema import Array
from firstlight.settings.page import FactorSettings

# Each token is hashed to this many signed coordinates, so that one collision does not make two tokens the same.
_HASHES = 4


class Space(ABC):
    """Users and items as plain vectors, compared by the similarity that the version was built with."""

    def __init__(self, folder: Path) -> None:
        self._encoder = Encoder.load(folder)
        self._settings = FactorSettings.model_validate_json((folder / "settings.json").read_text(), extra="ignore")
        self._measure = Measure(self._settings.similarity, self._settings.alpha)
        self.kind, self.dim = self._encoder.card.kind, self._encoder.card.dim + 1

    def embed_items(self, items: pa.Table) -> Array:
        return self._measure.items(self._items(items)) if len(items) else np.empty((0, self.dim), np.float32)

    def embed_user(
        self, profile: Mapping[str, Any], entries: Array, positions: Array, vectors: Array, now: float
    ) -> Array:
        return self._measure.query(self._user(profile, entries, self._measure.plain(vectors)))

    def knows(self, keys: Array) -> Array:
        return np.zeros(len(keys), bool)

    @abstractmethod
    def _items(self, items: pa.Table) -> Array: ...

    @abstractmethod
    def _user(self, profile: Mapping[str, Any], entries: Array, vectors: Array) -> Array: ...


class Content(Space):
    """An item is its IDF-weighted tokens. A user is their language and what they liked, less what they disliked."""

    def _items(self, items: pa.Table) -> Array:
        card = self._encoder.card
        keys, _, owner = item_tokens(items, card.features, card.item_edges, ids=False)
        return self._hashed(keys, owner, len(items))

    def _user(self, profile: Mapping[str, Any], entries: Array, vectors: Array) -> Array:
        weights = observation_weights(entries) - (entries["flags"] & DISLIKED != 0)
        # Every item has the token `any`, which stands in for a missing language.
        own = token("language", profile["language"]) if profile.get("language") else token("any", "")
        summed = weights @ vectors + self._hashed(np.array([own], np.uint64), np.zeros(1, int), 1)[0]
        mean: Array = summed / max(np.abs(weights) @ vectors.any(axis=1), 1)
        return mean

    def _hashed(self, keys: Array, owner: Array, count: int) -> Array:
        # A token that is newer than the vocabulary is as rare as any.
        idf = np.append(self._encoder.idf, np.float32(1))[find(self._encoder.tokens, keys)]
        hashes = keys.view(np.uint16).reshape(-1, _HASHES)
        values = np.where(hashes & 1, idf[:, None], -idf[:, None]) / _HASHES**0.5
        vectors = np.zeros((count, self.dim - 1), np.float32)
        np.add.at(vectors, (owner[:, None], (hashes >> 1) % (self.dim - 1)), values)
        return vectors


class Factors(Space):
    """A matrix factorisation. No user's vector is stored: each request folds its user in."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._file = folder / "factors.npz"
        with np.load(self._file) as saved:
            self._saved = dict(saved)

    def knows(self, keys: Array) -> Array:
        known: Array = find(self._saved["keys"], np.asarray(keys, np.uint64)) < len(self._saved["keys"])
        return known

    def fold_in_items(self, users: Iterable[tuple[Mapping[str, Any], Array]]) -> int:
        """Give a row to each item that has none and that these users liked, by one solve each, and save the rows.

        `users` holds profiles with their entries. Returns the number of new rows.
        """
        saved, fans = self._saved, dict[int, list[tuple[Array, float]]]()
        for profile, entries in users:
            known, weights = self.knows(entries["item"]), observation_weights(entries)
            user = self._user(profile, entries[known], saved["items"][find(saved["keys"], entries["item"][known])])
            new = ~known & (weights > 0)
            for key, weight in zip(entries["item"][new].tolist(), weights[new], strict=True):
                fans.setdefault(key, []).append((user, weight))
        rows = []
        for pairs in fans.values():
            observed, weights = map(np.array, zip(*pairs, strict=True))
            rows.append(fold_in(observed, weights, saved["item_prior"]))
        keys = np.append(saved["keys"], np.array(list(fans), np.uint64))
        order = keys.argsort()
        saved |= {"keys": keys[order], "items": np.vstack([saved["items"], *rows], dtype=np.float32)[order]}
        np.savez(self._file, allow_pickle=False, **saved)
        return len(rows)

    def _items(self, items: pa.Table) -> Array:
        """An item with no row is the average of its category; failing that of its topics, or of all items."""
        saved, keys = self._saved, items["key"].to_numpy()
        tokens, owner = group_tokens(items)
        vectors = np.zeros((len(items), self.dim - 1), np.float32)
        np.add.at(vectors, owner, saved["averages"][find(saved["groups"], tokens)] / np.bincount(owner)[owner, None])
        known = self.knows(keys)
        vectors[known] = saved["items"][find(saved["keys"], keys[known])]
        return vectors

    def _user(self, profile: Mapping[str, Any], entries: Array, vectors: Array) -> Array:
        features = self._saved["profiles"][self._encoder.users([profile])[0]]
        weights = np.append(observation_weights(entries), np.full(len(features), self._settings.feature_weight))
        return fold_in(np.vstack([vectors, features]), weights, self._saved["user_prior"])
