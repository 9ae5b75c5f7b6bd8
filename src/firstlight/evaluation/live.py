"""Judging on real traffic: a canary against its control, and a new champion against the days before it."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from scipy.stats import norm

from firstlight.data.records import query
from firstlight.evaluation.verdict import Outcome, Z, compare
from firstlight.schema import DAY, Array, seconds
from firstlight.settings.gate import GateSettings

# The chance that a canary which is worse than a margin is promoted, over all of its looks.
ALPHA = 0.05
MIN_EXPOSURES = 300
# The watch looks as often as it is called, and acts alone, so it asks for far more than 95%.
_WATCH_Z = 3.5
_EARLIER_DAYS = 3


def canary_outcome(results: Iterable[Mapping[str, Any]], rules: GateSettings) -> tuple[Outcome, str]:
    """One look at an experiment's `results`, and what it shows.

    Each of the `canary_days` looks spends an equal part of `ALPHA`. That holds however the looks are correlated, which
    matters here: the same users and providers come back each day, so the data does not grow by independent steps.
    """
    found, widening = {row["metric"]: row for row in results}, norm.isf(ALPHA / rules.canary_days) / Z
    margins = {"duic": ("DUIC", rules.duic_margin), "slot_dwell_s": ("The slot's dwell", rules.dwell_margin)}
    outcomes, reasons = set[Outcome](), []
    for metric, (name, margin) in margins.items():
        row = found.get(metric, {})
        if not row.get("interval"):
            outcomes.add("inconclusive")
            reasons.append(f"{name} has no interval: it is withheld, or rests on too few users or providers.")
            continue
        ratio = 1 + row["relative"]
        spread = math.pow((1 + row["interval"][1]) / ratio, widening)
        low, high = ratio / spread - 1, ratio * spread - 1
        harmful = high < 0 and row["relative"] < -margin
        outcomes.add("pass" if low > -margin else "reject" if harmful else "inconclusive")
        reasons.append(f"{name} changed by {ratio - 1:+.1%} ({low:+.1%} to {high:+.1%}), and needs {-margin:+.0%}.")
    worst: Outcome = "reject" if "reject" in outcomes else "pass" if outcomes == {"pass"} else "inconclusive"
    return worst, " ".join(reasons)


def clear_drop(slot: pa.Table, main: pa.Table, start: float, end: float, drop: float) -> str | None:
    """What fell in the slot between `start` and `end`, against the same hours of each earlier day, if anything did.

    Both tables hold exposures in time order, the slot's with a `provider`. There is no control, so where the main
    feed's dwell fell too, as when clicks stop arriving, that much is not held against the model.
    """
    now, main_now, worst = _between(slot, start, end), _between(main, start, end), dict[str, list[float]]()
    for shift in DAY * np.arange(1, _EARLIER_DAYS + 1):
        then, main_then = _between(slot, start - shift, end - shift), _between(main, start - shift, end - shift)
        if min(len(now), len(then)) < MIN_EXPOSURES:
            continue
        comparable = min(len(main_now), len(main_then)) >= MIN_EXPOSURES and _dwell(main_then)
        allowance = min(1.0, _dwell(main_now) / _dwell(main_then)) if comparable else 1.0
        worst.setdefault("dwell", []).append(_dwell_at_best(now, then, allowance))
        worst.setdefault("DUIC", []).append(_duic_at_best(now, then))
    fallen = [f"{name} fell by at least {-max(best):.0%}" for name, best in worst.items() if max(best) < -drop]
    return f"The slot's {' and its '.join(fallen)}, against the same hours of earlier days." if fallen else None


def _between(exposures: pa.Table, start: float, end: float) -> pa.Table:
    first, last = seconds(exposures["timestamp"]).searchsorted([start, end])
    return exposures.slice(first, last - first)


def _dwell(exposures: pa.Table) -> float:
    return float(exposures["dwell_s"].to_numpy().mean())


def _dwell_at_best(now: pa.Table, then: pa.Table, allowance: float) -> float:
    """The top of the interval for the change in dwell for each exposure, with users as units."""
    users = query(
        """SELECT coalesce(fsum(dwell_s) FILTER (new), 0) AS dwell, count(*) FILTER (new) AS shown,
                  coalesce(fsum(dwell_s) FILTER (NOT new), 0) AS old_dwell, count(*) FILTER (NOT new) AS old_shown
           FROM (SELECT user_id, dwell_s, true AS new FROM ours UNION ALL SELECT user_id, dwell_s, false FROM theirs)
           GROUP BY user_id""",
        ours=now,
        theirs=then,
    )
    dwell, shown, old_dwell, old_shown = (column.to_numpy() for column in users.columns)
    if not (baseline := _dwell(then) * allowance):
        return 0.0
    ratio = _dwell(now) / _dwell(then)
    noise = (dwell - _dwell(now) * shown) / len(now) - ratio * (old_dwell - _dwell(then) * old_shown) / len(then)
    return (_dwell(now) + _WATCH_Z * float(np.linalg.norm(noise))) / baseline - 1


def _duic_at_best(now: pa.Table, then: pa.Table) -> float:
    """The same for DUIC, with providers as units. Both sides are cut to one size, so less traffic is no drop."""
    size = min(len(now), len(then))
    items = query(
        """SELECT dense_rank() OVER (ORDER BY provider) AS unit, count_if(new)::INT, count_if(NOT new)::INT
           FROM (SELECT item_id, provider, true AS new FROM ours UNION ALL SELECT item_id, provider, false FROM theirs)
           GROUP BY item_id, provider""",
        ours=now.slice(0, size),
        theirs=then.slice(0, size),
    )
    unit, new, old = (column.to_numpy() for column in items.columns)

    def covered(impressions: Array) -> Array:
        return np.bincount(unit, impressions >= np.median(old[old > 0]))

    return compare("duic", "then", covered(new), covered(old), 0, _WATCH_Z).high or 0.0
