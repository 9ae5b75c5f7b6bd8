"""Judge a registered version against the champions, and store the verdict."""

import logging
from typing import Any

from firstlight.evaluation.gate import Gate
from firstlight.evaluation.holdout import Holdout
from firstlight.jobs.snapshot import Snapshot
from firstlight.registry.versions import Registry
from firstlight.runtime import releases
from firstlight.runtime.model import Model

log = logging.getLogger(__name__)


def gate(snapshot: Snapshot, model: str, version: str) -> dict[str, Any]:
    records, registry = snapshot.records, Registry(snapshot.home)
    version = str(registry.get(model, version).version)
    log.debug("Judging %s version %s", model, version)
    champions = {name: releases.load(records, release) for name, release in releases.champions(records).items()}
    holdout = Holdout.of(snapshot.dataset(model), snapshot.settings, tuple(records.log.controls("hidden")))
    with registry.download(model, version) as folder:
        judged = Gate(holdout, snapshot.policy).judge(model, Model.load(folder, version), champions)

    champion = champions[model].version if model in champions else None
    verdict = {"model": model, "version": version, "champion": champion, **judged.as_dict()}
    registry.record(model, version, verdict)
    records.log.control("verdicts", {model: verdict})
    return verdict
