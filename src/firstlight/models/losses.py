"""The losses, each summed over a batch."""

import tensorflow as tf

from firstlight.models.towers import Tensor, Tensors, predictions


def sampled_softmax(users: Tensor, items: Tensor, batch: Tensors, hard_negatives: int) -> Tensor:
    """Cross-entropy of each positive among the batch's candidates, which are the first of `items`.

    `log_q` is the log of each candidate's chance of being there, and `hits` the pairs that are no true negatives.
    With `hard_negatives`, half of the loss is against only that many of each example's highest-scoring rivals.
    """
    candidates = items[: tf.shape(batch["log_q"])[0]]
    # A user's last coordinate is 1, so the correction can join the bias and spare a pass over the logits.
    candidates -= tf.pad(batch["log_q"][:, None], [[0, 0], [items.shape[1] - 1, 0]])
    logits = tf.matmul(tf.gather(users, batch["positives"]), candidates, transpose_b=True)
    logits = tf.tensor_scatter_nd_add(logits, batch["hits"], tf.fill(tf.shape(batch["hits"])[:1], -1e4))
    labels = tf.gather(batch["targets"], batch["positives"])
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
    if hard_negatives:
        width = tf.shape(logits)[1]
        hardest = tf.math.top_k(logits - 1e4 * tf.one_hot(labels, width), tf.minimum(hard_negatives, width)).values
        margin = tf.reduce_logsumexp(hardest, axis=1) - tf.gather(logits, labels, batch_dims=1)
        losses = (losses + tf.nn.softplus(margin)) / 2
    return tf.reduce_sum(losses)


def click_and_dwell(logits: Tensor, good_click: Tensor, dwell: Tensor, mean_dwell: Tensor) -> Tensor:
    """Log loss, and half the Poisson deviance of dwell, whose best answer is the mean whatever the tail."""
    click_loss = tf.nn.sigmoid_cross_entropy_with_logits(good_click, logits[:, 0])
    deviance = predictions(logits)[1] - dwell - dwell * logits[:, 1] + tf.math.xlogy(dwell, dwell)
    return tf.reduce_sum(click_loss + 0.25 * deviance / mean_dwell)
