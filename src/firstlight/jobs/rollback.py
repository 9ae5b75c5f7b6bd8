"""Go back to an earlier champion, hold further promotions, and tell who did what."""

import getpass
import logging
from contextlib import nullcontext
from typing import Any

from mlflow.exceptions import MlflowException

from firstlight.data.records import Records
from firstlight.errors import InputError
from firstlight.home import Home
from firstlight.jobs.aliases import ALERTS, reconcile
from firstlight.jobs.promote import HOLDS, promotion_lock, stamp
from firstlight.registry.versions import Registry
from firstlight.runtime import releases
from firstlight.schema import moment

log = logging.getLogger(__name__)


def rollback(home: Home, model: str, *, to: str | None = None, by: str | None = None, reason: str | None = None) -> str:
    """Restore the previous champion, or the earlier one `to`. Going back one step works while MLflow is away."""
    records = Records(home)
    with promotion_lock(home):
        target = _target(records, model, to)
        release = target | stamp(records, "rollback", by, reason or "no reason given")
        kept = releases.folder_of(records, target)
        with nullcontext(kept) if kept.is_dir() else Registry(home).download(model, target["version"]) as folder:
            # The hold goes first: after a crash here, nothing is promoted until someone looks.
            records.log.control(HOLDS, {model: {"by": release["by"], "reason": release["reason"]}})
            releases.publish(records, model, folder, release)
        log.info("Rolled %s back to version %s.", model, target["version"])
        try:
            reconcile(records, Registry(home), model)
        except MlflowException as error:
            log.warning("MLflow did not answer, and is brought in line by the next watch or release: %s", error)
    return str(target["version"])


def release_hold(home: Home, model: str, *, by: str | None = None, reason: str | None = None) -> None:
    """Let promotions go on after a rollback."""
    records = Records(home)
    with promotion_lock(home):
        if model not in records.log.controls(HOLDS):
            raise InputError(f"Promotions of {model} are not on hold. Only a rollback starts a hold.")
        reconcile(records, Registry(home), model)
        note(records, model, "release", None, by or getpass.getuser(), reason)
        records.log.control(HOLDS, {model: None})
        records.log.control(ALERTS, {f"rollback:{model}": None})


def note(records: Records, model: str, action: str, version: str | None, by: str, reason: str | None) -> None:
    """Add to the audit trail something that moved no champion."""
    records.log.control("audit", {model: {"action": action, "version": version, "by": by, "reason": reason}})


def audit(home: Home) -> list[dict[str, Any]]:
    """Who did what, when and why, oldest first. A change of champion is its own entry, so none can go unrecorded."""
    records = Records(home)
    entries = [(control.at, control.key, control.value) for control in records.log.trail("audit")]
    for model in releases.champions(records):
        entries += [(release["promoted"], model, release) for release in releases.history(records, model)]
    return [
        {"at": moment(at).isoformat(timespec="seconds"), "model": model}
        | {field: entry.get(field) for field in ("action", "version", "by", "reason")}
        for at, model, entry in sorted(entries, key=lambda entry: entry[0])
    ]


def _target(records: Records, model: str, to: str | None) -> dict[str, Any]:
    current = releases.champions(records).get(model, {})
    earlier = {release["version"]: release for release in releases.history(records, model)}
    earlier.pop(current.get("version"), None)
    if to and to not in earlier:
        known = ", ".join(list(earlier)[-10:]) or "none"
        raise InputError(f"A rollback goes to an earlier champion, and {model} version {to} is not one ({known}).")
    if not (target := earlier.get(to or current.get("previous"))):
        raise InputError(f"{model} has no earlier champion. To stop serving, run `firstlight slot pause`.")
    return target
