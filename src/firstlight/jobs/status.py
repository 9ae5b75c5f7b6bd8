"""Reports on the log and on what is being served."""

from typing import Any

from firstlight.evaluation.metrics import summary
from firstlight.funnel.bandit import fresh_prior
from firstlight.jobs.snapshot import Snapshot


def metrics(snapshot: Snapshot, k: int) -> dict[str, Any]:
    items = snapshot.state.table.copy()
    items["pending"] = 0  # a report counts every exposure, however recent
    prior = fresh_prior(items, snapshot.settings.funnel.max_age_days, snapshot.at)
    dwell_counts = "seconds" if snapshot.records.has_dwell else "clicks"
    return {"k": k, "dwell_counts": dwell_counts, "prior": prior._asdict(), **summary(snapshot.exposures, k)}
