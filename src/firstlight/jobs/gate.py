"""Judge a registered version against the champions, and store the verdict."""

import logging
from pathlib import Path
from typing import Any

from firstlight.evaluation.gate import Gate
from firstlight.evaluation.holdout import Holdout
from firstlight.evaluation.load_check import load_check
from firstlight.evaluation.verdict import Verdict
from firstlight.evaluation.verdict_page import verdict_page
from firstlight.funnel.page import whole_corpus
from firstlight.jobs.snapshot import Snapshot
from firstlight.registry.versions import MissingFiles, Registry, holdout_share
from firstlight.runtime import releases
from firstlight.runtime.model import Model
from firstlight.settings.page import GENERATORS

log = logging.getLogger(__name__)

# Tags that say what no replay can show. Judging a version again must not wipe them out.
_BARRED = {
    "rolled_back": "It was discarded by a rollback {}.",
    "excluded_window": "It learned from a window that was excluded: {}.",
    "canary_reject": "Real traffic rejected it. {}",
}


def gate(snapshot: Snapshot, model: str, version: str) -> dict[str, Any]:
    records, registry = snapshot.records, Registry(snapshot.home)
    found, champions = registry.get(model, version), releases.champions(records)
    version, current = str(found.version), champions.get(model, {})
    log.debug("Judging %s version %s", model, version)
    verdict: dict[str, Any] = {"model": model, "version": version}
    verdict |= {"champion": current.get("version"), "reference": current.get("reference")}
    barred = [why.format(found.tags[tag]) for tag, why in _BARRED.items() if tag in found.tags]
    try:
        with registry.download(model, version) as folder:
            verdict |= {"digest": releases.digest(folder), "load": load_check(folder, model, snapshot.catalogue)}
            if fault := verdict["load"].get("fault") or " ".join(barred):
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
    reference, seat, policy, settings = None, model, snapshot.policy, snapshot.settings
    champions = {name: release for name, release in champions.items() if name not in GENERATORS}
    if model in GENERATORS:
        # A generator fills a slot that every item is eligible for. The main list has no bandit, so its own best wins.
        seat, policy = "two_tower", whole_corpus(policy).model_copy(update={"nominated": 1, "prescored": 1})
        champions, settings = {seat: current} if current else {}, settings.model_copy(update={"funnel": policy})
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
    holdout = Holdout.of(snapshot.dataset(model), settings, tuple(records.log.controls("hidden")), share)
    return Gate(holdout, policy, seat, loaded, reference).judge(Model.load(folder, "candidate"))
