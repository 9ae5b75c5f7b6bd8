"""What the views look at."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from firstlight.data.records import Records
from firstlight.funnel.inputs import Policy, Prior
from firstlight.runtime.engine import Engine
from firstlight.runtime.status import stages, status
from firstlight.schema import Array


@dataclass(frozen=True)
class Scene:
    records: Records
    now: float
    items: Array
    ids: list[str]
    policy: Policy
    prior: Prior
    totals: dict[str, dict[str, float]] = field(default_factory=dict)
    """A server's counters. A report has none."""

    @classmethod
    def of(
        cls, records: Records, engine: Engine, now: float, totals: dict[str, dict[str, float]] | None = None
    ) -> "Scene":
        """A copy of the engine's state, so that no lock is held while a page is drawn."""
        state = engine.state
        return cls(records, now, state.table.copy(), state.ids, engine.policy, engine.funnel.prior, totals or {})

    @cached_property
    def status(self) -> dict[str, Any]:
        return status(self.records, self.now)

    @cached_property
    def stages(self) -> dict[str, Array]:
        return stages(self.items, self.policy, self.now)

    @cached_property
    def fresh(self) -> Array:
        """The rows that the slot may serve."""
        rows: Array = (self.stages["low"] | self.stages["middle"]).nonzero()[0]
        return rows
