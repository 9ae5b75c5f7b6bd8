"""The towers and the ranker's head.

A tower takes its embedding table as an input. A training step then passes only the rows that it touches, and one
traced graph serves vocabularies of every size. An item's vector is a unit vector of taste followed by a bias.
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from firstlight.features.buckets import AGE_BUCKETS, EVIDENCE_WIDTH, HISTORY_BUCKETS, PLACE_BUCKETS, REACTIONS
from firstlight.features.trend import POPULARITY_WIDTH

Tensor = Any
Tensors = dict[str, Tensor]

_HIDDEN = 64
_TEMPERATURE = 0.2
# The most that a profile counts beside a history. Unbounded, it learns popularity and gives everyone the same items.
_PROFILE_WEIGHT = 0.25
# The deep query tower's network learns faster than the embeddings under it, and must not outrun them.
_CORRECTION_WEIGHT = 0.1
# An item's own embedding starts about as heavy as one token.
_EMBEDDING_WEIGHT = 0.2
# Each reaction's first attention logit and sign, which a small log has too few steps to find.
_REACTION_PRIORS = {"skipped": (-1.5, 1.0), "clicked": (-0.5, 1.0), "positive": (0.0, 1.0), "disliked": (-0.5, -1.0)}


def _unit(vectors: Tensor, softness: float = 1e-9) -> Tensor:
    return vectors * tf.math.rsqrt(tf.reduce_sum(vectors * vectors, axis=1, keepdims=True) + softness)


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
    """The weighted sum of an item's tokens and its own embedding. With `ids`, the bias is popularity; otherwise 0."""

    def __init__(self, dim: int, embedding_width: int, ids: bool, name: str = "item_tower") -> None:
        super().__init__(dim=dim, embedding_width=embedding_width, ids=ids, name=name)
        self.ids = ids
        self.projection = self.dense(embedding_width, dim - 1, seed=1, use_bias=False)
        if ids:
            self.speeds = self.constant("speeds", np.zeros((POPULARITY_WIDTH, 1)))
            self.trend_weight = self.constant("trend_weight", 1.0)
            self.age_bias = self.constant("age_bias", np.zeros((AGE_BUCKETS, 1)))
        self.built = True

    def call(self, inputs: Tensors) -> Tensor:
        weights, table, tokens = inputs["weights"], inputs["table"], inputs["tokens"]
        if "owner" in inputs:
            summed = _ragged_sum(weights, table, tokens, inputs["owner"], tf.shape(inputs["embedding"])[0])
        else:
            summed = tf.squeeze(tf.expand_dims(weights, 1) @ tf.gather(table, tokens), 1)
        taste = _unit(summed + _EMBEDDING_WEIGHT * self.projection(inputs["embedding"]))
        if not self.ids:
            return tf.pad(taste, [[0, 0], [0, 1]])
        # The 3 lets the mix of speeds settle within a short run, and the 1,000 keeps the bias near 0.
        mix = tf.exp(3 * self.speeds)
        share = inputs["popularity"] @ (1_000 * mix / tf.reduce_sum(mix))
        bias = self.trend_weight * tf.math.log(share) + _lookup(self.age_bias, inputs["age"])
        return tf.concat([taste, bias], axis=1)


