"""The console's routes. All are read-only, and behind a key with the scope `read`."""

import functools
import time
from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Query, Request
from fastapi.responses import HTMLResponse, RedirectResponse
from starlette.concurrency import run_in_threadpool

from firstlight.console import lookups, pages, views
from firstlight.console.scene import Scene
from firstlight.data.findings import kept_docs
from firstlight.schema import MAX_ID_LENGTH
from firstlight.serving import telemetry
from firstlight.serving.worker import Worker

Text = Annotated[str, Query(max_length=MAX_ID_LENGTH)]
_TRENDS_KEPT_S = 60


def html(text: str, status: int = 200) -> HTMLResponse:
    policy = f"{pages.POLICY}; frame-ancestors 'none'"
    return HTMLResponse(text, status, {"Content-Security-Policy": policy, "Cache-Control": "no-store"})


def page(worker: Worker, name: str, values: dict[str, Any], status: int = 200) -> HTMLResponse:
    return html(pages.render({name: values}, views.links(worker.records), worker.clock()), status)


def add_console(app: FastAPI, worker: Worker) -> None:
    async def reader(request: Request) -> None:
        worker.keys.require(request, "read", page=True)

    router = APIRouter(prefix="/console", dependencies=[Depends(reader)], include_in_schema=False)
    for view in (views.overview, views.funnel, views.models, views.checks, views.experiments):
        _add_view(router, worker, view)
    _add_lookups(router, worker)

    @functools.lru_cache(maxsize=1)
    def trends_in(period: int) -> views.Values:
        return views.trends(worker.records, worker.clock())

    @router.get("/trends")
    def trends() -> HTMLResponse:
        return page(worker, "trends", trends_in(int(time.monotonic() / _TRENDS_KEPT_S)))

    @router.get("/runbook")
    def runbook() -> HTMLResponse:
        return page(worker, "runbook", pages.runbook())

    @router.get("/data-docs/{run}", response_model=None)
    def data_docs(run: str) -> HTMLResponse | RedirectResponse:
        kept = kept_docs(worker.records.home)
        file = kept.get(max(kept, default="") if run == "latest" else run)
        return html(file.read_text("utf-8")) if file else RedirectResponse("/console/checks")

    app.include_router(router)


def _add_view(router: APIRouter, worker: Worker, view: Callable[[Scene], views.Values]) -> None:
    @router.get("" if view is views.overview else f"/{view.__name__}")
    def show() -> HTMLResponse:
        return page(worker, view.__name__, view(_scene(worker)))


def _add_lookups(router: APIRouter, worker: Worker) -> None:
    @router.get("/items")
    def items(id: Text = "") -> HTMLResponse:
        scene = _scene(worker)
        if not (asked := id.strip()):
            return page(worker, "items", views.items(scene) | {"asked": ""})
        item = lookups.item(scene, asked)
        return page(worker, "items", {"asked": asked, "item": item}, 200 if item else 404)

    # The worker's reader of the online store belongs to the event loop's thread.
    @router.get("/users")
    async def users(id: Text = "", region: Text = "") -> HTMLResponse:
        asked, follower = id.strip(), worker.follower
        values = {"asked": asked, "region": region}
        if not asked:
            return page(worker, "users", values)
        user = worker.users.read(asked)
        with follower.lock:
            place = follower.arms.of(asked)
            told = lookups.recommendation(place.engine, user, worker.clock(), region or None)
        withheld = follower.switch.withholds(asked) if place.slot else "off_in_arm"
        told |= {"withheld": withheld, "arm": place.label, "own_ranker": bool(worker.settings.serving.ranker_url)}
        return page(worker, "users", values | await run_in_threadpool(lookups.with_titles, worker.records, told))


def _scene(worker: Worker) -> Scene:
    totals = telemetry.totals()
    worker.follower.catch_up()
    with worker.follower.lock:
        return Scene.of(worker.records, worker.follower.engine, worker.clock(), totals)
