"""What is being served, how old it is, and how the log is doing."""

import time
from typing import Any

from firstlight.data import findings
from firstlight.data.records import Records
from firstlight.funnel.inputs import Policy
from firstlight.funnel.rules import retirements
from firstlight.runtime import releases, switch, thresholds
from firstlight.schema import Array, moment
from firstlight.settings import masked

# `auto` has drifted when the log now suggests this many times more, or less.
_DRIFT = 2


def status(records: Records, clock: float | None = None) -> dict[str, Any]:
    """Reads only the log's small tables, so it is quick and works while MLflow is away.

    The log's lag goes by `clock`, for a server that was started at another time.
    """
    home, now = records.home, time.time()
    champions, facts = releases.champions(records), records.log.controls("facts")
    policy, newest = thresholds.current_policy(records), records.log.newest("events")
    ratio = facts.get("suggested_graduation", policy.graduation) / policy.graduation
    return {
        "champions": {name: release["version"] for name, release in champions.items()},
        "ages_s": {
            name: {"model": now - release["promoted"], "index": now - release["indexed"]}
            for name, release in champions.items()
        },
        "verdicts": records.log.controls("verdicts"),
        "checks": records.log.controls(findings.TOPIC).get("last"),
        "alerts": records.log.controls("alerts"),
        "holds": records.log.controls("holds"),
        "tracking_uri": masked(home.tracking_uri),
        "slot": switch.current(records.log)._asdict(),
        "thresholds": {
            "low_cap": policy.low_cap,
            "graduation": policy.graduation,
            "suggested_graduation": facts.get("suggested_graduation"),
            "drifted": home.settings.funnel.graduation == "auto" and not 1 / _DRIFT < ratio < _DRIFT,
        },
        "log": {
            **records.log.counts(),
            "newest_event": None if newest is None else moment(newest).isoformat(),
            "lag_s": None if newest is None else (now if clock is None else clock) - newest,
        },
    }


def stages(items: Array, policy: Policy, now: float) -> dict[str, Array]:
    """A mask of the items in each stage. An item is in one, or in none until it is published."""
    left, masks = items["published"] <= now, {}
    for name, dropped in retirements(items, policy, now):
        masks[name], left = left & dropped, left & ~dropped
    low = items["positives"] < policy.low_cap
    return {"low": left & low, "middle": left & ~low, **masks}
