"""Firstlight's nominators as one would write them in TFRS: `tf.data`, padded histories, and `fit`."""

import numpy as np
import pandas as pd
import tensorflow as tf
import tensorflow_recommenders as tfrs

DIM, BATCH, HISTORY, TEMPERATURE = 128, 1_024, 500, 0.2


def item_tokens(items):
    """Each item's token numbers and their IDF weights."""
    columns = [
        items["provider_id"],
        items["category"],
        "d" + pd.qcut(items["duration_s"], 16, labels=False).astype(str),
    ]
    words = np.column_stack([*columns, np.stack(items["topics"])])
    tokens = pd.factorize(words.ravel())[0].reshape(words.shape)
    return tokens, np.log(len(items) / np.bincount(tokens.ravel()))[tokens].astype(np.float32)


class Nominator(tfrs.Model):
    def __init__(self, items, ids):
        super().__init__()
        tokens, weights = item_tokens(items)
        self.item_tokens, self.token_weights = tf.constant(tokens), tf.constant(weights)
        self.tokens = tf.keras.layers.Embedding(tokens.max() + 1, DIM)
        self.ids = tf.keras.layers.Embedding(len(items), DIM, embeddings_initializer="zeros") if ids else None
        self.attention = tf.keras.layers.Embedding(64, 1, embeddings_initializer="zeros")
        self.country = tf.keras.layers.Embedding(32, DIM, embeddings_initializer="zeros")
        self.task = tfrs.tasks.Retrieval(temperature=TEMPERATURE, remove_accidental_hits=True)
        self.compile(optimizer=tf.keras.optimizers.legacy.Adagrad(0.1))

    def item(self, rows):
        embedded = self.tokens(tf.gather(self.item_tokens, rows))
        vectors = tf.einsum("nt,ntd->nd", tf.gather(self.token_weights, rows), embedded)
        return tf.math.l2_normalize(vectors if self.ids is None else vectors + self.ids(rows), axis=1)

    def user(self, batch):
        distinct, place = tf.unique(tf.reshape(batch["history"], [-1]))
        vectors = tf.gather(self.item(distinct), tf.reshape(place, tf.shape(batch["history"])))
        logits = tf.reduce_sum(self.attention(batch["buckets"])[..., 0], axis=2)
        weights = tf.nn.softmax(tf.where(batch["mask"], logits, -1e9)) * tf.cast(batch["mask"], tf.float32)
        summed = tf.math.l2_normalize(tf.einsum("nh,nhd->nd", weights, vectors), axis=1)
        return tf.math.l2_normalize(summed + 0.25 * self.country(batch["country"]), axis=1)

    def compute_loss(self, batch, training=False):
        options = {"candidate_sampling_probability": batch["probability"], "candidate_ids": batch["item"]}
        return self.task(self.user(batch), self.item(batch["item"]), compute_metrics=False, **options)


class Clicks:
    """A log's clicks as flat tensors, from which a batch's padded histories are gathered."""

    def __init__(self, events, items):
        clicks = events[events["kind"] == "click"].sort_values(["user_id", "timestamp"], ignore_index=True)
        item = pd.Index(items["item_id"]).get_indexer(clicks["item_id"])
        self.table = clicks
        self._item, self._dwell = tf.constant(item), tf.constant(clicks["dwell_s"], tf.float32)
        self._time = tf.constant((clicks["timestamp"] - clicks["timestamp"].min()).dt.total_seconds(), tf.float32)
        self._earlier = tf.constant(clicks.groupby("user_id").cumcount())
        self._country = tf.constant(pd.factorize(clicks["country"], sort=True)[0])
        self._probability = tf.constant((np.bincount(item) / len(item))[item], tf.float32)

    def batch(self, rows, own=0):
        """With `own=1`, each row is the newest entry of its history, as in serving."""
        length = tf.minimum(tf.gather(self._earlier, rows) + own, HISTORY)
        position = tf.range(tf.maximum(tf.reduce_max(length), 1))[None]
        mask = position < length[:, None]
        past = tf.where(mask, rows[:, None] + own - 1 - position, 0)
        gap = tf.maximum(tf.gather(self._time, rows)[:, None] - tf.gather(self._time, past), 0)
        raw = tf.stack([tf.gather(self._dwell, past), gap, tf.cast(position, tf.float32) + 0 * gap], axis=2)
        columns = {"item": self._item, "country": self._country, "probability": self._probability}
        batch = {name: tf.gather(column, rows) for name, column in columns.items()}
        buckets = tf.cast(tf.math.log1p(raw), tf.int32) + tf.constant([0, 20, 40])
        return batch | {"history": tf.gather(self._item, past), "mask": mask, "buckets": buckets}

    def dataset(self, rows):
        shuffled = tf.data.Dataset.from_tensor_slices(rows).shuffle(len(rows), seed=0)
        return shuffled.batch(BATCH).map(self.batch, tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)
