"""What the judge knows of a user and an item: every feature that a contestant could read, mostly as log ratios."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse
from sklearn.preprocessing import OneHotEncoder, normalize
from sklearn.utils.extmath import randomized_svd

from firstlight.evaluation.holdout import from_slot
from firstlight.features.dataset import Dataset
from firstlight.features.encoder import find
from firstlight.features.history import CLICKED, is_positive
from firstlight.features.tokens import extra_numbers, item_numbers, item_tokens, profile_tokens, quantile_edges
from firstlight.schema import Array
from firstlight.settings import Settings

_FOLDS = 5
_CHUNK = 4_096
# A record counts as much as the average once it rests on this many exposures.
_SMOOTHING = 10
# There are many tokens, so each is scaled down, which shrinks its weight more than a dense feature's.
_TOKEN_SCALE = 0.3
_EMBEDDING_WIDTH = 16
_MAX_PROFILE_ROWS = 200_000


class JudgeFeatures:
    """Items are numbered in the order of their keys, with one more for any that is unknown."""

    def __init__(self, dataset: Dataset, settings: Settings, rows: Array) -> None:
        """`rows` are the exposures that may be learned from, in time order."""
        self._timelines, self._user_row, entries = dataset.timelines, dataset.user_row, dataset.timelines.entries
        catalogue = dataset.catalogue.sort_by("key")
        self._keys, self._embeddings = catalogue["key"].to_numpy(), _embeddings(catalogue)
        self._tokens, self._field = _tokens(catalogue, settings)
        self.item, self.good = find(self._keys, entries["item"]), is_positive(entries["flags"]).astype(float)
        self.dwell = np.minimum(entries["dwell"], np.percentile(entries["dwell"][self.good > 0], 99)).astype(float)
        self._slot, self._rate = from_slot(dataset), self.good[rows].mean() + 1e-9
        self._depth = _depth(dataset.exposures["position"].to_numpy(), self._slot)

        outcomes = (self.good, self.dwell, (entries["flags"] & CLICKED > 0).astype(float))
        self._records = [self._record(rows, outcome) for outcome in outcomes]
        rows = rows[-_MAX_PROFILE_ROWS:]
        self._profiles = _profiles(dataset.users, settings)
        shown, viewers = self._tokens[self.item[rows]], self._profiles[self._user_row[rows]]
        self._common, self._together, self._viewers = (
            shown.mean(axis=0),
            (viewers.T @ shown).tocsr(),
            viewers.sum(axis=0),
        )

    def logged(self, rows: Array, items: Array) -> sparse.csr_array:
        """For fitting. A row reads the records that leave its own user out, or it would find its label there."""
        place = np.column_stack([self._depth[rows], ~self._slot[rows] & self._slot.any()])
        fold, chunks = self._timelines.user[rows] % _FOLDS, [slice(n, n + _CHUNK) for n in range(0, len(rows), _CHUNK)]
        return sparse.vstack([self._table(rows[n], items[n], fold[n], place[n]) for n in chunks], "csr")

    def imagined(self, rows: Array, keys: Array) -> sparse.csr_array:
        """For the users of these exposures, had the slot shown them the items in `keys`."""
        return self._table(rows, find(self._keys, keys), np.full(len(rows), _FOLDS), np.zeros((len(rows), 2)))

    def _record(self, rows: Array, outcome: Array) -> tuple[Array, Array]:
        """How each item and token did against the average for its places: without each fold of users, then with all."""
        place = np.unique(self._depth[rows] + 100 * self._slot[rows], return_inverse=True)[1]
        expected = (np.bincount(place, outcome[rows]) / np.bincount(place))[place]
        sums = np.zeros((2, _FOLDS + 1, len(self._keys) + 1))
        for total, values in zip(sums, (outcome[rows], expected), strict=True):
            np.add.at(total, (self._timelines.user[rows] % _FOLDS, self.item[rows]), values)
        sums, prior = sums.sum(axis=1, keepdims=True) - sums, _SMOOTHING * expected.mean() + 1e-9
        # One hit must not make its tokens' record, so an item's say levels off with its exposures.
        by_token = [part * prior / (prior + sums[1]) @ self._tokens + 3 * prior for part in sums]
        return np.log((sums[0] + prior) / (sums[1] + prior)), np.log(by_token[0] / by_token[1])

    def _table(self, rows: Array, items: Array, fold: Array, place: Array) -> sparse.csr_array:
        tokens, profiles = self._tokens[items], self._profiles[self._user_row[rows]]
        (row, token), fields = tokens.nonzero(), self._field.max() + 1

        def by_field(values: Array | None) -> Array:
            return np.bincount(row * fields + self._field[token], values, len(rows) * fields).reshape(-1, fields)

        def lift(together: Array, total: Array, prior: float) -> Array:
            """How much more often a token came up than it does for everyone."""
            return by_field(np.log((together + prior) / (total * self._common[token] + prior))) / sizes

        sizes, columns = np.maximum(by_field(None), 1), [place, self._embeddings[items]]
        for of_item, of_token in self._records:
            columns += [of_item[fold, items], by_field(of_token[fold[row], token]) / sizes]
        for group in profiles.indices.reshape(len(rows), -1)[row].T:
            columns.append(lift(self._together[group, token], self._viewers[group], _SMOOTHING).sum(axis=1))
        # What the main feed showed a user tells of their taste, and so does what they liked.
        past, _, owner = self._timelines.histories(rows)
        for weights in (1.0 - self._slot[past], self.good[past]):
            history = sparse.csr_array((weights, (owner, self.item[past])), (len(rows), len(self._keys) + 1))
            total = history.sum(axis=1)
            columns.append(lift((history @ self._tokens)[row, token], total[row], 1))
            columns.append(((history @ self._embeddings) * self._embeddings[items]).sum(axis=1) / (total + 1))
        usual = self._rate * (np.bincount(owner, minlength=len(rows)) + _SMOOTHING)
        columns.append(np.log((total + _SMOOTHING * self._rate) / usual))
        dense = sparse.csr_array(np.column_stack(columns))
        return sparse.hstack([dense, _TOKEN_SCALE * tokens, _TOKEN_SCALE * profiles], "csr")


def _depth(positions: Array, slot: Array) -> Array:
    """How far below its usual place the main feed showed each item. The slot has one place."""
    depth, main = np.zeros(len(slot)), np.log1p(positions[~slot].clip(0, 50))
    # Where only clicks report a position, having one would give the label away.
    if len(main) and np.isnan(main).mean() < 0.01:
        depth[~slot] = np.nan_to_num(main - np.nanmedian(main))
    return depth


def _tokens(catalogue: pa.Table, settings: Settings) -> tuple[sparse.csr_array, Array]:
    """Which item holds which token, and each token's field."""
    edges = {name: quantile_edges(values) for name, values in item_numbers(catalogue, settings.features).items()}
    key, field, owner = item_tokens(catalogue, settings.features, edges, ids=False)
    _, first, column = np.unique(key, return_index=True, return_inverse=True)
    holds = sparse.csr_array((np.ones(len(key)), (owner, column)), (len(catalogue) + 1, len(first)))
    return holds, np.unique(field[first], return_inverse=True)[1]


