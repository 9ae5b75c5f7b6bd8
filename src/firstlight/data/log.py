"""The event log: record batches in arrival order, in SQLite, compacted to Parquet.

The log only appends. Duplicates are merged when it is read (see `records`), so a retry is always safe.
"""

import json
import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from filelock import FileLock

from firstlight.home import Home
from firstlight.schema import SCHEMAS, Stream, conform

# Followers apply whole batches, so this bounds how long one can keep a server busy.
BATCH_ROWS = 50_000
SEGMENT_ROWS = 2_000_000

_TABLES = """
CREATE TABLE IF NOT EXISTS batches (
    arrival INTEGER PRIMARY KEY AUTOINCREMENT, stream TEXT NOT NULL, rows INTEGER NOT NULL,
    newest_us INTEGER, segment TEXT, body BLOB);
CREATE INDEX IF NOT EXISTS batches_by_stream ON batches (stream, arrival);
CREATE TABLE IF NOT EXISTS controls (
    id INTEGER PRIMARY KEY AUTOINCREMENT, topic TEXT NOT NULL, key TEXT NOT NULL, value TEXT NOT NULL,
    at REAL NOT NULL);
CREATE INDEX IF NOT EXISTS controls_by_topic ON controls (topic, key, id);
"""


class Control(NamedTuple):
    """A small fact that every process must agree on: a hidden item, the slot's ramp, a released model."""

    id: int
    topic: str
    key: str
    value: Any
    at: float


