"""The HTTP routes."""

import os
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Annotated, Any, cast

from fastapi import FastAPI, Path, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import Field, TypeAdapter
from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from firstlight.home import Home
from firstlight.schema import MAX_ID_LENGTH
from firstlight.serving import bodies, items, telemetry, writes
from firstlight.serving.console import add_console
from firstlight.serving.experiments import add_experiments
from firstlight.serving.gauges import Gauges
from firstlight.serving.openapi import add_docs, takes
from firstlight.serving.page import add_page
from firstlight.serving.problems import on_error, parse, read_body
from firstlight.serving.recommend import Recommender
from firstlight.serving.shortcut import Shortcut
from firstlight.serving.worker import Worker

ItemId = Annotated[str, Path(min_length=1, max_length=MAX_ID_LENGTH)]


def from_environment() -> FastAPI:
    """What each of `serve`'s processes runs."""
    offset = float(os.environ["FIRSTLIGHT_CLOCK_OFFSET"])
    return create_app(Worker(Home.open(), lambda: time.time() + offset))


def create_app(worker: Worker) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with worker.running():
            yield

    app = FastAPI(
        title="Firstlight",
        version=version("firstlight"),
        lifespan=lifespan,
        openapi_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    for kind in (HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, on_error)
    _add_slot(app, worker)
    add_page(app, worker)
    _add_write(app, worker, "events", bodies.Event, writes.store_events)
    _add_write(app, worker, "items", bodies.Item, writes.store_items)
    _add_write(app, worker, "users", bodies.User, writes.store_users)
    _add_items(app, worker)
    add_experiments(app, worker)
    _add_operations(app, worker)
    add_console(app, worker)
    add_docs(app, worker)
    app.add_middleware(telemetry.Observed)
    return app


def _add_slot(app: FastAPI, worker: Worker) -> None:
    recommender, shape = Recommender(worker), TypeAdapter(bodies.Recommend)

    # Bodies are read by hand: the key and the size are checked first, and FastAPI's own parsing is slow.
    @app.post("/v1/recommend", response_model=bodies.Recommendation, openapi_extra=takes(shape))
    async def recommend(request: Request) -> Response:
        """Fill the fresh slot for a user. Scope: `serve`."""
        worker.keys.require(request, "serve")
        answer = await recommender.recommend(parse(await read_body(request), shape))
        return Response(to_json(answer), media_type="application/json")

    app.add_middleware(Shortcut, route=cast(APIRoute, app.routes[-1]))


def _add_write(
    app: FastAPI, worker: Worker, name: str, record: Any, store: Callable[[Worker, Any], bodies.Stored]
) -> None:
    shape = TypeAdapter(Annotated[list[record], Field(max_length=bodies.MAX_BATCH)])
    description = f"Store {name}, all or none. They are durable once this answers, and a retry is safe. Scope: `write`."

    @app.post(f"/v1/{name}", name=f"store_{name}", description=description, openapi_extra=takes(shape))
    async def write(request: Request) -> bodies.Stored:
        worker.keys.require(request, "write")
        body = await read_body(request)
        return await run_in_threadpool(lambda: store(worker, parse(body, shape)))


def _add_items(app: FastAPI, worker: Worker) -> None:
    @app.post("/v1/items/{item_id:path}/restore", status_code=204)
    def restore_item(item_id: ItemId, request: Request) -> None:
        """Undo the hiding of an item. Scope: `write`."""
        worker.keys.require(request, "write")
        items.set_hidden(worker, item_id, False)

    @app.get("/v1/items/{item_id:path}")
    def get_item(item_id: ItemId, request: Request) -> bodies.ItemStatus:
        """An item's stage and counts. Scope: `read`."""
        worker.keys.require(request, "read")
        return items.item_status(worker, item_id)

    @app.delete("/v1/items/{item_id:path}", status_code=204)
    def hide_item(item_id: ItemId, request: Request) -> None:
        """Hide an item at once. It stays hidden through re-imports until it is restored. Scope: `write`."""
        worker.keys.require(request, "write")
        items.set_hidden(worker, item_id, True)


def _add_operations(app: FastAPI, worker: Worker) -> None:
    @app.get("/healthz", openapi_extra={"security": []})
    async def healthz() -> dict[str, str]:
        """The process is up."""
        return {"status": "ok"}

    @app.get("/readyz", openapi_extra={"security": []})
    async def readyz() -> dict[str, str]:
        """The server has caught up with the log and can answer. It needs no champion for that."""
        if worker.decisions.full:
            raise HTTPException(503, "The decision log cannot be written.")
        return {"status": "ready"}

    @app.get("/metrics", response_class=Response)
    def metrics(request: Request) -> Response:
        """Prometheus metrics, over all workers. Scope: `read`."""
        worker.keys.require(request, "read", page=True)
        return Response(telemetry.exposition(Gauges(worker)), media_type=CONTENT_TYPE_LATEST)
