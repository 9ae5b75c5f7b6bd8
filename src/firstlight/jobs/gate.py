"""Judge a registered version against the champions, and store the verdict."""

import logging
from pathlib import Path
from typing import Any

from firstlight.evaluation.gate import Gate
from firstlight.evaluation.holdout import Holdout
from firstlight.evaluation.load_check import load_check
from firstlight.evaluation.verdict import Verdict
from firstlight.evaluation.verdict_page import verdict_page
from firstlight.jobs.snapshot import Snapshot
from firstlight.registry.versions import MissingFiles, Registry, holdout_share
from firstlight.runtime import releases
from firstlight.runtime.model import Model

log = logging.getLogger(__name__)


def gate(snapshot: Snapshot, model: str, version: str) -> dict[str, Any]:
    records, registry = snapshot.records, Registry(snapshot.home)
    found, champions = registry.get(model, version), releases.champions(records)
    version, current = str(found.version), champions.get(model, {})
    log.debug("Judging %s version %s", model, version)
    verdict: dict[str, Any] = {"model": model, "version": version}
    verdict |= {"champion": current.get("version"), "reference": current.get("reference")}
    try:
        with registry.download(model, version) as folder:
            verdict |= {"digest": releases.digest(folder), "load": load_check(folder, model, snapshot.catalogue)}
            if fault := verdict["load"].get("fault"):
                judged = Verdict(fault=fault)
            else:
                judged = _judge(snapshot, registry, model, folder, holdout_share(found), champions)
    except MissingFiles as error:
        judged = Verdict(fault=str(error))

    verdict |= judged.as_dict() | {"thresholds": snapshot.settings.gate.model_dump()}
    registry.record(model, version, verdict, verdict_page(verdict))
    records.log.control("verdicts", {model: verdict})
    return verdict


def _judge(
    snapshot: Snapshot, registry: Registry, model: str, folder: Path, share: float, champions: dict[str, dict[str, Any]]
) -> Verdict:
    if not share:
        return Verdict(
            lacking="The version does not say which users it was not trained on, so it might grade itself. "
            "Register it with `firstlight.jobs.own_model.register`."
        )
    records, current = snapshot.records, champions.get(model, {})
    reference = None
    try:
        loaded = {name: releases.load(records, release) for name, release in champions.items()}
        if current.get("reference") not in (None, current.get("version")):
            with registry.download(model, current["reference"]) as files:
                reference = Model.load(files, current["reference"])
    except Exception as error:
        # Whatever is wrong with a rival says nothing about the candidate.
        return Verdict(
            lacking=f"A champion or the reference could not be loaded ({error}). "
            "Replace it with `firstlight promote --force`."
        )
    share = min(share, current.get("holdout_share") or 1)
    holdout = Holdout.of(snapshot.dataset(model), snapshot.settings, tuple(records.log.controls("hidden")), share)
    return Gate(holdout, snapshot.policy, model, loaded, reference).judge(Model.load(folder, "candidate"))
