"""The generators that need no TensorFlow: WALS and SGD on one objective, and `content`, which only counts tokens.

Both minimise, over the block matrix, `sum(weight * (1 - u.v)**2)` on observed pairs, plus `gravity * sum((u.v)**2)` on
all pairs, plus L2. WALS counts an observed pair's gravity as part of its weight.
"""

from pathlib import Path

import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits

from firstlight.errors import FirstlightError, InputError
from firstlight.features.dataset import Dataset
from firstlight.features.encoder import EncodedItems, Encoder
from firstlight.features.feedback import observation_weights
from firstlight.features.tokens import group_tokens
from firstlight.models.vocabulary import build_encoder, describe
from firstlight.schema import DAY, Array
from firstlight.settings import Settings
from firstlight.settings.models import ModelSettings
from firstlight.settings.page import FactorSettings, SgdSettings, WalsSettings

_STEPS_PER_EPOCH = 16


def write_content(dataset: Dataset, settings: Settings, out: Path) -> dict[str, float]:
    return {"tokens": len(_write_vocabulary("content", dataset, settings, out)[0].tokens)}


def factorise(kind: str, dataset: Dataset, examples: Array, settings: Settings, out: Path) -> dict[str, float]:
    section: WalsSettings | SgdSettings = getattr(settings, kind)
    encoder, items = _write_vocabulary(kind, dataset, settings, out)
    keys, first, column = np.unique(dataset.timelines.entries["item"][examples], return_index=True, return_inverse=True)
    item_rows = dataset.item_row[examples[first]]
    matrix = _block_matrix(dataset, examples, column, item_rows, encoder, items, section)

    # The matrix's singular values grow as this root, and a fixed L2 would leave a small log nothing but popularity.
    l2 = len(examples) ** 0.5 / 30 if section.l2 == "auto" else section.l2
    random = np.random.default_rng(settings.seed)
    scale = np.float32(section.initial_norm / section.dim**0.5)
    rows, columns = (scale * random.standard_normal((size, section.dim), np.float32) for size in matrix.shape)
    if isinstance(section, WalsSettings):
        gravity = section.unobserved_weight
        wals(matrix, rows, columns, l2, section)
    else:
        gravity = section.gravity
        sgd(matrix, rows, columns, l2, section, random)
    if not np.isfinite(columns).all():
        raise FirstlightError(f"Training diverged: {kind}'s factors are not finite. Lower its `learning_rate`.")

    factors, ridge = columns[: len(keys)], l2 * np.eye(section.dim)
    tokens, owner = group_tokens(dataset.items.take(item_rows))
    groups, group, sizes = np.unique(tokens, return_inverse=True, return_counts=True)
    averages = sparse.csr_matrix((1 / sizes[group], (group, owner)), (len(groups), len(keys))) @ factors
    np.savez(
        out / "factors.npz",
        keys=keys,
        items=factors,
        profiles=columns[len(keys) :],
        groups=groups,
        averages=np.vstack([averages, factors.mean(axis=0)], dtype=np.float32),
        user_prior=gravity * columns.T @ columns + ridge,
        item_prior=gravity * rows.T @ rows + ridge,
    )
    return {"examples": len(examples), "ids": len(keys), "entries": matrix.nnz, "l2": l2}


def wals(matrix: sparse.csr_matrix, rows: Array, columns: Array, l2: float, settings: WalsSettings) -> None:
    """Improve the factors in place."""
    from implicit.cpu.als import AlternatingLeastSquares

    # `implicit` fixes the unobserved weight at 1, so the whole objective is divided by ours.
    confidence = matrix / settings.unobserved_weight
    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(settings.dim, l2 / settings.unobserved_weight)
        model.iterations, model.user_factors, model.item_factors = settings.epochs, rows, columns
        model.fit(confidence, show_progress=False)


