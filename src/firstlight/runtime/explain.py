"""A fill in words: each stage's candidates, and why others were dropped."""

from typing import Any

import numpy as np

from firstlight.funnel.inputs import Request
from firstlight.funnel.rules import reasons, violations
from firstlight.funnel.slot import Fill, Funnel
from firstlight.schema import Array

# A widened search can return the whole corpus.
MAX_DROPPED = 200


def explain(fill: Fill, funnel: Funnel, request: Request, ids: list[str]) -> dict[str, Any]:
    def scored(rows: Array, scores: Array) -> list[dict[str, Any]]:
        return [
            {"item_id": ids[row], "score": score} for row, score in zip(rows.tolist(), scores.tolist(), strict=True)
        ]

    nominated = {}
    dropped: dict[int, str] = {}
    for name, (found, scores, eligible) in fill.nominations.items():
        ruled_out = reasons(violations(funnel.items.take(found), funnel.policy, request))
        dropped |= {int(found[place]): ruled_out[place] for place in sorted(ruled_out)[:MAX_DROPPED]}
        places = np.isin(found, eligible)
        nominated[name] = scored(found[places], scores[places])
        dropped |= dict.fromkeys(eligible.tolist(), "prescorer")
    dropped |= dict.fromkeys(fill.prescored.tolist(), "prescorer" if fill.ranker_scores is None else "ranker")
    picked = {pick.row for pick in fill.picks}
    ranked = [] if fill.ranker_scores is None else scored(fill.prescored, fill.ranker_scores)
    return {
        "servable": len(funnel.servable),
        "prior": funnel.prior._asdict(),
        "nominated": nominated,
        "prescored": scored(fill.prescored, fill.rewards),
        "ranked": sorted(ranked, key=lambda item: -item["score"]),
        "dropped": [{"item_id": ids[row], "reason": reason} for row, reason in dropped.items() if row not in picked],
    }
