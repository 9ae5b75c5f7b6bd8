"""Users in Feast's online store: one read for a request, and one writer that follows the log."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import UTC, datetime
from itertools import islice
from typing import Any

import numpy as np
import pyarrow.compute as pc
from feast.protos.feast.types.EntityKey_pb2 import EntityKey
from feast.protos.feast.types.Value_pb2 import Value
from filelock import FileLock, Timeout

from firstlight.data.answers import exclusions
from firstlight.data.records import Records
from firstlight.features.history import ENTRY, by_user
from firstlight.features.store import open_store
from firstlight.features.user_state import UserState, fold

# The writer's progress lives in the store itself, under a key that is no valid ID, so both are lost together.
_PROGRESS = "\0progress"
_BATCH = 2_000

Update = tuple[str, dict[str, Value]]


class OnlineUsers:
    """Use each instance from one thread.

    It calls Feast's provider directly: `get_online_features` resolves the same view and converts types on every call,
    which takes several times as long as the read.
    """

    def __init__(self, records: Records) -> None:
        self._records = records
        self._store = open_store(records.home)
        self._view = self._store.get_feature_view("user_state")
        self._lease = FileLock(records.home.folder("features") / "online.lock")
        self._checked: list[Any] | None = None
        online = self._store.config.online_store
        if online.type == "sqlite":
            # Feast leaves SQLite in the mode where a write blocks every reader.
            with self._lease, closing(sqlite3.connect(self._store.repo_path / online.path, timeout=60)) as db:
                db.execute("PRAGMA journal_mode = WAL")

    def read(self, user_id: str) -> UserState:
        (values,) = self._read([user_id])
        return UserState(_profile(values), _entries(values))

    def arrival(self) -> int:
        """How far into the log the store has got."""
        return int(self.read(_PROGRESS).profile.get("arrival", 0))

    def catch_up(self, wait: bool = True) -> None:
        """Write what has arrived since the last write. Without `wait`, leave it to whoever holds the lease."""
        try:
            with self._lease.acquire(blocking=wait):
                self._catch_up()
        except Timeout:
            return

    def rebuild(self) -> None:
        """Write every user again, from the start of the log."""
        with self._lease:
            self._write([_with_profile(_PROGRESS, {})])
            self._catch_up()

    def sample(self, user_ids: Sequence[str]) -> tuple[int, dict[str, UserState]]:
        """An arrival, and these users as the store has them at exactly that one. Empty while a rebuild is due."""
        with self._lease:
            progress = self.read(_PROGRESS).profile
            if progress.get("meaning") != self._meaning():
                return 0, {}
            return progress["arrival"], {user_id: self.read(user_id) for user_id in user_ids}

    def _meaning(self) -> list[Any]:
        """What the stored entries depend on, beside the log's records."""
        records = self._records
        excluded = sorted(answer.key for answer in exclusions(records.log))
        return [records.has_dwell, records.home.settings.events.good_click_s, *excluded]

    def _catch_up(self) -> None:
        settings, head, meaning = self._records.home.settings, self._records.log.head(), self._meaning()
        stored = self.read(_PROGRESS).profile
        after, days = stored.get("arrival", 0), max(stored.get("days", 0), settings.funnel.max_age_days)
        # Start over when entries were pruned or flagged under other settings. A process asks only once, so that two
        # with different settings do not undo each other's work for ever.
        if days != stored.get("days") or meaning not in (self._checked, stored.get("meaning")):
            after = 0
        elif after == head:
            return
        for updates in (self._profiles(after, head), self._exposures(after, head, days)):
            while batch := list(islice(updates, _BATCH)):
                self._write(batch)
        self._write([_with_profile(_PROGRESS, {"arrival": head, "days": days, "meaning": meaning})])
        self._checked = meaning

    def _profiles(self, after: int, head: int) -> Iterator[Update]:
        if not len(self._records.log.read("users", after, head)):
            return
        for batch in self._records.current("users", after, head).drop_columns(["key", "updated_at"]).to_batches(_BATCH):
            users = [{**user, "valid_from": user["valid_from"].timestamp()} for user in batch.to_pylist()]
            for user, values in zip(users, self._stored([user["user_id"] for user in users], after), strict=True):
                if user["valid_from"] >= _profile(values).get("valid_from", 0):
                    yield _with_profile(user["user_id"], user)

    def _exposures(self, after: int, head: int, days: float) -> Iterator[Update]:
        exposures = self._records.exposures(after=after, until=head)
        if not after and exclusions(self._records.log):
            # An exclusion may have taken all of a user's exposures.
            for stream in ("events", "decisions"):
                everyone = self._records.log.read(stream, until=head)["user_id"].unique()
                for user_id in everyone.filter(pc.invert(pc.is_in(everyone, exposures["user_id"]))).to_pylist():
                    yield user_id, {"entries": Value(bytes_val=b"")}
        users = by_user(exposures)
        while chunk := dict(islice(users, _BATCH)):
            for (user_id, arrived), values in zip(chunk.items(), self._stored(list(chunk), after), strict=True):
                yield user_id, {"entries": Value(bytes_val=fold(_entries(values), arrived, days).tobytes())}

    def _stored(self, user_ids: Sequence[str], after: int) -> list[dict[str, Value]]:
        """What a write builds on. A pass from the start of the log replaces everything."""
        return self._read(user_ids) if after else [{}] * len(user_ids)

    def _read(self, user_ids: Sequence[str]) -> list[dict[str, Value]]:
        rows = self._store.provider.online_read(self._store.config, self._view, [_key(user) for user in user_ids])
        return [values or {} for _, values in rows]

    def _write(self, updates: list[Update]) -> None:
        now = datetime.now(UTC)
        rows: list[Any] = [(_key(user_id), values, now, None) for user_id, values in updates]
        self._store.provider.online_write_batch(self._store.config, self._view, rows, None)


def _key(user_id: str) -> EntityKey:
    return EntityKey(join_keys=["user_id"], entity_values=[Value(string_val=user_id)])


def _with_profile(user_id: str, profile: dict[str, Any]) -> Update:
    return user_id, {"profile": Value(json_val=json.dumps(profile))}


def _profile(values: dict[str, Value]) -> dict[str, Any]:
    return json.loads(values["profile"].json_val or "{}") if "profile" in values else {}


def _entries(values: dict[str, Value]) -> Any:
    return np.frombuffer(values["entries"].bytes_val if "entries" in values else b"", ENTRY)
