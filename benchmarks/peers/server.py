"""The stock stack serving the same funnel: FastAPI, Feast on SQLite, and TFRS's ScaNN layer in `tf.function`.

It searches Firstlight's own item vectors, and its towers have the same sizes. Their weights are untrained, which
costs the same. It keeps no decision log and marks nothing seen, which is in its favour.
"""

import argparse
import secrets
import time
import uuid
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import tensorflow as tf
import tensorflow_recommenders as tfrs
import uvicorn
from fastapi import FastAPI, Header, HTTPException
from feast import Entity, FeatureStore, FeatureView, Field, FileSource, RepoConfig, ValueType
from feast.types import Array, Float32, Float64, Int64, String
from pydantic import BaseModel

NOMINATED, SEARCHED, PRESCORED, GRADUATION = 50, 62, 10, 2_000
HISTORY = {"items": Array(Int64), "dwell": Array(Float32), "time": Array(Float64), "country": Int64}
COUNTERS = {"impressions": Int64, "positives": Int64}
OFFSETS = np.array([[0], [20], [40]], np.int32)


def open_store(folder):
    config = RepoConfig(
        project="peer",
        provider="local",
        registry=str(folder / "registry.db"),
        online_store={"type": "sqlite", "path": str(folder / "online.db")},
        entity_key_serialization_version=3,
    )
    return FeatureStore(config=config)


def prepare(folder):
    store = open_store(folder)
    for name, key, kind, fields in (("users", "user_id", String, HISTORY), ("counters", "item", Int64, COUNTERS)):
        entity = Entity(name=key, value_type=ValueType.STRING if kind is String else ValueType.INT64)
        schema = [Field(name=field, dtype=dtype) for field, dtype in ({key: kind} | fields).items()]
        source = FileSource(name=name, path=str(folder / f"{name}.parquet"), timestamp_field="at")
        store.apply([entity, FeatureView(name=name, entities=[entity], schema=schema, source=source)])
        store.write_to_online_store(name, pd.read_parquet(source.path).assign(at=datetime.now(UTC)))


class Attention(tf.keras.layers.Layer):
    def __init__(self, vectors):
        super().__init__()
        self.vectors = tf.Variable(vectors, trainable=False)
        self.logits = tf.keras.layers.Embedding(64, 1, embeddings_initializer="zeros")
        self.country = tf.keras.layers.Embedding(32, vectors.shape[1], embeddings_initializer="zeros")

    def call(self, items, dwell, gap, country):
        position = tf.cast(tf.range(tf.size(items))[::-1], tf.float32)
        buckets = tf.cast(tf.math.log1p(tf.stack([dwell, gap, position])), tf.int32) + OFFSETS
        weights = tf.nn.softmax(tf.reduce_sum(self.logits(buckets), axis=0), axis=0)
        summed = tf.matmul(weights, tf.gather(self.vectors, items), transpose_a=True)[0]
        return tf.math.l2_normalize(summed) + self.country(country)


def tuned_index(vectors, queries):
    """The fewest leaves that give a recall@50 of 0.95, with the tree and rescoring that Firstlight's index has."""
    cutoffs = np.array([np.partition(vectors @ query, -NOMINATED)[-NOMINATED] for query in queries])
    for searched in (4, 6, 9, 14, 20, 30, 45, 70, 110, 200):
        options = {"num_leaves": int(len(vectors) ** 0.5), "num_leaves_to_search": searched}
        index = tfrs.layers.factorized_top_k.ScaNN(k=SEARCHED, num_reordering_candidates=4 * SEARCHED, **options)
        scores, _ = index.index(tf.constant(vectors))(tf.constant(queries), k=NOMINATED)
        if (recall := np.mean(scores.numpy() >= cutoffs[:, None] - 1e-5)) >= 0.95:
            return index, float(recall)
    raise SystemExit("The peer's index did not reach a recall of 0.95.")


