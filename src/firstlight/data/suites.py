"""What the log must look like before a model trains on it. Each suite is a function from the log to its checks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import great_expectations.expectations as gxe
import pyarrow as pa
import pyarrow.compute as pc

from firstlight.data.checking import Check
from firstlight.data.records import Records, query
from firstlight.schema import KINDS, MAX_DWELL_S, REQUIRED, SOURCES, Stream, moment
from firstlight.settings import Settings

# Recent clicks are those of the last day, or this many where that is more.
RECENT_CLICKS = 1_000
_LARGEST = 1e300

_BYPASS = "Find what wrote them, as `import` refuses such rows. To train regardless, add the check to checks.warn_only"


@dataclass(frozen=True)
class Snapshot:
    """The events up to a time, with the newest version of each item and user."""

    at: float
    settings: Settings
    has_dwell: bool
    tables: dict[Stream, pa.Table]

    @classmethod
    def of(cls, records: Records, at: float) -> "Snapshot":
        events = records.log.read("events").drop_columns("arrival")
        events = events.filter(pc.less_equal(events["timestamp"], moment(at)).fill_null(True))
        items, users = (records.current(entity).drop_columns(["key", "valid_from"]) for entity in ("items", "users"))
        return cls(at, records.home.settings, records.has_dwell, {"events": events, "items": items, "users": users})


def row_counts(log: Snapshot) -> Iterator[Check]:
    events, items = log.tables["events"], log.tables["items"]
    clicks = events.select(["kind"]).filter(pc.field("kind") == "click")
    some = gxe.ExpectTableRowCountToBeBetween(min_value=1)
    fault = f"the log has no events up to {moment(log.at):%Y-%m-%d %H:%M:%S} UTC"
    yield Check("events.count", events.select(["kind"]), some, fault, "Import some, or give a later --at")
    fix = "Add them with `firstlight import items FILE`"
    yield Check("items.count", items.select(["item_id"]), some, "the log has no items", fix)
    fault = "the log has no clicks, so a model has nothing to learn from"
    yield Check("clicks.count", clicks, some, fault, "Import them, naming your word with --map click=WORD", False)


def schemas(log: Snapshot) -> Iterator[Check]:
    """The log fixes the standard columns' names and types. What can differ is the columns that the settings add."""
    features = log.settings.features
    named: dict[Stream, tuple[tuple[str, ...], tuple[str, ...]]] = {
        "items": (features.item_categorical, features.item_numeric),
        "users": (features.user_categorical, features.user_numeric),
    }
    for stream, (categorical, numeric) in named.items():
        table, expected = log.tables[stream], sorted({*categorical, *numeric})
        if not expected or not len(table):
            continue
        extras = query(
            f"""SELECT id, e.key, e.value, coalesce(isfinite(try_cast(e.value AS DOUBLE)), false) AS is_number
                FROM (SELECT {REQUIRED[stream][0]} AS id, unnest(map_entries(extras)) AS e FROM records)""",
            records=table,
        )
        found = {*table.column_names, *extras["key"].unique().to_pylist()}
        yield Check(
            f"{stream}.schema",
            pa.table({name: pa.nulls(0) for name in found}),
            gxe.ExpectTableColumnsToMatchSet(column_set=expected, exact_match=False),
            f"the settings name features that no stored record has: {', '.join(sorted(set(expected) - found))}",
            f"Import the {stream} again, as a further column is stored only once the settings name it",
        )
        yield Check(
            f"{stream}.numeric_features",
            extras.filter(pc.is_in(extras["key"], pa.array(numeric, pa.string()))),
            gxe.ExpectColumnValuesToBeInSet(column="is_number", value_set=[True]),
            "values of numeric features are not numbers",
            "Import them again as numbers, or make the feature categorical",
        )


def nulls(log: Snapshot) -> Iterator[Check]:
    for stream, table in log.tables.items():
        for column in REQUIRED[stream]:
            expectation = gxe.ExpectColumnValuesToNotBeNull(column=column)
            yield Check(f"{stream}.{column}.null", table, expectation, f"{stream} have no {column}", _BYPASS)


