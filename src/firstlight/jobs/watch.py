"""What runs between trainings: the watch after a promotion, canary decisions, and alias reconciliation."""

import time
from typing import Any

import pyarrow.compute as pc

from firstlight.data.records import Records
from firstlight.errors import Stopped
from firstlight.evaluation.live import clear_drop
from firstlight.home import Home
from firstlight.jobs import canary
from firstlight.jobs.aliases import ALERTS, CANARIES, alert, reconcile
from firstlight.jobs.promote import promote, promotion_lock
from firstlight.jobs.rollback import rollback
from firstlight.jobs.snapshot import Snapshot
from firstlight.registry.versions import MissingFiles, Registry
from firstlight.runtime import releases
from firstlight.runtime.engine import NOMINATORS
from firstlight.schema import DAY
from firstlight.settings.page import GENERATORS

MODELS = (*NOMINATORS, "ranker")


def watch(home: Home, at: float | None = None) -> list[dict[str, Any]]:
    """What was done, each as `model`, `action` and `reason`. It is safe to call as often as one likes."""
    records = Records(home)
    with promotion_lock(home):
        done: list[dict[str, Any]] = []
        if releases.champions(records):
            snapshot = Snapshot(home, at)
            # Rollbacks go first, since they do not need MLflow. The ranker is last: a nominator's drop is its too.
            for model in MODELS:
                if model in NOMINATORS or not done:
                    done += _roll_back(snapshot, model)
            for model, running in records.log.controls(CANARIES).items():
                done += _decide(records, model, running, snapshot.at)
        return done + _mend_aliases(records)


def _roll_back(snapshot: Snapshot, model: str) -> list[dict[str, Any]]:
    if not (watched := _watched(snapshot, model)):
        return []
    exposures, in_slot = snapshot.exposures, pc.field("source") == "fresh"
    # Impressions after the newest click have not had their feedback.
    clicked = pc.max(exposures["clicked_at"]).value or 0
    end = clicked / 1e6 - snapshot.settings.events.feedback_delay_s
    # An experiment changes who is served from which corpus, so only those outside it are compared.
    slot = exposures.filter(in_slot & pc.field("arm").is_null())
    slot = slot.filter(pc.field("nominator") == model) if model in NOMINATORS else slot
    providers = snapshot.state.table["provider"][snapshot.state.rows(slot["item"].to_numpy())]
    slot, main = slot.append_column("provider", [providers]), exposures.filter(~in_slot | pc.field("source").is_null())
    # On thin traffic an hourly model's drop shows only over several promotions, so each is tried as its beginning.
    for release in reversed(watched):
        if release["since"] < end and (
            why := clear_drop(slot, main, release["since"], end, snapshot.settings.gate.watch_drop)
        ):
            version = rollback(snapshot.home, model, to=release["previous"], by="the watch", reason=why)
            message = (
                f"{model} was rolled back to version {version}. {why} "
                f"Nothing is promoted until `firstlight rollback {model} --release`."
            )
            alert(snapshot.records, f"rollback:{model}", message)
            return [{"model": model, "action": "rolled_back", "version": version, "reason": message}]
    return []


def _watched(snapshot: Snapshot, model: str) -> list[dict[str, Any]]:
    """The promotions within `gate.watch_hours` and since the last rollback, oldest first."""
    opening, watched = snapshot.at - snapshot.settings.gate.watch_hours * 3600, list[dict[str, Any]]()
    for release in releases.history(snapshot.records, model):
        if release.get("action") == "rollback":
            watched = []
        elif release["previous"] and opening < (release.get("since") or 0):
            watched.append(release)
    return watched


def _decide(records: Records, model: str, running: dict[str, Any], at: float) -> list[dict[str, Any]]:
    if not (looked := canary.look(records, model, running, at)):
        return []
    outcome, why = looked
    if outcome == "pass":
        try:
            promote(records.home, model, running["version"], by="the live gate", reason=why)
        except (Stopped, MissingFiles) as error:
            outcome, why = "inconclusive", f"{why} {error}"
    canary.end(records, Registry(records.home), model, outcome, why, at)
    action = "promoted" if outcome == "pass" else "withdrawn"
    reason = f"Version {running['version']} was {action}. {why}"
    return [{"model": model, "action": action, "version": running["version"], "reason": reason}]


def _mend_aliases(records: Records) -> list[dict[str, Any]]:
    registry, alerts, done = Registry(records.home), records.log.controls(ALERTS), []
    for model in (*MODELS, *GENERATORS):
        key = f"alias:{model}"
        if message := reconcile(records, registry, model):
            done.append({"model": model, "action": "alias_restored", "reason": message})
        # The alias is back at once, so its alert stays for long enough to be seen.
        elif key in alerts and time.time() - alerts[key]["at"] > DAY:
            records.log.control(ALERTS, {key: None})
    return done
