"""Search by ScaNN: a tree of leaves, quantised scoring, then exact scores for the best."""

import functools
import json
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from firstlight.index.exact import ExactIndex
from firstlight.schema import Array

TUNING_FILE = "tuning.json"


@functools.cache
def _scann() -> Any:
    # ScaNN imports TensorFlow (seconds, and 700 MB) unless that import fails, which a None in `sys.modules` arranges.
    blocked = sys.modules.setdefault("tensorflow", None) is None  # type: ignore[arg-type]
    try:
        import scann
    finally:
        if blocked:
            del sys.modules["tensorflow"]
    return scann.scann_ops_pybind


def leaf_count(size: int) -> int:
    return math.isqrt(size)


@dataclass(frozen=True)
class ScannIndex:
    searcher: Any
    exact: ExactIndex
    k: int
    leaves: int = 1
    """Leaves to search for `k` results."""
    rescored: int = 1
    """Candidates scored exactly for each result."""
    recall: float = 0.0

    @classmethod
    def train(cls, exact: ExactIndex, k: int) -> Self:
        builder = _scann().builder(exact.vectors, k, "dot_product")
        builder.tree(leaf_count(len(exact)), 1).score_ah(2).reorder(k)
        return cls(builder.build(), exact, k)

    @classmethod
    def load(cls, folder: Path) -> Self:
        # `load_searcher` would unpickle an ID list if the folder held one.
        scann = _scann()
        native = scann.scann_pybind.ScannNumpy(str(folder), (folder / "scann_assets.pbtxt").read_text())
        # Mapped, since only the rare wide search reads these a second time.
        exact = ExactIndex(np.load(folder / "dataset.npy", mmap_mode="r"))
        return cls(scann.ScannSearcher(native), exact, **json.loads((folder / TUNING_FILE).read_text()))

    def __len__(self) -> int:
        return len(self.exact)

    def search(self, query: Array, k: int) -> tuple[Array, Array]:
        """The rows and scores of about the best `k` vectors, or of all if there are fewer, best first."""
        # More results lie in more leaves. Once that is all of them, or they hold too few, scoring everything is right.
        effort = max(k, self.k)
        leaves = math.ceil(self.leaves * effort / self.k)
        if k > 0 and leaves < leaf_count(len(self)):
            rows, scores = self.searcher.search(query, k, effort * self.rescored, leaves)
            if len(rows) == k:
                return rows.astype(np.intp), scores
        return self.exact.search(query, k)

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.searcher.serialize(str(folder), relative_path=True)
        tuning = {"k": self.k, "leaves": self.leaves, "rescored": self.rescored, "recall": self.recall}
        (folder / TUNING_FILE).write_text(json.dumps(tuning))
