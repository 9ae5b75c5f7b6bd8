"""Every similarity as an inner product, so that one kind of index serves them all.

An item gains a last coordinate: minus half its squared norm for Euclidean distance, and otherwise its norm, which the
query ignores and from which the plain vector can be had back.
"""

from dataclasses import dataclass

import numpy as np

from firstlight.schema import Array
from firstlight.settings.page import Similarity


@dataclass(frozen=True)
class Measure:
    similarity: Similarity
    alpha: float

    def items(self, vectors: Array) -> Array:
        scaled, norms = self._tempered(vectors)
        return np.hstack([scaled, -(norms**2) / 2 if self.similarity == "euclidean" else norms], dtype=np.float32)

    def query(self, vector: Array) -> Array:
        return np.append(self._tempered(vector)[0], self.similarity == "euclidean").astype(np.float32)

    def plain(self, items: Array) -> Array:
        """The inverse of `items`."""
        vectors: Array = items[:, :-1] * np.abs(items[:, -1:]) ** (1 - self._power)
        return vectors

    @property
    def _power(self) -> float:
        return {"cosine": 0.0, "tempered": self.alpha}.get(self.similarity, 1.0)

    def _tempered(self, vectors: Array) -> tuple[Array, Array]:
        norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
        return vectors * np.maximum(norms, 1e-12) ** (self._power - 1), norms
