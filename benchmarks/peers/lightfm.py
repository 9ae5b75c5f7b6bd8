"""LightFM's WARP model on a task's matrices. It writes the user and item factors, biases included."""

import json
import sys
from pathlib import Path

import numpy as np
from lightfm import LightFM
from scipy import sparse


def main(folder, settings):
    positives, tokens = (sparse.load_npz(folder / f"{name}.npz") for name in ("positives", "tokens"))
    features = sparse.hstack([sparse.identity(tokens.shape[0]), settings["tokens"] * tokens], "csr", np.float32)
    features.eliminate_zeros()
    model = LightFM(32, loss="warp", item_alpha=1e-5, user_alpha=1e-5, random_state=0)
    positives = positives.tocoo()
    model.fit(positives.sign(), item_features=features, sample_weight=positives, epochs=settings["epochs"])
    (biases, items), users = model.get_item_representations(features), model.get_user_representations()[1]
    np.savez(folder / "factors.npz", users=np.c_[users, np.ones(len(users))], items=np.c_[items, biases])


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
