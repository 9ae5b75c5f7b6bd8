"""The towers and the ranker's head.

A tower takes its embedding table as an input. A training step then passes only the rows that it touches, and one
traced graph serves vocabularies of every size. An item's vector is a unit vector of taste followed by a bias.
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from firstlight.features.buckets import AGE_BUCKETS, EVIDENCE_WIDTH, HISTORY_BUCKETS, REACTIONS
from firstlight.features.tokens import FIELDS
from firstlight.features.trend import POPULARITY_WIDTH

Tensor = Any
Tensors = dict[str, Tensor]

_HIDDEN = 64
_TEMPERATURE = 0.15


def _unit(vectors: Tensor) -> Tensor:
    return vectors * tf.math.rsqrt(tf.reduce_sum(vectors * vectors, axis=1, keepdims=True) + 1e-9)


def _ragged_sum(weights: Tensor, rows: Tensor, index: Tensor, owner: Tensor, owners: Tensor) -> Tensor:
    """For each owner, the weighted sum of its rows, with no padding and no copy of a row."""
    indices = tf.stack([owner, tf.cast(index, tf.int64)], axis=1)
    shape = tf.cast(tf.stack([owners, tf.shape(rows)[0]]), tf.int64)
    return tf.sparse.sparse_dense_matmul(tf.SparseTensor(indices, weights, shape), rows)


def _lookup(table: Tensor, index: Tensor) -> Tensor:
    # The product makes the gradient dense, which is cheaper for a small table than the optimiser's sparse path.
    return tf.gather(table * 1.0, index)


class _Network(keras.Model):  # type: ignore[misc]
    def __init__(self, **config: Any) -> None:
        super().__init__(name=config["name"])
        self._arguments = tuple(config.items())

    def get_config(self) -> dict[str, Any]:
        return dict(self._arguments)

    def constant(self, name: str, values: Any) -> Tensor:
        """A trainable weight that starts at `values`."""
        values = np.asarray(values, np.float32)
        return self.add_weight(values.shape, lambda *_, **__: values, name=name)

    def dense(self, inputs: int, outputs: int, seed: int | None, **options: Any) -> Tensor:
        """A built layer, which starts at zero when it has no seed."""
        initializer = "zeros" if seed is None else keras.initializers.GlorotUniform(seed)
        layer = keras.layers.Dense(outputs, kernel_initializer=initializer, **options)
        layer.build((None, inputs))
        return layer


@keras.saving.register_keras_serializable("firstlight")
class ItemTower(_Network):
    """The IDF-weighted sum of an item's tokens and its own embedding. With `ids`, popularity joins the bias."""

    def __init__(self, dim: int, embedding_width: int, ids: bool, name: str = "item_tower") -> None:
        super().__init__(dim=dim, embedding_width=embedding_width, ids=ids, name=name)
        self.ids = ids
        self.field_weights = self.constant("field_weights", np.zeros(len(FIELDS)))
        self.projection = self.dense(embedding_width, dim - 1, seed=1, use_bias=False)
        if ids:
            self.speeds = self.constant("speeds", np.zeros((POPULARITY_WIDTH, 1)))
            self.trend_weight = self.constant("trend_weight", 1.0)
            self.age_bias = self.constant("age_bias", np.zeros((AGE_BUCKETS, 1)))
        self.built = True

    def call(self, inputs: Tensors) -> Tensor:
        weights = inputs["weights"] * tf.exp(_lookup(self.field_weights, inputs["fields"]))
        if "owner" in inputs:
            items = tf.shape(inputs["embedding"])[0]
            summed = _ragged_sum(weights, inputs["table"], inputs["tokens"], inputs["owner"], items)
        else:
            summed = tf.squeeze(tf.expand_dims(weights, 1) @ tf.gather(inputs["table"], inputs["tokens"]), 1)
        taste, bias = tf.split(summed, [summed.shape[1] - 1, 1], axis=1)
        if self.ids:
            share = inputs["popularity"] @ tf.exp(3 * self.speeds) / tf.reduce_sum(tf.exp(3 * self.speeds))
            bias = self.trend_weight * tf.math.log(share * 1e3) + _lookup(self.age_bias, inputs["age"])
        return tf.concat([_unit(taste + self.projection(inputs["embedding"])), bias], axis=1)


