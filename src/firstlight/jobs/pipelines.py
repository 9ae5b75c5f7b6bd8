"""The daily and hourly pipelines, in one process."""

import logging
from typing import Any

from firstlight.errors import InputError
from firstlight.features.online import OnlineUsers
from firstlight.jobs.check import check
from firstlight.jobs.gate import gate
from firstlight.jobs.promote import advance
from firstlight.jobs.snapshot import Snapshot
from firstlight.jobs.train import last_checkpoint, train
from firstlight.registry.versions import Registry
from firstlight.runtime import releases
from firstlight.schema import DAY, moment

log = logging.getLogger(__name__)


def daily(snapshot: Snapshot) -> list[dict[str, Any]]:
    """The two-tower and then the ranker, which is judged on the two-tower that won."""
    _prepare(snapshot)
    verdicts = []
    for model in ("two_tower", "ranker"):
        trained = train(snapshot, model)
        assert trained, "only a warm start can find nothing new"
        verdicts.append(_judge_and_promote(snapshot, model, trained["version"]))
    return verdicts


def hourly(snapshot: Snapshot) -> list[dict[str, Any]]:
    """The real-time nominator, from its last checkpoint. An hour with nothing new is no error."""
    _prepare(snapshot)
    if trained := train(snapshot, "realtime"):
        return [_judge_and_promote(snapshot, "realtime", trained["version"])]
    log.info("No positives have arrived since the last checkpoint.")
    # An earlier run may have stopped between training and promotion.
    checkpoint = last_checkpoint(Registry(snapshot.home))
    champion = releases.champions(snapshot.records).get("realtime", {}).get("version")
    if checkpoint and str(checkpoint.version) != champion and checkpoint.tags.get("verdict") != "inconclusive":
        return [_judge_and_promote(snapshot, "realtime", str(checkpoint.version))]
    return []


def _prepare(snapshot: Snapshot) -> None:
    check(snapshot.home, snapshot.at)
    _require_fresh_items(snapshot)
    log.debug("Updating the online store")
    OnlineUsers(snapshot.records).catch_up()
    snapshot.records.log.compact()


def _judge_and_promote(snapshot: Snapshot, model: str, version: str) -> dict[str, Any]:
    verdict = gate(snapshot, model, version)
    if verdict["verdict"] == "pass":
        advance(snapshot.home, verdict)
    return verdict


def _require_fresh_items(snapshot: Snapshot) -> None:
    published, days = snapshot.state.table["published"], snapshot.settings.funnel.max_age_days
    published = published[published <= snapshot.at]
    when = f"{moment(snapshot.at):%Y-%m-%d %H:%M} UTC"
    if not len(published):
        raise InputError(f"No item was published by {when}. Add some with `firstlight import items FILE`.")
    if (age := (snapshot.at - published.max()) / DAY) > days:
        raise InputError(
            f"Nothing is fresh at {when}: the newest item is {age:.1f} days old, and funnel.max_age_days is {days:g}. "
            "Import newer items, or raise that setting."
        )
