"""The losses, each summed over a batch."""

import tensorflow as tf

from firstlight.models.towers import Tensor, Tensors, predictions


def sampled_softmax(users: Tensor, items: Tensor, batch: Tensors) -> Tensor:
    """Cross-entropy of each positive among the batch's candidates, which are the first of `items`.

    `log_q` is the log of each candidate's chance of being there, and `hits` the pairs that are no true negatives.
    """
    candidates = items[: tf.shape(batch["log_q"])[0]]
    # A user's last coordinate is 1, so the correction can join the bias and spare a pass over the logits.
    candidates -= tf.pad(batch["log_q"][:, None], [[0, 0], [items.shape[1] - 1, 0]])
    logits = tf.matmul(tf.gather(users, batch["positives"]), candidates, transpose_b=True)
    logits = tf.tensor_scatter_nd_add(logits, batch["hits"], tf.fill(tf.shape(batch["hits"])[:1], -1e4))
    labels = tf.gather(batch["targets"], batch["positives"])
    return tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


def click_and_dwell(logits: Tensor, good_click: Tensor, dwell: Tensor, mean_dwell: Tensor) -> Tensor:
    """Log loss, and half the Poisson deviance of dwell, whose best answer is the mean whatever the tail."""
    click_loss = tf.nn.sigmoid_cross_entropy_with_logits(good_click, logits[:, 0])
    deviance = predictions(logits)[1] - dwell - dwell * logits[:, 1] + tf.math.xlogy(dwell, dwell)
    return tf.reduce_sum(click_loss + 0.25 * deviance / mean_dwell)
