"""Quality for each group of users, beside everyone else's."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from firstlight.evaluation.slices import user_slices
from firstlight.evaluation.statistics import relative_change
from firstlight.evaluation.study import Study, Units
from firstlight.settings import Settings

# Both are rates over exposures, or a group would be flagged for visiting less.
_METRICS = {"good_ctr": "count_if(positive)", "dwell_s": "fsum(dwell_s)"}


def group_quality(study: Study, users: pa.Table, settings: Settings) -> list[dict[str, Any]]:
    """A row for each group and metric. It is `flagged` when its whole interval is `page.group_gap` below the others."""
    sql = "SELECT user_id AS id, {} AS value, count(*) AS denominator FROM shown GROUP BY id ORDER BY id"
    metrics, rows = {name: Units.of(study.query(sql.format(value))) for name, value in _METRICS.items()}, []
    for (dimension, group), members in user_slices(study, users, settings.funnel).items():
        for metric, units in metrics.items():
            inside = pc.is_in(units.ids, members).to_numpy(zero_copy_only=False)
            if not inside.all():
                change = relative_change(units.where(~inside), units.where(inside))
                # A group with no positive at all has no interval for a ratio, and is the worst served of all.
                starved = change.relative == -1 and len(members) >= settings.gate.min_slice_users
                flagged = starved or bool(change.interval and change.interval[1] < -settings.page.group_gap)
                row = {"dimension": dimension, "group": group, "users": len(members), "metric": metric}
                row |= {"value": change.treatment, "others": change.control, "gap": change.relative}
                rows.append(row | {"interval": change.interval, "flagged": flagged})
    return rows
