"""Train a model on a dataset, and write it as a version's folder."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from firstlight.errors import InputError
from firstlight.features.dataset import Dataset
from firstlight.features.history import is_positive
from firstlight.models.batches import Batches
from firstlight.models.export import export
from firstlight.models.factorisation import factorise, write_content
from firstlight.models.learner import Learner, Shape, learner_for
from firstlight.models.vocabulary import Checkpoint, build_encoder, choose_ids, describe, initial_tables
from firstlight.schema import Array
from firstlight.settings import Settings
from firstlight.settings.models import RankerSettings
from firstlight.settings.page import GENERATORS

logger = logging.getLogger(__name__)

KINDS = ("two_tower", "realtime", "ranker", *GENERATORS)
_HELD_OUT_SHARE, _MIN_HELD_OUT_ITEMS, _MAX_HELD_OUT_EXAMPLES = 0.1, 10, 20_000
# An epoch must cut the held-out loss by this share to be worth another.
_MIN_GAIN = 0.005
_CALIBRATION_EXAMPLES, _TRIAL_EXAMPLES = 8_192, 50_000
# IDF weights must win by a margin, since they lower the loss a little even where they lower recall.
_IDF_POWERS, _IDF_MARGIN = (0.1, 0.7), 0.015
# A process's runs share their learners.
_one_run = threading.Lock()


def train(kind: str, dataset: Dataset, settings: Settings, out: Path, warm: Path | None = None) -> dict[str, float]:
    """Learn from the labelled exposures, write the model into `out`, and return the run's metrics.

    With `warm`, an earlier version's folder, make one pass from where that version stopped.
    """
    started = time.perf_counter()
    if kind == "content":
        metrics = write_content(dataset, settings, out)
    elif kind in ("wals", "sgd_mf"):
        metrics = factorise(kind, dataset, _examples(kind, dataset, settings), settings, out)
    else:
        metrics = _train_towers(kind, dataset, settings, out, warm)
    return {name: float(value) for name, value in metrics.items()} | {"seconds": time.perf_counter() - started}


def _train_towers(kind: str, dataset: Dataset, settings: Settings, out: Path, warm: Path | None) -> dict[str, float]:
    examples = _examples(kind, dataset, settings)
    checkpoint = Checkpoint.load(warm) if warm else None
    if checkpoint and checkpoint.encoder.card.kind != kind:
        raise InputError(f"A {kind} model cannot start from {warm}, which is a {checkpoint.encoder.card.kind} model.")
    card = describe(kind, dataset, settings, checkpoint)
    ids, referred_at = choose_ids(dataset, examples, settings, checkpoint) if card.ids else np.zeros((2, 0), np.uint64)
    section = getattr(settings, kind)
    with _one_run:
        hard = getattr(section, "hard_negatives", 0)
        learner = learner_for(
            Shape(card.dim, card.embedding_width, card.ids, kind == "ranker", kind == "softmax", hard)
        )

        def start(idf_power: float) -> _Run:
            weighted = card.model_copy(update={"idf_power": idf_power})
            encoder, items, norms = build_encoder(weighted, dataset, ids, section, checkpoint)
            random = np.random.default_rng(settings.seed)
            dense = checkpoint.state if checkpoint else learner.blank
            learner.restore(dense | initial_tables(encoder, norms, checkpoint, random))
            return _Run(learner, Batches(dataset, encoder, items, section, random), examples, warm=bool(checkpoint))

        idf_power = card.idf_power if checkpoint else section.idf_power
        run = start(_choose_idf_power(start) if idf_power == "auto" else idf_power)
        metrics, batches = run.fit(), run.batches
        encoder, items = batches.encoder, batches.items
        encoder.trend.add(*batches.positives(examples if card.ids else examples[:0]), card.at)
        out.mkdir(parents=True, exist_ok=True)
        export(learner, encoder, items, out)
        learner.save(out / "keras")
    np.save(out / "keras" / "referred_at.npy", referred_at)
    encoder.save(out)
    metrics |= {"examples": len(examples), "tokens": len(encoder.tokens) - len(ids), "ids": len(ids)}
    return metrics | {"idf_power": encoder.card.idf_power}


def _examples(kind: str, dataset: Dataset, settings: Settings) -> Array:
    """The exposures that the model learns from: the labelled positives, or for the ranker all that are labelled."""
    if kind not in KINDS:
        raise InputError(f"There is no model '{kind}'. Choose one of {', '.join(KINDS)}.")
    positive, known = is_positive(dataset.timelines.entries["flags"]), dataset.item_row >= 0
    labelled = dataset.labelled & known
    if (positive & labelled).any():
        return (labelled if kind == "ranker" else positive & labelled).nonzero()[0]
    if not positive.any():
        cause = (
            f"none of the {len(positive):,} exposures is a click with {settings.events.good_click_s:g} s of dwell "
            "or more. Import more events, or lower `events.good_click_s`"
        )
    elif not (positive & known).any():
        cause = f"all {positive.sum():,} are on items unknown at the time. Import those items"
    else:
        cause = f"all {positive.sum():,} are held out for the gate or otherwise not labels. Import more events"
    raise InputError(f"Training {kind} needs positives, and {cause}.")


def _choose_idf_power(start: Callable[[float], "_Run"]) -> float:
    """Whether rare tokens carry taste, as tags do, or mostly let the model memorise items, as title words do."""
    flat, weighted = _IDF_POWERS
    return weighted if start(weighted).trial() < start(flat).trial() * (1 - _IDF_MARGIN) else flat


@dataclass
class _Run:
    learner: Learner
    batches: Batches
    examples: Array
    warm: bool

    def __post_init__(self) -> None:
        dataset = self.batches.dataset
        # Only items that have had their chance are negatives: an unseen upload has not been turned down.
        self.pool = self.batches.encoder.trend.counts[self.batches.items.ids, -1] > 0
        self.pool[dataset.catalogue_size :] = False
        self.pool[dataset.item_row[dataset.labelled & (dataset.item_row >= 0)]] = True
        self.held = self._hold_out(self.examples)
        if self.learner.shape.ranks and not self.warm:
            self._start_at_base_rates(self.examples)

    def trial(self) -> float:
        """The held-out loss after one short epoch, or infinity in a log too small to hold items out."""
        examples = self.batches.random.permutation(self.examples)[:_TRIAL_EXAMPLES]
        judged = self.held[self.batches.dataset.item_row[examples]]
        if judged.all() or not judged.any():
            return np.inf
        return self._stop_early(examples, self.pool, self.held, epochs=1)["held_out_loss"]

    def fit(self) -> dict[str, float]:
        examples, pool, held, warm = self.examples, self.pool, self.held, self.warm
        card, settings = self.batches.encoder.card, self.batches.settings
        epochs = settings.id_epochs if card.ids and isinstance(settings, RankerSettings) else settings.epochs
        metrics: dict[str, float] = {}
        # Held-out items cannot judge a model that leans on IDs.
        if warm or (card.ids and card.kind != "two_tower") or epochs == 1 or not held.any():
            metrics["epochs"] = 1 if warm else epochs
            for _ in range(int(metrics["epochs"]) - 1):
                self._epoch(examples, pool)
        else:
            metrics = self._stop_early(examples, pool, held, epochs - 1)
        metrics["loss"] = self._epoch(examples, pool)
        # A log of clicks alone has no rate to match.
        if card.kind == "ranker" and not is_positive(self.batches.entries["flags"][examples]).all():
            sample = self.batches.random.permutation(examples)[:_CALIBRATION_EXAMPLES]
            parts = np.split(sample, range(2_048, len(sample), 2_048))
            trend = self.batches.encoder.trend
            self.learner.calibrate(self.batches.batch(rows, np.zeros(1), trend, training=False) for rows in parts)
        return metrics

    def _hold_out(self, examples: Array) -> Array:
        """The item rows that judge when to stop, with every version of an item on one side. None in a tiny log."""
        keys = np.unique(self.batches.entries["item"][examples])
        count = int(len(keys) * _HELD_OUT_SHARE)
        chosen = self.batches.random.permutation(keys)[: count if count >= _MIN_HELD_OUT_ITEMS else 0]
        return np.isin(self.batches.keys, chosen)

    def _stop_early(self, examples: Array, pool: Array, held: Array, epochs: int) -> dict[str, float]:
        """Train without the held-out items, and go back to the epoch that predicted them best."""
        judging = held[self.batches.dataset.item_row[examples]]
        judges = self.batches.random.permutation(examples[judging])[:_MAX_HELD_OUT_EXAMPLES]
        self.batches.hidden[:] = held
        validation = list(self.batches.epoch(judges, pool & held, training=False))
        best, best_epoch, state = np.inf, 0, self.learner.blank
        for epoch in range(1, epochs + 1):
            self._epoch(examples[~judging], pool & ~held)
            loss = sum(self.learner.step(batch, rate=0) for batch in validation) / len(judges)
            logger.debug("Training %s: epoch %d, held-out loss %.4f", self.batches.encoder.card.kind, epoch, loss)
            if epoch > 1 and not loss < best:
                self.learner.restore(state)
                break
            gain, best, best_epoch, state = best - loss, loss, epoch, self.learner.state()
            if gain < _MIN_GAIN * loss:
                break
        self.batches.hidden[:] = False
        return {"held_out_loss": best, "epochs": best_epoch + 1}

    def _epoch(self, examples: Array, pool: Array) -> float:
        batches, rate = self.batches.epoch(examples, pool, training=True), self.batches.settings.learning_rate
        return sum(self.learner.step(batch, rate) for batch in batches) / len(examples)

    def _start_at_base_rates(self, examples: Array) -> None:
        positives = is_positive(self.batches.entries["flags"][examples]).sum()
        odds = (positives + 1) / (len(examples) - positives + 1)
        self.learner.head.base.assign(np.log([min(odds, 1), max(self.batches.dwell[examples].mean(), 1e-3)]))
