"""The gate's estimate of how a user would respond to an item that they were never shown."""

import warnings

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import PoissonRegressor
from threadpoolctl import threadpool_limits

from firstlight.evaluation.holdout import from_slot, held_out
from firstlight.evaluation.judge_features import JudgeFeatures
from firstlight.features.dataset import Dataset
from firstlight.schema import Array
from firstlight.settings import Settings

MAX_ROWS = 30_000
MIN_SLOT_ROWS = 5_000
_RIDGE = 10


class Judge:
    """Poisson regressions, fitted on the other users' history. They share no weights with a contestant.

    A main feed chooses by things that no feature shows, so even its poor-looking matches do well, and a judge fitted
    on them sees little harm in a poor match. The slot chooses by features and chance, so its rows are preferred.
    Being log-linear, the judge also carries on to worse matches than the log holds, where trees would level off.
    """

    def __init__(self, dataset: Dataset, settings: Settings) -> None:
        times, slot = dataset.timelines.entries["time"], from_slot(dataset)
        rows = ((dataset.item_row >= 0) & ~held_out(dataset, settings)).nonzero()[0]
        rows = rows[times[rows].argsort(kind="stable")]
        self._features = features = JudgeFeatures(dataset, settings, rows)
        rows = (rows[slot[rows]] if slot[rows].sum() >= MIN_SLOT_ROWS else rows)[-MAX_ROWS:]
        items, outcomes = features.item[rows], np.array([features.good[rows], features.dwell[rows]])
        if outcomes[0].mean() > 0.9:
            # A log of clicks alone says nothing of what was passed over, so random items stand in for it.
            items = np.append(items, np.random.default_rng(settings.seed).choice(np.unique(items), len(rows)))
            rows, outcomes = np.tile(rows, 2), np.pad(outcomes, ((0, 0), (0, len(rows))))
        table = features.logged(rows, items)
        self._used = np.unique(table.indices)
        self._means, self._most = outcomes.mean(axis=1), outcomes.max(axis=1)
        self._fits = [_fit(table[:, self._used], outcome / (outcome.mean() or 1)) for outcome in outcomes]

    def predict(self, rows: Array, keys: Array) -> tuple[Array, Array]:
        """The chance of a good click and the expected dwell, had each of these exposures shown the item in `keys`."""
        if not len(rows):
            return np.empty(0), np.empty(0)
        table = self._features.imagined(rows, keys)[:, self._used]
        good_click, dwell = (
            np.minimum(mean * np.exp(table @ fit.coef_ + fit.intercept_), most)
            for fit, mean, most in zip(self._fits, self._means, self._most, strict=True)
        )
        return good_click, dwell


def _fit(table: sparse.csr_array, outcome: Array) -> PoissonRegressor:
    # OpenMP spins while it waits, which is many times slower on a busy machine.
    with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return PoissonRegressor(alpha=_RIDGE / len(outcome), max_iter=100).fit(table, outcome + 1e-9)