def create_app(folder, key):
    store, rng, app = open_store(folder), np.random.default_rng(), FastAPI()
    vectors, ranker_vectors = np.load(folder / "two_tower.npy"), np.load(folder / "ranker.npy")
    query_tower, ranker_tower = Attention(vectors), Attention(ranker_vectors)
    layers = [tf.keras.layers.Dense(64, "relu"), tf.keras.layers.Dense(32, "relu"), tf.keras.layers.Dense(2)]
    head = tf.keras.Sequential(layers)
    history_spec = [tf.TensorSpec([None], tf.int64), *[tf.TensorSpec([None])] * 2, tf.TensorSpec([], tf.int64)]
    sample = pd.read_parquet(folder / "users.parquet")["items"][:200]
    queries = np.array([vectors[items].sum(axis=0) for items in sample])
    index, recall = tuned_index(vectors, queries / np.linalg.norm(queries, axis=1, keepdims=True))
    counters = pd.read_parquet(folder / "counters.parquet")[list(COUNTERS)].to_numpy()

    @tf.function(input_signature=[*history_spec, tf.TensorSpec([], tf.int32)])
    def nominate(items, dwell, gap, country, k):
        return index(query_tower(items, dwell, gap, country), k=k)[1]

    @tf.function(input_signature=[*history_spec, tf.TensorSpec([None], tf.int32), tf.TensorSpec([None, 2])])
    def rank(items, dwell, gap, country, candidates, counts):
        user, item = ranker_tower(items, dwell, gap, country), tf.gather(ranker_tower.vectors, candidates)
        logits = head(tf.concat([user + 0 * item, item, user * item, tf.math.log1p(counts)], axis=1))
        return tf.sqrt(tf.sigmoid(logits[:, 0]) * tf.exp(logits[:, 1]))

    class Body(BaseModel):
        user_id: str

    def read_counters(found):
        if app.state.counters_in_memory:
            return counters[found]
        rows = store.get_online_features([f"counters:{name}" for name in COUNTERS], {"item": found.tolist()}).to_dict()
        return np.column_stack([rows[name] for name in COUNTERS])

    @app.post("/v1/recommend")
    async def recommend(body: Body, authorization: Annotated[str, Header()]):
        if not secrets.compare_digest(authorization, f"Bearer {key}"):
            raise HTTPException(401)
        user = store.get_online_features([f"users:{name}" for name in HISTORY], [{"user_id": body.user_id}]).to_dict()
        seen, gap = np.array(user["items"][0]), time.time() - np.array(user["time"][0])
        history = seen, np.array(user["dwell"][0], np.float32), gap.astype(np.float32), np.int64(user["country"][0])
        k = SEARCHED
        for _ in range(4):
            found = nominate(*history, np.int32(k)).numpy()
            if len(found := found[~np.isin(found, seen)][:NOMINATED]) == NOMINATED:
                break
            k = min(4 * k, 3 * k * NOMINATED // (2 * len(found) + 1))
        counts = read_counters(found)
        rewards = rng.beta(2 + counts[:, 1], 2 + counts[:, 0] - counts[:, 1]) * (counts[:, 1] < GRADUATION)
        best = np.argsort(-rewards)[:PRESCORED]
        scores = rank(*history, found[best], counts[best].astype(np.float32)).numpy()
        item = {"item_id": f"i{found[best[scores.argmax()]]}", "score": float(scores.max())}
        return {"request_id": uuid.uuid4().hex, "items": [item], "fallbacks": []}

    @app.get("/readyz")
    async def readyz(counters_in_memory: bool = False):
        """Also switches between the stock peer and the stronger one, which share an index."""
        app.state.counters_in_memory = counters_in_memory
        return {"recall": recall}

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("port", type=int)
    parser.add_argument("key")
    arguments = parser.parse_args()
    # The server is measured on one core, where more threads would only get in each other's way.
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    prepare(arguments.folder)
    uvicorn.run(create_app(arguments.folder, arguments.key), port=arguments.port, log_level="warning")
