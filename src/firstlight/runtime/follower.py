"""One process's view of the log: item state, the champions, experiments and the switch, kept current."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from firstlight.data import answers
from firstlight.data.log import BATCH_ROWS
from firstlight.data.records import Records
from firstlight.runtime import experiments, releases, switch, thresholds
from firstlight.runtime.arms import Arms, Pin
from firstlight.runtime.engine import Engine
from firstlight.runtime.items import ItemState
from firstlight.runtime.model import Model
from firstlight.schema import Array

log = logging.getLogger(__name__)
Key = TypeVar("Key")

_REFRESH_ANYWAY_S = 2.0
_RETRY_LOAD_S = 30.0


class Follower:
    """Hold `lock` to read the engine or its state. Slow work (reading, embedding, loading) happens outside it."""

    def __init__(self, records: Records, clock: Callable[[], float]) -> None:
        self.records, self.clock = records, clock
        self.lock = threading.Lock()
        self.state = ItemState(records.home.settings.events.feedback_delay_s)
        self.engine = Engine(self.state, {}, thresholds.enforce(records))
        self.arms = Arms(self.engine)
        self.switch = switch.Switch()
        self.arrival = 0
        self._following = threading.Lock()
        self._control_id = 0
        self._refreshed = float("-inf")
        self._releases: dict[str, dict[str, Any]] = {}
        self._loaded: dict[str, Path] = {}
        self._pinned: dict[Pin, Model] = {}
        self._failed: dict[Path, float] = {}

    def catch_up(self) -> None:
        """Apply everything that the log held when this was called."""
        with self._following:
            self._apply_controls()
            head = self.records.log.head()
            while self.arrival < head:
                self._apply_records(self.records.log.head(self.arrival, BATCH_ROWS))
                # A takedown or a pause must not wait behind the rest of a large import.
                self._apply_controls()
            if time.monotonic() - self._refreshed > _REFRESH_ANYWAY_S:
                with self.lock:
                    self._refresh(np.empty(0, np.int64))

    def load_champions(self) -> None:
        """Swap in any new release, and any version that an arm names.

        Each goes in whole. A release that fails to load leaves the last good model serving.
        """
        for name, release in self._releases.items():
            folder = releases.folder_of(self.records, release)
            if self._loaded.get(name) != folder and self._load(folder, release["version"], self.engine.models, name):
                self._loaded[name] = folder
        for (name, version), experiment in self.arms.pins().items():
            if (name, version) not in self._pinned:
                folder = experiments.files_of(self.records.home, experiment) / name / version
                self._load(folder, version, self._pinned, (name, version))

    def _load(self, folder: Path, version: str, models: dict[Key, Model], key: Key) -> bool:
        if time.monotonic() < self._failed.get(folder, 0):
            return False
        try:
            self._swap(Model.load(folder, version), models, key)
        except Exception:
            log.exception("Could not load %s version %s.", folder.parent.name, version)
            self._failed[folder] = time.monotonic() + _RETRY_LOAD_S
            return False
        log.info("Serving %s version %s.", folder.parent.name, version)
        return True

    def _swap(self, model: Model, models: dict[Key, Model], key: Key) -> None:
        embedded_until = self.arrival
        catalogue = self.records.current("items", until=embedded_until)
        vectors = model.towers.embed_items(catalogue)
        with self._following:
            # Only followers change the state, so the new model can be filled in while requests go on.
            model.place(self.state, catalogue, vectors)
            model.add(self.state, self.records.current("items", embedded_until, self.arrival))
            with self.lock:
                models[key] = model
                self._refresh()

    def _apply_controls(self) -> None:
        controls = self.records.log.trail(after=self._control_id)
        if not controls:
            return
        changes: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        for control in controls:
            changes[control.topic][control.key] = control.value
        policy = thresholds.current_policy(self.records)
        self._releases = self._releases | changes[releases.TOPIC]
        arms = Arms(self.engine, experiments.running(self.records.log)) if changes[experiments.TOPIC] else self.arms
        # On-call's answer may have changed which of the records already counted hold.
        counted = self.records.exposures(until=self.arrival) if changes[answers.TOPIC] and self.arrival else None
        with self.lock:
            if counted is not None:
                self.state.recount(counted)
            only_items = counted is None and arms is self.arms and policy == self.engine.policy
            self.arms = arms
            for pin in self._pinned.keys() - arms.pins().keys():
                del self._pinned[pin]
            self.switch = self.switch._replace(**changes[switch.TOPIC])
            self.engine.policy = policy
            marked = np.concatenate([self.state.mark(field, changes[field]) for field in ("hidden", "graduated")])
            self._refresh(marked if only_items else None)
        self._control_id = controls[-1].id

    def _apply_records(self, until: int) -> None:
        streams = self.records.log.streams(self.arrival, until)
        if "items" in streams:
            items = self.records.current("items", self.arrival, until)
            models = (*self.engine.models.values(), *self._pinned.values())
            vectors = [(model, model.towers.embed_items(items)) for model in models]
            with self.lock:
                changed = self.state.update(items)
                for model, embedded in vectors:
                    model.place(self.state, items, embedded)
                self._refresh(changed)
        if streams & {"events", "decisions"}:
            exposures = self.records.exposures(after=self.arrival, until=until)
            with self.lock:
                self._refresh(self.state.count(exposures))
        self.arrival = until

    def _refresh(self, changed: Array | None = None) -> None:
        self.arms.refresh(self.clock(), self._pinned, changed)
        self._refreshed = time.monotonic()
