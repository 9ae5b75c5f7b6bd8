"""`demo --serve`: the real server on a world's clock, with that world as its client."""

import logging
import socket
import threading
import time
from contextlib import suppress
from typing import Any

import httpx
import uvicorn
from pydantic_core import to_json

from firstlight.errors import InputError, Stopped
from firstlight.home import Home
from firstlight.jobs import pipelines
from firstlight.jobs.snapshot import Snapshot
from firstlight.schema import DAY, moment, seconds
from firstlight.serving.app import create_app
from firstlight.serving.worker import Worker
from firstlight.simulation.demo import show
from firstlight.simulation.world import World

log = logging.getLogger(__name__)

# The world starts this far back, so that it can run fast and still never be in the future.
DAYS = 90
_STEP_S = 5


def listen(home: Home) -> socket.socket:
    """The port is taken first, so that a busy one does not waste the training."""
    try:
        return socket.create_server(("127.0.0.1", home.settings.serving.port))
    except OSError as error:
        raise InputError(f"{error.strerror}. Choose another port with FIRSTLIGHT_SERVING__PORT.") from error


def serve(home: Home, world: World, listener: socket.socket) -> None:
    """Until interrupted."""
    address, key = "http://{}:{}".format(*listener.getsockname()), home.path / "keys" / "admin"
    log.info("Serving on %s, with a simulated hour every %d s. The key is in %s.", address, _STEP_S, key)
    headers = {"Authorization": f"Bearer {key.read_text().strip()}", "Content-Type": "application/json"}
    visitors = _Visitors(home, world, httpx.Client(base_url=address, headers=headers, timeout=None, trust_env=False))
    server = uvicorn.Server(uvicorn.Config(create_app(Worker(home, lambda: visitors.now)), log_level="warning"))
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    try:
        with suppress(KeyboardInterrupt):
            while not server.started and thread.is_alive():
                time.sleep(0.1)
            while thread.is_alive():
                visitors.step()
    finally:
        server.should_exit = True
        thread.join()


class _Visitors:
    def __init__(self, home: Home, world: World, client: httpx.Client) -> None:
        self._home, self._world, self._client, self.now = home, world, client, world.now

    def step(self) -> None:
        world, answers = self._world, []
        time.sleep(max(0, world.now + world.config.step_s - time.time()))
        requests = world.requests()
        for user_id, now in zip(requests["user_id"].to_pylist(), seconds(requests["timestamp"]).tolist(), strict=True):
            self.now = now
            answers.append(self._post("recommend", {"user_id": user_id}))
            time.sleep(_STEP_S / len(requests))
        step, self.now = show(world, answers), world.now
        for stream, table in step._asdict().items():
            self._post(stream, [{k: v for k, v in row.items() if v is not None} for row in table.to_pylist()])
        log.info("%s: %d pages, %d uploads.", f"{moment(world.now):%a %H:%M}", len(answers), len(step.items))
        if world.now % DAY == 0:
            self._retrain()

    def _retrain(self) -> None:
        snapshot = Snapshot(self._home, self.now)
        try:
            for verdict in pipelines.daily(snapshot) + pipelines.hourly(snapshot):
                log.info("%s", "{model} version {version}: {verdict}".format(**verdict))
        except Stopped as error:
            log.warning("%s", error)

    def _post(self, route: str, body: Any) -> Any:
        return self._client.post(f"/v1/{route}", content=to_json(body)).raise_for_status().json()
