"""Figures of a log, by UTC day."""

from typing import Any

import pyarrow as pa

from firstlight.data.records import query


def daily_impressions(exposures: pa.Table) -> pa.Table:
    """`day`, `item_id` and `impressions`, for each item on each day that it was shown."""
    sql = "SELECT timestamp::DATE AS day, item_id, count(*) AS impressions FROM exposures GROUP BY ALL ORDER BY ALL"
    return query(sql, exposures=exposures.select(["timestamp", "item_id"]))


def summary(exposures: pa.Table, k: int) -> dict[str, Any]:
    """Totals, and each day's figures. `duic` counts the items shown `k` times or more, and `items` those shown."""
    days = query(
        """SELECT day::VARCHAR AS day, duic, exposures, positives, positives / exposures AS good_ctr, dwell_s, items
           FROM (SELECT day, count(*) FILTER (impressions >= $k) AS duic, count(*) AS items FROM daily GROUP BY day)
           JOIN (SELECT timestamp::DATE AS day, count(*) AS exposures, count(*) FILTER (positive) AS positives,
                        fsum(dwell_s) AS dwell_s FROM exposures GROUP BY day) USING (day)
           ORDER BY day""",
        {"k": k},
        daily=daily_impressions(exposures),
        exposures=exposures,
    ).to_pylist()
    return {name: sum(day[name] for day in days) for name in ("exposures", "positives", "dwell_s")} | {"days": days}