@keras.saving.register_keras_serializable("firstlight")
class QueryTower(_Network):
    """Attention over a user's history, joined with their features. With `ids`, it learns its own temperature.

    With `deep`, the width of its vectors, a ReLU network corrects the result. It reads the history, the profile, and
    as dense features how many entries the user has of each reaction, dwell and time gap.
    """

    def __init__(self, ids: bool, deep: int = 0, name: str = "query_tower") -> None:
        super().__init__(ids=ids, deep=deep, name=name)
        self.deep = deep
        if deep:
            self.hidden = self.dense(2 * (deep - 1) + sum(HISTORY_BUCKETS), 2 * _HIDDEN, seed=6, activation="relu")
            self.narrow = self.dense(2 * _HIDDEN, _HIDDEN, seed=7, activation="relu")
            self.correction = self.dense(_HIDDEN, deep - 1, seed=None)
        # One table holds a logit for each reaction, dwell, gap and position.
        logits, signs = zip(*(_REACTION_PRIORS[name] for name in REACTIONS), strict=True)
        self.attention = self.constant("attention", np.pad(logits, (0, sum(HISTORY_BUCKETS[1:]))))
        self.signs = self.constant("signs", signs)
        self.sharpness = self.constant("sharpness", 0.0) if ids else None
        self.built = True

    def call(self, inputs: Tensors) -> Tensor:
        starts = np.cumsum([0, *HISTORY_BUCKETS[:-1]], dtype=np.int32)[:, None]
        # A softmax without its denominator, which would cancel when the sum is scaled to unit length.
        weights = tf.exp(tf.reduce_sum(_lookup(self.attention, inputs["buckets"] + starts), axis=0))
        weights *= _lookup(self.signs, inputs["buckets"][0])
        if "owner" in inputs:
            users = tf.shape(inputs["profile"])[0]
            summed = _ragged_sum(weights * inputs["counts"], inputs["vectors"], inputs["index"], inputs["owner"], users)
        else:
            summed = tf.expand_dims(weights, 0) @ inputs["vectors"]
        profile = tf.reduce_sum(tf.gather(inputs["table"], inputs["profile"]), axis=1)
        watched, profile = _unit(summed[:, :-1]), _unit(profile, softness=0.1)
        taste = _unit(watched + _PROFILE_WEIGHT * profile)
        if self.deep:
            features = tf.concat([watched, profile, _activity(inputs, starts)], axis=1)
            taste += _CORRECTION_WEIGHT * self.correction(self.narrow(self.hidden(features)))
        if self.sharpness is not None:
            taste *= tf.exp(self.sharpness)
        return tf.pad(taste / _TEMPERATURE, [[0, 0], [0, 1]], constant_values=1.0)


def _activity(inputs: Tensors, starts: Tensor) -> Tensor:
    """For each user, the log of the number of their entries in each bucket."""
    marks = tf.reduce_sum(tf.gather(tf.eye(sum(HISTORY_BUCKETS)), inputs["buckets"] + starts), axis=0)
    if "owner" in inputs:
        users = tf.shape(inputs["profile"])[0]
        counts = tf.math.unsorted_segment_sum(marks * inputs["counts"][:, None], inputs["owner"], users)
    else:
        # An unknown item, whose vector is zero, counts for nothing here either.
        counts = tf.expand_dims(tf.sign(tf.reduce_sum(tf.abs(inputs["vectors"]), axis=1)), 0) @ marks
    return tf.math.log(1 + counts) / 5


@keras.saving.register_keras_serializable("firstlight")
class RankerHead(_Network):
    """The logit of a good click and the log of dwell, for pairs of a user and a candidate."""

    def __init__(self, dim: int, name: str = "ranker_head") -> None:
        super().__init__(dim=dim, name=name)
        self.from_user = self.dense(dim, _HIDDEN, seed=3)
        self.from_item = self.dense(dim, _HIDDEN, seed=4, use_bias=False)
        self.from_both = self.dense(dim, _HIDDEN, seed=2, use_bias=False)
        self.from_match = self.dense(1 + EVIDENCE_WIDTH, _HIDDEN, seed=None, use_bias=False)
        self.hidden = self.dense(_HIDDEN, _HIDDEN // 2, seed=5, activation="relu")
        self.deep = self.dense(_HIDDEN // 2, 2, seed=None)
        self.wide = self.dense(1 + EVIDENCE_WIDTH, 2, seed=None, use_bias=False)
        self.base = self.add_weight((2,), "zeros", trainable=False, name="base")
        self.places = self.constant("places", np.zeros((PLACE_BUCKETS - 1, 2)))
        self.built = True

    def position_bias(self, places: Tensor) -> Tensor:
        """What an item's place on the page adds to both outputs. Only training adds it, so serving is free of it."""
        # The 3 lets it settle within a short run, before the other weights explain it away.
        # An unknown place, which is the last, adds nothing.
        return 3 * tf.gather(tf.pad(self.places, [[0, 1], [0, 0]]), places)

    def call(self, inputs: Tensors) -> Tensor:
        # An item's bias says how often it is chosen, not how well it suits, and in the slot it would be a day old.
        user, item = inputs["user"], tf.pad(inputs["candidates"][:, :-1], [[0, 0], [0, 1]])
        affinity = tf.reduce_sum((user * item)[:, :-1], axis=1, keepdims=True)
        match = tf.concat([affinity, inputs["evidence"]], axis=1)
        joined = self.from_user(user * _TEMPERATURE) + self.from_item(item) + self.from_both(user * item)
        joined = tf.nn.relu(joined + self.from_match(match))
        return self.base + self.wide(match) + self.deep(self.hidden(joined))


def predictions(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The head's output as the probability of a good click and the expected dwell."""
    return tf.sigmoid(logits[:, 0]), tf.exp(tf.minimum(logits[:, 1], 20.0))
