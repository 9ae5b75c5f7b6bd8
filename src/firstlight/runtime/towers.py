"""A trained model's towers, run by onnxruntime."""

import json
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pyarrow as pa

from firstlight.features.buckets import age_buckets, evidence, history_buckets
from firstlight.features.encoder import Encoder, Inputs, find
from firstlight.features.tokens import PROFILE
from firstlight.runtime.spaces import Content, Factors, Space
from firstlight.schema import Array

# Items tokenised at once, and items padded to one length for a call of the item tower.
_TOKENISED, _PADDED = 65_536, 256


def _session(file: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])


class Towers:
    def __init__(self, folder: Path | str) -> None:
        folder = Path(folder)
        self._encoder = encoder = Encoder.load(folder)
        self.kind, self.dim = encoder.card.kind, encoder.card.dim
        self._item, self._query = _session(folder / "item_tower.onnx"), _session(folder / "query_tower.onnx")
        names = (*PROFILE, "extras")
        self._profile = lru_cache(4_096)(lambda *values: encoder.users([dict(zip(names, values, strict=True))]))
        # The ranker's query tower holds its head, which wants candidates even when nobody asks for their scores.
        self._idle = _candidates(np.zeros((1, self.dim), np.float32), np.zeros(1), np.zeros(1))
        if self.kind != "ranker":
            self._idle = {}

    def embed_items(self, items: pa.Table) -> Array:
        """A vector for each row of a table like `Records.current("items")`."""
        vectors = np.empty((len(items), self.dim), np.float32)
        for start in range(0, len(items), _TOKENISED):
            encoded = self._encoder.items(items.slice(start, _TOKENISED))
            by_length = np.argsort(np.diff(encoded.offsets), kind="stable")
            for rows in np.split(by_length, range(_PADDED, len(by_length), _PADDED)):
                vectors[start + rows] = self._item.run(None, encoded.padded(rows, self._encoder.trend))[0]
        return vectors

    def knows(self, keys: Array) -> Array:
        """Whether each item has a trained ID row."""
        known: Array = find(self._encoder.ids, np.asarray(keys, np.uint64)) < len(self._encoder.ids)
        return known

    def embed_user(
        self, profile: Mapping[str, Any], entries: Array, positions: Array, vectors: Array, now: float
    ) -> Array:
        """The query for a user. `vectors` holds the vector of each entry's item, or zeros where it is unknown."""
        inputs = self._user(profile, entries, positions, vectors, now) | self._idle
        user: Array = self._query.run(["user"], inputs)[0][0]
        return user

    def rank(
        self,
        profile: Mapping[str, Any],
        entries: Array,
        positions: Array,
        vectors: Array,
        now: float,
        candidates: Array,
        positives: Array,
        trials: Array,
    ) -> tuple[Array, Array]:
        """Each candidate's probability of a good click, and its expected dwell for one exposure."""
        inputs = self._user(profile, entries, positions, vectors, now) | _candidates(candidates, positives, trials)
        good_click, dwell = self._query.run(["good_click", "dwell"], inputs)
        return good_click, dwell

    def bias(self, popularity: Array, published: Array, now: float) -> Array | None:
        """The last coordinate that items would have with this popularity, at their present age, if it is learned."""
        if not self._encoder.card.ids:
            return None
        blank = np.zeros((len(published), 1), np.float32)
        inputs = {"tokens": blank.astype(np.int32), "weights": blank, "popularity": popularity}
        inputs |= {"embedding": blank.repeat(self._encoder.card.embedding_width, 1), "age": age_buckets(published, now)}
        bias: Array = self._item.run(None, inputs)[0][:, -1]
        return bias

    def _user(self, profile: Mapping[str, Any], entries: Array, positions: Array, vectors: Array, now: float) -> Inputs:
        rows = self._profile(*map(profile.get, PROFILE), tuple(map(tuple, profile.get("extras") or ())))
        return {"profile": rows, "buckets": history_buckets(entries, positions, now), "vectors": vectors}


def load_towers(folder: Path) -> Towers | Space:
    """The version in a folder, of whatever kind."""
    kind = json.loads((folder / "model.json").read_text()).get("kind")
    return Content(folder) if kind == "content" else Factors(folder) if kind in ("wals", "sgd_mf") else Towers(folder)


def _candidates(vectors: Array, positives: Array, trials: Array) -> Inputs:
    return {"candidates": vectors, "evidence": evidence(np.asarray(positives), np.asarray(trials))}
