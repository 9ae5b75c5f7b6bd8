"""The metrics of reports, experiments and the gate. Days are UTC days."""

import math
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from firstlight.data.records import query
from firstlight.evaluation.study import Study, Units
from firstlight.schema import DAY, seconds

# Providers up to this quantile of size are small.
SMALL_PROVIDER_QUANTILE = 0.9


def daily_impressions(exposures: pa.Table) -> pa.Table:
    """`day`, `item_id` and `impressions`, for each item on each day that it was shown."""
    sql = "SELECT timestamp::DATE AS day, item_id, count(*) AS impressions FROM exposures GROUP BY ALL ORDER BY ALL"
    return query(sql, exposures=exposures.select(["timestamp", "item_id"]))


def usual_k(exposures: pa.Table, setting: int | Literal["auto"] = "auto") -> int:
    """K for DUIC. `auto` is the median of a shown item's daily impressions in the last week, and at least 2."""
    if setting != "auto":
        return setting
    times = seconds(exposures["timestamp"])
    impressions = daily_impressions(exposures.filter(pa.array(times > times.max(initial=0) - 7 * DAY)))["impressions"]
    return max(2, round(np.median(impressions))) if len(impressions) else 2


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


def corpus_metrics(study: Study, k: int, positives: int, days: float) -> dict[str, Units]:
    """Every metric whose unit is the provider, or the item. `positives` and `days` are for the discoverable corpus."""
    metrics = {
        "duic": duic(study, k),
        "impressed_items": impressed_items(study),
        "discoverable_corpus": discoverable_corpus(study, positives, days),
    }
    return metrics | ({"uploads": uploads(study)} if study.corpus_unit == "provider" else {})


def duic(study: Study, k: int) -> Units:
    """Items shown `k` times or more in a day, as a mean over the days that the study touches."""
    daily = daily_impressions(study.query("SELECT timestamp, item_id FROM shown"))
    days = math.ceil(study.end / DAY) - math.floor(study.opening / DAY)
    sql = "SELECT item_id, 1 / $days AS value FROM daily WHERE impressions >= $k"
    return _by_corpus(study, sql, {"k": k, "days": days}, daily=daily)


def impressed_items(study: Study) -> Units:
    """Items with any impression."""
    return _by_corpus(study, "SELECT DISTINCT item_id, 1 AS value FROM shown")


def uploads(study: Study) -> Units:
    """Items published."""
    return _by_corpus(study, "SELECT item_id, 1 AS value FROM corpus, study WHERE published_at >= opening")


def discoverable_corpus(study: Study, positives: int, days: float) -> Units:
    """Items with this many positives from outside the slot, in the `days` after they graduated or expired.

    An item counts only if the study would have covered those days even had it never graduated. Otherwise an arm that
    graduates items sooner would have more of them observed, and gain from that alone.
    """
    sql = """
        WITH graduated AS (
            SELECT item_id, timestamp AS graduated_at FROM exposures, study WHERE positive
            QUALIFY row_number() OVER (PARTITION BY item_id ORDER BY timestamp) = graduation
        ), cohort AS (
            SELECT item_id, least(published_at + to_seconds(max_age_s), expires_at) AS expired_at,
                   least(graduated_at, expired_at) AS left_at
            FROM corpus LEFT JOIN graduated USING (item_id), study
            WHERE left_at >= opening AND expired_at + to_seconds($span) <= closing
        )
        SELECT item_id, 1 AS value FROM cohort JOIN shown USING (item_id)
        WHERE positive AND source IS DISTINCT FROM 'fresh'
          AND timestamp > left_at AND timestamp <= left_at + to_seconds($span)
        GROUP BY item_id HAVING count(*) >= $positives"""
    return _by_corpus(study, sql, {"positives": positives, "span": days * DAY})


def _by_corpus(study: Study, sql: str, parameters: dict[str, object] | None = None, **tables: pa.Table) -> Units:
    sql = f"SELECT id, sum(value) AS value FROM corpus LEFT JOIN ({sql}) USING (item_id) GROUP BY id ORDER BY id"
    return Units.of(study.query(sql, parameters, **tables))


# Each as SQL aggregates over a user's exposures: the value and, for a rate, its denominator.
_USER_METRICS = {
    "dwell_s": ["fsum(dwell_s)"],
    "good_ctr": ["count_if(positive)", "count(user_id)"],
    "fresh_dwell_s": ["fsum(dwell_s) FILTER (fresh)"],
    "fresh_7_day_positives": [f"count_if(positive AND age_s <= {7 * DAY})"],
    "small_provider_dwell_s": ["fsum(dwell_s) FILTER (small)"],
    "slot_dwell_s": ["fsum(dwell_s) FILTER (source = 'fresh')"],
    "slot_good_ctr": ["count_if(positive AND source = 'fresh')", "count_if(source = 'fresh')"],
}


def user_metrics(
    study: Study, by: Literal["user", "corpus"] = "user", users: pa.Array | None = None
) -> dict[str, Units]:
    """Every metric whose unit is the user, for the users with an exposure in the study, or those among `users`.

    Fresh means within `max_age_days` of publication, wherever on the page, so an arm with no slot has a value too.
    A provider's size is its positives before `start`; one that arrives later is small.

    By `corpus`, the same exposures are summed for each provider or item, as a co-diverted `relative_change` needs.
    Sums then carry their exposures as denominators.
    """
    described = describe(study)
    return summed(study, described if users is None else described.filter(pc.is_in(described["user_id"], users)), by)


def describe(study: Study) -> pa.Table:
    """The study's exposures, with what the user metrics ask of each."""
    return study.query(
        """WITH sizes AS (
               SELECT provider, count(*) FILTER (positive AND timestamp < start) AS size
               FROM corpus LEFT JOIN exposures USING (item_id), study WHERE published_at < start GROUP BY provider
           ), large AS (SELECT provider FROM sizes WHERE size > (SELECT quantile_disc(size, $quantile) FROM sizes))
           SELECT user_id, item_id, dwell_s, positive, source, epoch(timestamp) - epoch(published_at) AS age_s,
                  age_s <= max_age_s AS fresh, provider IS NOT NULL AND provider NOT IN (FROM large) AS small
           FROM shown LEFT JOIN corpus USING (item_id), study""",
        {"quantile": SMALL_PROVIDER_QUANTILE},
    )


def summed(study: Study, described: pa.Table, by: Literal["user", "corpus"]) -> dict[str, Units]:
    """`user_metrics`, for some of the exposures that `describe` gave."""
    definitions = _USER_METRICS
    if by == "user":
        described = described.append_column("id", described["user_id"])
    else:
        described = study.query("FROM corpus LEFT JOIN described USING (item_id)", described=described)
        definitions = {name: [*aggregates, "count(user_id)"][:2] for name, aggregates in definitions.items()}
    distinct = dict.fromkeys(sql for aggregates in definitions.values() for sql in aggregates)
    sums = ", ".join(f'{sql} AS "{sql}"' for sql in distinct)
    table = query(f"SELECT id, {sums} FROM described GROUP BY id ORDER BY id", described=described)
    return {name: Units.of(table.select(["id", *aggregates])) for name, aggregates in definitions.items()}
