"""One item, and one user's recommendation."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import betaincinv, betaln

from firstlight.console.scene import Scene
from firstlight.data.records import Records
from firstlight.features.user_state import UserState
from firstlight.funnel.bandit import posterior, trials
from firstlight.runtime import experiments
from firstlight.runtime.engine import Engine
from firstlight.runtime.explain import explain
from firstlight.schema import DAY, Array, key_of


def item(scene: Scene, item_id: str) -> dict[str, Any] | None:
    """None if the log has no record of it."""
    rows = ((scene.items["key"] == key_of(item_id)) & np.isfinite(scene.items["published"])).nonzero()[0]
    if not len(rows):
        return None
    (shown,), state = item_rows(scene, rows.tolist()), scene.items[rows]
    alpha, beta = (float(values[0]) for values in posterior(state, scene.prior))
    low, high = betaincinv(alpha, beta, [0.025, 0.975]).tolist()
    rates = np.linspace(0, min(1, 2 * high), 202)[1:-1]
    alphas, betas = posterior(scene.items[scene.fresh], scene.prior)
    return (
        shown
        | _arm(scene, shown["record"])
        | {
            "policy": scene.policy,
            "rating": float(state["rating"][0]),
            "waiting": shown["impressions"] - int(trials(state)[0]),
            "leaves": min(shown["published"] + scene.policy.max_age_days * DAY, float(state["expires"][0])),
            "posterior": {"alpha": alpha, "beta": beta, "low": low, "high": high},
            "ahead": int((alphas / (alphas + betas) > alpha / (alpha + beta) + 1e-9).sum()),
            "fresh": len(scene.fresh),
            "paused": scene.status["slot"]["paused"],
            "widest": float(min(1, 2 * high)),
            "densities": [_density(rates, alpha, beta), _density(rates, *scene.prior)],
        }
    )


def _arm(scene: Scene, record: dict[str, Any]) -> dict[str, Any]:
    """A co-diverted experiment keeps an item to one arm's users."""
    for experiment in experiments.running(scene.records.log):
        unit = (experiment.split == "provider" and record["provider_id"]) or record["item_id"]
        if experiment.co_diverted and (arm := experiment.arm_of(unit)):
            return {"arm": experiment.label(arm), "arm_off": not arm.slot}
    return {"arm": None, "arm_off": False}


def item_rows(scene: Scene, rows: list[int]) -> list[dict[str, Any]]:
    stored = records_of(scene.records, [scene.ids[row] for row in rows])
    alpha, beta = posterior(scene.items[rows], scene.prior)
    return [
        {
            "id": scene.ids[row],
            "record": stored[scene.ids[row]],
            "stage": next((stage for stage, mask in scene.stages.items() if mask[row]), "scheduled"),
            "mean": mean,
            **{name: scene.items[name][row].item() for name in ("published", "impressions", "positives")},
        }
        for row, mean in zip(rows, (alpha / (alpha + beta)).tolist(), strict=True)
    ]


def records_of(records: Records, item_ids: Iterable[str]) -> dict[str, dict[str, Any]]:
    wanted = pc.field("item_id").isin(pa.array(list(item_ids), pa.string()))
    return {record["item_id"]: record for record in records.current("items").filter(wanted).to_pylist()}


def recommendation(engine: Engine, user: UserState, now: float, region: str | None = None) -> dict[str, Any]:
    """A run of the funnel that is neither logged nor counted."""
    request, ids = engine.request(user, now, region=region), engine.state.ids
    fill = engine.fill(user, request, np.random.default_rng())
    told = explain(fill, engine.funnel, request, ids)
    nominators = {each["item_id"]: name for name, found in told["nominated"].items() for each in found}
    ranked = {each["item_id"]: each["score"] for each in told["ranked"]}
    finalists = [
        {
            "id": (id_ := each["item_id"]),
            "nominator": nominators.get(id_),
            "draw": each["score"],
            "score": ranked.get(id_),
        }
        for each in told["prescored"]
    ]
    return {
        "picks": [{"id": ids[pick.row], "nominator": pick.nominator} for pick in fill.picks],
        "finalists": sorted(finalists, key=lambda each: -(each["score"] or 0)),
        "servable": told["servable"],
        "nominated": len(nominators),
        "dropped": Counter(each["reason"] for each in told["dropped"]).most_common(),
        "fallbacks": fill.fallbacks,
        "versions": engine.versions(),
        "exposures": len(user.entries),
        "activity": user.activity(now, engine.policy),
    }


def with_titles(records: Records, told: dict[str, Any]) -> dict[str, Any]:
    stored = records_of(records, [each["id"] for each in told["picks"] + told["finalists"]])
    return told | {"titles": {item_id: record["title"] for item_id, record in stored.items()}}


def _density(rates: Array, alpha: float, beta: float) -> list[float]:
    logs = (alpha - 1) * np.log(rates) + (beta - 1) * np.log1p(-rates) - betaln(alpha, beta)
    return list(np.exp(logs).tolist())
