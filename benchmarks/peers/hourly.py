"""The hourly loop on Feast's default stores and TFRS. It has no data check, registry or gate, in its favour."""

import json
import sys
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import tensorflow as tf
import tensorflow_recommenders as tfrs
from benchmarks.peers.server import open_store
from benchmarks.peers.towers import HISTORY, Clicks, Nominator
from feast import Entity, FeatureView, Field, FileSource, ValueType
from feast.types import Array, Float64, String

folder, steps = Path(sys.argv[1]), {}


@contextmanager
def step(name):
    started = time.perf_counter()
    yield
    steps[name] = round(time.perf_counter() - started, 1)


def define(name, key, fields, table):
    table.assign(at=datetime.now(UTC) - timedelta(days=30)).to_parquet(folder / f"{name}-features.parquet")
    source = FileSource(name=name, path=str(folder / f"{name}-features.parquet"), timestamp_field="at")
    entity = Entity(name=key, value_type=ValueType.STRING)
    schema = [Field(name=field, dtype=dtype) for field, dtype in ({key: String} | fields).items()]
    store.apply([entity, FeatureView(name=name, entities=[entity], schema=schema, source=source)])


# Not timed: the stores, and a checkpoint to start from. What the checkpoint has learned does not change the time.
items, users, earlier = (pd.read_parquet(folder / f"{name}.parquet") for name in ("items", "users", "events"))
store, content = open_store(folder), {"provider_id": String, "category": String, "duration_s": Float64}
define("content", "item_id", content | {"topics": Array(String)}, items)
define("profile", "user_id", {"country": String}, users)
first = Nominator(items, ids=True)
first.fit(Clicks(earlier.merge(users), items).dataset(np.arange(1_024)), verbose=0)
first.save_weights(folder / "checkpoint")

with step("import"):
    arrived = pd.read_parquet(folder / "hour.parquet")
    events = pd.concat([earlier, arrived]).drop_duplicates(["timestamp", "user_id", "item_id"])
with step("features"):
    labels = arrived[arrived["kind"] == "click"].rename(columns={"timestamp": "event_timestamp"})
    wanted = [*(f"content:{name}" for name in (*content, "topics")), "profile:country"]
    joined = store.get_historical_features(labels, wanted).to_df()
with step("online store"):
    recent = events[events["user_id"].isin(arrived["user_id"])].groupby("user_id").tail(HISTORY)
    histories = recent.groupby("user_id").agg(items=("item_id", list)).reset_index()
    define("history", "user_id", {"items": Array(String)}, histories)
    store.materialize(datetime.now(UTC) - timedelta(days=31), datetime.now(UTC), ["history"])
with step("train"):
    clicks, model = Clicks(events.merge(users), items), Nominator(items, ids=True)
    model.load_weights(folder / "checkpoint").expect_partial()
    model.fit(clicks.dataset(np.flatnonzero(clicks.table["timestamp"] >= joined["event_timestamp"].min())), verbose=0)
    model.save_weights(folder / "checkpoint")
with step("index"):
    index = tfrs.layers.factorized_top_k.ScaNN(k=50, num_leaves=int(len(items) ** 0.5), num_reordering_candidates=200)
    query = model.user(clicks.batch(tf.constant([0], tf.int64), own=1))
    index.index(model.item(tf.range(len(items))))(query)
    tf.saved_model.save(index, str(folder / "index"), options=tf.saved_model.SaveOptions(namespace_whitelist=["Scann"]))
with step("swap"):
    tf.saved_model.load(str(folder / "index"))(query)
print(json.dumps(steps))
