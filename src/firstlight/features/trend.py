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
        return _shares(self.counts[ids], self.totals, len(self.counts))


class LiveTrend:
    """The same for a server, where an update must cost no more than its events: counts are held as logs of their
    worth at the epoch, so none is ever decayed. The clock is the newest positive's, so a stalled feed changes nothing.
    """

    def __init__(self) -> None:
        self._logs, self._totals = np.zeros((0, len(HALF_LIVES_S))), np.zeros(len(HALF_LIVES_S))
        self._at, self._items = 0.0, 0

    def add(self, rows: Array, times: Array) -> None:
        if not len(rows):
            return
        if rows.max() >= len(self._logs) - 1:
            self._logs = np.pad(self._logs, ((0, rows.max() * 5 // 4 + 2 - len(self._logs)), (0, 0)))
        self._items += len(np.unique(rows[self._logs[rows, 0] == 0]))
        worth = times[:, None] / HALF_LIVES_S
        np.logaddexp2.at(self._logs, rows, worth)
        self._totals = np.logaddexp2(self._totals, np.logaddexp2.reduce(worth))
        self._at = max(self._at, times.max())

    def popularity(self, rows: Array) -> Array:
        now = self._at / HALF_LIVES_S
        # The last row is never used, and so stands for every item beyond it.
        logs = self._logs.take(rows, axis=0, mode="clip") if self._items else np.full((len(rows), len(now)), -np.inf)
        return _shares(np.exp2(logs - now), np.exp2(self._totals - now), self._items + 1)


def _shares(counts: Array, totals: Array, items: int) -> Array:
    shares = np.full((len(counts), POPULARITY_WIDTH), 1 / items, np.float32)
    shares[:, :-1] = counts / (totals + _PRIOR_POSITIVES)
    return shares
