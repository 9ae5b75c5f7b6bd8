"""The one reader of the log: events merged into exposures, and items and users as versions."""

import functools
from typing import Literal

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from firstlight.data.answers import exclusions, outside
from firstlight.data.log import EventLog
from firstlight.errors import InputError
from firstlight.home import Home
from firstlight.schema import moment

Entity = Literal["items", "users"]
ID: dict[Entity, str] = {"items": "item_id", "users": "user_id"}

_EXPOSURES = """
WITH showings AS (
    SELECT timestamp, user_id, item_id, request_id, kind, dwell_s, rating, position, source,
           NULL AS nominator, NULL AS arm, NULL AS probability FROM events
    UNION ALL
    SELECT timestamp, user_id, item_id, request_id, CASE WHEN impression THEN 'impression' END, NULL, NULL,
           if(funnel = 'main', slot, NULL), if(funnel = 'main', 'main', 'fresh'),
           nominator, arm, probability FROM decisions WHERE NOT shadow
), merged AS (
    SELECT user_id, item_id, request_id, min(timestamp) AS timestamp,
           count_if(kind = 'click') > 0 AS clicked, count_if(kind = 'dislike') > 0 AS disliked,
           max(dwell_s) AS longest, max(rating) AS rating, min(position) AS position, min(source) AS source,
           min(nominator) AS nominator, min(arm) AS arm, min(probability) AS probability,
           max(timestamp) FILTER (kind = 'click') AS clicked_at
    FROM showings WHERE $at IS NULL OR timestamp <= $at
    GROUP BY user_id, item_id, request_id, CASE WHEN request_id IS NULL THEN timestamp END
    HAVING count(kind) > 0
)
SELECT md5_number_lower(concat_ws(chr(0), user_id, item_id, coalesce(request_id, chr(0) || epoch_us(timestamp))))
           AS exposure,
       md5_number_lower(item_id) AS item, * EXCLUDE (longest),
       CASE WHEN $has_dwell THEN coalesce(longest, 0) ELSE clicked::DOUBLE END AS dwell_s,
       NOT $has_dwell OR coalesce(longest, 0) >= $good_click_s AS long, clicked AND long AS positive
FROM merged ORDER BY timestamp, exposure
"""


@functools.cache
def _database() -> duckdb.DuckDBPyConnection:
    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    database.execute("SET GLOBAL TimeZone = 'UTC'")
    return database


def query(sql: str, parameters: dict[str, object] | None = None, **tables: pa.Table) -> pa.Table:
    """Run SQL in DuckDB over Arrow tables, which it sees under their keyword's name."""
    with _database().cursor() as cursor:
        for name, table in tables.items():
            cursor.register(name, table)
        return cursor.execute(sql, parameters).to_arrow_table()


def merge_exposures(
    events: pa.Table, decisions: pa.Table, *, has_dwell: bool, good_click_s: float, at: float | None = None
) -> pa.Table:
    """One row for each showing of an item to a user, oldest first.

    `exposure` and `item` are keys. `long` says that the dwell suffices for a positive. Where the log has no dwell,
    `dwell_s` counts clicks.
    """
    parameters: dict[str, object] = {"has_dwell": has_dwell, "good_click_s": good_click_s}
    parameters["at"] = None if at is None else moment(at)
    return query(_EXPOSURES, parameters, events=events, decisions=decisions)


class Records:
    def __init__(self, home: Home) -> None:
        self.home = home
        self.log = EventLog(home)

    @property
    def has_dwell(self) -> bool:
        setting = self.home.settings.events.has_dwell
        return bool(self.log.controls("facts").get("has_dwell", True)) if setting == "auto" else setting

    def at(self, given: float | None) -> float:
        """The time that a command works at: the one given, or else the newest event's."""
        at = self.log.newest("events", "decisions") if given is None else given
        if at is None:
            raise InputError("The log has no events. Add some with `firstlight import events FILE`.")
        return at

    def read(self, stream: Literal["events", "decisions"], after: int = 0, until: int | None = None) -> pa.Table:
        """The records that arrived in (`after`, `until`], less those that on-call has excluded."""
        return outside(self.log.read(stream, after, until), exclusions(self.log))

    def exposures(
        self, at: float | None = None, after: int = 0, until: int | None = None, user_ids: pa.Array | None = None
    ) -> pa.Table:
        """The exposures up to the time `at`, from the records that arrived in (`after`, `until`]."""
        until = self.log.head() if until is None else until
        events, decisions = self.read("events", after, until), self.read("decisions", after, until)
        if user_ids is not None:
            events, decisions = (table.filter(pc.field("user_id").isin(user_ids)) for table in (events, decisions))
        good_click_s = self.home.settings.events.good_click_s
        return merge_exposures(events, decisions, has_dwell=self.has_dwell, good_click_s=good_click_s, at=at)

    def versions(self, entity: Entity, after: int = 0, until: int | None = None) -> pa.Table:
        """Every version of every item or user, with its `key`. One with no `valid_from` has always been valid."""
        return self._versions(entity, after, until, f"{ID[entity]}, since")

    def current(self, entity: Entity, after: int = 0, until: int | None = None) -> pa.Table:
        """The newest version of every item or user, with its `key`."""
        return self._versions(entity, after, until, ID[entity])

    def _versions(self, entity: Entity, after: int, until: int | None, distinct: str) -> pa.Table:
        table = self.log.read(entity, after, until)
        # Only row numbers go through the query, which keeps wide columns out of the sort and their types unchanged.
        rows = table.select([ID[entity], "valid_from"]).append_column("row", pa.arange(0, len(table)))
        kept = query(
            f"""SELECT DISTINCT ON ({distinct}) md5_number_lower({ID[entity]}) AS key,
                    coalesce(valid_from, to_timestamp(0)) AS since, row
                FROM rows ORDER BY {ID[entity]}, since DESC, row DESC""",
            rows=rows,
        )
        table = table.take(kept["row"]).drop_columns(["arrival", "valid_from"])
        return table.append_column("valid_from", kept["since"]).append_column("key", kept["key"])
