"""Checks of the feed, hour by hour. Each gives every hour a severity, and an hour fails when that is over 1.

A severity is the least of several ratios, so a change must be both large and beyond chance.
"""

from collections.abc import Iterator
from typing import Any

import great_expectations.expectations as gxe
import numpy as np
import pyarrow as pa

from firstlight.data.checking import SAMPLE_ROWS, Check, sample_of
from firstlight.data.hours import FEWEST_EARLIER_DAYS, HOUR, Hours
from firstlight.data.records import query
from firstlight.data.shift import best_shift
from firstlight.schema import EVENTS, Array
from firstlight.settings.checks import CheckSettings

FEWEST_USERS = 5
STANDARD_ERRORS = 5.0
# A silence is a fault when it should have held this many users.
MISSED_USERS = 10
# Until this much of an hour has passed, what it lacks may still be on its way.
SETTLED = 0.25
# The share of an hour's events that must be missing.
MISSING = 0.4

_RESEND = "Find what stopped, and import what is missing"


def incidents(hours: Hours, settings: CheckSettings) -> list[Check]:
    """The most telling first: one fault can trip several checks, and the first to fail names it."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return [
            _time_zone(hours),
            _stalled(hours, settings),
            _bot(hours, settings),
            _dwell_unit(hours),
            *_lacking(hours),
            *_spoiled(hours),
            *_missing(hours),
            _topic_drift(hours),
        ]


def _time_zone(hours: Hours) -> Check:
    shift, severity = best_shift(hours)
    fault = f"hold events that look stamped {abs(shift)} hours too {'late' if shift > 0 else 'early'}"
    fix = "Make the producer write UTC, or import with `--timezone`"
    return _hourly(hours, "events.time_zone", severity, fault, fix, hours.rows)


def _stalled(hours: Hours, settings: CheckSettings) -> Check:
    later, unanswered = hours.starts > hours.newest, hours.open & hours.usable
    silent = later & unanswered
    days = hours.earlier(hours.users)[:, silent] * hours.elapsed[silent]
    totals = np.sort(np.nansum(days, 1)[np.isfinite(days).any(1)])
    # The second quietest day of the week, so that a weekend is no alarm.
    missed = totals[len(totals) // 4] if len(totals) >= FEWEST_EARLIER_DAYS else 0
    minutes = (hours.at - hours.newest) / 60
    lag = minutes - 60 * hours.elapsed[later & ~unanswered].sum()
    # An hourly export that lands just after a run starts is an hour old, so that much silence only warns.
    late, blocks = lag / min(60, settings.max_lag_minutes), bool(lag > settings.max_lag_minutes)
    severity = (silent & (hours.elapsed > 0)) * min(missed / MISSED_USERS, late)
    fault = f"are silent, as no event has come for {minutes:,.0f} minutes"
    return _hourly(
        hours, "events.stalled", severity, fault, _RESEND, hours.rows, hours.usual(hours.rows), blocks=blocks
    )


def _bot(hours: Hours, settings: CheckSettings) -> Check:
    by_user = "(SELECT hour, user_id, count(*) AS events FROM events WHERE NOT repeat GROUP BY ALL)"
    (busiest,) = hours.series("max(events)", source=by_user, less=hours.accepted)
    severity = busiest / np.maximum(settings.max_user_events_per_hour, 5 * hours.usual(busiest))
    fix = "Block that user, whom the sample rows name first"
    sample = f"FROM {by_user} ORDER BY events DESC"
    return _hourly(hours, "events.bot", severity, "have one user with far too many events", fix, busiest, None, sample)


def _dwell_unit(hours: Hours) -> Check:
    median, timed = hours.series("median(dwell_s) FILTER (dwell_s > 0)", "count_if(dwell_s > 0)")
    usual = hours.usual(np.where(timed > 0, median, np.nan))
    typical = float(np.median(usual[np.isfinite(usual)])) if np.isfinite(usual).any() else 1e300
    # Counting the far-off values finds one client among many, where the median would not.
    far = f"dwell_s > 0 AND dwell_s NOT BETWEEN {typical / 100} AND {typical * 100}"
    (count,) = hours.series(f"count_if({far})")
    severity = np.minimum(count / FEWEST_USERS, count / timed / (0.1 + 3 * hours.usual(count / timed)))
    fault = "have dwell times that look like another unit, such as milliseconds"
    fix = "Make the producer send seconds, or import with `--map dwell_s=COLUMN:ms`"
    return _hourly(hours, "events.dwell_unit", severity, fault, fix, count, None, f"FROM events WHERE {far}")


def _spoiled(hours: Hours) -> Iterator[Check]:
    """Too many rows are of a bad kind."""

    def check(name: str, bad: str, among: str, floor: float, fault: str, fix: str, blocks: bool = True) -> Check:
        count, whole = hours.series(f"count_if({bad} AND {among})", f"count_if({among})")
        # A client that has never echoed request IDs has no sound days to compare with.
        usual = np.zeros(len(count)) if among == "from_slot" else hours.usual(count / whole)
        severity = _fall(hours, 1 - count / whole, 1 - usual, floor, whole)
        sample = f"FROM events WHERE {bad} AND {among}"
        return _hourly(hours, name, severity, fault, fix, count, usual * whole, sample, blocks)

    fix = "Import the items, with IDs written as in the events"
    yield check("events.unknown_flood", "NOT known", "true", 0.8, "have many events on items that the log lacks", fix)
    fault = "hold earlier events again under new times, which count twice"
    yield check("events.replayed", "again", "NOT repeat", 0.75, fault, "Make the producer keep its times and IDs")
    fault, fix = "have feedback on the slot that matches no decision", "Make the client echo the answer's request_id"
    yield check("events.unmatched_feedback", "NOT matched", "from_slot", 0.6, fault, fix, blocks=False)
    fault, fix = "hold events that were sent twice", "They count once. See why the producer retries"
    yield check("events.repeated", "repeat", "true", 0.75, fault, fix, blocks=False)


def _lacking(hours: Hours) -> Iterator[Check]:
    """Too few rows are of a kind that is usually there."""

    def check(name: str, wanted: str, among: str, floor: float, fault: str, fix: str, blocks: bool = True) -> Check:
        count, whole = hours.series(f"count_if(({wanted}) AND {among})", f"count_if({among})")
        usual = hours.usual(count / whole)
        severity = (hours.elapsed >= SETTLED) * _fall(hours, count / whole, usual, floor, whole)
        sample = f"FROM events WHERE NOT ({wanted}) AND {among}"
        return _hourly(hours, name, severity, f"have far too few {fault}", fix, count, usual * whole, sample, blocks)

    yield check("events.clicks_stopped", "kind = 'click'", "true", 0.25, "clicks", _RESEND)
    yield check("events.impressions_stopped", "kind = 'impression' OR counted", "true", 0.25, "impressions", _RESEND)
    for name in ("dwell_s", "request_id", "position", "source", "rating"):
        among, needed = "kind = 'click'" if name == "dwell_s" else "NOT matched", name in ("dwell_s", "request_id")
        fault, fix = f"events with a {name}", "Make the producer send it again"
        yield check(f"events.{name}.gone", f"{name} IS NOT NULL", among, 0.6, fault, fix, needed)


def _fall(hours: Hours, share: Array, usual: Array, floor: float, rows: Array) -> Array:
    """Over 1 where a share of `rows` is under `floor` times the usual, beyond chance.

    One user's rows are alike, so the evidence is taken to lie between the number of users and that of rows.
    """
    users = np.minimum(hours.users, rows)
    errors = 2 * (users * rows) ** 0.25 * (np.arcsin(np.sqrt(usual)) - np.arcsin(np.sqrt(share)))
    return _least(errors / STANDARD_ERRORS, (1 - share / usual) / (1 - floor), users / FEWEST_USERS)


def _least(*ratios: Array) -> Array:
    least: Array = np.min(ratios, 0)
    return least


def _missing(hours: Hours) -> Iterator[Check]:
    """Less data does a model no harm, and late events are learned when they come, so these only warn."""
    judged = hours.usable & (hours.elapsed >= SETTLED)
    users, usual = hours.usual(hours.users) * hours.elapsed, hours.usual(hours.rows) * hours.elapsed
    severity = (judged & (hours.rows == 0)) * users / MISSED_USERS
    yield _hourly(hours, "events.empty_hour", severity, "have no events", _RESEND, hours.rows, usual, blocks=False)

    # A holiday moves whole days, so the hours just before set the level, as far as they have the users to.
    def before(series: Array) -> Array:
        return np.convolve(np.nan_to_num(series * (hours.usable & (users > 0))), [0, 1.5, 1, 0.5])[: len(series)] + 200

    level = np.clip(before(hours.users) / before(users), 0.6, 1.6)
    expected, each = usual * level, hours.usual(hours.rows / hours.users)
    # Rows go missing with their users, or from among each user's own, which shows only where users have several.
    left = np.maximum(hours.rows / expected, hours.users / (users * level))
    fewer_users = _least((1 - left) / MISSING, 2 * np.sqrt(users) * (1 - np.sqrt(left)) / 3.6)
    fewer_each = _least((1 - hours.rows / hours.users / each) / MISSING, hours.users / MISSED_USERS, each / 3)
    # Or they go missing for a stretch of the hour.
    gap = hours.longest_silence()
    outage = _least(gap / MISSING, gap / hours.elapsed * users / MISSED_USERS, gap / hours.usual(gap) / 2)
    severity = judged * np.fmax.reduce([fewer_users, fewer_each, outage])
    fault = "have far too few events"
    yield _hourly(hours, "events.low_volume", severity, fault, _RESEND, hours.rows, expected, blocks=False)


def _topic_drift(hours: Hours) -> Check:
    shares = """(SELECT hour, topic, count(*) / sum(count(*)) OVER (PARTITION BY hour) AS share FROM events
                 WHERE topic IS NOT NULL GROUP BY hour, topic)"""
    mix = f"""(WITH shares AS {shares}, usual AS (
                   SELECT topic, sum(share) / sum(sum(share)) OVER () AS usual FROM shares GROUP BY topic)
               FROM shares JOIN usual USING (topic))"""
    (moved,) = hours.series("100 * sum(greatest(share - usual, 0))", source=mix)
    # A few users' topics differ by chance, and so an hour is compared only if it has about its usual number.
    enough = np.minimum(hours.users / MISSED_USERS, 2 * hours.users / hours.usual(hours.users))
    severity = np.minimum((moved - hours.usual(moved)) / (15 + 60 / np.sqrt(hours.users)), enough)
    fault = "have an unusual mix of topics"
    fix = "See whether it is news, a change in the main feed, or wrong item records"
    sample = (
        f"SELECT hour, topic, round(share, 2) AS share, round(usual, 2) AS usual FROM {mix} ORDER BY share - usual DESC"
    )
    return _hourly(
        hours, "events.topic_drift", severity, fault, fix, moved / 100 * hours.rows, None, sample, blocks=False
    )


def _hourly(
    hours: Hours,
    name: str,
    severity: Array,
    fault: str,
    fix: str,
    seen: Array,
    usual: Array | None = None,
    sample: str = "FROM events",
    blocks: bool = True,
) -> Check:
    """`seen` is the count to report, and `sample` selects the rows that show it."""
    judged = hours.open.nonzero()[0]
    severity = np.nan_to_num(severity, nan=0, posinf=0, neginf=0)

    def trace(places: list[int]) -> dict[str, Any]:
        failed = judged[places]
        worst = int(failed[severity[failed].argmax()])
        expected = np.nan_to_num(hours.usual(seen) if usual is None else usual)[worst]
        rows = query(f"FROM ({sample}) WHERE hour = {worst} LIMIT {SAMPLE_ROWS}", events=hours.events)
        return {
            "fault": f"hours {fault} ({seen[worst]:,.0f} events in the worst, where {expected:,.0f} is usual)",
            "sample": sample_of(
                rows.select(EVENTS.names) if "kind" in rows.column_names else rows.drop_columns("hour")
            ),
            "since": float(hours.starts[failed[0]]),
            "until": float(hours.starts[judged[severity[judged] > 1][-1]] + HOUR),
        }

    expectation = gxe.ExpectColumnValuesToBeBetween(column="severity", max_value=1)
    return Check(name, pa.table({"severity": severity[judged]}), expectation, f"hours {fault}", fix, blocks, trace)
