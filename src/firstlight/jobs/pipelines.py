"""The daily and hourly pipelines, in one process. The Kubeflow components call the same functions, one a step."""

from typing import Any

from firstlight.jobs.gate import gate
from firstlight.jobs.prepare import prepare
from firstlight.jobs.promote import advance
from firstlight.jobs.snapshot import Snapshot
from firstlight.jobs.train import train, unjudged_checkpoint


def daily(snapshot: Snapshot) -> list[dict[str, Any]]:
    """The two-tower and then the ranker, which is judged on the two-tower that won; then the page's generators."""
    prepare(snapshot)
    verdicts = []
    for model in ("two_tower", "ranker", *snapshot.settings.page.generators):
        trained = train(snapshot, model)
        assert trained, "only a warm start can find nothing new"
        verdicts.append(_judge_and_promote(snapshot, model, trained["version"]))
    return verdicts


def hourly(snapshot: Snapshot) -> list[dict[str, Any]]:
    """The real-time nominator, from its last checkpoint. An hour with nothing new is no error."""
    prepare(snapshot)
    trained = train(snapshot, "realtime")
    version = trained["version"] if trained else unjudged_checkpoint(snapshot.home)
    return [_judge_and_promote(snapshot, "realtime", version)] if version else []


def _judge_and_promote(snapshot: Snapshot, model: str, version: str) -> dict[str, Any]:
    verdict = gate(snapshot, model, version)
    if verdict["verdict"] == "pass":
        advance(snapshot.home, verdict)
    return verdict
