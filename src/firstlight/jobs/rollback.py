"""Go back to an earlier champion, and hold further promotions."""

import getpass
import logging
from contextlib import nullcontext
from typing import Any

from mlflow.exceptions import MlflowException

from firstlight.data.records import Records
from firstlight.errors import InputError
from firstlight.home import Home
from firstlight.jobs.aliases import ALERTS, reconcile
from firstlight.jobs.audit import note
from firstlight.jobs.promote import HOLDS, promotion_lock, stamp
from firstlight.registry.versions import Registry
from firstlight.runtime import releases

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
