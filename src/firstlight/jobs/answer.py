"""Accept or exclude a window of the log, and say what that changes."""

import logging
from datetime import datetime
from itertools import takewhile
from typing import Any, get_args

from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from firstlight.data.answers import TOPIC, Answer, exclusions, outside, window_text
from firstlight.data.records import Records
from firstlight.errors import FirstlightError, InputError
from firstlight.home import Home
from firstlight.registry.versions import Registry
from firstlight.runtime import releases, thresholds
from firstlight.runtime.engine import NOMINATORS
from firstlight.settings.page import Generator

log = logging.getLogger(__name__)

MODELS = (*NOMINATORS, "ranker", *get_args(Generator))


def answer(home: Home, given: Answer) -> dict[str, Any]:
    window = window_text(given.start, given.end)
    if given.end <= given.start:
        raise InputError(f"A window must end after it starts, and {window} does not.")
    if not given.reason.strip():
        raise InputError("An answer needs a reason, for the record. Give one with --reason.")
    records = Records(home)
    before = _graduates(records)
    records.log.control(TOPIC, {given.key: given._asdict()})
    thresholds.review_graduates(records)
    stored = {stream: records.log.read(stream) for stream in ("events", "decisions")}
    covered = {stream: len(table) - len(outside(table, [given])) for stream, table in stored.items()}
    if given.action == "accept" and any(e.start < given.end and e.end > given.start for e in exclusions(records.log)):
        log.warning("An exclusion still covers part of this window. To lift one, accept exactly its window and user.")
    trained_on = _mark_versions(records, given) if given.action == "exclude" and any(covered.values()) else []
    changes = {"ungraduated": sorted(before - _graduates(records)), "trained_on": trained_on}
    return given._asdict() | {"window": window} | covered | changes


def _graduates(records: Records) -> set[str]:
    needed = thresholds.current_policy(records).graduation
    reached = {item_id for item_id, count in thresholds.positives_by_item(records).items() if count >= needed}
    return reached | set(records.log.controls("graduated"))


def _mark_versions(records: Records, given: Answer) -> list[dict[str, Any]]:
    """Reject what learned from the window, so that it is neither promoted nor built on. A champion goes on serving."""
    champions, found = releases.champions(records), []
    # When the command is run again, the versions trained since the first time are clean.
    trail = (each for each in reversed(records.log.trail(TOPIC)) if each.key == given.key)
    excluded_at = min(each.at for each in takewhile(lambda each: each.value["action"] == "exclude", trail))
    try:
        registry = Registry(records.home)
        for model in MODELS:
            affected: list[str] = []
            for version in sorted(registry.versions(model), key=lambda each: int(each.version)):
                if version.creation_timestamp <= excluded_at * 1e3 and _overlaps(version, given):
                    affected.append(str(version.version))
                    registry.tag(model, affected[-1], "verdict", "reject")
                    registry.tag(model, affected[-1], "excluded_window", window_text(given.start, given.end))
            champion = champions.get(model, {}).get("version")
            found += [{"model": model, "version": each, "champion": each == champion} for each in affected]
    except MlflowException as error:
        raise FirstlightError(
            f"The window is excluded, but MLflow could not say what was trained on it ({error}). Run this again."
        ) from error
    return found


def _overlaps(version: ModelVersion, given: Answer) -> bool:
    if "data_start" not in version.tags:
        # A user's own model may have learned from anything up to the time of its data.
        return float(version.tags.get("data_at", 0)) >= given.start
    first, last = (datetime.fromisoformat(version.tags[tag]).timestamp() for tag in ("data_start", "data_end"))
    # A warm start also holds all that came before its own data.
    return last >= given.start and (first < given.end or "parent" in version.tags)
