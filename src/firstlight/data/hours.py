"""The feed by UTC hour, beside the same hours on earlier days."""

import math
import warnings
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from firstlight.data.answers import Answer, outside
from firstlight.data.records import query
from firstlight.schema import Array, moment, seconds

HOUR = 3_600
EARLIER_DAYS, FEWEST_EARLIER_DAYS = 7, 2
# Hours before the first judged one that some checks also compare with their earlier days.
LEAD_IN = 14

# `again` marks what the same user did before, as another exposure; `repeat`, as the same one, which merges away.
# Every hour looks back one day, or the newest would always seem the most repeated.
_MARKED = """
WITH slots AS (
    SELECT user_id, item_id, min(timestamp) AS served_at FROM decisions
    WHERE funnel IS DISTINCT FROM 'main' GROUP BY ALL
), answered AS (
    SELECT user_id, item_id, request_id, bool_or(impression) AS counted FROM decisions GROUP BY ALL
), keyed AS (
    SELECT *, hash(user_id, item_id, kind, dwell_s) AS act,
           if(request_id IS NULL, hash(timestamp), hash(request_id)) AS showing FROM events
)
SELECT keyed.* EXCLUDE (act, showing), floor(epoch(timestamp) / 3600)::BIGINT - $origin AS hour, topic,
       items.item_id IS NOT NULL AS known, counted IS NOT NULL AS matched, coalesce(counted, false) AS counted,
       showing != first(showing) OVER last_day AS again,
       coalesce(showing = lag(showing) OVER acts, false) AS repeat,
       coalesce(timestamp >= (SELECT min(timestamp) FROM decisions) AND coalesce(source = 'fresh',
           timestamp BETWEEN served_at - INTERVAL 5 MINUTE AND served_at + INTERVAL 30 MINUTE), false) AS from_slot
FROM keyed LEFT JOIN items USING (item_id) LEFT JOIN slots USING (user_id, item_id)
     LEFT JOIN answered USING (user_id, item_id, request_id)
WINDOW acts AS (PARTITION BY act ORDER BY timestamp, showing),
       last_day AS (PARTITION BY act ORDER BY timestamp RANGE BETWEEN INTERVAL 1 DAY PRECEDING AND CURRENT ROW)
"""


class Hours:
    """Each series has a value for every hour from `origin` up to `at`. The last hour may be unfinished."""

    def __init__(
        self, events: pa.Table, decisions: pa.Table, items: pa.Table, start: float, at: float, given: Sequence[Answer]
    ) -> None:
        """`events` are those up to `at`, in time order. The hours from `start` on are judged."""
        self.at, self.newest = at, pc.max(events["timestamp"]).value / 1e6
        first = math.floor(min(start, self.newest) / HOUR)
        self.origin = first - EARLIER_DAYS * 24 - LEAD_IN
        self.starts = np.arange(self.origin, math.floor(at / HOUR) + 1) * float(HOUR)
        self.elapsed = np.minimum(at - self.starts, HOUR) / HOUR
        recent = pc.field("timestamp") >= moment(self.starts[0])
        topics = "SELECT item_id, coalesce(topics[1], category) AS topic FROM items"
        self.events = query(
            _MARKED,
            {"origin": self.origin},
            events=events.filter(recent),
            decisions=decisions.filter(recent & ~pc.field("shadow")),
            items=query(topics, items=items),
        )
        whole = [answer for answer in given if answer.user_id is None]
        self.accepted = [answer for answer in given if answer.user_id is not None and answer.action == "accept"]
        """Answers that vouch for one user."""
        # The log's first hour is seldom complete.
        self.usable = (self.starts > pc.min(events["timestamp"]).value / 1e6) & ~self._touched(whole, "exclude")
        self.open = (self.starts >= first * HOUR) & ~self._touched(whole, "accept")
        """The hours to judge. What is left of one that is partly excluded must still be sound."""
        self.rows, self.users = self.series("count(*)", "count(DISTINCT user_id)")

    def series(self, *aggregates: str, source: str = "events", less: Sequence[Answer] = ()) -> list[Array]:
        """SQL aggregates over each hour's rows, but for those that `less` covers. An hour with none gets 0."""
        sql = f"SELECT hour, {', '.join(aggregates)} FROM {source} GROUP BY hour"
        table = query(sql, events=outside(self.events, less))
        values = np.zeros((len(aggregates), len(self.starts)))
        values[:, table["hour"].to_numpy()] = [column.cast(pa.float64()).fill_null(0) for column in table.columns[1:]]
        return list(values)

    def longest_silence(self) -> Array:
        """In each hour, as a share of an hour."""
        edges = np.sort(np.concatenate([seconds(self.events["timestamp"]), self.starts, [self.at]]))
        longest = np.zeros(len(self.starts))
        np.maximum.at(longest, (edges[:-1] // HOUR).astype(int) - self.origin, np.diff(edges) / HOUR)
        return longest

    def earlier(self, series: Array) -> Array:
        """A row for each earlier day, yesterday first, with NaN where the log has no such hour."""
        padded = np.concatenate([np.full(EARLIER_DAYS * 24, np.nan), np.where(self.usable, series, np.nan)])
        return np.stack([padded[(EARLIER_DAYS - day) * 24 : -day * 24] for day in range(1, EARLIER_DAYS + 1)])

    def usual(self, series: Array) -> Array:
        """Each hour's median over the earlier days; NaN where there are too few of them."""
        days = self.earlier(series)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            return np.where(np.isfinite(days).sum(0) >= FEWEST_EARLIER_DAYS, np.nanmedian(days, 0), np.nan)

    def _touched(self, given: Sequence[Answer], action: str) -> Array:
        touched = np.zeros(len(self.starts), bool)
        for answer in given:
            touched |= (answer.action == action) & (self.starts < answer.end) & (self.starts + HOUR > answer.start)
        return touched
