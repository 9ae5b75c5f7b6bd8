"""The gate's estimate of how a user would respond to an item that they were never shown."""

import numpy as np
from scipy import sparse
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.feature_extraction.text import TfidfTransformer
from threadpoolctl import ThreadpoolController

from firstlight.evaluation.holdout import held_out
from firstlight.features.dataset import Dataset
from firstlight.features.encoder import find
from firstlight.features.history import is_positive
from firstlight.features.tokens import FIELDS, item_numbers, item_tokens, quantile_edges
from firstlight.schema import Array
from firstlight.settings import Settings

MAX_ROWS = 60_000
_FOLDS = 5
_CHUNK = 4_096
# An item's own record counts as much as the average once it has this many exposures.
_SMOOTHING = 10
# OpenMP spins while it waits, which makes the trees many times slower on a busy machine.
_THREADS = ThreadpoolController()


class Judge:
    """Boosted trees, fitted on the other users' history. They share no weights or architecture with a contestant."""

    def __init__(self, dataset: Dataset, settings: Settings) -> None:
        self._timelines, entries = dataset.timelines, dataset.timelines.entries
        catalogue = dataset.catalogue.sort_by("key")
        self._keys = catalogue["key"].to_numpy()
        numbers = item_numbers(catalogue, settings.features)
        self._numbers = np.column_stack(list(numbers.values()))
        edges = {name: quantile_edges(values) for name, values in numbers.items()}
        key, field, owner = item_tokens(catalogue, settings.features, edges, ids=False)
        _, first, column = np.unique(key, return_index=True, return_inverse=True)
        counts = sparse.csr_array((np.ones(len(key)), (owner, column)), (len(catalogue) + 1, len(first)))
        self._tokens = sparse.csr_array(TfidfTransformer(norm=None).fit_transform(counts))
        self._fields = sparse.eye_array(len(FIELDS), format="csr")[field[first]][:, np.unique(field)]

        self._item, self._good = find(self._keys, entries["item"]), is_positive(entries["flags"])
        self._dwell = np.minimum(entries["dwell"], np.percentile(entries["dwell"], 99.5))
        rows = ((self._item < len(catalogue)) & ~held_out(dataset, settings)).nonzero()[0]
        self._record = self._item_records(rows)
        self._fit(rows[entries["time"][rows].argsort(kind="stable")[-MAX_ROWS:]], np.random.default_rng(settings.seed))

    @_THREADS.wrap(limits=1)
    def predict(self, rows: Array, keys: Array) -> tuple[Array, Array]:
        """The chance of a good click and the expected dwell, had each of these exposures shown the item in `keys`."""
        if not len(rows):
            return np.empty(0), np.empty(0)
        features = self._features(rows, find(self._keys, keys), fold=np.full(len(rows), _FOLDS))[:, self._varied]
        return self._good_click.predict_proba(features)[:, 1], self._mean_dwell.predict(features)

    @_THREADS.wrap(limits=1)
    def _fit(self, rows: Array, rng: np.random.Generator) -> None:
        items, good, dwell = self._item[rows], self._good[rows], self._dwell[rows]
        if good.mean() > 0.9:
            # A log of clicks alone says nothing of what was passed over, so random items stand in for it.
            items = np.concatenate([items, rng.choice(np.unique(items), len(rows))])
            rows, good, dwell = np.tile(rows, 2), np.pad(good, (0, len(rows))), np.pad(dwell, (0, len(rows)))
        chunks = [slice(start, start + _CHUNK) for start in range(0, len(rows), _CHUNK)]
        fold = self._timelines.user[rows] % _FOLDS
        features = np.concatenate([self._features(rows[chunk], items[chunk], fold[chunk]) for chunk in chunks])
        self._varied = ~np.isnan(features).all(axis=0)
        options = {"max_iter": 40, "learning_rate": 0.15, "max_leaf_nodes": 15, "min_samples_leaf": 50}
        options |= {"early_stopping": False, "random_state": 0}
        self._good_click = HistGradientBoostingClassifier(**options).fit(features[:, self._varied], good)
        self._mean_dwell = HistGradientBoostingRegressor(loss="poisson", **options).fit(
            features[:, self._varied], dwell
        )

    def _item_records(self, rows: Array) -> Array:
        """Each item's good click rate and mean dwell without each fold of users, and last with all.

        A training row reads the record that leaves its own user out, or the trees would find its label there.
        """
        outcomes = np.column_stack([np.ones(len(rows)), self._good[rows], self._dwell[rows]])
        sums = np.zeros((_FOLDS + 1, len(self._keys) + 1, 3))
        np.add.at(sums, (self._timelines.user[rows] % _FOLDS, self._item[rows]), outcomes)
        sums = sums.sum(axis=0) - sums + _SMOOTHING * outcomes.mean(axis=0)
        record: Array = sums[..., 1:] / sums[..., :1]
        return record

    def _features(self, rows: Array, items: Array, fold: Array) -> Array:
        past, _, owner = self._timelines.histories(rows)
        columns = [self._record[fold, items], self._numbers[items]]
        # How much of the item's content, field by field, is in what the user was shown, and in what they liked.
        for weights in (np.ones(len(past)), self._good[past].astype(float)):
            history = sparse.csr_array((weights, (owner, self._item[past])), (len(rows), self._tokens.shape[0]))
            total = history.sum(axis=1)[:, None]
            overlap = ((history @ self._tokens) * self._tokens[items]) @ self._fields
            columns += [total, overlap.toarray() / (total + 1)]
        shown = np.bincount(owner, minlength=len(rows)) + 1
        columns += [np.bincount(owner, values[past], len(rows)) / shown for values in (self._good, self._dwell)]
        return np.column_stack(columns)
