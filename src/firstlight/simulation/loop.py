"""The closed loop: a world whose slot is filled by the real funnel, and whose log trains the real models.

No gate stands between training and serving: a retrained model serves from the next step.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Self

import numpy as np
import pyarrow as pa

from firstlight.errors import InputError
from firstlight.evaluation.holdout import held_out
from firstlight.evaluation.study import Study
from firstlight.features.dataset import Dataset, build_dataset, join_unversioned
from firstlight.features.encoder import Encoder
from firstlight.features.history import is_positive
from firstlight.funnel.inputs import Policy
from firstlight.funnel.rules import passing, retirements
from firstlight.runtime.experiments import Experiment
from firstlight.runtime.items import ItemState
from firstlight.runtime.thresholds import policy_of, suggested_graduation
from firstlight.schema import conform
from firstlight.settings import Settings
from firstlight.settings.slot import FunnelSettings
from firstlight.simulation.server import Logged, Server, Slot, exposures_of, keyed
from firstlight.simulation.world import World, WorldConfig, one_arm

__all__ = ["Loop", "Slot"]


@dataclass(frozen=True)
class Loop:
    """A world and its whole log. `run` returns a new one, so any loop can be branched from, with the same luck."""

    world: World
    settings: Settings
    events: pa.Table
    decisions: pa.Table
    start: float
    """When the last run began."""
    auto_graduation: int | None = None

    @classmethod
    def warm_up(cls, config: WorldConfig, days: float, settings: Settings | None = None) -> Self:
        """Run the main feed alone, and then resolve `auto` as a home's first training does."""
        world = World(config)
        start, (_, _, events) = world.now, world.warm_up(days)
        loop = cls(world, settings or Settings(), events, conform(pa.table({}), "decisions"), start)
        return dataclasses.replace(loop, auto_graduation=suggested_graduation(loop.state().table["positives"]))

    @cached_property
    def exposures(self) -> pa.Table:
        return exposures_of(self.events, self.decisions, self.settings)

    def policy(self, funnel: FunnelSettings | None = None) -> Policy:
        return policy_of(funnel or self.settings.funnel, self.auto_graduation)

    def state(self) -> ItemState:
        state = ItemState(self.settings.events.feedback_delay_s)
        state.update(keyed(self.world.items, "items"))
        state.count(self.exposures)
        return state

    def dataset(self) -> Dataset:
        """Every exposure so far, labelled whether or not its user is held out."""
        items, users = keyed(self.world.items, "items"), keyed(self.world.users, "users")
        return build_dataset(self.exposures, items, join_unversioned(items, users), self.world.now)

    def train(self, kind: str, out: Path, warm: Path | None = None, settings: Settings | None = None) -> Path:
        """Train on the labels that the training job would use, and return the model's folder.

        That is `out`; or `warm`, the earlier version to start from, if it has no new positives to learn.
        """
        from firstlight.models.training import train

        settings, dataset = settings or self.settings, self.dataset()
        entries = dataset.timelines.entries
        labelled = dataset.labelled & ~held_out(dataset, settings)
        if warm:
            labelled &= entries["time"] >= Encoder.load(warm).card.at
        if kind == "realtime" and settings.realtime.fresh_labels_only:
            state = self.state()
            fresh = passing(retirements(state.table, self.policy(settings.funnel), dataset.at))
            labelled &= fresh[state.rows(entries["item"])]
        if warm and not is_positive(entries["flags"][labelled]).any():
            return warm
        train(kind, dataclasses.replace(dataset, labelled=labelled), settings, out, warm)
        return out

    def run(self, days: float, slot: Slot | None, retrain: Mapping[str, float] | None = None) -> "Loop":
        """The loop after this many more days. With no `slot`, the main feed fills the whole page.

        `retrain` gives the days between a model's trainings. The real-time model starts warm, the others from scratch.
        """
        per_day = self.world.config.steps_per_day
        if (steps := round(days * per_day)) < 1:
            raise InputError(f"A run needs at least one step, of 1/{per_day} days, and {days:g} days is less.")
        world = self.world.copy()
        if slot is None:
            events, decisions = world.warm_up(days)[2], self.decisions.slice(0, 0)
            return self._extended(world, [(events, decisions, exposures_of(events, decisions, self.settings))])
        settings, folders, logged = slot.settings or self.settings, dict(slot.models), list[Logged]()
        every = {kind: max(1, round(between * per_day)) for kind, between in (retrain or {}).items() if kind in folders}
        server = Server(slot, self.policy(settings.funnel), self.settings, world, self.exposures)
        _divert(world, slot.experiment)
        with TemporaryDirectory() as scratch:
            for step in range(steps):
                for kind in (kind for kind in every if step and step % every[kind] == 0):
                    warm = folders[kind] if kind == "realtime" else None
                    folders[kind] = self._extended(world, logged).train(
                        kind, Path(mkdtemp(dir=scratch)), warm, settings
                    )
                    server.load(kind, folders[kind], f"step-{step}")
                logged.append(server.step())
        _divert(world, None)
        return self._extended(world, logged)

    def _extended(self, world: World, logged: list[Logged]) -> "Loop":
        parts = zip((self.events, self.decisions, self.exposures), *logged, strict=True)
        events, decisions, exposures = (pa.concat_tables(tables).combine_chunks() for tables in parts)
        loop = dataclasses.replace(self, world=world, events=events, decisions=decisions, start=self.world.now)
        vars(loop)["exposures"] = exposures  # spares merging the whole log again
        return loop

    def truth(self) -> pa.Table:
        """The last run's decisions, each with its true chance of a `good_click` and its true mean `dwell_s`."""
        made = self.decisions.filter(np.asarray(self.decisions["timestamp"].cast(pa.int64())) >= self.start * 1e6)
        good_click, dwell_s = self.world.expected(made["user_id"], made["item_id"], self.settings.events.good_click_s)
        return made.append_column("good_click", pa.array(good_click)).append_column("dwell_s", pa.array(dwell_s))

    def study(self) -> Study:
        """The last run, for `evaluation.metrics`. Its rule of graduation is the loop's, whatever the slot's was."""
        policy = self.policy()
        return Study(
            self.exposures, self.world.items, self.start, self.world.now, policy.max_age_days, policy.graduation
        )


def _divert(world: World, experiment: Experiment | None) -> None:
    if experiment and experiment.co_diverted and experiment.scope == "page":
        arms_of, unit = experiment.arms_of, f"{experiment.split}_id"
        world.divert(lambda users: arms_of(users["user_id"]), lambda items: arms_of(items[unit]))
    else:
        world.divert(one_arm, one_arm)
