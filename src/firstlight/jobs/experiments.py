"""Create, analyse and stop experiments."""

import logging
import shutil
import time
from typing import Any

import numpy as np
import pyarrow.compute as pc
from filelock import BaseFileLock, FileLock
from pydantic import ValidationError

from firstlight.data.records import Records
from firstlight.errors import InputError, Stopped
from firstlight.evaluation import planning
from firstlight.evaluation.experiment import Analysis, study_of
from firstlight.evaluation.metrics import usual_k
from firstlight.features.user_state import ACTIVITY_DAYS
from firstlight.funnel.inputs import Policy
from firstlight.home import Home
from firstlight.jobs.snapshot import Snapshot
from firstlight.runtime import experiments, releases, thresholds
from firstlight.runtime.experiments import Arm, Design, Experiment
from firstlight.runtime.model import Model
from firstlight.schema import DAY, moment
from firstlight.settings import explain

log = logging.getLogger(__name__)

RESULTS_TOPIC = "experiment_results"
# Measuring starts this long after an experiment is created, by when every worker follows it.
SETTLE_S = 10.0


def create(home: Home, design: Design, at: float | None = None, dry_run: bool = False) -> Experiment:
    """Start an experiment, at the servers' time `at`: by default the clock's. Nothing is stored if it is refused."""
    records = Records(home)
    policy = thresholds.current_policy(records)
    fields = design.model_dump() | {
        "k": design.k or _usual_k(records, design),
        "discovered_positives": design.discovered_positives or max(1, round(policy.graduation / 20)),
        "max_age_days": policy.max_age_days,
        "graduation": policy.graduation,
        "arm_salt": f"arm.{design.name}",
        "arms": [_checked(home, policy, arm) for arm in design.arms],
    }
    with _lock(home):
        fields |= _free_traffic(design, experiments.stored(records.log))
        if not dry_run:
            _copy_versions(home, design.model_copy(update={"arms": fields["arms"]}))
        experiment = Experiment(**fields, start=(time.time() if at is None else at) + SETTLE_S)
        if not dry_run:
            records.log.control(experiments.TOPIC, {design.name: experiment.model_dump(mode="json")})
    return experiment


def plan(home: Home, experiment: Experiment, effect: float) -> dict[str, Any]:
    """The change that each metric can detect, and the days needed to detect `effect`."""
    records = Records(home)
    return planning.plan(experiment, records.exposures(experiment.start), records.current("items"), effect)


def stop(home: Home, name: str, at: float | None = None) -> Experiment:
    """Return the arms' users and corpus to the champions. Stopping twice changes nothing."""
    records = Records(home)
    with _lock(home):
        experiment = find(records, name)
        if experiment.end is None:
            experiment = experiment.model_copy(update={"end": time.time() if at is None else at})
            records.log.control(experiments.TOPIC, {name: experiment.model_dump(mode="json")})
        shutil.rmtree(experiments.files_of(home, experiment), ignore_errors=True)
    return experiment


def analyze(home: Home, name: str, at: float | None = None) -> dict[str, Any]:
    """An experiment's results up to `at`, by default the newest event's time, ready for JSON."""
    experiment = find(Records(home), name)
    return _result(Snapshot(home, at), experiment)


def analyze_running(home: Home, at: float | None = None) -> list[dict[str, Any]]:
    """Analyse every running experiment, and store each result for the console. A backfill replaces no later one."""
    records = Records(home)
    if not (running := experiments.running(records.log)):
        return []
    snapshot = Snapshot(home, at)
    results = [_result(snapshot, experiment) for experiment in running]
    with _lock(home):
        earlier = records.log.controls(RESULTS_TOPIC)
        newer = {result["name"]: result for result in results}
        newer = {name: result for name, result in newer.items() if earlier.get(name, result)["at"] <= result["at"]}
        records.log.control(RESULTS_TOPIC, newer)
    return results


def analysis(snapshot: Snapshot, experiment: Experiment) -> Analysis | None:
    """Each arm's metrics by unit, for a test of the caller's own. None until the log reaches the start."""
    # A study ends just before its end, and the newest event is at the snapshot's time.
    end = min(snapshot.at + 1e-3, np.inf if experiment.end is None else experiment.end)
    if end <= experiment.start:
        return None
    study = study_of(experiment, snapshot.exposures, snapshot.catalogue, experiment.start, end)
    return Analysis(experiment, study, snapshot.records.read("decisions", until=snapshot.arrival))


def find(records: Records, name: str) -> Experiment:
    stored = experiments.stored(records.log)
    if name not in stored:
        fix = f"Choose one of {', '.join(stored)}" if stored else "Start one with `firstlight experiment create`"
        raise InputError(f"There is no experiment {name!r}. {fix}.")
    return stored[name]


