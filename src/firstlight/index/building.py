"""Choose an index for a corpus, and tune it against exact search."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from firstlight.errors import FirstlightError
from firstlight.index.approximate import ScannIndex, leaf_count
from firstlight.index.exact import VECTORS_FILE, ExactIndex
from firstlight.schema import Array

logger = logging.getLogger(__name__)

Index = ExactIndex | ScannIndex

EXACT_BELOW = 20_000
MIN_RECALL = 0.95
# Tuning aims higher, so that the queries it did not see still reach `MIN_RECALL`.
TUNING_RECALL = 0.975
MIN_QUERIES, MAX_QUERIES = 20, 400


def build_index(vectors: Array, queries: Array, k: int) -> Index:
    """ScaNN where the corpus is large and its recall@k on `queries` can be shown to hold; otherwise exact search."""
    exact = ExactIndex(vectors)
    if not (np.isfinite(exact.vectors).all() and np.isfinite(queries).all()):
        raise FirstlightError("An index needs finite vectors, and these hold NaN or infinity. Train the model again.")
    if len(exact) < EXACT_BELOW:
        return exact
    # Users with no history share one vector, which must not be both tuned on and measured on.
    queries = np.random.default_rng(0).permutation(np.unique(queries.astype(np.float32), axis=0))[:MAX_QUERIES]
    tuned = _tune(ScannIndex.train(exact, k), queries) if len(queries) >= MIN_QUERIES else None
    if tuned is None:
        logger.info("Using exact search: %d distinct queries did not show a recall of %s.", len(queries), MIN_RECALL)
    return exact if tuned is None else tuned


def load_index(folder: Path) -> Index:
    exact = folder / VECTORS_FILE
    return ExactIndex(np.load(exact)) if exact.exists() else ScannIndex.load(folder)


def _tune(index: ScannIndex, queries: Array) -> ScannIndex | None:
    """The cheapest setting that suffices on half of the queries, if it holds on the other half."""
    cutoffs = np.array([index.exact.search(query, index.k)[1][-1] for query in queries])
    for candidate in _settings(index):
        if _recall(candidate, queries[::2], cutoffs[::2]) >= TUNING_RECALL:
            recall = _recall(candidate, queries[1::2], cutoffs[1::2])
            return replace(candidate, recall=recall) if recall >= MIN_RECALL else None
    return None


def _settings(index: ScannIndex) -> Iterator[ScannIndex]:
    """Cheapest first. Scoring a vector exactly costs about as much as scoring 30 by their codes."""
    total = leaf_count(len(index))
    leaves = np.unique(np.geomspace(1, total - 1, 16).astype(int)).tolist()
    grid = [(count, rescored) for count in leaves for rescored in (2, 4, 8, 16)]
    for count, rescored in sorted(grid, key=lambda pair: pair[0] * len(index) / total + 30 * pair[1] * index.k):
        yield replace(index, leaves=count, rescored=rescored)


def _recall(index: ScannIndex, queries: Array, cutoffs: Array) -> float:
    """The share of results that score as well as the true k-th best, so that equal vectors stand for each other."""
    scores = np.array([index.search(query, index.k)[1] for query in queries])
    return float(np.mean(scores >= (cutoffs - 1e-6 * np.abs(cutoffs))[:, None]))