def ranges(log: Snapshot) -> Iterator[Check]:
    limits: list[tuple[Stream, str, float, float, str]] = [
        ("events", "dwell_s", 0, MAX_DWELL_S, f"from 0 to {MAX_DWELL_S:,.0f}"),
        ("events", "position", 0, _LARGEST, "0 or more"),
        ("events", "rating", -_LARGEST, _LARGEST, "finite"),
        ("items", "duration_s", 0, _LARGEST, "finite and 0 or more"),
        ("items", "avg_rating", -_LARGEST, _LARGEST, "finite"),
    ]
    for stream, column, low, high, rule in limits:
        table = log.tables[stream]
        # To pandas NaN is a missing value, which a range passes over.
        values = table[column].cast(pa.float64())
        table = table.drop_columns(column).append_column(column, pc.if_else(pc.is_nan(values), float("inf"), values))
        between = gxe.ExpectColumnValuesToBeBetween(column=column, min_value=low, max_value=high)
        yield Check(f"{stream}.{column}.range", table, between, f"{stream} have a {column} that is not {rule}", _BYPASS)
    for column, words in (("kind", KINDS), ("source", SOURCES)):
        in_set = gxe.ExpectColumnValuesToBeInSet(column=column, value_set=list(words))
        fault = f"events have a {column} other than {', '.join(words)}"
        yield Check(f"events.{column}.range", log.tables["events"], in_set, fault, _BYPASS)
    items = log.tables["items"]
    lengths = pc.list_value_length(items["embedding"])
    if usual := pc.mode(lengths)[:1].field("mode").to_pylist():
        yield Check(
            "items.embedding.length",
            pa.table({"item_id": items["item_id"], "length": lengths}),
            gxe.ExpectColumnValuesToBeInSet(column="length", value_set=usual),
            f"items have an embedding whose length is not {usual[0]}",
            "Import them again, embedded by the same model as the others",
        )


def unknown_items(log: Snapshot) -> Iterator[Check]:
    events, settings = log.tables["events"], log.settings.checks
    known = pc.is_in(events["item_id"], log.tables["items"]["item_id"].combine_chunks())
    rows = events.select(["timestamp", "user_id", "item_id", "kind"]).append_column("known", known)
    # Where no event at all has a known item, the IDs do not match, however small the log.
    tolerated = settings.tolerated_unknown_events if pc.any(known).as_py() else 0
    share = min(1, max(settings.max_unknown_item_share, (tolerated + 0.5) / max(len(rows), 1)))
    yield Check(
        "events.unknown_items",
        rows,
        gxe.ExpectColumnValuesToBeInSet(column="known", value_set=[True], mostly=1 - share),
        "events name an item that the log lacks",
        "Import the items, with IDs written as in the events (007 is not 7), or raise checks.max_unknown_item_share",
    )
    every = gxe.ExpectColumnValuesToBeInSet(column="known", value_set=[True])
    yield Check("events.late_items", rows, every, "events are waiting for their item", "They are kept", blocks=False)


def dwell(log: Snapshot) -> Iterator[Check]:
    # A client may report a click at once and its dwell later, so clicks are merged first.
    clicks = query(
        f"""WITH clicks AS (FROM events WHERE kind = 'click'), start AS (
                SELECT least(max(timestamp) - INTERVAL 24 HOUR, list_min(max(timestamp, {RECENT_CLICKS}))) AS since
                FROM clicks)
            SELECT min(timestamp) AS timestamp, user_id, item_id, max(dwell_s) AS dwell_s
            FROM clicks, start WHERE timestamp >= since
            GROUP BY user_id, item_id, request_id, CASE WHEN request_id IS NULL THEN timestamp END ORDER BY 1 DESC""",
        events=log.tables["events"],
    )
    mostly = 1 - log.settings.checks.max_dwell_mismatch_share
    if log.has_dwell:
        yield Check(
            "clicks.dwell",
            clicks,
            gxe.ExpectColumnValuesToNotBeNull(column="dwell_s", mostly=mostly),
            "recent clicks have no dwell_s, in a log that has dwell, so none of them is a positive",
            "Import them with their dwell, raise checks.max_dwell_mismatch_share, or set events.has_dwell = false",
        )
    else:
        yield Check(
            "clicks.dwell",
            clicks,
            gxe.ExpectColumnValuesToBeNull(column="dwell_s", mostly=mostly),
            "recent clicks have a dwell_s, in a log that counts every click as a positive",
            "Set events.has_dwell: true to use dwell, or false to go on ignoring it",
            blocks=log.settings.events.has_dwell == "auto",
        )


SUITES: tuple[Callable[[Snapshot], Iterator[Check]], ...] = (row_counts, schemas, nulls, ranges, unknown_items, dwell)
