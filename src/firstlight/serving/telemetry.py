"""Prometheus metrics. `serve` names a folder through which the workers add theirs up."""

import os

from prometheus_client import REGISTRY, CollectorRegistry, Counter, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

SERVED = Counter("firstlight_served", "Slots filled, by what nominated the item.", ["nominator"])
FALLBACKS = Counter("firstlight_fallbacks", "Requests on which a stage was missing, failed or ran out.", ["reason"])


def exposition() -> bytes:
    # Feast sets Prometheus's own variable as a side effect, so that one does not show whether there are workers.
    if not (shared := os.environ.get("FIRSTLIGHT_METRICS_DIR")):
        return generate_latest(REGISTRY)
    registry = CollectorRegistry()
    MultiProcessCollector(registry, shared)  # type: ignore[no-untyped-call]
    return generate_latest(registry)
