"""Register a model of your own, so that it can go through the gate to serving."""

import dataclasses
import shutil
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from firstlight.evaluation.holdout import held_out
from firstlight.features.dataset import Dataset
from firstlight.features.encoder import Encoder
from firstlight.jobs.index import write_index
from firstlight.jobs.snapshot import Snapshot
from firstlight.models.vocabulary import build_encoder, describe
from firstlight.registry.versions import Registry
from firstlight.runtime.engine import NOMINATORS


def training_data(snapshot: Snapshot, model: str, dim: int) -> tuple[Dataset, Encoder]:
    """The log, with `labelled` false for the gate's users, and the vocabularies that feed towers of this width."""
    dataset, settings = snapshot.dataset(model), snapshot.settings
    dataset = dataclasses.replace(dataset, labelled=dataset.labelled & ~held_out(dataset, settings))
    card = describe(model, dataset, settings, None).model_copy(update={"dim": dim, "ids": False})
    return dataset, build_encoder(card, dataset, np.empty(0, np.uint64), getattr(settings, model), None)[0]


def register(snapshot: Snapshot, encoder: Encoder, towers: Path, metrics: Mapping[str, float] | None = None) -> str:
    """Index and register `item_tower.onnx` and `query_tower.onnx` from the folder `towers`. Returns the version."""
    model = encoder.card.kind
    snapshot.resolve_thresholds()
    with TemporaryDirectory() as scratch:
        folder = shutil.copytree(towers, Path(scratch) / "model")
        encoder.save(folder)
        if model in NOMINATORS:
            write_index(snapshot, model, folder)
        return Registry(snapshot.home).register(model, folder, {}, metrics or {}, {"data_at": str(snapshot.at)})
