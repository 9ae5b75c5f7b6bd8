"""The whole page, with our main list or the caller's; and related items."""

import logging
from typing import Annotated, Any

import numpy as np
from fastapi import FastAPI, Path, Query, Request, Response
from pydantic import BaseModel, Field, TypeAdapter
from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from firstlight.features.user_state import UserState
from firstlight.funnel.page import slot_position
from firstlight.runtime.page import MainList, MainRecommender, corpus_beside, page_corpus
from firstlight.schema import MAIN, MAX_ID_LENGTH, key_of
from firstlight.serving import telemetry
from firstlight.serving.bodies import MAX_EXCLUDED, Body, Context, Id, Recommend, Recommendation, Served
from firstlight.serving.openapi import takes
from firstlight.serving.problems import parse, read_body
from firstlight.serving.recommend import Recommender
from firstlight.serving.worker import Worker

log = logging.getLogger(__name__)

MAX_SIZE = 200
Item = dict[str, Any]


class Page(Body):
    user_id: Id
    size: int = Field(10, ge=1, le=MAX_SIZE)
    """The most items, the fresh one included."""
    main: list[Id] | None = Field(None, max_length=MAX_EXCLUDED)
    """Your own main list, best first. Without it, Firstlight makes one."""
    exclude: list[Id] | None = Field(None, max_length=MAX_EXCLUDED)
    context: Context | None = None
    shadow: bool = False
    """Log the decisions, but count no impression and mark nothing seen."""


class PageItem(Served):
    score: float | None  # type: ignore[assignment]
    """None for an item of the caller's list."""


class PageAnswer(Recommendation):
    items: list[PageItem]  # type: ignore[assignment]


class Related(BaseModel):
    items: list[Served]


def add_page(app: FastAPI, worker: Worker) -> None:
    """This must come before the other routes on items, whose IDs may hold a slash."""
    pages, shape = _Pages(worker), TypeAdapter(Page)

    @app.post("/v1/page", response_model=PageAnswer, openapi_extra=takes(shape))
    async def page(request: Request) -> Response:
        """A main list with the fresh slot among its items. Scope: `serve`."""
        worker.keys.require(request, "serve")
        answer = await pages.page(parse(await read_body(request), shape))
        return Response(to_json(answer), media_type="application/json")

    @app.get("/v1/items/{item_id:path}/related")
    def related(
        item_id: Annotated[str, Path(min_length=1, max_length=MAX_ID_LENGTH)],
        request: Request,
        k: Annotated[int, Query(ge=1, le=MAX_SIZE)] = 10,
        region: Annotated[str | None, Query(max_length=MAX_ID_LENGTH)] = None,
    ) -> Related:
        """The items most like this one, however new it is. Scope: `serve`."""
        worker.keys.require(request, "serve")
        return pages.related(item_id, k, region)


