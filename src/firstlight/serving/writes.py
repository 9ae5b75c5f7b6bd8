"""Live writes. A batch is stored whole or not at all, and is durable before it is acknowledged."""

import math
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import pyarrow as pa

from firstlight.schema import CLOCK_SKEW_S, DAY, MAX_TEXT_LENGTH, SCHEMAS, Stream, key_of, moment
from firstlight.serving.bodies import Event, Item, Record, Stored, User
from firstlight.serving.problems import refuse
from firstlight.serving.worker import Worker

MAX_SCHEDULED_S = 366 * DAY
# Anything earlier is a zero, or seconds read as milliseconds.
_EARLIEST_S = 365 * DAY


def store_events(worker: Worker, events: list[Event]) -> Stored:
    now = worker.clock()
    for n, event in enumerate(events):
        _check_past(f"body[{n}].timestamp", event.timestamp, now)
    stored = _store(worker, "events", events, [{"timestamp": event.timestamp or moment(now)} for event in events])
    with worker.follower.lock:
        for event in events:
            worker.just_seen.add(event.user_id, key_of(event.item_id))
    return stored


def store_users(worker: Worker, users: list[User]) -> Stored:
    features, now = worker.settings.features, worker.clock()
    for n, user in enumerate(users):
        _check_past(f"body[{n}].updated_at", user.updated_at, now)
    added = [dict.fromkeys(("updated_at", "valid_from"), user.updated_at or moment(now)) for user in users]
    return _store(worker, "users", users, added, features.user_categorical, features.user_numeric)


def store_items(worker: Worker, items: list[Item]) -> Stored:
    follower, features, now = worker.follower, worker.settings.features, worker.clock()
    follower.catch_up()
    length, added = follower.state.embedding_length, []
    for n, item in enumerate(items):
        _check_past(f"body[{n}].updated_at", item.updated_at, now)
        if item.published_at and item.published_at.timestamp() > now + MAX_SCHEDULED_S:
            raise refuse(f"body[{n}].published_at", "is more than a year in the future")
        if item.embedding and len(item.embedding) != (length := length or len(item.embedding)):
            raise refuse(f"body[{n}].embedding", f"has {len(item.embedding)} numbers, and the others have {length}")
        added.append(_dates(worker, item, now))
    stored = _store(worker, "items", items, added, features.item_categorical, features.item_numeric)
    follower.catch_up()
    return stored


def _dates(worker: Worker, item: Item, now: float) -> dict[str, Any]:
    """A retry or an edit must not make an item fresh again, and an undated edit is the newest."""
    published_at, updated_at = moment(now), item.updated_at
    with worker.follower.lock:
        if (row := worker.follower.state.row(item.item_id)) is not None:
            known = worker.follower.state.table[row]
            published_at, updated_at = moment(known["published"]), updated_at or moment(max(now, known["valid_from"]))
    return {"published_at": item.published_at or published_at, "updated_at": updated_at, "valid_from": updated_at}


def _check_past(field: str, time: datetime | None, now: float) -> None:
    if time and time.timestamp() > now + CLOCK_SKEW_S:
        raise refuse(field, f"{time.isoformat()} is in the future; the server's time is {moment(now).isoformat()}")
    if time and time.timestamp() < _EARLIEST_S:
        raise refuse(field, f"{time.isoformat()} is before 1971")


def _store(
    worker: Worker,
    stream: Stream,
    records: Sequence[Record],
    added: list[dict[str, Any]],
    categorical: tuple[str, ...] = (),
    numeric: tuple[str, ...] = (),
) -> Stored:
    rows, ignored = [], set()
    for n, (record, more) in enumerate(zip(records, added, strict=True)):
        further = record.model_extra or {}
        ignored |= further.keys() - {*categorical, *numeric}
        named = [name for name in (*categorical, *numeric) if further.get(name) is not None]
        extras = {name: _extra(f"body[{n}].{name}", further[name], name in numeric) for name in named}
        given = {name: None if value in ("", []) else value for name, value in vars(record).items()}
        rows.append(given | more | {"extras": extras or None})
    if rows:
        worker.records.log.append(stream, pa.Table.from_pylist(rows, SCHEMAS[stream]))
    return Stored(stored=len(rows), ignored_fields=sorted(ignored))


def _extra(field: str, value: object, numeric: bool) -> str:
    if numeric and (type(value) not in (int, float) or not math.isfinite(float(str(value)))):
        raise refuse(field, "must be a finite number")
    if isinstance(value, dict | list) or len(str(value)) > MAX_TEXT_LENGTH:
        raise refuse(field, f"must be a single value of at most {MAX_TEXT_LENGTH:,} characters")
    return str(value).lower() if isinstance(value, bool) else str(value).strip()
