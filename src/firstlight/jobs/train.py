"""Features, training, index and registration for one model. Nothing here promotes."""

import dataclasses
import json
import logging
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow.compute as pc
from filelock import FileLock
from mlflow.entities.model_registry import ModelVersion

from firstlight.errors import InputError
from firstlight.evaluation.holdout import held_out
from firstlight.features.dataset import Dataset
from firstlight.features.history import is_positive
from firstlight.funnel.rules import passing, retirements
from firstlight.jobs.index import write_index
from firstlight.jobs.snapshot import Snapshot
from firstlight.registry.versions import Registry
from firstlight.runtime.engine import NOMINATORS
from firstlight.schema import Array, moment

log = logging.getLogger(__name__)


def train(snapshot: Snapshot, model: str, from_scratch: bool = False) -> dict[str, Any] | None:
    """Train and register a version. None means that a warm start had no new positives to learn from."""
    registry = Registry(snapshot.home)
    # Two trainings from one checkpoint would fork its line, and each would see the same events.
    with FileLock(snapshot.home.folder("locks") / f"train-{model}.lock"), ExitStack() as stack:
        parent = None if from_scratch or model != "realtime" else last_checkpoint(registry)
        dataset = _labelled(snapshot, model, parent)
        positives = int((dataset.labelled & is_positive(dataset.timelines.entries["flags"])).sum())
        if not positives and parent:
            return None
        if not positives:
            raise InputError(_why_no_positives(snapshot, snapshot.dataset(model)))
        snapshot.resolve_thresholds()

        log.info("Training %s on %s positives.", model, f"{positives:,}")
        from firstlight.models.training import train as fit

        folder = Path(stack.enter_context(TemporaryDirectory())) / "model"
        folder.mkdir()
        warm = stack.enter_context(registry.download(model, str(parent.version))) if parent else None
        metrics = {"positives": positives, **fit(model, dataset, snapshot.settings, folder, warm)}
        if model in NOMINATORS:
            index = write_index(snapshot, model, folder)
            metrics |= {"index_items": len(index), "index_recall": index.recall}

        log.debug("Registering %s", model)
        version = registry.register(
            model, folder, _params(snapshot, model), metrics, _lineage(snapshot, dataset, parent)
        )
    log.info("Registered %s version %s.", registry.name(model), version)
    return {"model": model, "version": version, "metrics": metrics}


def last_checkpoint(registry: Registry) -> ModelVersion | None:
    """The newest real-time version that was not rejected."""
    usable = (v for v in registry.versions("realtime") if v.tags.get("verdict") != "reject" and "cursor" in v.tags)
    return next(usable, None)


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
