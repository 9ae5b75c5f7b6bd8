"""The records that Firstlight stores, and the limits on them."""

import hashlib
from datetime import UTC, datetime
from typing import Any, Literal

import numpy.typing as npt
import pyarrow as pa

Array = npt.NDArray[Any]
Stream = Literal["items", "users", "events", "decisions"]

DAY = 86_400.0
MAX_ID_LENGTH = 256
MAX_TEXT_LENGTH = 20_000
MAX_LIST_LENGTH = 1_000
MAX_EMBEDDING_LENGTH = 4_096
MAX_DWELL_S = 7 * DAY
# How far a client's clock may run ahead before its events count as coming from the future.
CLOCK_SKEW_S = 300.0

KINDS = ("impression", "click", "dislike")
SOURCES = ("fresh", "main")
# The `funnel` of a decision, and the `source` of an item, that is in a page's main list.
MAIN = "main"

TIME = pa.timestamp("us", tz="UTC")
TEXT = pa.string()

# `extras` holds the further columns that the settings name. `valid_from` dates a version of an item or user for
# point-in-time joins. Users supply neither.
_VERSIONED = [("extras", pa.map_(TEXT, TEXT)), ("valid_from", TIME)]

ITEMS = pa.schema(
    [
        ("item_id", TEXT),
        ("published_at", TIME),
        ("provider_id", TEXT),
        ("topics", pa.list_(TEXT)),
        ("category", TEXT),
        ("language", TEXT),
        ("title", TEXT),
        ("description", TEXT),
        ("duration_s", pa.float64()),
        ("avg_rating", pa.float64()),
        ("embedding", pa.list_(pa.float32())),
        ("regions", pa.list_(TEXT)),
        ("expires_at", TIME),
        ("updated_at", TIME),
        *_VERSIONED,
    ]
)
USERS = pa.schema(
    [("user_id", TEXT), ("country", TEXT), ("language", TEXT), ("segment", TEXT), ("updated_at", TIME), *_VERSIONED]
)
EVENTS = pa.schema(
    [
        ("timestamp", TIME),
        ("user_id", TEXT),
        ("item_id", TEXT),
        ("kind", TEXT),
        ("dwell_s", pa.float64()),
        ("rating", pa.float64()),
        ("request_id", TEXT),
        ("position", pa.int32()),
        ("source", TEXT),
    ]
)
DECISIONS = pa.schema(
    [
        ("timestamp", TIME),
        ("user_id", TEXT),
        ("item_id", TEXT),
        ("request_id", TEXT),
        ("slot", pa.int32()),
        ("nominator", TEXT),
        ("funnel", TEXT),
        ("versions", TEXT),  # JSON: model name to version
        ("arm", TEXT),
        ("score", pa.float64()),
        ("probability", pa.float64()),  # of a uniform draw; null otherwise
        ("shadow", pa.bool_()),
        ("impression", pa.bool_()),  # whether serving it counts as showing it
    ]
)

SCHEMAS: dict[Stream, pa.Schema] = {"items": ITEMS, "users": USERS, "events": EVENTS, "decisions": DECISIONS}
REQUIRED: dict[Stream, tuple[str, ...]] = {
    "items": ("item_id", "published_at"),
    "users": ("user_id",),
    "events": ("timestamp", "user_id", "item_id", "kind"),
}


def conform(table: pa.Table, stream: Stream) -> pa.Table:
    """`table` in the stream's exact schema, with nulls for the columns that it lacks."""
    schema = SCHEMAS[stream]
    names = set(table.column_names)
    columns = [table[f.name].cast(f.type) if f.name in names else pa.nulls(len(table), f.type) for f in schema]
    return pa.table(columns, schema=schema)


def key_of(identifier: str) -> int:
    """An ID as 64 bits, equal to DuckDB's `md5_number_lower`. Arrays hold keys where tables hold IDs."""
    return int.from_bytes(hashlib.md5(identifier.encode(), usedforsecurity=False).digest()[8:], "little")


def seconds(column: pa.ChunkedArray) -> Array:
    """A time column as epoch seconds, with NaN for nulls."""
    values: Array = column.cast(pa.int64()).to_numpy() / 1e6
    return values


def moment(epoch_s: float) -> datetime:
    return datetime.fromtimestamp(epoch_s, UTC)