class _Pages:
    def __init__(self, worker: Worker) -> None:
        self._worker, self._slot, self._follower = worker, Recommender(worker), worker.follower
        self._engine, self._state = worker.follower.engine, worker.follower.state
        self._main = MainRecommender(self._engine, worker.settings.page)

    async def page(self, body: Page) -> dict[str, Any]:
        taken = [*(body.exclude or ()), *(body.main or ())]
        slot = Recommend.model_construct(user_id=body.user_id, exclude=taken, context=body.context, shadow=body.shadow)
        answer, made = await self._slot.recommend(slot), MainList()
        just_seen = self._worker.just_seen.of(body.user_id)
        # Whatever empties the slot for want of the user's features or of a log empties our list too.
        blind = {"features_unavailable", "log_unavailable"} & set(answer["fallbacks"])
        # The online store's reader belongs to this thread.
        user = None if blind else self._user(body.user_id, made)
        return await run_in_threadpool(self._around, body, answer, user, just_seen, made)

    def related(self, item_id: str, k: int, region: str | None) -> Related:
        self._follower.catch_up()
        with self._follower.lock:
            if (row := self._state.row(item_id)) is None or self._state.table["hidden"][row]:
                raise HTTPException(404, f"There is no item {item_id!r}.")
            request = self._engine.request(UserState(), self._worker.clock(), region=region)
            picks = self._main.related(row, request, k, corpus_beside(self._follower.arms, row))
        return Related(items=[Served(**self._item(*pick[:3])) for pick in picks])

    def _around(
        self, body: Page, answer: dict[str, Any], known: UserState | None, just_seen: list[int], made: MainList
    ) -> dict[str, Any]:
        """Add the main list to the slot's answer."""
        worker, fresh, user, now = self._worker, answer["items"], known or UserState(), self._worker.clock()
        with self._follower.lock:
            just_seen += worker.just_seen.of(body.user_id)
            room = body.size - len(fresh)
            if body.main is not None:
                main = self._theirs(body)[:room]
            else:
                if known:
                    made = self._ours(body, user, just_seen, fresh, room, now)
                main = [self._item(*pick[:3]) for pick in made.picks]
            at = self._position(user, now, main, fresh, made)
            items = [*main[:at], *fresh, *main[at:]]
            if body.main is None:
                self._record(body, answer["request_id"], items, now)
            versions = self._engine.versions() | answer["versions"]
        for error in made.errors:
            log.error("A stage of the main list failed.", exc_info=error)
        fallbacks = [reason for reason in made.fallbacks if reason not in answer["fallbacks"]]
        for reason in fallbacks:
            telemetry.FALLBACKS.labels(reason).inc()
        return answer | {"items": items, "versions": versions, "fallbacks": answer["fallbacks"] + fallbacks}

    def _user(self, user_id: str, made: MainList) -> UserState | None:
        try:
            return self._worker.users.read(user_id)
        except Exception as error:
            made.fallbacks.append("features_unavailable")
            made.errors.append(error)
            return None

    def _ours(
        self, body: Page, user: UserState, just_seen: list[int], fresh: list[Item], size: int, now: float
    ) -> MainList:
        context, arms = body.context or Context(), self._follower.arms
        request = self._engine.request(
            user,
            now,
            just_seen=just_seen,
            exclude=[*(body.exclude or ()), *(item["item_id"] for item in fresh)],
            region=context.region,
            languages=context.languages or (),
            categories=context.categories or (),
        )
        return self._main.recommend(user, request, size, page_corpus(arms, body.user_id))

    def _theirs(self, body: Page) -> list[Item]:
        """The caller's list in its order, less repeats, what it excludes and what has been taken down."""
        excluded = set(body.exclude or ())
        ids = [item_id for item_id in dict.fromkeys(body.main or ()) if item_id not in excluded]
        rows = self._state.rows(np.array([key_of(item_id) for item_id in ids], np.uint64))
        hidden = self._state.table["hidden"]
        ids = [item_id for item_id, row in zip(ids, rows, strict=True) if row < 0 or not hidden[row]]
        return [{"item_id": item_id, "source": MAIN, "nominator": "caller", "score": None} for item_id in ids]

    def _position(self, user: UserState, now: float, main: list[Item], fresh: list[Item], made: MainList) -> int:
        """With no ranker to compare them, the slot goes last."""
        if not fresh or "ranker" not in self._engine.models:
            return len(main)
        rows = self._state.rows(np.array([key_of(item["item_id"]) for item in (*main, *fresh)], np.uint64))
        known, values = (rows >= 0) & np.isfinite(self._state.table["published"][rows]), np.full(len(rows), np.nan)
        try:
            values[known] = self._main.values(user, now, rows[known])
        except Exception as error:
            made.failed("ranker", error)
        return slot_position(values[:-1], values[-1])

    def _item(self, row: int, nominator: str, score: float) -> Item:
        return {"item_id": self._state.ids[row], "source": MAIN, "nominator": nominator, "score": score}

    def _record(self, body: Page, request_id: str, items: list[Item], now: float) -> None:
        worker = self._worker
        impression = not body.shadow and not worker.settings.events.client_impressions
        for position, item in enumerate(items):
            if item["source"] == MAIN:
                shown = (round(now * 1e6), body.user_id, item["item_id"], request_id, position)
                how = (item["nominator"], MAIN, None, None, item["score"], None, body.shadow, impression)
                worker.decisions.add(shown + how)
                if impression:
                    worker.just_seen.add(body.user_id, key_of(item["item_id"]))
