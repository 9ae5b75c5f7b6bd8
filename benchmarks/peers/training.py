"""Train a nominator in TFRS on a folder's tables, and write each user's top 50."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import tensorflow as tf
from benchmarks.peers.towers import Clicks, Nominator

folder, kind, epochs = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
tf.keras.utils.set_random_seed(0)
items, users, events = (pd.read_parquet(folder / f"{name}.parquet") for name in ("items", "users", "events"))

started = time.perf_counter()
clicks, model = Clicks(events.merge(users), items), Nominator(items, ids=kind == "realtime")
model.fit(clicks.dataset(np.arange(len(clicks.table))), epochs=epochs, verbose=0)
seconds = time.perf_counter() - started

newest = clicks.table.drop_duplicates("user_id", keep="last")
scores = model.user(clicks.batch(tf.constant(newest.index), own=1)) @ tf.transpose(model.item(tf.range(len(items))))
seen, ids, top = events.groupby("user_id")["item_id"].agg(set), items["item_id"].to_numpy(), []
for user_id, order in zip(newest["user_id"], np.argsort(-scores.numpy()), strict=True):
    unseen = [item_id for item_id in ids[order[:1_000]] if item_id not in seen[user_id]]
    top += [(user_id, item_id, rank) for rank, item_id in enumerate(unseen[:50], 1)]
pd.DataFrame(top, columns=["user_id", "item_id", "rank"]).to_parquet(folder / "top.parquet")
print(json.dumps({"examples": len(clicks.table) * epochs, "seconds": seconds}))
