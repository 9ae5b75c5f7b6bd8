"""What the log must look like before a model trains on it. Each suite is a function from the log to its checks."""

from collections.abc import Iterator
from dataclasses import dataclass

import great_expectations.expectations as gxe
import pyarrow as pa
import pyarrow.compute as pc

from firstlight.data.answers import answers, outside
from firstlight.data.checking import Check
from firstlight.data.records import Records, query
from firstlight.schema import KINDS, MAX_DWELL_S, REQUIRED, SOURCES, Stream, moment
from firstlight.settings import Settings

# Recent clicks are those of the last day, or this many where that is more.
RECENT_CLICKS = 1_000
NEWEST_ITEMS = 50
_LARGEST = 1e300

_BYPASS = "Find what wrote them, as `import` refuses such rows. To train regardless, add the check to checks.warn_only"


@dataclass(frozen=True)
class Snapshot:
    """The events up to a time, oldest first, with the newest version of each item and user."""

    at: float
    settings: Settings
    has_dwell: bool
    tables: dict[Stream, pa.Table]
    """Without the events that on-call has accepted."""
    events: pa.Table

    @classmethod
    def of(cls, records: Records, at: float) -> "Snapshot":
        events = records.read("events").drop_columns("arrival")
        events = events.filter(pc.less_equal(events["timestamp"], moment(at)).fill_null(True)).sort_by("timestamp")
        items, users = (records.current(entity).drop_columns(["key", "valid_from"]) for entity in ("items", "users"))
        tables: dict[Stream, pa.Table] = {"events": outside(events, answers(records.log)), "items": items}
        return cls(at, records.home.settings, records.has_dwell, tables | {"users": users}, events)


def row_counts(log: Snapshot) -> Iterator[Check]:
    def some(name: str, count: int, fault: str, fix: str, blocks: bool = True) -> Check:
        expectation = gxe.ExpectColumnValuesToBeBetween(column="count", min_value=1)
        return Check(name, pa.table({"count": [count]}), expectation, fault, fix, blocks, lambda _: {"offending": None})

    fault = f"the log has no events up to {moment(log.at):%Y-%m-%d %H:%M:%S} UTC"
    yield some("events.count", len(log.events), fault, "Import some, or give a later --at")
    fix = "Add them with `firstlight import items FILE`"
    yield some("items.count", len(log.tables["items"]), "the log has no items", fix)
    clicks = len(log.events["kind"].filter(pc.equal(log.events["kind"], "click")))
    fault = "the log has no clicks, so a model has nothing to learn from"
    yield some("clicks.count", clicks, fault, "Import them, naming your word with --map click=WORD", False)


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
            pa.table({"feature": expected, "stored": [name in found for name in expected]}),
            holds("stored"),
            "features that the settings name are in no stored record",
            f"Import the {stream} again, as a further column is stored only once the settings name it",
        )
        yield Check(
            f"{stream}.numeric_features",
            extras.filter(pc.is_in(extras["key"], pa.array(numeric, pa.string()))),
            holds("is_number"),
            "values of numeric features are not numbers",
            "Import them again as numbers, or make the feature categorical",
        )


def nulls(log: Snapshot) -> Iterator[Check]:
    for stream, table in log.tables.items():
        for column in REQUIRED[stream]:
            rows = table.append_column("complete", table[column].is_valid())
            yield Check(f"{stream}.{column}.null", rows, holds("complete"), f"{stream} have no {column}", _BYPASS)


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
        events = log.tables["events"]
        rows = events.append_column("known", pc.is_in(events[column], pa.array([*words, None])))
        fault = f"events have a {column} other than {', '.join(words)}"
        yield Check(f"events.{column}.range", rows, holds("known"), fault, _BYPASS)


def embeddings(log: Snapshot) -> Iterator[Check]:
    rows = query(
        """SELECT item_id, published_at, len(embedding) AS length, length = mode(length) OVER () AS usual_length,
                  list_bool_and(list_transform(embedding, lambda x: coalesce(isfinite(x), false))) AS finite,
                  count(*) OVER (PARTITION BY hash(embedding)) = 1 AS own
           FROM items WHERE len(embedding) > 0 ORDER BY published_at DESC""",
        items=log.tables["items"],
    )
    if not len(rows):
        return
    fix = "Import them again, embedded by the same model as the others"
    yield Check("embeddings.length", rows, holds("usual_length"), "embeddings differ in length from the rest", fix)
    yield Check("embeddings.finite", rows, holds("finite"), "embeddings hold a value that is not finite", fix)
    if len(rows) >= NEWEST_ITEMS:
        fault = "of the newest embeddings equal another item's"
        yield Check("embeddings.collapsed", rows.slice(0, NEWEST_ITEMS), holds("own", 0.5), fault, fix, blocks=False)


def item_fields(log: Snapshot) -> Iterator[Check]:
    """A field that older items have and the newest lack."""
    items = log.tables["items"].filter(pc.field("published_at") <= moment(log.at))
    items = items.sort_by([("published_at", "descending")])
    newest, older = items.slice(0, NEWEST_ITEMS), items.slice(NEWEST_ITEMS, 10 * NEWEST_ITEMS)
    for column in ("provider_id", "topics", "category", "language", "title", "duration_s", "embedding"):
        if len(older) >= NEWEST_ITEMS and (usual := 1 - older[column].null_count / len(older)) >= 0.5:
            rows = newest.select(["item_id", "published_at"]).append_column("present", newest[column].is_valid())
            fault, fix = f"of the newest items have no {column}", "Import them again with it"
            yield Check(f"items.{column}.gone", rows, holds("present", usual / 2), fault, fix, blocks=False)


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
        holds("known", 1 - share),
        "events name an item that the log lacks",
        "Import the items, with IDs written as in the events (007 is not 7), or raise checks.max_unknown_item_share",
    )
    yield Check("events.late_items", rows, holds("known"), "events are waiting for their item", "They are kept", False)


def dwell(log: Snapshot) -> Iterator[Check]:
    # A client may report a click at once and its dwell later, so clicks are merged first.
    clicks = query(
        f"""WITH clicks AS (FROM events WHERE kind = 'click'), start AS (
                SELECT least(max(timestamp) - INTERVAL 24 HOUR, list_min(max(timestamp, {RECENT_CLICKS}))) AS since
                FROM clicks)
            SELECT min(timestamp) AS timestamp, user_id, item_id, max(dwell_s) AS dwell_s
            FROM clicks, start WHERE timestamp >= since
            GROUP BY user_id, item_id, request_id, CASE WHEN request_id IS NULL THEN timestamp END ORDER BY 1""",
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


def holds(column: str, mostly: float = 1) -> gxe.ExpectColumnValuesToBeInSet:
    return gxe.ExpectColumnValuesToBeInSet(column=column, value_set=[True], mostly=mostly)


SUITES = (row_counts, schemas, nulls, ranges, embeddings, item_fields, unknown_items, dwell)
