"""What an experiment is, and who is in which arm. Experiments travel by the log, so every worker follows them."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from firstlight.data.log import EventLog
from firstlight.home import Home
from firstlight.runtime.assignment import bucket, buckets
from firstlight.schema import Array
from firstlight.settings.section import Section

TOPIC = "experiments"
OUTSIDE = -1

Name = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,63}$")]


class Arm(Section):
    name: Name
    slot: bool = True
    funnel: dict[str, Any] = Field(default_factory=dict)
    """Funnel settings that differ from the home's."""
    models: dict[Literal["two_tower", "realtime", "ranker"], str] = Field(default_factory=dict)
    """Versions that serve in place of the champions."""


class Design(Section):
    """What the experimenter chooses."""

    name: Name
    arms: tuple[Arm, ...] = Field(max_length=10)
    """The first is the control."""
    split: Literal["user", "provider", "item"] = "provider"
    """`user` diverts users alone. The others also divert the corpus, in the same share."""
    scope: Literal["slot", "page"] = "slot"
    """Where users are kept to their arm's corpus. For the `page`, the main recommender must do its part."""
    share: float = Field(0.25, ge=0.001, le=0.5)
    """Of each arm. Arms are equal, since a larger corpus would be a treatment in itself."""
    k: PositiveInt | None = None
    """K of DUIC@K. By default `gate.duic_k` or, if that is `auto`, the last week's median, and at least 2."""
    discovered_positives: PositiveInt | None = None
    """X of the discoverable corpus. By default a twentieth of graduation, as the paper's lowest is."""
    discovered_days: PositiveFloat = 7

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if len(self.arms) < 2:
            raise ValueError("it needs an arm beside the control")
        if len({arm.name for arm in self.arms}) < len(self.arms):
            raise ValueError("each arm needs a name of its own")
        if self.width > 1:
            raise ValueError(f"{len(self.arms)} arms with a share of {self.share:g} each exceed the whole traffic")
        return self

    @property
    def width(self) -> float:
        return round(self.share * len(self.arms), 9)

    @property
    def co_diverted(self) -> bool:
        return self.split != "user"

    def label(self, arm: Arm) -> str:
        """How the decision log and the API name an arm."""
        return f"{self.name}/{arm.name}"


class Experiment(Design):
    """A design, with everything that is fixed when it starts."""

    k: PositiveInt
    discovered_positives: PositiveInt
    max_age_days: PositiveFloat
    graduation: PositiveInt
    """With `max_age_days`, the rule that the metrics apply to every arm, whatever its own settings."""
    traffic_salt: str
    """Shared by experiments that run together, each of which holds its own range of this salt's buckets."""
    low: float
    high: float
    arm_salt: str
    """The experiment's own, so that no arm inherits the users of an earlier one."""
    start: float
    end: float | None = None

    def arm_of(self, id: str) -> Arm | None:
        """The arm of a user, a provider or an item."""
        if not self.low <= bucket(self.traffic_salt, id) < self.high:
            return None
        return self.arms[int(bucket(self.arm_salt, id) * len(self.arms))]

    def arms_of(self, ids: pa.Array | pa.ChunkedArray) -> Array:
        """The place in `arms` of each ID's arm, or `OUTSIDE`."""
        traffic, place = buckets(self.traffic_salt, ids), buckets(self.arm_salt, ids) * len(self.arms)
        return np.where((self.low <= traffic) & (traffic < self.high), place, OUTSIDE).astype(np.int64)


def stored(log: EventLog) -> dict[str, Experiment]:
    """Every experiment by its name, running or stopped."""
    return {name: Experiment.model_validate(value) for name, value in log.controls(TOPIC).items()}


def running(log: EventLog) -> list[Experiment]:
    return [experiment for experiment in stored(log).values() if experiment.end is None]


def files_of(home: Home, experiment: Design) -> Path:
    """Holds a copy of each version that an arm names, as `MODEL/VERSION`, so that serving needs no registry."""
    return home.folder("experiments") / experiment.name
