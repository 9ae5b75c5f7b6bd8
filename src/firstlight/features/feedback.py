"""A row of the feedback matrix, and the vector that fits it. Training and serving both go through here."""

import numpy as np

from firstlight.features.history import DISLIKED, is_positive
from firstlight.schema import Array

_TYPICAL_DWELL_S = 30


def observation_weights(entries: Array) -> Array:
    """About 1 for a positive, growing slowly with its dwell; 0 for anything else."""
    liked = is_positive(entries["flags"]) & (entries["flags"] & DISLIKED == 0)
    weights: Array = liked * (1 + np.log2(1 + entries["dwell"] / _TYPICAL_DWELL_S)) / 2
    return weights


def fold_in(observed: Array, weights: Array, prior: Array) -> Array:
    """One half-step of WALS for one row: the `u` that minimises `sum(weights * (1 - observed @ u)**2) + u @ prior @ u`.

    `prior` is the unobserved weight times the other side's Gram matrix, plus L2 on the diagonal.
    """
    return np.linalg.solve(prior + (observed.T * weights) @ observed, weights @ observed)
