"""Prometheus metrics of the deployment. They are read from the log, so any worker gives the same."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from firstlight.runtime.status import stages, status
from firstlight.serving.worker import Worker

VERDICTS = ("pass", "reject", "inconclusive")


class Gauges(Collector):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def collect(self) -> Iterator[Metric]:
        follower, now = self._worker.follower, self._worker.clock()
        state = status(self._worker.records, now)
        with follower.lock:
            items, policy = follower.state.table.copy(), follower.engine.policy
        counts = {stage: int(mask.sum()) for stage, mask in stages(items, policy, now).items()}
        yield _gauge("items", "Items in each stage.", "stage", counts)
        yield _gauge("log_lag_seconds", "The age of the newest event.", "", {"": state["log"]["lag_s"]})
        share = 0 if state["slot"]["paused"] else state["slot"]["percent"] / 100
        yield _gauge("slot_share", "The share of users for whom the slot is on.", "", {"": share})
        for part in ("model", "index"):
            ages = {model: age[part] for model, age in state["ages_s"].items()}
            yield _gauge(f"{part}_age_seconds", f"Since the champion's {part} was released.", "model", ages)
        yield _gauge("champions", "Models that have a champion.", "", {"": len(state["champions"])})
        yield _gauge(
            "promotion_held", "1 while a rollback holds promotions.", "model", dict.fromkeys(state["holds"], 1)
        )
        yield _gauge("gate_alert", "1 for each open alert of the gate.", "alert", dict.fromkeys(state["alerts"], 1))
        for kind, verb in (("failed", "stopped"), ("warned", "warned in")):
            names = dict.fromkeys((state["checks"] or {}).get(kind, ()), 1)
            yield _gauge(f"check_{kind}", f"1 for each data check that {verb} the last run.", "check", names)
        yield self._verdicts()

    def _verdicts(self) -> Metric:
        given = Counter((each.key, each.value["verdict"]) for each in self._worker.records.log.trail("verdicts"))
        family = CounterMetricFamily("firstlight_verdicts", "The gate's verdicts.", labels=["model", "verdict"])
        for model in sorted({model for model, _ in given}):
            for verdict in VERDICTS:
                family.add_metric([model, verdict], given[model, verdict])
        return family


def _gauge(name: str, meaning: str, label: str, values: Mapping[str, Any]) -> Metric:
    family = GaugeMetricFamily(f"firstlight_{name}", meaning, labels=[label] if label else [])
    for key, value in values.items():
        if value is not None:
            family.add_metric([key] if label else [], value)
    return family
