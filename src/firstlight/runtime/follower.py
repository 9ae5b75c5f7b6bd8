"""One process's view of the log: item state, the champions and the switch, kept current while requests run."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from firstlight.data.log import BATCH_ROWS
from firstlight.data.records import Records
from firstlight.runtime import releases, switch, thresholds
from firstlight.runtime.engine import Engine
from firstlight.runtime.items import ItemState

log = logging.getLogger(__name__)

# Requests check every rule themselves, so after new counts the pools can wait a little, and longer after none.
_REFRESH_AFTER_COUNTS_S = 0.4
_REFRESH_ANYWAY_S = 10.0
_RETRY_LOAD_S = 30.0


class Follower:
    """Hold `lock` to read the engine or its state. Slow work (reading, embedding, loading) happens outside it."""

    def __init__(self, records: Records, clock: Callable[[], float]) -> None:
        self.records, self.clock = records, clock
        self.lock = threading.Lock()
        self.state = ItemState(records.home.settings.events.feedback_delay_s)
        self.engine = Engine(self.state, {}, thresholds.enforce(records))
        self.switch = switch.Switch()
        self.arrival = 0
        self._following = threading.Lock()
        self._control_id = 0
        self._refreshed, self._counted = float("-inf"), False
        self._releases: dict[str, dict[str, Any]] = {}
        self._loaded: dict[str, str] = {}
        self._failed: dict[str, float] = {}

    def catch_up(self) -> None:
        """Apply everything that the log held when this was called."""
        with self._following:
            self._apply_controls()
            head = self.records.log.head()
            while self.arrival < head:
                self._apply_records(self.records.log.head(self.arrival, BATCH_ROWS))
            waited = time.monotonic() - self._refreshed
            if waited > (_REFRESH_AFTER_COUNTS_S if self._counted else _REFRESH_ANYWAY_S):
                with self.lock:
                    self._refresh()

    def load_champions(self) -> None:
        """Swap in any new release, whole. One that fails to load leaves the last good model serving."""
        for name, release in self._releases.items():
            folder = release["folder"]
            if self._loaded.get(name) == folder or time.monotonic() < self._failed.get(folder, 0):
                continue
            try:
                self._swap(name, release)
            except Exception:
                log.exception("Could not load %s version %s.", name, release["version"])
                self._failed[folder] = time.monotonic() + _RETRY_LOAD_S

    def _swap(self, name: str, release: dict[str, Any]) -> None:
        model, embedded_until = releases.load(self.records, release), self.arrival
        catalogue = self.records.current("items", until=embedded_until)
        vectors = model.towers.embed_items(catalogue)
        with self._following:
            # Only followers change the state, so the new model can be filled in while requests go on.
            model.place(self.state, catalogue, vectors)
            model.add(self.state, self.records.current("items", embedded_until, self.arrival))
            with self.lock:
                self.engine.models[name] = model
                self._refresh()
        self._loaded[name] = release["folder"]
        log.info("Serving %s version %s.", name, release["version"])

    def _apply_controls(self) -> None:
        controls = self.records.log.trail(after=self._control_id)
        if not controls:
            return
        changes: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        for control in controls:
            changes[control.topic][control.key] = control.value
        policy = thresholds.current_policy(self.records)
        self._releases = self._releases | changes[releases.TOPIC]
        with self.lock:
            self.switch = self.switch._replace(**changes[switch.TOPIC])
            self.engine.policy = policy
            for field in ("hidden", "graduated"):
                self.state.mark(field, changes[field])
            self._refresh()
        self._control_id = controls[-1].id

    def _apply_records(self, until: int) -> None:
        streams = self.records.log.streams(self.arrival, until)
        if "items" in streams:
            items = self.records.current("items", self.arrival, until)
            vectors = [(model, model.towers.embed_items(items)) for model in self.engine.models.values()]
            with self.lock:
                self.state.update(items)
                for model, embedded in vectors:
                    model.place(self.state, items, embedded)
                self._refresh()
        if streams & {"events", "decisions"}:
            exposures = self.records.exposures(after=self.arrival, until=until)
            with self.lock:
                known = len(self.state.ids)
                self.state.count(exposures)
                self._counted = True
                if len(self.state.ids) > known:
                    self._refresh()
        self.arrival = until

    def _refresh(self) -> None:
        self.engine.refresh(self.clock())
        self._refreshed, self._counted = time.monotonic(), False
