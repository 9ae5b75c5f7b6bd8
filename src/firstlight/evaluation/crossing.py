"""Exposures that crossed an experiment's arms."""

import json

import pyarrow as pa
import pyarrow.compute as pc

from firstlight.data.records import query
from firstlight.evaluation.study import Study
from firstlight.runtime.experiments import OUTSIDE, Experiment

# A page that was cached before the start crosses arms harmlessly. Above this share, results are withheld.
MAX_CROSSED = 0.01


def crossings(experiment: Experiment, study: Study, decisions: pa.Table) -> dict[str, dict[str, int]]:
    """For the `slot` and, within the scope, the `main` feed: the arms' `exposures`, and how many `crossed`.

    An exposure crossed if its user and its item are in different parts of a diverted corpus, or if the slot was not
    filled as the user's arm says: under another arm, by another version, or at all where it is off.
    """
    shown = study.query(
        """SELECT user_id, item_id, request_id, coalesce(source = 'fresh', false) AS in_slot, id AS unit
           FROM shown LEFT JOIN corpus USING (item_id)"""
    )
    units = shown["item_id"] if experiment.split == "item" else shown["unit"]
    item_arm = pa.array(experiment.arms_of(units), mask=units.is_null().to_numpy() | (not experiment.co_diverted))
    shown = shown.append_column("user_arm", pa.array(experiment.arms_of(shown["user_id"])))
    served = pc.unique(decisions["versions"]).drop_null().to_pylist()
    arms = [
        {"user_arm": place, "label": experiment.label(arm), "slot_on": arm.slot}
        | {"faithful": [versions for versions in served if arm.models.items() <= json.loads(versions).items()]}
        for place, arm in enumerate(experiment.arms)
    ]
    counts = query(
        """WITH made AS (SELECT DISTINCT user_id, item_id, request_id, arm, versions FROM decisions WHERE NOT shadow)
           SELECT in_slot, count(*) AS exposures,
                  count(*) FILTER (user_arm != item_arm OR in_slot AND NOT slot_on OR versions IS NOT NULL
                      AND (arm IS DISTINCT FROM label OR NOT list_contains(faithful::TEXT[], versions))) AS crossed
           FROM shown LEFT JOIN arms USING (user_arm) LEFT JOIN made USING (user_id, item_id, request_id)
           WHERE user_arm != $outside OR item_arm != $outside GROUP BY in_slot""",
        {"outside": OUTSIDE},
        shown=shown.append_column("item_arm", item_arm),
        arms=pa.Table.from_pylist(arms),
        decisions=decisions,
    )
    found = {"slot" if row.pop("in_slot") else "main": row for row in counts.to_pylist()}
    scope = ("slot", "main") if experiment.scope == "page" else ("slot",)
    return {where: found.get(where, {"exposures": 0, "crossed": 0}) for where in scope}
