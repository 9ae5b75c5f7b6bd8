"""A model's weights and its training step. Tracing is slow, so a process keeps one learner for each shape of model."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from scipy import optimize, special

from firstlight.features.buckets import EVIDENCE_WIDTH
from firstlight.features.encoder import Inputs
from firstlight.models.batches import Batch
from firstlight.models.losses import click_and_dwell, sampled_softmax
from firstlight.models.towers import ItemTower, QueryTower, RankerHead, Tensor, Tensors
from firstlight.schema import Array

SIDES = ("item", "query")
_DENSE_RATE = 0.01
# Losses are divided by a constant, not by the batch's size, so that a handful of examples takes a small step.
_EXAMPLES_PER_STEP = 256


@dataclass(frozen=True)
class Shape:
    dim: int
    embedding_width: int
    ids: bool
    ranks: bool
    deep: bool = False
    hard_negatives: int = 0


class Table:
    """An embedding table of any length, trained by Adagrad with one accumulator for each row."""

    def __init__(self, dim: int) -> None:
        self.rows = tf.Variable(tf.zeros((0, dim)), shape=(None, dim), trainable=False)
        self.squares = tf.Variable(tf.zeros((0, 1)), shape=(None, 1), trainable=False)

    def update(self, index: Tensor, gradient: Tensor, rate: Tensor) -> None:
        gradient = tf.convert_to_tensor(gradient)
        self.squares.scatter_add(tf.IndexedSlices(tf.reduce_sum(gradient * gradient, 1, keepdims=True), index))
        step = gradient * (rate * tf.math.rsqrt(tf.gather(self.squares, index) + 1e-3))
        self.rows.scatter_sub(tf.IndexedSlices(step, index))


class Learner:
    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.item = ItemTower(shape.dim, shape.embedding_width, shape.ids)
        self.query = QueryTower(shape.ids, shape.dim * shape.deep)
        self.head = RankerHead(shape.dim)
        self.networks = [self.item, self.query, *([self.head] if shape.ranks else [])]
        self.tables = {side: Table(shape.dim - 1) for side in SIDES}
        self._weights = [weight for network in self.networks for weight in network.trainable_weights]
        self._optimizer = keras.optimizers.Adam(_DENSE_RATE)
        self._optimizer.build(self._weights)
        dense = [weight for network in self.networks for weight in network.weights] + self._optimizer.variables
        self._variables = {f"dense_{number}": variable for number, variable in enumerate(dense)}
        for side, table in self.tables.items():
            self._variables |= {f"{side}_rows": table.rows, f"{side}_squares": table.squares}
        self.blank = self.state()
        self._graph: Tensor = None

    def state(self) -> Inputs:
        """A copy of every weight and of the optimisers' state."""
        return {name: np.array(variable.numpy()) for name, variable in self._variables.items()}

    def restore(self, state: Inputs) -> None:
        for name, variable in self._variables.items():
            variable.assign(state[name])

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        for network in self.networks:
            network.save(folder / f"{network.name}.keras")
        np.savez(folder / "state.npz", allow_pickle=False, **self.state())

    def step(self, batch: Batch, rate: float) -> float:
        """The batch's summed loss. With a rate above zero, the model learns from it."""
        if self._graph is None:
            signature = [tf.nest.map_structure(_open_spec, batch), tf.TensorSpec(())]
            for name in ("embedding", "popularity"):
                signature[0]["item"][name] = tf.TensorSpec((None, batch["item"][name].shape[1]))
            self._graph = tf.function(self._step, autograph=False).get_concrete_function(*signature)
        return float(self._graph(tf.nest.map_structure(tf.constant, batch), tf.constant(rate, tf.float32)))

    def calibrate(self, batches: Iterable[Batch]) -> None:
        """Shift the ranker so that its mean predictions are the batches' means, which sampled negatives drag down."""
        parts = []
        for batch in batches:
            tensors, labels = tf.nest.map_structure(tf.constant, batch), batch["labels"]
            logits = self._ranking_logits(*self._vectors(tensors, self._rows(tensors)), tensors["labels"])
            parts.append(np.column_stack([logits, labels["good_click"], labels["dwell"]])[: len(labels["targets"])])
        click_logit, log_dwell, good_click, dwell = np.concatenate(parts).astype(float).T
        rate = (good_click.sum() + 0.5) / (len(good_click) + 1)
        if np.isfinite(click_logit).all():
            shift = optimize.brentq(lambda shift: special.expit(click_logit + shift).mean() - rate, -1e3, 1e3)
            self.head.base.assign_add([shift, np.log(max(dwell.mean(), 1e-3) / np.exp(log_dwell).mean())])

    def _rows(self, batch: Batch) -> Tensors:
        return {side: tf.gather(table.rows, batch["rows"][side]) for side, table in self.tables.items()}

    def _vectors(self, batch: Batch, rows: Tensors) -> tuple[Tensor, Tensor]:
        """The batch's user vectors and item vectors, given the rows of each table that it touches."""
        items = self.item.call(batch["item"] | {"table": rows["item"]})
        return self.query.call(batch["query"] | {"table": rows["query"], "vectors": items}), items

    def _step(self, batch: Batch, rate: Tensor) -> Tensor:
        rows, labels = self._rows(batch), batch["labels"]
        with tf.GradientTape() as tape:
            tape.watch(rows)
            users, items = self._vectors(batch, rows)
            loss = reported = sampled_softmax(users, items, labels, self.shape.hard_negatives)
            if self.shape.ranks:
                logits = self._ranking_logits(users, items, labels) + self.head.position_bias(labels["place"])
                reported = click_and_dwell(logits, labels["good_click"], labels["dwell"], tf.exp(self.head.base[1]))
                loss += reported
            loss /= _EXAMPLES_PER_STEP
        dense, sparse = tape.gradient(loss, [self._weights, rows])

        def learn() -> None:
            self._optimizer.apply([tf.convert_to_tensor(gradient) for gradient in dense], self._weights)
            for side, table in self.tables.items():
                table.update(batch["rows"][side], sparse[side], rate)

        tf.cond(rate > 0, learn, lambda: None)
        return reported

    def _ranking_logits(self, users: Tensor, items: Tensor, labels: Tensors) -> Tensor:
        pairs = {
            "user": tf.gather(users, labels["pair_user"]),
            "candidates": tf.gather(items, labels["pair_item"]),
            "evidence": tf.ensure_shape(labels["evidence"], (None, EVIDENCE_WIDTH)),
        }
        return self.head.call(pairs)


def _open_spec(array: Array) -> tf.TensorSpec:
    return tf.TensorSpec([None] * array.ndim, array.dtype)


@lru_cache(maxsize=8)
def learner_for(shape: Shape) -> Learner:
    return Learner(shape)
