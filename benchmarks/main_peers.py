"""What a team would try in place of the main recommender: trending, truncated SVD, `implicit` and LightFM.

Each takes the best of its grid on the period before the test's, and is then fitted again on all of the events.
"""

import json
import subprocess
import sys
from functools import cache
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from benchmarks.recall import K, score
from benchmarks.workload import PEER_ENVIRONMENT, peer_command
from implicit.cpu.als import AlternatingLeastSquares
from scipy import sparse
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer


class Log:
    """Events as matrices of users by items."""

    def __init__(self, items, events):
        self.items, self.ids, self.users = items, pd.Index(items["item_id"]), pd.Index(events["user_id"].unique())
        self.seen = self._matrix(events, np.ones(len(events)))
        self._liked, self._end = positives(events), events["timestamp"].max()

    def positives(self, half_life_days):
        """Every peer may favour recent positives, as ours does. Their mean weight is 1."""
        weights = 0.5 ** ((self._end - self._liked["timestamp"]).dt.total_seconds() / 86_400 / half_life_days)
        return self._matrix(self._liked, weights / weights.mean())

    def top(self, factors, user_ids):
        """Each user's best `K` items that they have not seen. A user with no events gets what the mean user would."""
        (users, items), rows, found = factors, self.users.get_indexer(user_ids), []
        users = np.vstack([users, users.mean(axis=0)])
        users[~users.any(axis=1)] = users[-1]
        for part in np.array_split(rows, 1 + len(rows) // 500):
            scores = users[part] @ items.T
            scores[(self.seen[part].toarray() > 0) & (part >= 0)[:, None]] = -np.inf
            found.append(np.argpartition(-scores, K)[:, :K])
        return pd.DataFrame(
            {"user_id": np.repeat(user_ids, K), "item_id": self.ids[np.ravel(np.vstack(found))], "rank": 1}
        )

    def _matrix(self, events, values):
        places = self.users.get_indexer(events["user_id"]), self.ids.get_indexer(events["item_id"])
        return sparse.csr_matrix((values, places), (len(self.users), len(self.ids)), np.float32)


def positives(events):
    clicks = events[events["kind"] == "click"]
    return clicks[clicks["dwell_s"] >= 10] if "dwell_s" in clicks else clicks


def split(events, days):
    """The events before the last `days`; and the later positives, on items known by then that the user had not seen."""
    cut = events["timestamp"].max() - pd.Timedelta(days=days)
    before, pair = events[events["timestamp"] <= cut], ["user_id", "item_id"]
    truth = positives(events[events["timestamp"] > cut])[pair].drop_duplicates()
    truth = truth[truth["item_id"].isin(before["item_id"]) & truth["user_id"].isin(positives(before)["user_id"])]
    return before, truth[~pd.MultiIndex.from_frame(truth).isin(pd.MultiIndex.from_frame(before[pair]))]


def trending(log, half_life_days):
    return np.ones((len(log.users), 1)), np.asarray(log.positives(half_life_days).sum(axis=0)).T


def svd(log, half_life_days, factors):
    model = TruncatedSVD(factors, random_state=0)
    return model.fit_transform(log.positives(half_life_days)), model.components_.T


def implicit(log, half_life_days, regularization, alpha):
    model = AlternatingLeastSquares(32, regularization, iterations=10, num_threads=1, random_state=0)
    confidence = log.positives(half_life_days) * alpha
    confidence.data += 1
    model.fit(confidence, show_progress=False)
    return model.user_factors, model.item_factors


def lightfm(log, half_life_days, **settings):
    def tokens(item):
        words = [f"{name}={item[name]}" for name in ("provider_id", "category") if name in item]
        return [*words, *(() if item["topics"] is None else item["topics"]), *item.get("title", "").lower().split()]

    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        sparse.save_npz(folder / "positives.npz", log.positives(half_life_days))
        sparse.save_npz(
            folder / "tokens.npz", TfidfVectorizer(analyzer=tokens).fit_transform(log.items.to_dict("records"))
        )
        subprocess.run([*lightfm_command(), folder, json.dumps(settings)], env=PEER_ENVIRONMENT, check=True)
        with np.load(folder / "factors.npz") as saved:
            return saved["users"], saved["items"]


@cache
def lightfm_command():
    """Its setup.py fails under PEP 517, so it needs a C compiler and a pip that can still build without."""
    command = peer_command("lightfm")
    install = ["-m", "pip", "install", "-q", "--disable-pip-version-check", "--no-use-pep517", "--no-deps"]
    subprocess.run([command[0], *install, "lightfm==1.17"], check=True, stdout=sys.stderr)
    return command


GRIDS = {
    trending: {"half_life_days": [0.25, 0.5, 1, 2, 4, 7, 14, 28, np.inf]},
    svd: {"half_life_days": [3, 14, np.inf], "factors": [2, 8, 32]},
    implicit: {"half_life_days": [14, np.inf], "regularization": [30, 150, 500], "alpha": [20, 80]},
    lightfm: {"half_life_days": [14, np.inf], "tokens": [0, 1], "epochs": [10]},
}


def peers(items, events, truth, days):
    def measure(peer, log, truth, settings):
        return score(log.top(peer(log, **settings), truth["user_id"].unique()), truth, len(items))

    earlier, held = split(events, days)
    tuning, whole, figures = Log(items, earlier), Log(items, events), {}
    for peer, grid in GRIDS.items():
        tried = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
        best = max(tried, key=lambda settings: measure(peer, tuning, held, settings)["recall"])
        figures[peer.__name__] = measure(peer, whole, truth, best) | {"settings": str(best)}
    return figures
