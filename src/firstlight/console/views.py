"""What each view shows of the whole deployment. Each function returns its template's values."""

import re
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from firstlight.console.health import problems
from firstlight.console.lookups import item_rows
from firstlight.console.scene import Scene
from firstlight.data import findings
from firstlight.data.answers import answers, window_text
from firstlight.data.records import Records
from firstlight.evaluation.metrics import summary, usual_k
from firstlight.runtime import experiments as running
from firstlight.runtime import releases
from firstlight.schema import DAY, moment

Values = dict[str, Any]

TREND_DAYS, LISTED = 60, 20
# Recent decisions are looked for among this many of the log's last writes.
_RECENT_WRITES = 2_000


def overview(scene: Scene) -> Values:
    return {"problems": problems(scene), "status": scene.status, "fresh": len(scene.fresh), **_traffic(scene)}


def funnel(scene: Scene) -> Values:
    counts = {stage: int(mask.sum()) for stage, mask in scene.stages.items()}
    return {"stages": counts, "policy": scene.policy, "prior": scene.prior, **_traffic(scene)}


def trends(records: Records, now: float) -> Values:
    """This reads the whole log, unlike the other views."""
    exposures = records.exposures(now)
    if len(exposures):
        last = pc.max(exposures["timestamp"]).value / 1e6
        exposures = exposures.filter(pc.field("timestamp") >= moment((last // DAY - TREND_DAYS + 1) * DAY))
    k = usual_k(exposures, records.home.settings.gate.duic_k)
    whole, slot = (summary(part, k)["days"] for part in (exposures, exposures.filter(pc.field("source") == "fresh")))
    of_slot = {day["day"]: day for day in slot}
    days = [day | {"slot": of_slot.get(day["day"], {})} for day in whole]
    return {"k": k, "days": days, "has_dwell": records.has_dwell}


def models(scene: Scene) -> Values:
    log, champions = scene.records.log, releases.champions(scene.records)
    verdicts = {(each.key, each.value["version"]): each.value | {"at": each.at} for each in log.trail("verdicts")}
    changes = [each | {"model": model} for model in champions for each in releases.history(scene.records, model)]
    return {
        "champions": champions,
        "status": scene.status,
        "verdicts": _newest(list(verdicts.values()), "at"),
        "changes": _newest(changes, "promoted"),
    }


def checks(scene: Scene) -> Values:
    home, log = scene.records.home, scene.records.log
    runs = [each.value | {"ran": each.at} for each in log.trail(findings.TOPIC) if each.key == "last"]
    return {
        "runs": _newest(runs, "ran"),
        "outcomes": findings.outcomes_of(home, runs[-1]) if runs else [],
        "docs": findings.kept_docs(home),
        "answers": [each._asdict() | {"window": window_text(each.start, each.end)} for each in answers(log)],
    }


def experiments(scene: Scene) -> Values:
    stored = sorted(running.stored(scene.records.log).values(), key=lambda each: (each.end is not None, -each.start))
    return {"experiments": stored[:LISTED], "results": scene.records.log.controls("experiment_results")}


def items(scene: Scene) -> Values:
    newest = scene.fresh[np.argsort(-scene.items["published"][scene.fresh])[:LISTED]]
    return {"items": item_rows(scene, newest.tolist())}


def links(records: Records) -> dict[str, str | None]:
    settings = records.home.settings
    tracking = settings.registry.tracking_uri or ""
    mlflow = settings.console.mlflow_url or (tracking if tracking.startswith(("http://", "https://")) else None)
    named = {"Airflow": settings.console.airflow_url, "MLflow": mlflow}
    return {name: re.sub(r"//[^/]*@", "//", str(url)) if url else None for name, url in named.items()}


def _traffic(scene: Scene) -> Values:
    """The last hour's decisions, and the server's counters."""
    made = scene.records.read("decisions", max(0, scene.records.log.head() - _RECENT_WRITES))
    recent = (pc.field("timestamp") > moment(scene.now - 3_600)) & (pc.field("timestamp") <= moment(scene.now))
    nominators: pa.ChunkedArray = made.filter(recent & ~pc.field("shadow"))["nominator"]
    slots, served = (sum(scene.totals.get(name, {}).values()) for name in ("slots", "served"))
    return {
        "nominators": Counter(nominators.to_pylist()).most_common(),
        "fill_rate": served / slots if slots else None,
        "fallbacks": Counter(scene.totals.get("fallbacks", {})).most_common(),
    }


def _newest(rows: list[Values], time: str) -> list[Values]:
    return sorted(rows, key=lambda row: -row[time])[:LISTED]