def _result(snapshot: Snapshot, experiment: Experiment) -> dict[str, Any]:
    found = analysis(snapshot, experiment)
    result = {
        "name": experiment.name,
        "experiment": experiment.model_dump(mode="json"),
        "at": snapshot.at,
        "days": (found.study.end - experiment.start) / DAY if found else 0.0,
        "dwell_counts": "seconds" if snapshot.records.has_dwell else "clicks",
    }
    if found is None:
        tables = ("arms", "results", "uploads_over_time", "slices")
        return result | {name: [] for name in tables} | {"sample_ratio": {}, "crossed": {}, "withheld": {}}
    return result | found.result(snapshot.records.current("users", until=snapshot.arrival), snapshot.settings.funnel)


def _lock(home: Home) -> BaseFileLock:
    return FileLock(home.folder("locks") / "experiments.lock")


def _usual_k(records: Records, design: Design) -> int:
    exposures = records.exposures()
    in_scope = exposures if design.scope == "page" else exposures.filter(pc.field("source") == "fresh")
    return usual_k(in_scope, records.home.settings.gate.duic_k)


def _free_traffic(design: Design, stored: dict[str, Experiment]) -> dict[str, Any]:
    """The first range of buckets that no running experiment holds."""
    if design.name in stored:
        created = f"{moment(stored[design.name].start):%Y-%m-%d}"
        raise InputError(f"An experiment named {design.name} was created on {created}. Choose another name.")
    running = sorted((other for other in stored.values() if other.end is None), key=lambda other: other.low)
    for other in running:
        if design.co_diverted and other.co_diverted and (design.split, design.scope) != (other.split, other.scope):
            raise InputError(
                f"{other.name} splits the corpus by {other.split} for the {other.scope}, and it can only be split one "
                f"way at a time. Use the same split and scope, or run `firstlight experiment stop {other.name}`."
            )
    starts, ends = [0.0, *(other.high for other in running)], [*(other.low for other in running), 1.0]
    for low, limit in zip(starts, ends, strict=True):
        if (high := round(low + design.width, 9)) <= limit:
            salt = running[0].traffic_salt if running else f"traffic.{design.name}"
            return {"traffic_salt": salt, "low": low, "high": high}
    raise InputError(
        f"{design.name} needs {design.width:.1%} of the traffic, and {', '.join(other.name for other in running)} "
        f"left {max(np.subtract(ends, starts)):.1%} in one piece. Lower --share, or stop an experiment."
    )


def _checked(home: Home, policy: Policy, arm: Arm) -> Arm:
    """The arm with its settings in their own types, and its versions as numbers."""
    if not arm.slot and (arm.funnel or arm.models):
        raise InputError(f"The arm {arm.name} has the slot off, so its other changes would do nothing. Drop them.")
    if "ranker" in arm.models and home.settings.serving.ranker_url:
        raise InputError(f"The arm {arm.name} names a ranker, and serving.ranker_url would answer in its place.")
    try:
        changed = Policy(**policy.model_dump() | arm.funnel)
    except ValidationError as error:
        raise InputError(f"The arm {arm.name} has bad funnel settings:\n{explain(error)}") from error
    if changed.max_age_days > (remembered := max(policy.max_age_days, ACTIVITY_DAYS)):
        raise InputError(
            f"The arm {arm.name} sets max_age_days to {changed.max_age_days:g}, and what users have seen is kept for "
            f"{remembered:g} days. Raise funnel.max_age_days in the settings, and lower it in the control."
        )
    models = {model: _passed(home, model, version) for model, version in arm.models.items()}
    return arm.model_copy(update={"funnel": changed.model_dump(include=set(arm.funnel)), "models": models})


def _passed(home: Home, model: str, version: str) -> str:
    from firstlight.registry.versions import Registry

    found = Registry(home).get(model, version)
    if found.tags.get("verdict") != "pass":
        raise Stopped(
            f"{model} version {found.version} has not passed the gate, so it cannot serve an arm. "
            f"Run `firstlight gate {model} --version {found.version}`."
        )
    return str(found.version)


def _copy_versions(home: Home, design: Design) -> None:
    root = experiments.files_of(home, design)
    shutil.rmtree(root, ignore_errors=True)
    for model, version in {pin for arm in design.arms for pin in arm.models.items()}:
        from firstlight.registry.versions import Registry, verdict_of

        registry = Registry(home)
        with registry.download(model, version) as source:
            if releases.digest(source) != verdict_of(registry.get(model, version)).get("digest"):
                raise Stopped(f"{model} version {version} has changed since the gate judged it. Train it again.")
            shutil.copytree(source, root / model / version, ignore=shutil.ignore_patterns("keras"))
        Model.load(root / model / version, version)
