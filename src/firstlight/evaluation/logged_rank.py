"""How highly a model ranks what held-out users really watched."""

import numpy as np

from firstlight.evaluation.holdout import Holdout
from firstlight.features.history import is_positive
from firstlight.runtime.model import Model
from firstlight.schema import Array

RIVALS = 100
MAX_POSITIVES = 4_000
# Rivals come from this share of the log around the positive, so they were on offer at the time.
_NEIGHBOURHOOD = 0.02


class LoggedRank:
    """Each positive is ranked among items that others were shown at about the same time.

    Rivals are as popular as positives, so knowing only popularity scores little more than chance, which is 0.5.
    """

    def __init__(self, holdout: Holdout) -> None:
        self._holdout, self._state = holdout, holdout.state()
        entries, known = holdout.dataset.timelines.entries, holdout.dataset.item_row >= 0
        rng = np.random.default_rng(holdout.settings.seed)
        rows = holdout.rows[known[holdout.rows] & is_positive(entries["flags"][holdout.rows])]
        self.rows = rows if len(rows) <= MAX_POSITIVES else np.sort(rng.choice(rows, MAX_POSITIVES, replace=False))
        dwell = entries["dwell"][self.rows].astype(float)
        # A player left running overnight should not decide a verdict.
        self.weights = np.minimum(dwell, np.percentile(dwell, 95)) if len(dwell) else dwell

        log = known.nonzero()[0]
        log = log[holdout.times[log].argsort(kind="stable")]
        reach = max(int(len(log) * _NEIGHBOURHOOD), RIVALS)
        ends = holdout.times[log].searchsorted(holdout.times[self.rows], "right")[:, None]
        places = rng.integers(np.maximum(ends - reach, 0), ends, (len(ends), RIVALS))
        self.keys = keys = entries["item"][np.column_stack([self.rows, log[places]])]
        self._contests = self._state.rows(keys.ravel()).reshape(keys.shape)

    def percentiles(self, model: Model, dwell_weight: float) -> Array:
        """For each positive, the share of its rivals that the model scores lower. Ties count half."""
        shares = np.empty(len(self.rows))
        for n, (row, contest) in enumerate(zip(self.rows, self._contests, strict=True)):
            user, items = self._holdout.user(row), self._state.table.take(contest)
            history_rows = self._state.rows(user.history[0]["item"])
            scores = model.score(user, history_rows, self._holdout.times[row], contest, items, dwell_weight)
            shares[n] = (np.sign(scores[0] - scores[1:]).mean() + 1) / 2
        return shares
