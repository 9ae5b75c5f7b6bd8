"""A model's vocabularies, and the inputs of its towers. Training and serving both go through here."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from firstlight.errors import FirstlightError
from firstlight.features.buckets import age_buckets
from firstlight.features.tokens import FIELDS, item_tokens, profile_tokens
from firstlight.features.trend import Trend
from firstlight.schema import Array, seconds
from firstlight.settings.slot import FeatureSettings

FORMAT = 1
Inputs = dict[str, Array]


class Card(BaseModel):
    """The contents of `model.json`."""

    format: int = FORMAT
    kind: str
    dim: int
    at: float
    """The time of the data, at which items' ages and popularity are read."""
    ids: bool
    """Whether the item tower reads IDs and popularity."""
    embedding_width: int
    idf_power: float = 1
    features: FeatureSettings
    item_edges: dict[str, list[float]]
    user_edges: dict[str, list[float]]


def find(vocabulary: Array, keys: Array) -> Array:
    """Each key's row in a sorted vocabulary. A key that it lacks gets the row after the last."""
    if not len(vocabulary):
        return np.zeros(keys.shape, np.intp)
    rows = vocabulary.searchsorted(keys)
    return np.where(vocabulary.take(rows, mode="clip") == keys, rows, len(vocabulary))


def spans(starts: Array, lengths: Array) -> tuple[Array, Array]:
    """Ranges laid end to end, and the number of the range that each element came from."""
    owner = np.repeat(np.arange(len(starts)), lengths)
    return np.arange(len(owner)) + (starts - np.cumsum(lengths) + lengths)[owner], owner


@dataclass(frozen=True)
class EncodedItems:
    """Items' known tokens, flat and sorted by item, and their other features."""

    tokens: Array
    weights: Array
    offsets: Array
    embedding: Array
    ids: Array
    published: Array

    def ragged(self, rows: Array, trend: Trend) -> Inputs:
        """The item tower's inputs for some rows, as of the trend's time."""
        index, owner = spans(self.offsets[rows], self.offsets[rows + 1] - self.offsets[rows])
        return self._inputs(rows, index, trend) | {"owner": owner}

    def padded(self, rows: Array, trend: Trend) -> Inputs:
        """The same with a row of tokens for each item, since ONNX has no sparse product."""
        first, end = self.offsets[rows, None], self.offsets[rows + 1, None]
        index = first + np.arange((end - first).max())
        inputs = self._inputs(rows, np.minimum(index, end - 1), trend)
        inputs["weights"] *= index < end
        return inputs

    def _inputs(self, rows: Array, index: Array, trend: Trend) -> Inputs:
        return {
            "tokens": self.tokens[index],
            "weights": self.weights[index],
            "embedding": self.embedding[rows],
            "popularity": trend.popularity(self.ids[rows]),
            "age": age_buckets(self.published[rows], trend.at),
        }


@dataclass(frozen=True)
class Encoder:
    card: Card
    tokens: Array
    """Sorted keys of the item table's rows: content tokens and IDs."""
    idf: Array
    ids: Array
    """Sorted keys of the items that have an ID row."""
    trend: Trend
    profiles: Array
    """Sorted keys of the user table's rows."""

    def items(self, items: pa.Table) -> EncodedItems:
        return self.encode(items, *item_tokens(items, self.card.features, self.card.item_edges, self.card.ids))

    def encode(self, items: pa.Table, keys: Array, fields: Array, owner: Array) -> EncodedItems:
        rows = find(self.tokens, keys)
        known = rows < len(self.tokens)
        # A field of many tokens, such as a description, must not drown a field of one.
        group = owner * len(FIELDS) + fields
        rows, owner, sizes = rows[known], owner[known], np.bincount(group)[group[known]]
        return EncodedItems(
            tokens=rows.astype(np.int32),
            weights=(self.idf[rows] / np.sqrt(sizes)).astype(np.float32),
            offsets=owner.searchsorted(np.arange(len(items) + 1)),
            embedding=_unit_embeddings(items["embedding"].combine_chunks(), self.card.embedding_width),
            ids=find(self.ids, items["key"].to_numpy()),
            published=seconds(items["published_at"]),
        )

    def users(self, profiles: Iterable[Mapping[str, Any]]) -> Array:
        """A row of the user table's rows for each profile."""
        keys = [profile_tokens(profile, self.card.features, self.card.user_edges) for profile in profiles]
        return find(self.profiles, np.array(keys, np.uint64)).astype(np.int32)

    def save(self, folder: Path) -> None:
        (folder / "model.json").write_text(self.card.model_dump_json(indent=2))
        np.savez(
            folder / "vocabularies.npz",
            tokens=self.tokens,
            idf=self.idf,
            ids=self.ids,
            trend=self.trend.counts,
            profiles=self.profiles,
        )

    @classmethod
    def load(cls, folder: Path) -> Self:
        fields = json.loads((folder / "model.json").read_text())
        if fields["format"] > FORMAT:
            raise FirstlightError(
                f"The model in {folder} has format {fields['format']}, and this Firstlight reads up to {FORMAT}. "
                "Upgrade Firstlight."
            )
        card = Card(**fields)
        with np.load(folder / "vocabularies.npz") as saved:
            trend = Trend(saved["trend"], card.at)
            return cls(card, saved["tokens"], saved["idf"], saved["ids"], trend, saved["profiles"])


def _unit_embeddings(lists: pa.Array, width: int) -> Array:
    """An embedding that is missing, of another width or not finite reads as zeros."""
    fits = lists.value_lengths().fill_null(0).to_numpy() == width
    values = lists.filter(fits).flatten().to_numpy(zero_copy_only=False).reshape(-1, width)
    values = np.where(np.isfinite(values).all(axis=1, keepdims=True), values, 0)
    norms = np.sqrt(np.einsum("ij,ij->i", values, values, dtype=np.float64))
    matrix = np.zeros((len(lists), width), np.float32)
    matrix[fits] = values * (1 / np.maximum(norms, 1e-30))[:, None].astype(np.float32)
    return matrix
