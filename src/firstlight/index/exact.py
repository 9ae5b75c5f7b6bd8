"""Search by scoring every vector."""

from pathlib import Path

import numpy as np

from firstlight.schema import Array

VECTORS_FILE = "vectors.npy"


class ExactIndex:
    recall = 1.0

    def __init__(self, vectors: Array) -> None:
        self.vectors = np.ascontiguousarray(vectors, np.float32)

    def __len__(self) -> int:
        return len(self.vectors)

    def search(self, query: Array, k: int) -> tuple[Array, Array]:
        """The rows and scores of the best `k` vectors, or of all if there are fewer, best first."""
        # A float64 query would make NumPy convert the whole corpus.
        scores = self.vectors.dot(query.astype(np.float32, copy=False))
        skipped = len(scores) - k
        if 0 < k < skipped:
            rows = scores.argpartition(skipped)[skipped:]
            rows = rows[(-scores[rows]).argsort()]
        else:
            rows = (-scores).argsort()[:k]
        return rows, scores[rows]

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        np.save(folder / VECTORS_FILE, self.vectors)
