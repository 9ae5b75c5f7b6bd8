"""The towers as ONNX.

Conversion is slow, so each shape of model is converted once, with its weights as inputs. An export binds them.
"""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import keras
import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
import tf2onnx

from firstlight.errors import FirstlightError
from firstlight.features.buckets import EVIDENCE_WIDTH, HISTORY_BUCKETS
from firstlight.features.encoder import EncodedItems, Encoder, Inputs
from firstlight.features.trend import POPULARITY_WIDTH
from firstlight.models.learner import Learner
from firstlight.models.towers import Tensor, Tensors, predictions
from firstlight.schema import Array

_OPSET = 17
_CHECKED_ITEMS = 64


def _item_outputs(learner: Learner, inputs: Tensors) -> Tensors:
    return {"item": learner.item.call(inputs)}


def _query_outputs(learner: Learner, inputs: Tensors) -> Tensors:
    user = learner.query.call(inputs)
    if not learner.shape.ranks:
        return {"user": user}
    good_click, dwell = predictions(learner.head.call(inputs | {"user": user}))
    return {"user": user, "good_click": good_click, "dwell": dwell}


_OUTPUTS: dict[str, Callable[[Learner, Tensors], Tensors]] = {"item": _item_outputs, "query": _query_outputs}


def _signature(learner: Learner, side: str) -> dict[str, tuple[tuple[int | None, ...], Any]]:
    dim = learner.shape.dim
    if side == "item":
        return {
            "tokens": ((None, None), tf.int32),
            "weights": ((None, None), tf.float32),
            "embedding": ((None, learner.shape.embedding_width), tf.float32),
            "popularity": ((None, POPULARITY_WIDTH), tf.float32),
            "age": ((None,), tf.int32),
        }
    head = {"candidates": ((None, dim), tf.float32), "evidence": ((None, EVIDENCE_WIDTH), tf.float32)}
    return {
        "profile": ((1, None), tf.int32),
        "buckets": ((len(HISTORY_BUCKETS), None), tf.int32),
        "vectors": ((None, dim), tf.float32),
        **(head if learner.shape.ranks else {}),
    }


def _weights(learner: Learner, side: str) -> Tensors:
    networks = learner.networks[:1] if side == "item" else learner.networks[1:]
    weights = {f"{net.name}_{number}": weight for net in networks for number, weight in enumerate(net.weights)}
    return {name: weight for name, weight in weights.items() if weight is not learner.head.places}


@lru_cache(maxsize=16)
def _template(learner: Learner, side: str) -> bytes:
    weights = _weights(learner, side)
    signature = _signature(learner, side) | {"table": ((None, learner.shape.dim - 1), tf.float32)}
    signature |= {name: (tuple(weight.shape), tf.float32) for name, weight in weights.items()}

    def forward(*tensors: Tensor) -> Tensors:
        inputs = dict(zip(signature, tensors, strict=True))
        with keras.StatelessScope([(weight, inputs[name]) for name, weight in weights.items()]):
            return _OUTPUTS[side](learner, inputs)

    specs = [tf.TensorSpec(shape, dtype, name) for name, (shape, dtype) in signature.items()]
    traced = tf.function(forward, autograph=False).get_concrete_function(*specs)
    inputs = {tensor.name: name for name, tensor in zip(signature, traced.inputs, strict=True)}
    outputs = {
        tensor.name: name for name, tensor in zip(sorted(traced.structured_outputs), traced.outputs, strict=True)
    }
    # `from_function` would also run Grappler, which has nothing to freeze here and logs past TensorFlow's log level.
    graph = tf2onnx.tfonnx.process_tf_graph(
        traced.graph, opset=_OPSET, input_names=[*inputs], output_names=[*outputs], tensors_to_rename=inputs | outputs
    )
    return bytes(tf2onnx.optimizer.optimize_graph(graph).make_model(f"{side}_tower").SerializeToString())


def _write(learner: Learner, side: str, folder: Path) -> onnxruntime.InferenceSession:
    model = onnx.load_from_string(_template(learner, side))
    values = _weights(learner, side) | {"table": learner.tables[side].rows}
    for declared in [declared for declared in model.graph.input if declared.name in values]:
        value = np.asarray(values[declared.name].numpy())
        if not np.isfinite(value).all():
            raise FirstlightError(f"Training diverged: the {side} tower is not finite. Lower its `learning_rate`.")
        model.graph.input.remove(declared)
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, declared.name))
    onnx.save(model, folder / f"{side}_tower.onnx")
    return onnxruntime.InferenceSession(folder / f"{side}_tower.onnx", providers=["CPUExecutionProvider"])


def _export(learner: Learner, side: str, folder: Path, served: Inputs, trained: Inputs) -> Array:
    """Write one tower, and check its outputs on `served` against Keras on the same example in training's form."""
    session = _write(learner, side, folder)
    expected = _OUTPUTS[side](
        learner, tf.nest.map_structure(tf.constant, trained) | {"table": learner.tables[side].rows.value()}
    )
    outputs: list[Array] = session.run(list(expected), served)
    for (name, wanted), got in zip(expected.items(), outputs, strict=True):
        if not (np.isfinite(got).all() and np.allclose(got, wanted, rtol=1e-3, atol=1e-3)):
            gap = np.abs(got - wanted).max()
            raise FirstlightError(f"ONNX must agree with Keras, but the {side} tower's `{name}` differs by {gap}.")
    # The gate's load check repeats the comparison, in a process without TensorFlow.
    np.savez(folder / f"{side}_tower.npz", allow_pickle=False, **served, **expected)
    return outputs[0]


def export(learner: Learner, encoder: Encoder, items: EncodedItems, folder: Path) -> None:
    random = np.random.default_rng(0)
    rows = random.integers(len(items.ids), size=_CHECKED_ITEMS)
    vectors = _export(learner, "item", folder, items.padded(rows, encoder.trend), items.ragged(rows, encoder.trend))
    buckets = random.integers(np.array(HISTORY_BUCKETS)[:, None], size=(len(HISTORY_BUCKETS), len(rows)), dtype="i4")
    user = {"profile": encoder.users([{}]), "buckets": buckets, "vectors": vectors}
    if learner.shape.ranks:
        user |= {"candidates": vectors, "evidence": random.random((len(rows), EVIDENCE_WIDTH), np.float32)}
    ragged = {"index": np.arange(len(rows)), "owner": np.zeros(len(rows), np.int64), "counts": np.ones(len(rows), "f4")}
    _export(learner, "query", folder, user, user | ragged)