class EventLog:
    """Safe to share among threads and processes. A write is durable when its call returns."""

    def __init__(self, home: Home) -> None:
        self._folder = home.folder("log")
        self._local = threading.local()
        # SQLite does not wait for a rival while it switches to write-ahead logging.
        with FileLock(self._folder / "open.lock"):
            self._db.executescript(f"PRAGMA journal_mode = WAL; {_TABLES}")

    @property
    def _db(self) -> sqlite3.Connection:
        if not hasattr(self._local, "db"):
            self._local.db = sqlite3.connect(self._folder / "log.db", timeout=60, isolation_level=None)
            self._local.db.execute("PRAGMA synchronous = FULL")
        db: sqlite3.Connection = self._local.db
        return db

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self._db as db:
            db.execute("BEGIN IMMEDIATE")
            yield db

    def append(self, stream: Stream, table: pa.Table) -> None:
        """Store all of `table`, or none of it."""
        table = conform(table, stream)
        parts = [table.slice(start, BATCH_ROWS).combine_chunks() for start in range(0, len(table), BATCH_ROWS)]
        rows = [(stream, len(part), _newest_us(part), part.to_batches()[0].serialize()) for part in parts]
        with self._writing() as db:
            db.executemany("INSERT INTO batches (stream, rows, newest_us, body) VALUES (?, ?, ?, ?)", rows)
            if stream == "events" and "has_dwell" not in self.controls("facts"):
                dwell = table["dwell_s"].filter(pc.equal(table["kind"], "click"))
                if len(dwell):
                    self._insert_controls("facts", {"has_dwell": dwell.null_count < len(dwell)})

    def read(self, stream: Stream, after: int = 0, until: int | None = None) -> pa.Table:
        """The records that arrived in (`after`, `until`], in order, each with its `arrival`."""
        until = self.head() if until is None else until
        # A segment's row carries its last arrival, so the first segment past `until` may still hold wanted records.
        found = self._db.execute(
            """SELECT arrival, rows, segment, body FROM batches WHERE stream = :stream AND arrival > :after
               AND arrival <= coalesce((SELECT iif(segment IS NULL, :until, arrival) FROM batches
                   WHERE stream = :stream AND arrival >= :until ORDER BY arrival LIMIT 1), :until)
               ORDER BY arrival""",
            {"stream": stream, "after": after, "until": until},
        ).fetchall()
        span = [("arrival", ">", after), ("arrival", "<=", until)]
        cold = [pq.read_table(self._folder / segment, filters=span) for _, _, segment, _ in found if segment]
        hot = [row for row in found if not row[2]]
        schema = SCHEMAS[stream]
        tail = pa.Table.from_batches([pa.ipc.read_record_batch(pa.py_buffer(row[3]), schema) for row in hot], schema)
        arrival = np.repeat(np.array([row[0] for row in hot], np.int64), [row[1] for row in hot])
        tail = tail.combine_chunks().append_column("arrival", pa.array(arrival))
        return pa.concat_tables([*(part.cast(tail.schema) for part in cold), tail])

    def head(self, after: int = 0, rows: int | None = None) -> int:
        """The newest arrival; or, given `rows`, the arrival that ends about that many records past `after`."""
        if rows is not None:
            for arrival, count in self._db.execute("SELECT arrival, rows FROM batches WHERE arrival > ?", (after,)):
                after, rows = arrival, rows - count
                if rows <= 0:
                    break
            return after
        return int(self._db.execute("SELECT coalesce(max(arrival), 0) FROM batches").fetchone()[0])

    def streams(self, after: int, until: int) -> set[Stream]:
        """The streams that may have records in (`after`, `until`]."""
        query = "SELECT DISTINCT stream FROM batches WHERE arrival > ? AND (arrival <= ? OR segment IS NOT NULL)"
        return {stream for (stream,) in self._db.execute(query, (after, until))}

    def counts(self) -> dict[str, int]:
        """Stored records in each stream, duplicates included."""
        return dict.fromkeys(SCHEMAS, 0) | dict(self._db.execute("SELECT stream, sum(rows) FROM batches GROUP BY 1"))

    def newest(self, *streams: Stream) -> float | None:
        """The time of the newest record in these streams."""
        query = "SELECT max(newest_us) FROM batches WHERE stream IN (SELECT value FROM json_each(?))"
        (newest,) = self._db.execute(query, (json.dumps(streams),)).fetchone()
        return None if newest is None else newest / 1e6

    def compact(self) -> None:
        """Move the hot tail to Parquet. Readers see the same records before, during and after."""
        with FileLock(self._folder / "compact.lock"):
            head = self.head()
            for stream in SCHEMAS:
                while span := self._next_segment(stream, head):
                    self._compact(stream, *span)

    def _next_segment(self, stream: Stream, head: int) -> tuple[int, int] | None:
        first, last = self._db.execute(
            """SELECT min(arrival), max(arrival) FROM (
                   SELECT arrival, sum(rows) OVER (ORDER BY arrival) AS total FROM batches
                   WHERE stream = ? AND segment IS NULL AND arrival <= ?) WHERE total <= ?""",
            (stream, head, SEGMENT_ROWS),
        ).fetchone()
        return None if first is None else (first, last)

    def _compact(self, stream: Stream, first: int, last: int) -> None:
        table = self.read(stream, first - 1, last)
        segment = f"{stream}-{first:012}.parquet"
        with (self._folder / segment).open("wb") as file:
            pq.write_table(table, file, compression="zstd", row_group_size=BATCH_ROWS)
            file.flush()
            os.fsync(file.fileno())
        directory = os.open(self._folder, os.O_RDONLY)
        os.fsync(directory)
        os.close(directory)
        with self._writing() as db:
            db.execute("DELETE FROM batches WHERE stream = ? AND arrival BETWEEN ? AND ?", (stream, first, last))
            row = (last, stream, len(table), _newest_us(table), segment)
            db.execute("INSERT INTO batches (arrival, stream, rows, newest_us, segment) VALUES (?, ?, ?, ?, ?)", row)

    def control(self, topic: str, values: dict[str, Any]) -> None:
        """Set keys of a topic together. None unsets a key. Earlier values stay, as the audit trail."""
        with self._writing():
            self._insert_controls(topic, values)

    def _insert_controls(self, topic: str, values: dict[str, Any]) -> None:
        rows = [(topic, key, json.dumps(value), time.time()) for key, value in values.items()]
        self._db.executemany("INSERT INTO controls (topic, key, value, at) VALUES (?, ?, ?, ?)", rows)

    def controls(self, topic: str) -> dict[str, Any]:
        """The current value of each key in a topic."""
        newest = self._db.execute(
            """SELECT key, value FROM controls JOIN (
                   SELECT min(id) AS first, max(id) AS last FROM controls WHERE topic = ? GROUP BY key) ON id = last
               WHERE value <> 'null' ORDER BY first""",
            (topic,),
        )
        return {key: json.loads(value) for key, value in newest}

    def trail(self, topic: str | None = None, after: int = 0) -> list[Control]:
        """Every change to a topic, or to all topics, oldest first."""
        where = "topic = :topic AND id > :after" if topic else "id > :after"
        rows = self._db.execute(f"SELECT * FROM controls WHERE {where} ORDER BY id", {"topic": topic, "after": after})
        return [Control(id_, about, key, json.loads(value), at) for id_, about, key, value, at in rows]


def _newest_us(table: pa.Table) -> int | None:
    if "shadow" in table.column_names:
        # A rehearsal against an old log must not move the time that commands work at.
        table = table.filter(pc.invert(table["shadow"].fill_null(False)))
    return pc.max(table["timestamp"]).value if "timestamp" in table.column_names else None
