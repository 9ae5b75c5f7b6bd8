"""What is popular now: each item's positives, decayed at several speeds."""

from dataclasses import dataclass

import numpy as np

from firstlight.schema import Array

HALF_LIVES_S = 3_600.0 * np.array([1, 4, 16, 64, 256, 1_024])
POPULARITY_WIDTH = len(HALF_LIVES_S) + 1
# Shares that rest on fewer positives than this shrink towards nothing.
_PRIOR_POSITIVES = 10


@dataclass
class Trend:
    """`counts` has a row for each ID of a vocabulary, and a last one, always zero, for every other item."""

    counts: Array
    at: float

    def __post_init__(self) -> None:
        self.totals = self.counts.sum(axis=0)

    def add(self, ids: Array, times: Array, now: float) -> None:
        """Count positives from up to `now`, and move the clock there. It never moves back."""
        now = max(now, self.at)
        decay = 0.5 ** ((now - self.at) / HALF_LIVES_S)
        worth = 0.5 ** ((now - times[:, None]) / HALF_LIVES_S)
        self.counts *= decay
        np.add.at(self.counts, ids, worth)
        self.totals, self.at = self.totals * decay + worth.sum(axis=0), now

    def popularity(self, ids: Array) -> Array:
        """Each item's share of the positives at each speed, and last the share that an even split would give."""
        shares = np.full((len(ids), POPULARITY_WIDTH), 1 / len(self.counts), np.float32)
        shares[:, :-1] = self.counts[ids] / (self.totals + _PRIOR_POSITIVES)
        return shares
