"""The whole loop on a simulated platform: import, train, gate, and then serve the slot."""

import asyncio
import logging
import os
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from firstlight.data.importing import import_table
from firstlight.data.records import merge_exposures
from firstlight.evaluation.metrics import summary
from firstlight.home import Home, locate
from firstlight.jobs import pipelines
from firstlight.jobs.report import write_report
from firstlight.jobs.snapshot import Snapshot
from firstlight.schema import DECISIONS, moment, seconds
from firstlight.serving.bodies import Recommend
from firstlight.serving.recommend import Recommender
from firstlight.serving.worker import Worker
from firstlight.simulation.world import Step, World, WorldConfig

log = logging.getLogger(__name__)

HISTORY_DAYS, SLOT_DAYS = 14, 3


def new_platform(path: Path | None, seed: int, days_ago: int = 0) -> tuple[Home, World]:
    """By default the demo's story ends last midnight, so that a server started afterwards finds fresh items."""
    home = Home.create(_unused(locate(path or os.environ.get("FIRSTLIGHT_HOME") or ".firstlight-demo")))
    today = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    return home, World(WorldConfig(seed=seed, start=today - timedelta(days=HISTORY_DAYS + SLOT_DAYS + days_ago)))


def demo(home: Home, world: World) -> dict[str, Any]:
    import_world(home, world, HISTORY_DAYS)
    snapshot = Snapshot(home)
    verdicts = pipelines.daily(snapshot) + pipelines.hourly(snapshot)

    log.info("Serving the slot for %d simulated days.", SLOT_DAYS)
    steps, alone, traffic = range(SLOT_DAYS * world.config.steps_per_day), world.copy(), Traffic(home, world)
    without, with_slot = _figures([alone.step() for _ in steps], home), _figures([traffic.step() for _ in steps], home)
    figures = {name: (without[name], with_slot[name]) for name in without}
    files = {"home": str(home.path), "report": str(write_report(home, home.path / "report.html"))}
    return {"simulated": True, **files, "days": SLOT_DAYS, "verdicts": verdicts, "figures": figures}


def import_world(home: Home, world: World, days: float) -> None:
    """Run the platform's own recommender alone, and import its log."""
    items, users, events = world.warm_up(days)
    import_table(home, "items", items)
    import_table(home, "users", users)
    import_table(home, "events", events)
    log.info(f"Imported a simulated platform: {len(items):,} items, {len(users):,} users, {len(events):,} events.")


class Traffic:
    """A world's visitors, served by the server's own code on the world's clock."""

    def __init__(self, home: Home, world: World) -> None:
        self._world, self._now = world, world.now
        self._worker = Worker(home, lambda: self._now)
        self._recommender = Recommender(self._worker, seed=world.config.seed)
        self._worker.catch_up()

    def step(self) -> Step:
        log.debug("Serving %s", f"{moment(self._world.now):%Y-%m-%d %H:%M}")
        requests = self._world.requests()
        step = show(self._world, asyncio.run(self._ask(requests)))
        self._worker.records.log.append("items", step.items)
        self._worker.records.log.append("events", step.events)
        self._worker.catch_up()
        return step

    async def _ask(self, requests: pa.Table) -> list[dict[str, Any]]:
        answers = []
        for user_id, now in zip(requests["user_id"].to_pylist(), seconds(requests["timestamp"]).tolist(), strict=True):
            self._now = now
            answers.append(await self._recommender.recommend(Recommend(user_id=user_id)))
        return answers


def show(world: World, answers: list[dict[str, Any]]) -> Step:
    """Move the world on, given the server's answer to each of its requests."""
    asked = world.requests()["request_id"].combine_chunks()
    items, events = world.step([answer["items"][0]["item_id"] if answer["items"] else None for answer in answers])
    # Like any client, the platform echoes the request ID that it was given.
    given = pa.array([answer["request_id"] for answer in answers], pa.string())
    echoed = given.take(pc.index_in(events["request_id"], asked))
    return Step(items, events.set_column(events.column_names.index("request_id"), "request_id", echoed))


def _figures(steps: list[Step], home: Home) -> dict[str, float]:
    items, events = (pa.concat_tables(tables) for tables in zip(*steps, strict=True))
    good_click_s = home.settings.events.good_click_s
    exposures = merge_exposures(events, DECISIONS.empty_table(), has_dwell=True, good_click_s=good_click_s)
    new = exposures.filter(pc.is_in(exposures["item_id"], items["item_id"].combine_chunks()))
    whole = summary(exposures, k=2)
    return {
        "New uploads": len(items),
        "  shown at least once": len(pc.unique(new["item_id"])),
        "  with a good click": len(pc.unique(new["item_id"].filter(new["positive"]))),
        "DUIC@2, mean a day": sum(day["duic"] for day in whole["days"]) / len(whole["days"]),
        "Dwell on the whole page (minutes)": whole["dwell_s"] / 60,
    }


def _unused(folder: Path) -> Path:
    """Simulated records must never join a log that exists, so a used folder gives way to `NAME-2`, and so on."""
    names = (folder if n == 1 else folder.with_name(f"{folder.name}-{n}") for n in count(1))
    return next(name for name in names if not (name / "data").exists())
