"""What metrics are measured on, and the form that they take: one value for each randomised unit."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import pyarrow as pa

from firstlight.data.records import query
from firstlight.errors import InputError
from firstlight.schema import DAY, Array, moment


@dataclass(frozen=True)
class Units:
    """A metric's value for each user, provider or item, sorted by ID. A unit with nothing to count holds 0."""

    ids: pa.Array
    values: Array
    denominators: Array | None = None
    """Set for a rate, which is the sum of `values` over the sum of these."""

    @classmethod
    def of(cls, table: pa.Table) -> Self:
        """From the columns `id`, `value` and, for a rate, `denominator`."""
        numbers = (np.asarray(column.cast(pa.float64()).fill_null(0)) for column in table.columns[1:])
        return cls(table["id"].combine_chunks(), *numbers)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def total(self) -> float:
        return float(self.values.sum())

    @property
    def mean(self) -> float | None:
        """The rate, or else the mean for each unit. This is what arms are compared on."""
        count = len(self) if self.denominators is None else float(self.denominators.sum())
        return self.total / count if count else None

    def where(self, mask: Array) -> Self:
        denominators = None if self.denominators is None else self.denominators.compress(mask)
        return replace(self, ids=self.ids.filter(mask), values=self.values.compress(mask), denominators=denominators)


@dataclass(frozen=True)
class Study:
    """A log from `start` until just before `end`, in epoch seconds."""

    exposures: pa.Table
    """With the history before `start`, which fixes providers' sizes, users' activity and items' counts."""
    items: pa.Table
    """One row for each item."""
    start: float
    end: float
    max_age_days: float
    graduation: int
    corpus_unit: Literal["provider", "item"] = "provider"
    """What the corpus is split by. An item with no provider stands for its own."""
    since: float | None = None
    """Measure only from this later time. What `start` fixes stays fixed."""

    def __post_init__(self) -> None:
        if self.end <= self.opening:
            times = f"{moment(self.end)} is not after {moment(self.opening)}"
            raise InputError(f"A study must end after it starts, and {times}. Give a later end.")

    @property
    def opening(self) -> float:
        return self.start if self.since is None else self.since

    def periods(self, days: float) -> list[Self]:
        """The whole periods of this length, for a metric over time."""
        length = days * DAY
        openings = [self.opening + n * length for n in range(int((self.end - self.opening) // length))]
        return [replace(self, since=opening, end=opening + length) for opening in openings]

    def query(self, sql: str, parameters: dict[str, object] | None = None, **tables: pa.Table) -> pa.Table:
        """Run SQL that sees `study` (one row of the fields above), `corpus`, `exposures` and the period's, `shown`."""
        unit = "coalesce(provider_id, item_id)" if self.corpus_unit == "provider" else "item_id"
        times = {"start": self.start, "opening": self.opening, "closing": self.end}
        fields = {name: moment(time) for name, time in times.items()} | {"graduation": self.graduation}
        study = pa.Table.from_pylist([fields | {"max_age_s": self.max_age_days * DAY}])
        views = f"""
            WITH corpus AS (
                SELECT item_id, published_at, expires_at, coalesce(provider_id, item_id) AS provider, {unit} AS id
                FROM items, study WHERE published_at < closing
            ), shown AS (SELECT exposures.* FROM exposures, study WHERE timestamp >= opening AND timestamp < closing)"""
        tables |= {"study": study, "items": self.items, "exposures": self.exposures}
        return query(f"{views} SELECT * FROM ({sql})", parameters, **tables)
