"""One request for the slot, from the user's features to the decision log."""

import json
import logging
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from firstlight.features.user_state import UserState
from firstlight.funnel.inputs import Request
from firstlight.funnel.slot import Fill, Funnel
from firstlight.runtime.arms import Place
from firstlight.runtime.engine import Engine
from firstlight.runtime.explain import explain
from firstlight.serving import logs, telemetry
from firstlight.serving.bodies import Context, Recommend
from firstlight.serving.own_ranker import OwnRanker
from firstlight.serving.worker import Worker

log = logging.getLogger(__name__)

_ANYWHERE = Context()
# A stage that fails does so on every request, and the metric counts them all.
_LOG_ERRORS_EVERY_S = 10.0


@dataclass(slots=True)
class _Call:
    """A request's state. Its funnel and versions are fixed when it starts, so a swap cannot mix two in one answer."""

    id: str
    body: Recommend
    place: Place
    engine: Engine
    funnel: Funnel
    versions: dict[str, str]
    request: Request


class Recommender:
    def __init__(self, worker: Worker, seed: int | None = None) -> None:
        self._worker, self._rng, self._logged_error = worker, np.random.default_rng(seed), float("-inf")
        serving = worker.settings.serving
        self._own_ranker = OwnRanker(str(serving.ranker_url), serving.ranker_timeout_s) if serving.ranker_url else None

    async def recommend(self, body: Recommend) -> dict[str, Any]:
        worker, request_id = self._worker, logs.REQUEST_ID.get() or logs.new_request_id()
        if worker.decisions.full:
            return _withheld(request_id, "log_unavailable")
        # Shadow traffic shows nothing, so it can rehearse a launch while the slot is off.
        if not body.shadow and (reason := worker.follower.switch.withholds(body.user_id)):
            return _withheld(request_id, reason)
        # Read before the user's features, or the store could catch up between the two and neither show an item.
        just_seen, lap = worker.just_seen.of(body.user_id), telemetry.stopwatch()
        try:
            user = worker.users.read(body.user_id)
        except Exception as error:
            # Without the user's features there is no telling what they have seen or disliked.
            self._log(error, request_id)
            return _withheld(request_id, "features_unavailable")

        lap("features")
        with worker.follower.lock:
            just_seen += worker.just_seen.of(body.user_id)  # a page may have been made while this waited
            place = worker.follower.arms.of(body.user_id)
            if not place.slot:
                return _withheld(request_id, "off_in_arm") | {"arm": place.label}
            call = self._begin(request_id, body, place, user, just_seen)
            if self._own_ranker is None:
                return self._finish(call, call.engine.fill(user, call.request, self._rng, lap))
            fill = call.engine.shortlist(user, call.request, self._rng)
        lap("shortlist")
        await self._rank_remotely(self._own_ranker, call, fill)
        lap("rank")
        with worker.follower.lock:
            self._recheck(call, user, fill)
            return self._finish(call, call.funnel.choose(fill, call.request, self._rng))

    def _begin(self, request_id: str, body: Recommend, place: Place, user: UserState, just_seen: list[int]) -> _Call:
        engine, context = place.engine, body.context or _ANYWHERE
        request = engine.request(
            user,
            self._worker.clock(),
            body.slots,
            just_seen=just_seen,
            exclude=body.exclude or (),
            region=context.region,
            languages=context.languages or (),
            categories=context.categories or (),
        )
        return _Call(request_id, body, place, engine, engine.funnel, engine.versions(), request)

    async def _rank_remotely(self, ranker: OwnRanker, call: _Call, fill: Fill) -> None:
        call.versions["ranker"] = "own"
        if len(fill.prescored):
            try:
                item_ids = [call.engine.state.ids[row] for row in fill.prescored]
                fill.ranker_scores = await ranker.score(call.id, call.body.user_id, item_ids)
            except Exception as error:
                fill.fallbacks.append("ranker_failed")
                fill.errors.append(error)

    def _recheck(self, call: _Call, user: UserState, fill: Fill) -> None:
        """Other requests ran while the ranker was away, and may have shown these items or filled a provider's cap."""
        now = self._begin(call.id, call.body, call.place, user, self._worker.just_seen.of(call.body.user_id))
        now.request.seen = np.union1d(now.request.seen, call.request.seen)
        call.funnel, call.request = now.funnel, now.request
        kept = np.isin(fill.prescored, call.funnel.eligible(fill.prescored, call.request))
        fill.prescored, fill.rewards = fill.prescored[kept], fill.rewards[kept]
        fill.ranker_scores = None if fill.ranker_scores is None else fill.ranker_scores[kept]

    def _finish(self, call: _Call, fill: Fill) -> dict[str, Any]:
        ids = call.engine.state.ids
        self._record(call, fill)
        for reason in fill.fallbacks:
            telemetry.FALLBACKS.labels(reason).inc()
        for error in fill.errors:
            self._log(error, call.id)
        items = [
            {"item_id": ids[pick.row], "source": "fresh", "nominator": pick.nominator, "score": pick.score}
            for pick in fill.picks
        ]
        answer: dict[str, Any] = {"request_id": call.id, "items": items}
        answer |= {"versions": call.versions, "fallbacks": fill.fallbacks}
        if call.place.arm:
            answer["arm"] = call.place.label
        return answer | {"explain": explain(fill, call.funnel, call.request, ids)} if call.body.explain else answer

    def _record(self, call: _Call, fill: Fill) -> None:
        worker, body, arm, versions = self._worker, call.body, call.place.label, json.dumps(call.versions)
        impression = not body.shadow and not worker.settings.events.client_impressions
        for slot, pick in enumerate(fill.picks):
            item = call.funnel.items[pick.row]
            funnel = "low" if item["positives"] < call.funnel.policy.low_cap else "middle"
            shown = (round(call.request.now * 1e6), body.user_id, call.engine.state.ids[pick.row], call.id, slot)
            how = (pick.nominator, funnel, versions, arm, pick.score, pick.probability, body.shadow, impression)
            worker.decisions.add(shown + how)
            if impression:
                worker.just_seen.add(body.user_id, int(item["key"]))
            if not body.shadow:
                telemetry.SERVED.labels(pick.nominator).inc()
        if not body.shadow:
            call.engine.served(fill, call.request)
            telemetry.count_funnel(fill, body.slots)

    def _log(self, error: Exception, request_id: str) -> None:
        if time.monotonic() - self._logged_error > _LOG_ERRORS_EVERY_S:
            self._logged_error = time.monotonic()
            log.error("A stage failed on request %s.", request_id, exc_info=error)


def _withheld(request_id: str, reason: str) -> dict[str, Any]:
    telemetry.FALLBACKS.labels(reason).inc()
    return {"request_id": request_id, "items": [], "versions": {}, "fallbacks": [reason]}
