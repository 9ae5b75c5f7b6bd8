"""What runs between trainings: alias reconciliation, canary decisions, and the watch after a promotion."""

import time
from typing import Any

from firstlight.data.records import Records
from firstlight.home import Home
from firstlight.jobs.aliases import ALERTS, reconcile
from firstlight.jobs.promote import promotion_lock
from firstlight.registry.versions import Registry
from firstlight.schema import DAY

MODELS = ("two_tower", "realtime", "ranker")


def watch(home: Home, at: float | None = None) -> list[dict[str, Any]]:
    """What was done, each as `model`, `action` and `reason`. It is safe to call as often as one likes."""
    records = Records(home)
    with promotion_lock(home):
        return _mend_aliases(records)


def _mend_aliases(records: Records) -> list[dict[str, Any]]:
    registry, alerts, done = Registry(records.home), records.log.controls(ALERTS), []
    for model in MODELS:
        key = f"alias:{model}"
        if message := reconcile(records, registry, model):
            done.append({"model": model, "action": "alias_restored", "reason": message})
        # The alias is back at once, so its alert stays for long enough to be seen.
        elif key in alerts and time.time() - alerts[key]["at"] > DAY:
            records.log.control(ALERTS, {key: None})
    return done
