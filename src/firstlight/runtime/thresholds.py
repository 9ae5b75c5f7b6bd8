"""`auto` thresholds, resolved once for a home; and graduation, which outlasts a change of its threshold."""

import logging
from typing import Any

import numpy as np

from firstlight.data.records import Records, query
from firstlight.funnel.inputs import Policy
from firstlight.schema import Array
from firstlight.settings.slot import FunnelSettings

log = logging.getLogger(__name__)

# Until the first training resolves `auto`, the paper's count holds.
PAPER_GRADUATION = 2_000
MIN_GRADUATION = 20


def suggested_graduation(positives: Array) -> int:
    return max(MIN_GRADUATION, round(np.percentile(positives, 90)) if len(positives) else 0)


def policy_of(settings: FunnelSettings, auto_graduation: int | None) -> Policy:
    values: dict[str, Any] = settings.model_dump()
    if settings.graduation == "auto":
        values["graduation"] = max(
            auto_graduation or PAPER_GRADUATION, 0 if settings.low_cap == "auto" else settings.low_cap
        )
    if settings.low_cap == "auto":
        values["low_cap"] = max(1, round(values["graduation"] / 10))
    return Policy(**values)


def current_policy(records: Records) -> Policy:
    return policy_of(records.home.settings.funnel, records.log.controls("facts").get("auto_graduation"))


def resolve_auto(records: Records, positives: Array) -> None:
    """Fix `auto` from each item's positives, once. Later calls only note what they would suggest, for `status`."""
    if records.home.settings.funnel.graduation != "auto":
        return
    facts, suggested = records.log.controls("facts"), suggested_graduation(positives)
    if facts.get("suggested_graduation") != suggested:
        records.log.control("facts", {"suggested_graduation": suggested})
    if "auto_graduation" not in facts:
        records.log.control("facts", {"auto_graduation": suggested})
        policy = current_policy(records)
        log.info("Resolved auto: funnel.graduation = %d, funnel.low_cap = %d.", policy.graduation, policy.low_cap)


def enforce(records: Records) -> Policy:
    """Put the settings' policy in force. If graduation has risen, first record who graduated under the old one."""
    facts, policy = records.log.controls("facts"), current_policy(records)
    provisional = records.home.settings.funnel.graduation == "auto" and "auto_graduation" not in facts
    before = facts.get("graduation", policy.graduation)
    if before < policy.graduation:
        graduates = {item_id for item_id, count in positives_by_item(records).items() if count >= before}
        records.log.control("graduated", dict.fromkeys(graduates - set(records.log.controls("graduated")), before))
    if not provisional and facts.get("graduation") != policy.graduation:
        records.log.control("facts", {"graduation": policy.graduation})
    return policy


def review_graduates(records: Records) -> None:
    """After an answer has changed the counts, keep each recorded graduation only if its old threshold is still met."""
    needed = {control.key: control.value for control in records.log.trail("graduated") if control.value}
    marked, positives = records.log.controls("graduated"), positives_by_item(records)
    due = {item_id: count if positives.get(item_id, 0) >= count else None for item_id, count in needed.items()}
    records.log.control("graduated", {item_id: count for item_id, count in due.items() if count != marked.get(item_id)})


def positives_by_item(records: Records) -> dict[str, int]:
    counts = query("SELECT item_id, count(*) FROM exposures WHERE positive GROUP BY 1", exposures=records.exposures())
    return dict(zip(*counts.to_pydict().values(), strict=True))
