"""What a model trains on: exposures, each joined to its item and user as they were at its time."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from firstlight.data.records import ID, Entity
from firstlight.features.history import Timelines, pack
from firstlight.schema import Array

# Given exposures, returns a table of item or user versions and each exposure's row in it, or -1 for none.
Join = Callable[[Entity, pa.Table], tuple[pa.Table, Array]]


@dataclass(frozen=True)
class Dataset:
    """The arrays run parallel to `exposures` and `timelines.entries`, sorted by user and then by time."""

    at: float
    exposures: pa.Table
    timelines: Timelines
    items: pa.Table
    """The catalogue's `catalogue_size` current rows, then the versions that exposures refer to."""
    catalogue_size: int
    item_row: Array
    users: pa.Table
    user_row: Array
    labelled: Array
    """Whether a model may learn from the exposure. The others only appear in histories."""

    @property
    def catalogue(self) -> pa.Table:
        return self.items.slice(0, self.catalogue_size)


def build_dataset(exposures: pa.Table, catalogue: pa.Table, join: Join, at: float) -> Dataset:
    """Every exposure whose item was known at its time is labelled."""
    exposures = exposures.sort_by([("user_id", "ascending"), ("timestamp", "ascending"), ("exposure", "ascending")])
    user = exposures["user_id"].combine_chunks().dictionary_encode().indices.to_numpy()
    versions, item_row = join("items", exposures)
    users, user_row = join("users", exposures)

    # Most exposures saw the item's current version, and share its row.
    names = ["key", "valid_from"]
    numbered = catalogue.select(names).append_column("row", pa.arange(0, len(catalogue)))
    matched = versions.select(names).append_column("version", pa.arange(0, len(versions))).join(numbered, names)
    row = matched.sort_by("version")["row"].fill_null(-1).to_numpy().copy()
    outdated = row < 0
    row[outdated] = len(catalogue) + np.arange(outdated.sum())
    items = pa.concat_tables([catalogue.select(versions.column_names), versions.filter(outdated)])
    item_row = np.append(row, -1)[item_row]

    timelines = Timelines(pack(exposures), user)
    return Dataset(at, exposures, timelines, items, len(catalogue), item_row, users, user_row, item_row >= 0)


def join_unversioned(items: pa.Table, users: pa.Table) -> Join:
    """The join for tables that hold one version of each item and user, such as the simulator's."""

    def join(entity: Entity, exposures: pa.Table) -> tuple[pa.Table, Array]:
        table = items if entity == "items" else users
        return table, pc.index_in(exposures[ID[entity]], table[ID[entity]].combine_chunks()).fill_null(-1).to_numpy()

    return join
