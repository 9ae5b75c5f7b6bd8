"""Features, training, index and registration for one model. Nothing here promotes."""

import dataclasses
import json
import logging
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow.compute as pc
from filelock import BaseFileLock, FileLock
from mlflow.entities.model_registry import ModelVersion

from firstlight.data.records import Records
from firstlight.errors import FirstlightError, InputError
from firstlight.evaluation.holdout import held_out
from firstlight.features.dataset import Dataset
from firstlight.features.history import is_positive
from firstlight.funnel.rules import passing, retirements
from firstlight.home import Home
from firstlight.jobs.candidate import FILES, Candidate, add_index, save
from firstlight.jobs.snapshot import Snapshot
from firstlight.registry.versions import Registry, is_checkpoint
from firstlight.runtime import releases
from firstlight.schema import Array, moment

log = logging.getLogger(__name__)


def train(snapshot: Snapshot, model: str, from_scratch: bool = False) -> dict[str, Any] | None:
    """Train and register a version. None means that a warm start had no new positives to learn from."""
    with _lock(snapshot.home, model), TemporaryDirectory() as scratch:
        fit(snapshot, model, Path(scratch), from_scratch)
        metrics = add_index(snapshot, Path(scratch))
        version = register(snapshot.home, Path(scratch))
    return {"model": model, "version": version, "metrics": metrics} if version else None


def fit(snapshot: Snapshot, model: str, folder: Path, from_scratch: bool = False) -> dict[str, float]:
    """Train a candidate into `folder`, and return its metrics."""
    registry = Registry(snapshot.home)
    parent = None if from_scratch or model != "realtime" else last_checkpoint(registry)
    dataset = _labelled(snapshot, model, parent)
    positives = int((dataset.labelled & is_positive(dataset.timelines.entries["flags"])).sum())
    if not positives and parent:
        return save(None, folder)
    if not positives:
        raise InputError(_why_no_positives(snapshot, snapshot.dataset(model)))
    snapshot.resolve_thresholds()

    log.info("Training %s on %s positives.", model, f"{positives:,}")
    from firstlight.models import training

    with registry.download(model, str(parent.version)) if parent else nullcontext() as warm:
        metrics = {"positives": positives, **training.train(model, dataset, snapshot.settings, folder / FILES, warm)}
    return save(Candidate(model, _params(snapshot, model), metrics, _lineage(snapshot, dataset, parent)), folder)


def register(home: Home, folder: Path) -> str | None:
    """Register the candidate in `folder`, if there is one, and return its version."""
    if not (candidate := Candidate.load(folder)):
        return None
    registry, model, parent = Registry(home), candidate.model, candidate.tags.get("parent")
    log.debug("Registering %s", model)
    with _lock(home, model):
        # A pipeline's steps cannot hold the lock between them, so a rollback or another run may have come since.
        if parent and parent != str(getattr(last_checkpoint(registry), "version", None)):
            raise FirstlightError(f"{model} started from version {parent}, which is no longer the last checkpoint.")
        version = registry.register(model, folder / FILES, candidate.params, candidate.metrics, candidate.tags)
    log.info("Registered %s version %s.", registry.name(model), version)
    return version


def unjudged_checkpoint(home: Home) -> str | None:
    """The last checkpoint, if an earlier run stopped between its training and its promotion."""
    log.info("No positives have arrived since the last checkpoint.")
    checkpoint = last_checkpoint(Registry(home))
    champion = releases.champions(Records(home)).get("realtime", {}).get("version")
    if checkpoint and str(checkpoint.version) != champion and checkpoint.tags.get("verdict") != "inconclusive":
        return str(checkpoint.version)
    return None


def _lock(home: Home, model: str) -> BaseFileLock:
    """Two trainings from one checkpoint would fork its line, and each would see the same events."""
    return FileLock(home.folder("locks") / f"train-{model}.lock", is_singleton=True)


def last_checkpoint(registry: Registry) -> ModelVersion | None:
    """The newest real-time version that was not rejected."""
    return next(filter(is_checkpoint, registry.versions("realtime")), None)


def _labelled(snapshot: Snapshot, model: str, parent: ModelVersion | None) -> Dataset:
    dataset = snapshot.dataset(model)
    labelled = dataset.labelled & ~held_out(dataset, snapshot.settings)
    if parent:
        labelled &= ~_seen_by(snapshot, dataset, parent)
    if model == "realtime" and snapshot.settings.realtime.fresh_labels_only:
        state = snapshot.state
        fresh = np.append(passing(retirements(state.table, snapshot.policy, snapshot.at)), False)
        labelled &= fresh[state.rows(dataset.timelines.entries["item"])]
    return dataclasses.replace(dataset, labelled=labelled)


def _seen_by(snapshot: Snapshot, dataset: Dataset, checkpoint: ModelVersion) -> Array:
    """A mask of the exposures that a checkpoint's line has learned from.

    The line is placed by arrival, so late events are new; so is an exposure whose click or item came since.
    """
    cursor = json.loads(checkpoint.tags["cursor"])
    if snapshot.at < cursor["at"]:
        return np.ones(len(dataset.exposures), bool)
    before = snapshot.records.exposures(cursor["at"], until=cursor["arrival"])
    before = before.filter(pc.is_in(before["item"], snapshot.records.current("items", until=cursor["arrival"])["key"]))
    keys = dataset.exposures["exposure"]
    as_positive = pc.is_in(keys, before["exposure"].filter(before["positive"]))
    seen: Array = pc.if_else(dataset.exposures["positive"], as_positive, pc.is_in(keys, before["exposure"])).to_numpy()
    return seen


def _why_no_positives(snapshot: Snapshot, dataset: Dataset) -> str:
    positive = is_positive(dataset.timelines.entries["flags"])
    if not positive.any():
        rule = f"a click with dwell_s of {snapshot.settings.events.good_click_s:g} or more (events.good_click_s)"
        cause = f"none of the {len(positive):,} exposures is {rule if snapshot.records.has_dwell else 'a click'}"
    elif not (positive & dataset.labelled).any():
        cause = "each is on an item that is not imported, or whose first version has a later updated_at"
    else:
        cause = "each belongs to a held-out user, or is left out by realtime.fresh_labels_only"
    return f"There are no positives to train on up to {moment(snapshot.at):%Y-%m-%d %H:%M} UTC: {cause}."


def _params(snapshot: Snapshot, model: str) -> dict[str, Any]:
    settings = snapshot.settings.model_dump(mode="json") | {"funnel": snapshot.policy.model_dump(mode="json")}
    sections = (model, "events", "features", "funnel")
    params = {f"{section}.{key}": value for section in sections for key, value in settings[section].items()}
    return params | {"seed": settings["seed"], "gate.holdout_share": settings["gate"]["holdout_share"]}


def _lineage(snapshot: Snapshot, dataset: Dataset, parent: ModelVersion | None) -> dict[str, str]:
    times = dataset.timelines.entries["time"][dataset.labelled]
    return {
        "data_start": moment(times.min()).isoformat(),
        "data_end": moment(times.max()).isoformat(),
        "cursor": json.dumps({"arrival": snapshot.arrival, "at": snapshot.at}),
        **({"parent": str(parent.version)} if parent else {}),
    }