@keras.saving.register_keras_serializable("firstlight")
class QueryTower(_Network):
    """Attention over a user's history, joined with their features."""

    def __init__(self, dim: int, name: str = "query_tower") -> None:
        super().__init__(dim=dim, name=name)
        # One table holds a logit for each reaction, dwell, gap and position.
        self.attention = self.constant("attention", np.zeros(sum(HISTORY_BUCKETS)))
        self.signs = self.constant("signs", [-1.0 if name == "disliked" else 1.0 for name in REACTIONS])
        self.hidden = self.dense(dim - 1, _HIDDEN, seed=2, activation="relu")
        self.residual = self.dense(_HIDDEN, dim - 1, seed=None)
        self.sharpness = self.constant("sharpness", 0.0)
        self.built = True

    def call(self, inputs: Tensors) -> Tensor:
        starts = np.cumsum([0, *HISTORY_BUCKETS[:-1]], dtype=np.int32)[:, None]
        scores = tf.exp(tf.reduce_sum(_lookup(self.attention, inputs["buckets"] + starts), axis=0))
        weights = scores * _lookup(self.signs, inputs["buckets"][0])
        vectors = inputs["vectors"]
        if "owner" in inputs:
            users = tf.shape(inputs["profile"])[0]
            summed = _ragged_sum(weights, vectors, inputs["index"], inputs["owner"], users)
            total = tf.math.unsorted_segment_sum(scores, inputs["owner"], users)[:, None]
        else:
            summed = tf.expand_dims(weights, 0) @ vectors
            # An unknown item is all zeros and takes no attention. One coordinate is enough to tell.
            total = tf.expand_dims(scores, 0) @ tf.abs(tf.sign(vectors[:, :1]))
        # The softmax has one more slot, which is empty, so that a short history counts for less than a long one.
        state = (summed / (total + 1))[:, :-1]
        state += tf.reduce_sum(tf.gather(inputs["table"], inputs["profile"]), axis=1)[:, :-1]
        state += self.residual(self.hidden(state))
        taste = state * (tf.exp(self.sharpness) / _TEMPERATURE)
        return tf.pad(taste, [[0, 0], [0, 1]], constant_values=1.0)


@keras.saving.register_keras_serializable("firstlight")
class RankerHead(_Network):
    """The logit of a good click and the log of dwell, for pairs of a user and a candidate."""

    def __init__(self, dim: int, name: str = "ranker_head") -> None:
        super().__init__(dim=dim, name=name)
        self.from_user = self.dense(dim, _HIDDEN, seed=3)
        self.from_item = self.dense(dim, _HIDDEN, seed=4, use_bias=False)
        self.from_match = self.dense(1 + EVIDENCE_WIDTH, _HIDDEN, seed=None, use_bias=False)
        self.hidden = self.dense(_HIDDEN, _HIDDEN // 2, seed=5, activation="relu")
        self.deep = self.dense(_HIDDEN // 2, 2, seed=None)
        self.wide = self.dense(1 + EVIDENCE_WIDTH, 2, seed=None, use_bias=False)
        self.base = self.add_weight((2,), "zeros", trainable=False, name="base")
        self.built = True

    def call(self, inputs: Tensors) -> Tensor:
        user, item = inputs["user"], inputs["candidates"]
        affinity = tf.reduce_sum((user * item)[:, :-1], axis=1, keepdims=True)
        match = tf.concat([affinity, inputs["evidence"]], axis=1)
        joined = tf.nn.relu(self.from_user(user * _TEMPERATURE) + self.from_item(item) + self.from_match(match))
        return self.base + self.wide(match) + self.deep(self.hidden(joined))


def predictions(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The head's output as the probability of a good click and the expected dwell."""
    return tf.sigmoid(logits[:, 0]), tf.exp(tf.minimum(logits[:, 1], 20.0))
