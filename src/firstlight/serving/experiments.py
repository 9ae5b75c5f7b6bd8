"""Routes that tell a caller's own recommender who is in which arm."""

from typing import Literal

import numpy as np
from fastapi import FastAPI, Request
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter
from starlette.concurrency import run_in_threadpool

from firstlight.runtime.experiments import Experiment
from firstlight.runtime.follower import Follower
from firstlight.schema import key_of
from firstlight.serving.bodies import MAX_BATCH, Body, Id
from firstlight.serving.openapi import takes
from firstlight.serving.problems import parse, read_body
from firstlight.serving.worker import Worker


class Assign(Body):
    user_id: Id
    item_ids: list[Id] = Field(default_factory=list, max_length=MAX_BATCH)
    """The main recommender's candidates."""


class Assignment(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    experiment: str | None
    arm: str | None
    scope: Literal["slot", "page"]
    """With `page`, the main feed must show this user only what is `allowed`, even if they are in no arm."""
    slot: bool
    allowed: list[str]
    unknown: list[str]
    """Items that Firstlight has no record of, and so cannot place. They are not in `allowed`."""


def add_experiments(app: FastAPI, worker: Worker) -> None:
    shape = TypeAdapter(Assign)

    @app.post("/v1/assignment", openapi_extra=takes(shape))
    async def assignment(request: Request) -> Assignment:
        """A user's arm, and which of the given items the main feed may show them. Scope: `serve`."""
        worker.keys.require(request, "serve")
        body = await read_body(request)
        return await run_in_threadpool(lambda: assign(worker.follower, parse(body, shape)))

    @app.get("/v1/experiments")
    async def experiments(request: Request) -> list[Experiment]:
        """The running experiments, with the salts and ranges for assigning arms yourself. Scope: `serve`."""
        worker.keys.require(request, "serve")
        return list(worker.follower.arms.experiments)


def assign(follower: Follower, body: Assign) -> Assignment:
    ids, keys = np.array(body.item_ids, object), np.array([key_of(id) for id in body.item_ids], np.uint64)
    known = allowed = np.ones(len(ids), bool)
    with follower.lock:
        arms, state = follower.arms, follower.state
        place, scope = arms.of(body.user_id), arms.diverted[0].scope if arms.diverted else "slot"
        if scope == "page":
            rows = state.rows(keys)
            known = rows >= 0
            known[known] = np.isfinite(state.table["published"][rows[known]])
            allowed = known.copy()
            allowed[known] = arms.holds(place.part, rows[known])
    return Assignment(
        experiment=place.experiment.name if place.experiment else None,
        arm=place.arm.name if place.arm else None,
        scope=scope,
        slot=place.slot,
        allowed=ids[allowed].tolist(),
        unknown=ids[~known].tolist(),
    )
