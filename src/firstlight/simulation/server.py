"""What a server does, in memory and on a world's clock: fill the slots of a step, then take in its feedback."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from firstlight.data.records import ID, Entity, merge_exposures
from firstlight.features.history import by_user
from firstlight.features.user_state import UserState, fold
from firstlight.funnel.inputs import Policy
from firstlight.runtime.engine import Engine
from firstlight.runtime.items import ItemState
from firstlight.runtime.model import Model
from firstlight.schema import DECISIONS, TIME, key_of, seconds
from firstlight.settings import Settings
from firstlight.simulation.world import World


@dataclass(frozen=True)
class Slot:
    """What fills the slot. With no models, that is the bandit alone."""

    models: Mapping[str, Path] = field(default_factory=dict)
    """The folder of each of `two_tower`, `realtime` and `ranker`."""
    settings: Settings | None = None
    """For the funnel and for retraining. By default, the loop's."""
    engine: Callable[[ItemState, Mapping[str, Model], Policy], Engine] = Engine


class Server:
    def __init__(self, slot: Slot, policy: Policy, settings: Settings, world: World, exposures: pa.Table) -> None:
        self._settings, self._world = settings, world
        self._state = ItemState(settings.events.feedback_delay_s)
        self._engine = slot.engine(self._state, {}, policy)
        self._users = {user["user_id"]: UserState(user) for user in world.users.to_pylist()}
        self._take_in(world.items, exposures)
        for kind, folder in slot.models.items():
            self.load(kind, folder, folder.name)

    def load(self, kind: str, folder: Path, version: str) -> None:
        self._engine.models[kind] = model = Model.load(folder, version)
        model.add(self._state, keyed(self._world.items, "items"))

    def step(self) -> tuple[pa.Table, pa.Table]:
        """Move the world on by one step. Returns its events and the slot's decisions."""
        engine, requests, versions = self._engine, self._world.requests(), json.dumps(self._engine.versions())
        engine.refresh(self._world.now)
        slot, rows = [], []
        for now, user_id, request_id in zip(
            seconds(requests["timestamp"]),
            requests["user_id"].to_pylist(),
            requests["request_id"].to_pylist(),
            strict=True,
        ):
            user = self._users[user_id]
            request = engine.request(user, now)
            # A stream for each request, so that it has the same luck under every policy.
            fill = engine.fill(user, request, np.random.default_rng([self._settings.seed, key_of(request_id)]))
            if fill.errors:
                raise fill.errors[0]
            engine.served(fill, request)
            slot.append(self._state.ids[fill.picks[0].row] if fill.picks else None)
            for pick in fill.picks:
                funnel = "low" if self._state.table["positives"][pick.row] < engine.policy.low_cap else "middle"
                shown = (round(now * 1e6), user_id, slot[-1], request_id, 0)
                rows.append((*shown, pick.nominator, funnel, versions, None, pick.score, pick.probability, False, True))
        decisions = pa.Table.from_pylist([dict(zip(DECISIONS.names, row, strict=True)) for row in rows], DECISIONS)
        uploads, events = self._world.step(slot)
        self._take_in(uploads, exposures_of(events, decisions, self._settings))
        return events, decisions

    def _take_in(self, uploads: pa.Table, exposures: pa.Table) -> None:
        if len(uploads):
            items = keyed(uploads, "items")
            self._state.update(items)
            for model in self._engine.models.values():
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
