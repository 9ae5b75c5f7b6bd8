"""Which of an import's records the log still lacks."""

from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from firstlight.data.records import ID, Entity, query
from firstlight.schema import SCHEMAS, TIME

CLICK_WINDOW_MINUTES = 30


@dataclass(frozen=True)
class Merged:
    new: pa.Table
    # Records left once the import's own repeats are merged, whether or not the log holds them.
    distinct: int
    # Records that lost to a different one with the same ID and date.
    conflicts: int = 0


def merge_events(events: pa.Table, stored: pa.Table) -> Merged:
    distinct = query("SELECT DISTINCT * FROM events ORDER BY ALL", events=_join_clicks(events))
    overlap = stored.filter(pc.is_in(stored["timestamp"], distinct["timestamp"].cast(TIME).unique()))
    if not len(overlap):
        return Merged(distinct, len(distinct))
    sql = "FROM (FROM events EXCEPT SELECT * EXCLUDE (arrival) FROM stored) ORDER BY ALL"
    return Merged(query(sql, events=distinct, stored=overlap), len(distinct))


def _join_clicks(events: pa.Table) -> pa.Table:
    """Give each click with no request_id the time and request_id of the impression that it follows."""
    lone = pc.and_(pc.equal(events["kind"], "click"), pc.is_null(events["request_id"]))
    if not pc.any(lone).as_py():
        return events
    # One sort puts each click after its impression. An ASOF join takes many minutes over millions of pairs.
    events = query("FROM events ORDER BY user_id, item_id, timestamp, kind DESC, request_id", events=events)
    rows = np.arange(len(events))
    shown = pc.equal(events["kind"], "impression").to_numpy()
    latest = np.maximum.accumulate(np.where(shown, rows, 0))
    times = events["timestamp"].cast(pa.int64()).to_numpy()
    joins = pc.and_(pc.equal(events["kind"], "click"), pc.is_null(events["request_id"])).to_numpy()
    joins = joins & shown[latest] & (times - times[latest] <= CLICK_WINDOW_MINUTES * 60e6)
    for name in ("user_id", "item_id"):
        joins &= pc.equal(events[name], events[name].take(latest)).to_numpy()
    for name in ("timestamp", "request_id"):
        events = events.set_column(
            events.column_names.index(name), name, events[name].take(np.where(joins, latest, rows))
        )
    return events


# Of two records with one ID and date the fuller wins, and then the hash decides, so that no order of files matters.
_VERSIONS = """
WITH distinct_given AS (
    SELECT id, valid_from, content, min(row) AS row FROM given GROUP BY ALL
), best AS (
    SELECT id, valid_from, max(content) AS content, arg_max(row, content) AS row, count(*) - 1 AS beaten
    FROM distinct_given GROUP BY ALL
), dated AS (
    SELECT id, valid_from, arg_max(content, row) AS content FROM stored WHERE NOT undated GROUP BY ALL
), undated AS (
    SELECT id, arg_max(content, row) AS content FROM stored WHERE undated GROUP BY ALL
)
SELECT best.row, beaten + coalesce(best.content < dated.content, false)::INT AS conflicts,
       if(best.valid_from IS NULL, best.content IS DISTINCT FROM undated.content,
          coalesce(best.content > dated.content, true)) AS new,
       coalesce(best.valid_from, if(undated.id IS NULL, NULL, $now)) AS valid_from
FROM best LEFT JOIN dated USING (id, valid_from) LEFT JOIN undated USING (id) ORDER BY best.id, best.valid_from
"""


def merge_versions(entity: Entity, given: pa.Table, stored: pa.Table, now: datetime) -> Merged:
    """An undated record that changes a stored one is dated `now`."""
    held = _contents(entity, stored).append_column("undated", pc.is_null(stored["updated_at"]))
    best = query(_VERSIONS, {"now": now}, given=_contents(entity, given), stored=held)
    kept = best.filter(best["new"])
    new = given.take(kept["row"]).drop_columns("valid_from").append_column("valid_from", kept["valid_from"])
    return Merged(new, len(best), int(pc.sum(best["conflicts"], min_count=0).as_py()))


def _contents(entity: Entity, table: pa.Table) -> pa.Table:
    """Each record's ID, date, row number, and a value that equal records share."""
    fields = ", ".join(name for name in SCHEMAS[entity].names if name != "valid_from")
    return query(
        f"""SELECT id, valid_from, row, {{'size': length(text), 'hash': md5(text)}} AS content
            FROM (SELECT {ID[entity]} AS id, valid_from, row, json_array({fields})::VARCHAR AS text FROM records)""",
        records=table.append_column("row", pa.arange(0, len(table))),
    )
