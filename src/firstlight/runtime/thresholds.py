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
        sql = "SELECT item_id FROM exposures GROUP BY 1 HAVING count_if(positive) >= $before"
        graduates = query(sql, {"before": before}, exposures=records.exposures())["item_id"].to_pylist()
        records.log.control("graduated", dict.fromkeys(set(graduates) - set(records.log.controls("graduated")), True))
    if not provisional and facts.get("graduation") != policy.graduation:
        records.log.control("facts", {"graduation": policy.graduation})
    return policy
