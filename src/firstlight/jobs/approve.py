"""A person's yes to a version that the gate could not judge. It may come hours later, when much has changed."""

from firstlight.data.records import Records
from firstlight.errors import Stopped
from firstlight.home import Home
from firstlight.jobs.promote import HOLDS, data_at, promote, promotion_lock
from firstlight.registry.versions import Registry, verdict_of
from firstlight.runtime import releases


def approve(home: Home, model: str, version: str, by: str) -> None:
    """An approval stands in for the verdict alone: it overrides no rejection, no hold and no newer champion."""
    records, label = Records(home), f"The approval of {model} version {version} has lapsed"
    with promotion_lock(home):
        found, current = Registry(home).get(model, version), releases.champions(records).get(model, {})
        if current.get("version") == version:
            return
        if (verdict := found.tags.get("verdict")) != "inconclusive":
            raise Stopped(f"{label}: its verdict is now {verdict}.")
        if records.log.controls(HOLDS).get(model):
            raise Stopped(f"{label}: promotions are on hold since a rollback.")
        outdated = data_at(found) < current.get("data_at", 0)
        if outdated or verdict_of(found)["champion"] != current.get("version"):
            raise Stopped(f"{label}: the champion, version {current['version']}, is newer.")
        promote(home, model, version, by=by, reason="Approved after an inconclusive verdict.", force=True)
