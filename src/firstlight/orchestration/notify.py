"""Tell people: through the webhook and the Airflow notifiers that the settings name."""

import logging
import pkgutil
from collections.abc import Mapping
from functools import partial
from typing import Any

import httpx

from firstlight.errors import FirstlightError
from firstlight.home import Home

log = logging.getLogger(__name__)


def notify(home: Home, event: str, message: str, context: Mapping[str, Any]) -> None:
    """Try every channel, and then raise if one failed. Notifiers' templates see the same fields as `firstlight`."""
    settings, run = home.settings.platform, context["dag_run"]
    dag_id, run_id = (run["dag_id"], run["dag_run_id"]) if isinstance(run, dict) else (run.dag_id, run.run_id)
    body = {"event": event, "dag_id": dag_id, "run_id": run_id, "text": f"{dag_id}: {message}"}
    log.warning("%s", body["text"])
    channels = {path: partial(_call, path, given, context) for path, given in settings.notifiers.items()}
    if settings.webhook_url:
        channels["the webhook"] = partial(_post, settings.webhook_url.get_secret_value())
    faults = []
    for name, send in channels.items():
        try:
            send(body)
        except Exception as error:
            # Only the kind of error: its text may hold the webhook's address, which is a secret.
            faults.append(f"{name} ({type(error).__name__})")
    if faults:
        raise FirstlightError(f"A notification did not reach {' or '.join(faults)}. Check the platform settings.")


def failed(home: Home, context: Mapping[str, Any]) -> None:
    """Every task's failure callback. Only Firstlight's own words are sent on, as others' may quote users' rows."""
    task, error = context["task"].task_id, context.get("exception")
    said = str(error) if type(error) is FirstlightError else "The cause is in the task's log."
    if task == "data_check_failed":
        notify(home, task, str(error), context)
    else:
        notify(home, "failed", f"{task} failed. {said}", context)


def missed_deadline(home: str, context: Mapping[str, Any]) -> None:
    notify(Home.open(home), "missed_deadline", "The run has not ended by its deadline.", context)


def _post(url: str, body: dict[str, str]) -> None:
    # httpx logs each address that it requests.
    logging.getLogger("httpx").setLevel(logging.WARNING)
    httpx.post(url, json=body, timeout=20).raise_for_status()


def _call(path: str, given: dict[str, Any], context: Mapping[str, Any], body: dict[str, str]) -> None:
    pkgutil.resolve_name(path)(**given)({**context, "firstlight": body})