def _profiles(users: pa.Table, settings: Settings) -> sparse.csr_array:
    """A one for each feature of each user. The last row is for a user with no record."""
    edges = {name: quantile_edges(extra_numbers(users, name)) for name in settings.features.user_numeric}
    profiles: list[dict[str, object]] = [*users.to_pylist(), {}]
    tokens = [profile_tokens(profile, settings.features, edges) for profile in profiles]
    return sparse.csr_array(OneHotEncoder().fit_transform(np.array(tokens, np.uint64)))


def _embeddings(catalogue: pa.Table) -> Array:
    """The main directions of the items' own embeddings, with zeros for an item that has none."""
    lengths = pc.list_value_length(catalogue["embedding"]).fill_null(0).to_numpy()
    if not lengths.any():
        return np.zeros((len(catalogue) + 1, 0))
    has = (lengths == np.bincount(lengths)[1:].argmax() + 1).nonzero()[0]
    values = normalize(pc.list_flatten(catalogue["embedding"].take(has)).to_numpy().reshape(len(has), -1))
    left, strengths, _ = randomized_svd(values - values.mean(axis=0), _EMBEDDING_WIDTH, random_state=0)
    reduced = np.zeros((len(catalogue) + 1, len(strengths)))
    reduced[has] = normalize(left * strengths)
    return reduced
