"""An engine for each arm of the running experiments, beside the one that serves everybody else."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from firstlight.runtime.engine import Engine
from firstlight.runtime.experiments import OUTSIDE, Arm, Experiment
from firstlight.runtime.model import Model
from firstlight.schema import Array

# A model's name and a version of it.
Pin = tuple[str, str]
# The part of the corpus that no co-diverted arm holds.
_REST = 0


class Place(NamedTuple):
    """Where a user stands."""

    engine: Engine
    part: int = _REST
    """The part of the corpus that the user may be shown."""
    experiment: Experiment | None = None
    arm: Arm | None = None

    @property
    def label(self) -> str | None:
        return self.experiment.label(self.arm) if self.experiment and self.arm else None

    @property
    def slot(self) -> bool:
        return self.arm is None or self.arm.slot


class Arms:
    """`outside` holds the champions and the home's policy, which arms follow in whatever they do not set.

    Its users are kept off the co-diverted arms' corpora too: their feedback would move those items' counts.
    """

    def __init__(self, outside: Engine, experiments: Sequence[Experiment] = ()) -> None:
        self.experiments = tuple(experiments)
        self.diverted = [experiment for experiment in experiments if experiment.co_diverted]
        self.cover_page = any(experiment.scope == "page" for experiment in self.diverted)
        self._outside, self._state, self._places = Place(outside), outside.state, dict[str, Place]()
        self._parts = np.empty(0, np.int64)
        for experiment in experiments:
            for arm in experiment.arms:
                part = len(self._places) + 1 if experiment.co_diverted else _REST
                engine = Engine(self._state, {}, outside.policy)
                self._places[experiment.label(arm)] = Place(engine, part, experiment, arm)
        self._hash_arrivals()

    def of(self, user_id: str) -> Place:
        for experiment in self.experiments:
            if arm := experiment.arm_of(user_id):
                return self._places[experiment.label(arm)]
        return self._outside

    def pins(self) -> dict[Pin, Experiment]:
        """The versions that arms name, each with an experiment that holds its files."""
        return {pin: each for each in self.experiments for arm in each.arms for pin in arm.models.items()}

    def refresh(self, now: float, pinned: Mapping[Pin, Model], changed: Array | None = None) -> None:
        """An arm whose version is not in `pinned` goes without: the champion in its place would pass for it."""
        self._hash_arrivals()
        outside = self._outside.engine
        for engine, part, _, arm in (self._outside, *self._places.values()):
            if arm:
                if not arm.slot:
                    continue
                engine.policy = outside.policy.model_copy(update=arm.funnel)
                engine.models = {name: model for name, model in outside.models.items() if name not in arm.models}
                engine.models |= {name: pinned[name, v] for name, v in arm.models.items() if (name, v) in pinned}
            engine.corpus = partial(self.holds, part) if self.diverted else None
            engine.refresh(now, changed=changed)

    def holds(self, part: int, rows: Array) -> Array:
        """A mask of the item rows that are in a part of the corpus."""
        held: Array = self.parts_of(rows) == part
        return held

    def parts_of(self, rows: Array | int) -> Any:
        return self._parts[rows if self.diverted[0].split == "item" else self._state.table["provider"][rows]]

    def _hash_arrivals(self) -> None:
        """Extend `_parts`, which goes by item row or by provider code. Experiments that run together split alike."""
        if not self.diverted:
            return
        known = len(self._parts)
        if self.diverted[0].split == "item":
            arrived: Sequence[str | None] = self._state.ids[known:]
        else:
            arrived = [None] * (not known) + list(islice(self._state.providers, max(known - 1, 0), None))
        if not arrived:
            return
        ids, parts = pa.array(arrived, pa.string()), np.full(len(arrived), _REST)
        for experiment in self.diverted:
            place, first = experiment.arms_of(ids), self._places[experiment.label(experiment.arms[0])].part
            parts = np.where(place == OUTSIDE, parts, first + place)
        self._parts = np.concatenate([self._parts, parts])
