"""What a server does, in memory and on a world's clock: fill the slots of a step, then take in its feedback."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from firstlight.data.records import ID, Entity, merge_exposures
from firstlight.features.history import by_user
from firstlight.features.user_state import UserState, fold
from firstlight.funnel.inputs import Policy
from firstlight.runtime.arms import Arms, Pin
from firstlight.runtime.engine import Engine
from firstlight.runtime.experiments import Experiment
from firstlight.runtime.items import ItemState
from firstlight.runtime.model import Model
from firstlight.runtime.page import MainRecommender, page_corpus
from firstlight.schema import DECISIONS, TIME, key_of, seconds
from firstlight.settings import Settings
from firstlight.simulation.world import World

# A period's events, the slot's decisions, and the two merged into exposures.
Logged = tuple[pa.Table, pa.Table, pa.Table]


@dataclass(frozen=True)
class Slot:
    """What fills the slot. With no models, that is the bandit alone."""

    models: Mapping[str, Path] = field(default_factory=dict)
    """The folder of each of `two_tower`, `realtime` and `ranker`."""
    settings: Settings | None = None
    """For the funnel and for retraining. By default, the loop's."""
    engine: Callable[[ItemState, Mapping[str, Model], Policy], Engine] = Engine
    experiment: Experiment | None = None
    """Its arms depart from the above. With the scope `page`, the main feed keeps to them too."""
    versions: Mapping[Pin, Path] = field(default_factory=dict)
    """The folder of each model and version that an arm names."""
    main: bool = False
    """Firstlight makes the main list too, from `models` and the settings' `page`."""


class Server:
    def __init__(self, slot: Slot, policy: Policy, settings: Settings, world: World, exposures: pa.Table) -> None:
        self._settings, self._world = settings, world
        self._state = ItemState(settings.events.feedback_delay_s)
        self._engine = slot.engine(self._state, {}, policy)
        self._arms = Arms(self._engine, [slot.experiment] if slot.experiment else [])
        self._main = MainRecommender(self._engine, (slot.settings or settings).page) if slot.main else None
        self._users = {user["user_id"]: UserState(user) for user in world.users.to_pylist()}
        self._pinned: dict[Pin, Model] = {}
        self._take_in(world.items, exposures)
        self._pinned = {pin: self._loaded(slot.versions[pin], pin[1]) for pin in self._arms.pins()}
        for kind, folder in slot.models.items():
            self.load(kind, folder, folder.name)

    def load(self, kind: str, folder: Path, version: str) -> None:
        self._engine.models[kind] = self._loaded(folder, version)

    def step(self) -> Logged:
        """Move the world on by one step."""
        self._arms.refresh(self._world.now, self._pinned)
        requests = self._world.requests()
        ids = (requests[name].to_pylist() for name in ("user_id", "request_id"))
        made = list(map(self._decide, seconds(requests["timestamp"]), *ids))
        slots = [decision["item_id"] if decision else None for decision in made]
        asked = seconds(requests["timestamp"]), requests["user_id"].to_pylist(), slots
        uploads, events = self._world.step(slots, list(map(self._main_list, *asked)) if self._main else None)
        decisions = pa.Table.from_pylist(list(filter(None, made)), DECISIONS)
        exposures = exposures_of(events, decisions, self._settings)
        self._take_in(uploads, exposures)
        return events, decisions, exposures

    def _decide(self, now: float, user_id: str, request_id: str) -> dict[str, Any] | None:
        place, user = self._arms.of(user_id), self._users[user_id]
        if not place.slot:
            return None
        engine, request = place.engine, place.engine.request(user, now)
        # A stream for each request, so that it has the same luck under every policy.
        fill = engine.fill(user, request, np.random.default_rng([self._settings.seed, key_of(request_id)]))
        if fill.errors:
            raise fill.errors[0]
        engine.served(fill, request)
        if not fill.picks:
            return None
        (pick,) = fill.picks
        return pick._asdict() | {
            "timestamp": round(now * 1e6),
            "user_id": user_id,
            "item_id": self._state.ids[pick.row],
            "request_id": request_id,
            "slot": 0,
            "funnel": "low" if self._state.table["positives"][pick.row] < engine.policy.low_cap else "middle",
            "versions": json.dumps(engine.versions()),
            "arm": place.label,
            "shadow": False,
            "impression": True,
        }

    def _main_list(self, now: float, user_id: str, slot: str | None) -> list[str]:
        assert self._main
        user, size = self._users[user_id], self._world.config.page_size
        request = self._engine.request(user, now, exclude=[slot] if slot else [])
        main = self._main.recommend(user, request, size, page_corpus(self._arms, user_id))
        if main.errors:
            raise main.errors[0]
        return [self._state.ids[pick.row] for pick in main.picks]

    def _loaded(self, folder: Path, version: str) -> Model:
        model = Model.load(folder, version)
        model.add(self._state, keyed(self._world.items, "items"))
        return model

    def _take_in(self, uploads: pa.Table, exposures: pa.Table) -> None:
        if len(uploads):
            items = keyed(uploads, "items")
            self._state.update(items)
            for model in (*self._engine.models.values(), *self._pinned.values()):
                model.add(self._state, items)
        if len(exposures):
            self._state.count(exposures)
            for user_id, arrived in by_user(exposures):
                user = self._users[user_id]
                entries = fold(user.entries, arrived, self._engine.policy.max_age_days)
                self._users[user_id] = UserState(user.profile, entries)


def keyed(table: pa.Table, entity: Entity) -> pa.Table:
    """A world's items or users as `Records.current` would give them."""
    keys = pa.array([key_of(id) for id in table[ID[entity]].to_pylist()], pa.uint64())
    always = pa.array(np.zeros(len(table), np.int64), TIME)
    return table.drop_columns("valid_from").append_column("valid_from", always).append_column("key", keys)


def exposures_of(events: pa.Table, decisions: pa.Table, settings: Settings) -> pa.Table:
    return merge_exposures(events, decisions, has_dwell=True, good_click_s=settings.events.good_click_s)
