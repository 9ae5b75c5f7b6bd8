"""Times, positions and counts, in the form that the towers read."""

import numpy as np

from firstlight.features.history import CLICKED, DISLIKED, ENGAGED, LONG, MAX_ENGAGED
from firstlight.schema import Array

_DWELL_EDGES = np.array([0.5, 3, 7, 15, 30, 60, 120, 300], np.float32)
_GAP_EDGES = np.array([60, 600, 3_600, 4 * 3_600, 86_400, 3 * 86_400, 7 * 86_400, 30 * 86_400, 90 * 86_400], float)
_AGE_EDGES = 3_600.0 * np.array([2, 6, 12, 24, 48, 96, 192])
_POSITION = np.searchsorted([1, 2, 3, 5, 8, 16, 32, 64, 128, 256], np.arange(MAX_ENGAGED), side="right")

REACTIONS = ("skipped", "clicked", "positive", "disliked")
_REACTION = np.array(
    [
        3 if flags & DISLIKED else 0 if not flags & ENGAGED else 2 if flags & LONG else 1
        for flags in range((CLICKED | LONG | DISLIKED) + 1)
    ]
)
HISTORY_BUCKETS = (len(REACTIONS), len(_DWELL_EDGES) + 1, len(_GAP_EDGES) + 1, int(_POSITION.max()) + 1)
AGE_BUCKETS = len(_AGE_EDGES) + 1
PLACE_BUCKETS = int(_POSITION.max()) + 2
EVIDENCE_WIDTH = 4


def history_buckets(entries: Array, positions: Array, now: float | Array) -> Array:
    """Four rows, with a column for each entry: the user's reaction, the dwell, the time gap and the position."""
    buckets = np.empty((len(HISTORY_BUCKETS), len(entries)), np.int32)
    buckets[0] = _REACTION.take(entries["flags"])
    buckets[1] = _DWELL_EDGES.searchsorted(entries["dwell"])
    buckets[2] = _GAP_EDGES.searchsorted(now - entries["time"])
    buckets[3] = _POSITION.take(positions)
    return buckets


def age_buckets(published: Array, now: float) -> Array:
    return np.asarray(_AGE_EDGES.searchsorted(now - published), np.int32)


def place_buckets(positions: Array) -> Array:
    """Where on the page each item was shown. The last bucket is for NaN, which means unknown."""
    known = _POSITION.take(np.nan_to_num(positions).astype(int), mode="clip")
    return np.where(np.isnan(positions), PLACE_BUCKETS - 1, known).astype(np.int32)


def evidence(positives: Array, trials: Array) -> Array:
    """A candidate's record so far: its log odds, as they are and shrunk, and how much they rest on."""
    failures = np.maximum(np.subtract(trials, positives, dtype=np.float32), 0)
    columns = np.empty((len(failures), EVIDENCE_WIDTH), np.float32)
    columns[:, 0] = np.log((positives + 1.0) / (failures + 1))
    columns[:, 1] = np.log((positives + 10.0) / (failures + 10))
    columns[:, 2] = 1 / np.sqrt(trials + 1.0)
    columns[:, 3] = np.log1p(trials) / 5
    return columns
