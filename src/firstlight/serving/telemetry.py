"""Prometheus metrics of requests. `serve` names a folder through which the workers add theirs up."""

import functools
import logging
import os
from collections.abc import Callable
from time import perf_counter

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from firstlight.funnel.slot import Fill
from firstlight.serving.logs import REQUEST_ID, new_request_id

log = logging.getLogger(__name__)

_SECONDS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)

REQUESTS = Histogram("firstlight_request_seconds", "Requests and their time.", ["route", "status"], buckets=_SECONDS)
STAGES = Histogram("firstlight_stage_seconds", "A recommendation's time in each stage.", ["stage"], buckets=_SECONDS)
SLOTS = Counter("firstlight_slots", "Slots that the funnel was asked to fill.")
SERVED = Counter("firstlight_served", "Slots filled, by what nominated the item.", ["nominator"])
CANDIDATES = Counter("firstlight_candidates", "Candidates that came out of each stage.", ["stage"])
FALLBACKS = Counter("firstlight_fallbacks", "Requests on which a stage was missing, failed or ran out.", ["reason"])

# Looking a label up takes longer than counting.
_request, _stage = functools.cache(REQUESTS.labels), functools.cache(STAGES.labels)
_candidates = functools.cache(CANDIDATES.labels)


class Observed:
    """Gives each request an ID, for its answer and its log lines, and times it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, status, request_id = perf_counter(), 500, new_request_id()
        REQUEST_ID.set(request_id)

        async def sending(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        try:
            await self._app(scope, receive, sending)
        finally:
            # The route's pattern, since a path holds IDs and would make a series of each.
            route = scope["route"].path_format if "route" in scope else "unknown"
            _request(route, status).observe(perf_counter() - began)
            if status >= 400 and status not in (401, 404):
                log.warning("%s %s answered %d.", scope["method"], route, status)


def stopwatch() -> Callable[[str], None]:
    """A function that books the time since its last call to a stage."""
    last = perf_counter()

    def lap(stage: str) -> None:
        nonlocal last
        began, last = last, perf_counter()
        _stage(stage).observe(last - began)

    return lap


def count_funnel(fill: Fill, slots: int) -> None:
    SLOTS.inc(slots)
    _candidates("nominated").inc(sum(len(nomination.eligible) for nomination in fill.nominations.values()))
    _candidates("prescored").inc(len(fill.prescored))


def exposition(gauges: Collector) -> bytes:
    return generate_latest(_counted()) + generate_latest(gauges)


def totals() -> dict[str, dict[str, float]]:
    """Each counter over all workers since the server started, by its label."""
    found = {}
    for family in _counted().collect():
        counts = {"".join(each.labels.values()): each.value for each in family.samples if each.name.endswith("_total")}
        found[family.name.removeprefix("firstlight_")] = counts
    return found


def _counted() -> CollectorRegistry:
    # Feast sets Prometheus's own variable as a side effect, so that one does not show whether there are workers.
    if not (shared := os.environ.get("FIRSTLIGHT_METRICS_DIR")):
        return REGISTRY
    registry = CollectorRegistry()
    MultiProcessCollector(registry, shared)  # type: ignore[no-untyped-call]
    return registry
