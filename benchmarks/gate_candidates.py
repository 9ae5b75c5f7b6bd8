"""Candidates for the gate's benchmark: sound retrains, broken models, and sound ones spoiled by degrees."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from firstlight.evaluation.holdout import held_out
from firstlight.features.dataset import Dataset
from firstlight.features.history import Timelines
from firstlight.runtime.model import Model
from firstlight.runtime.towers import Towers
from firstlight.schema import Array
from firstlight.settings import Settings
from firstlight.simulation.uploads import BAIT_WORDS

Lean = Callable[[pa.Table], Array]
# Dimensions added to a model's vectors, whose product is the part of a score that is chance.
_CHANCE = 32


def trained(dataset: Dataset, settings: Settings, seed: int, out: Path) -> Path:
    from firstlight.models.training import train

    labelled = dataset.labelled & ~held_out(dataset, settings)
    train("two_tower", dataclasses.replace(dataset, labelled=labelled), settings.model_copy(update={"seed": seed}), out)
    return out


def shuffled(dataset: Dataset, seed: int) -> Dataset:
    """Each exposure with another's item. Shuffling only the labels would leave taste in who was shown what."""
    order, entries = np.random.default_rng(seed).permutation(len(dataset.item_row)), dataset.timelines.entries.copy()
    entries["item"], item_row = entries["item"][order], dataset.item_row[order]
    timelines = Timelines(entries, dataset.timelines.user)
    return dataclasses.replace(dataset, timelines=timelines, item_row=item_row, labelled=item_row >= 0)


class Spoiled(Towers):
    """Scores `keep` parts of a model's own score, `noise` parts of chance, and a `lean` toward some items.

    The first two are scaled to a standard deviation of 1. With `collapsed`, items lie on a single line.
    """

    def __init__(
        self,
        folder: Path,
        catalogue: pa.Table,
        seed: int,
        keep: float = 1,
        noise: float = 0,
        lean: Lean | None = None,
        collapsed: bool = False,
    ) -> None:
        self._sound = Towers(folder)
        self.kind, self.dim, self.knows = self._sound.kind, self._sound.dim + _CHANCE + 1, self._sound.knows
        self._keep, self._noise, self._lean, self._rng = keep, noise, lean, np.random.default_rng(seed)
        self._mixers = self._rng.integers(2**63, size=_CHANCE, dtype=np.uint64) | np.uint64(1)
        self._spread = np.cov(self._sound.embed_items(catalogue).T)
        self._line = np.linalg.eigh(self._spread)[1][:, -1] if collapsed else None

    def embed_items(self, items):
        chance = ((items["key"].to_numpy()[:, None] * self._mixers) / 2**64 - 0.5) * (12 / _CHANCE) ** 0.5
        lean = self._lean(items) if self._lean else np.zeros(len(items))
        return np.column_stack([self._sound.embed_items(items), chance, lean]).astype(np.float32)

    def embed_user(self, profile, entries, positions, vectors, now):
        own = self._sound.embed_user(profile, entries, positions, vectors[:, : self._sound.dim].copy(), now)
        if self._line is not None:
            own = self._line * (own @ self._line)
        own = own * self._keep / max(float(own @ self._spread @ own) ** 0.5, 1e-9)
        return np.concatenate([own, self._noise * self._rng.normal(size=_CHANCE), [1]]).astype(np.float32)


def spoiled(kind: str, strength: float, folder: Path, dataset: Dataset, seed: int) -> Model:
    """`strength` runs from 0, for the model as it is, to 1. It means nothing to a kind that is simply broken."""
    positives = dataset.exposures["item"].filter(dataset.exposures["positive"]).to_numpy()
    counts = dict(zip(*np.unique(positives, return_counts=True), strict=True))

    def popularity(items):
        return np.log1p([counts.get(key, 0) for key in items["key"].to_numpy()])

    def bait(items):
        return pc.match_substring_regex(items["title"], "|".join(BAIT_WORDS)).to_numpy() * 1.0

    def favourites(items):
        return (items["key"].to_numpy() * np.uint64(2 * seed + 1)) / 2**64

    options = {
        "random": {"keep": 0, "noise": 1},
        "popularity": {"keep": 0, "lean": popularity},
        "collapsed": {"collapsed": True},
        "clickbait": {"lean": lambda items: 5 * bait(items)},
        "graded noise": {"noise": 1.2 * strength},
        "graded narrowing": {"lean": lambda items: 5 * strength * favourites(items)},
        "graded clickbait": {"lean": lambda items: 2 * strength * bait(items)},
        "graded brevity": {"lean": lambda items: -0.6 * strength * np.log(items["duration_s"].to_numpy())},
    }
    return Model(Spoiled(folder, dataset.catalogue, seed, **options[kind]), kind)
