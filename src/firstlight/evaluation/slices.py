"""Groups of users that a metric is reported for."""

import numpy as np
import pyarrow as pa

from firstlight.evaluation.study import Study
from firstlight.features.history import ENTRY
from firstlight.features.user_state import UserState
from firstlight.settings.slot import FunnelSettings


def user_slices(study: Study, users: pa.Table, settings: FunnelSettings) -> dict[tuple[str, str], pa.Array]:
    """The study's users by activity, language, country and segment, as in `("country", "DE")`, for `user_metrics`.

    Activity is as it was at `start`, since a treatment may change it. A missing value is `unknown`.
    """
    visits = study.query(
        """SELECT user_id, list(DISTINCT epoch(timestamp)) FILTER (timestamp < start) AS times
           FROM exposures SEMI JOIN shown USING (user_id), study GROUP BY user_id"""
    )
    levels = [_activity(times or [], study.start, settings) for times in visits["times"].to_pylist()]
    groups = study.query(
        """SELECT dimension, coalesce(value, 'unknown') AS label, list(user_id ORDER BY user_id) AS ids
           FROM (FROM levels LEFT JOIN users USING (user_id))
           UNPIVOT INCLUDE NULLS (value FOR dimension IN (activity, language, country, segment))
           GROUP BY dimension, label ORDER BY dimension, label""",
        levels=pa.table({"user_id": visits["user_id"], "activity": pa.array(levels, pa.string())}),
        users=users.select(["user_id", "language", "country", "segment"]),
    )
    return {(name.as_py(), label.as_py()): ids.values for name, label, ids in zip(*groups.columns, strict=True)}


def _activity(times: list[float], at: float, settings: FunnelSettings) -> str:
    entries = np.zeros(len(times), ENTRY)
    entries["time"] = times
    return UserState(entries=entries).activity(at, settings)
