"""Who changed what servers run, when and why."""

from typing import Any

from firstlight.data.records import Records
from firstlight.home import Home
from firstlight.runtime import releases
from firstlight.schema import moment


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
