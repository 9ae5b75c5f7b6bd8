"""Move a model's champion."""

import getpass
import json
import logging
import time
from typing import Any

from filelock import BaseFileLock, FileLock
from mlflow.entities.model_registry import ModelVersion

from firstlight.data.records import Records
from firstlight.errors import InputError, Stopped
from firstlight.evaluation.load_check import load_check
from firstlight.home import Home
from firstlight.jobs import canary
from firstlight.jobs.aliases import reconcile
from firstlight.jobs.prune import prune
from firstlight.registry.versions import Registry, holdout_share, verdict_of
from firstlight.runtime import releases

log = logging.getLogger(__name__)

HOLDS = "holds"


def promotion_lock(home: Home) -> BaseFileLock:
    """MLflow's aliases have no compare-and-set. A thread that holds the lock may take it again."""
    return FileLock(home.folder("locks") / "promotion.lock", is_singleton=True)


def advance(home: Home, verdict: dict[str, Any]) -> dict[str, Any]:
    """What a pipeline does with a verdict: promote, start a canary, or say why not. Then prune."""
    records, registry, model, version = Records(home), Registry(home), verdict["model"], verdict["version"]
    with promotion_lock(home):
        reason = _obstacle(records, model, registry.get(model, version))
        if reason is None and canary.wanted(records, model, version):
            reason = canary.start(records, registry, model, version)
        promoted = reason is None
        if reason is None:
            promote(home, model, version, by="the gate", reason="It passed the gate.")
            reason = f"{model} version {version} is the champion."
        else:
            log.info(reason)
        prune(records, registry, model)
    return {"promoted": promoted, "reason": reason}


def promote(
    home: Home, model: str, version: str, *, by: str | None = None, reason: str | None = None, force: bool = False
) -> str:
    """Make a version the champion. Forcing overrides the verdict and a hold, but never the load check."""
    if force and not (reason or "").strip():
        raise InputError("Forcing a promotion needs a reason, for the audit trail. Give one with --reason.")
    records, registry = Records(home), Registry(home)
    with promotion_lock(home):
        found = registry.get(model, version)
        version = str(found.version)
        if force or releases.champions(records).get(model, {}).get("version") != version:
            if not force and (obstacle := _obstacle(records, model, found)):
                raise Stopped(obstacle)
            release = _release(records, model, found) | stamp(records, "force" if force else "promote", by, reason)
            _publish(records, registry, model, found, release)
            log.info("Promoted %s version %s.", model, version)
        # The log is the truth and the aliases follow it, so promoting again mends a crash at this point.
        reconcile(records, registry, model)
    return version


def stamp(records: Records, action: str, by: str | None, reason: str | None) -> dict[str, Any]:
    """Who, when and why. `since` is on the log's clock, which a replayed or simulated log does not share with ours."""
    since = records.log.newest("events", "decisions")
    return {"action": action, "by": by or getpass.getuser(), "reason": reason, "promoted": time.time(), "since": since}


def _obstacle(records: Records, model: str, found: ModelVersion) -> str | None:
    """Why a version may not become the champion, if it may not."""
    current, label = releases.champions(records).get(model, {}), f"{model} version {found.version}"
    judge = f"Run `firstlight gate {model} --version {found.version}`."
    if current.get("version") == str(found.version):
        return None
    if hold := records.log.controls(HOLDS).get(model):
        return (
            f"Promotions of {model} are on hold since a rollback by {hold['by']} ({hold['reason']}). "
            f"End the hold with `firstlight rollback {model} --release`."
        )
    if found.tags.get("verdict") != "pass":
        return f"{label} has not passed the gate. {judge}"
    if data_at(found) < current.get("data_at", 0):
        return f"{label} was trained on older data than the champion, version {current['version']}."
    if verdict_of(found).get("champion", "") != current.get("version"):
        return f"{label} was not judged against the present champion. {judge}"
    return None


def data_at(found: ModelVersion) -> float:
    """The time of a version's data. Only Firstlight's own have a cursor."""
    return float(json.loads(found.tags["cursor"])["at"] if "cursor" in found.tags else found.tags.get("data_at", 0))


def _release(records: Records, model: str, found: ModelVersion) -> dict[str, Any]:
    current, version, at = releases.champions(records).get(model, {}), str(found.version), data_at(found)
    # The reference moves only to a version that is no worse on any metric, or that someone chose against the rules.
    moves = not current or found.tags.get("verdict") != "pass" or verdict_of(found).get("matches_reference")
    return {
        "version": version,
        "previous": current.get("previous" if current.get("version") == version else "version"),
        "reference": version if moves else current.get("reference"),
        "holdout_share": holdout_share(found),
        "data_at": at,
        "index_at": at,
        "indexed": time.time(),
    }


def _publish(records: Records, registry: Registry, model: str, found: ModelVersion, release: dict[str, Any]) -> None:
    label, verdict = f"{model} version {found.version}", verdict_of(found)
    with registry.download(model, str(found.version)) as folder:
        if release["action"] == "force":
            if fault := load_check(folder, model, records.current("items")).get("fault"):
                raise Stopped(f"{label} fails the load check, which forcing does not override. {fault}")
        elif releases.digest(folder) != verdict.get("digest"):
            raise Stopped(f"The files of {label} are not those that the gate judged. Train it again.")
        releases.publish(records, model, folder, release)