def sgd(
    matrix: sparse.csr_matrix,
    rows: Array,
    columns: Array,
    l2: float,
    settings: SgdSettings,
    random: np.random.Generator,
) -> None:
    """Improve the factors in place. A step samples observed pairs, and gets gravity from the Gram matrices."""
    pairs, ridge = matrix.tocoo(), l2 * np.eye(settings.dim, dtype=np.float32)
    squares = [np.full((len(side), 1), 1e-6, np.float32) for side in (rows, columns)]
    # Each of a vector's pairs carries an equal part of its penalties.
    degrees = [np.maximum(matrix.getnnz(axis), 1) for axis in (1, 0)]
    for _ in range(settings.epochs):
        for batch in np.array_split(random.permutation(pairs.nnz), _STEPS_PER_EPOCH):
            row, column = pairs.row[batch], pairs.col[batch]
            errors = pairs.data[batch] * (np.einsum("ij,ij->i", rows[row], columns[column]) - 1)
            residuals = sparse.csr_matrix((errors, (row, column)), matrix.shape)
            sides = (rows, columns, residuals, row), (columns, rows, residuals.T.tocsr(), column)
            for (own, other, residual, index), square, degree in zip(sides, squares, degrees, strict=True):
                touched, counts = np.unique(index, return_counts=True)
                penalty = own[touched] @ (settings.gravity * other.T @ other + ridge)
                gradient = residual[touched] @ other + penalty * (counts / degree[touched])[:, None]
                square[touched] += (gradient**2).sum(axis=1, keepdims=True)
                own[touched] -= settings.learning_rate * gradient / np.sqrt(square[touched])


def _write_vocabulary(kind: str, dataset: Dataset, settings: Settings, out: Path) -> tuple[Encoder, EncodedItems]:
    card = describe(kind, dataset, settings, None)
    encoder, items, _ = build_encoder(card, dataset, np.empty(0, np.uint64), ModelSettings(), None)
    out.mkdir(parents=True, exist_ok=True)
    encoder.save(out)
    (out / "settings.json").write_text(getattr(settings, kind).model_dump_json(indent=2))
    return encoder, items


def _block_matrix(
    dataset: Dataset,
    examples: Array,
    column: Array,
    item_rows: Array,
    encoder: Encoder,
    items: EncodedItems,
    settings: FactorSettings,
) -> sparse.csr_matrix:
    """Weights. Its rows are users and then item tokens; its columns are items and then profile tokens."""
    _, first, row = np.unique(dataset.timelines.user[examples], return_index=True, return_inverse=True)
    feedback = sparse.csr_matrix((_weights(dataset, examples, settings), (row, column)))

    profiles = encoder.users([*dataset.users.to_pylist(), {}])[dataset.user_row[examples[first]]]
    owner = np.repeat(np.arange(len(first)), profiles.shape[1])
    shape = len(first), len(encoder.profiles) + 1
    of_users = sparse.csr_matrix((np.ones(profiles.size), (owner, profiles.ravel())), shape)
    of_items = sparse.csr_matrix((items.weights, items.tokens, items.offsets))[item_rows].T.tocsr()
    # A token of one item links it to nothing.
    of_items = of_items[of_items.getnnz(axis=1) > 1]

    weight = settings.feature_weight
    matrix = sparse.bmat([[feedback, weight * of_users], [weight * of_items, None]], "csr", np.float32)
    matrix.eliminate_zeros()
    return matrix


def _weights(dataset: Dataset, examples: Array, settings: FactorSettings) -> Array:
    entries = dataset.timelines.entries[examples]
    recency = 0.5 ** ((entries["time"].max() - entries["time"]) / DAY / settings.half_life_days)
    weights: Array = observation_weights(entries) * recency / recency.mean()
    if settings.weights == "rating":
        ratings = dataset.exposures["rating"].to_numpy()[examples]
        rated = np.isfinite(ratings)
        if not rated.any():
            raise InputError('`weights = "rating"` needs positives with a rating, and none has one. Use "dwell".')
        # A rating's percentile suits any scale, and the middle one leaves the weight as it is.
        ordered = np.sort(ratings[rated])
        weights[rated] *= sum(ordered.searchsorted(ratings[rated], side) for side in ("left", "right")) / len(ordered)
    return weights
