"""What is being served, how old it is, and how the log is doing."""

import time
from typing import Any

from firstlight.data.records import Records
from firstlight.evaluation.metrics import summary
from firstlight.funnel.bandit import fresh_prior
from firstlight.home import Home
from firstlight.jobs.snapshot import Snapshot
from firstlight.runtime import releases, switch, thresholds
from firstlight.schema import moment
from firstlight.settings import masked

# `auto` has drifted when the log now suggests this many times more, or less.
_DRIFT = 2


def status(home: Home) -> dict[str, Any]:
    """Reads only the log's small tables, so it is quick and works while MLflow is away."""
    records, now = Records(home), time.time()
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
        "checks": records.log.controls("checks").get("last"),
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
            "lag_s": None if newest is None else now - newest,
        },
    }


def metrics(snapshot: Snapshot, k: int) -> dict[str, Any]:
    items = snapshot.state.table.copy()
    items["pending"] = 0  # a report counts every exposure, however recent
    prior = fresh_prior(items, snapshot.settings.funnel.max_age_days, snapshot.at)
    dwell_counts = "seconds" if snapshot.records.has_dwell else "clicks"
    return {"k": k, "dwell_counts": dwell_counts, "prior": prior._asdict(), **summary(snapshot.exposures, k)}
