"""A user's exposures as a packed array, and the part of them that a model reads."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from firstlight.schema import Array, seconds

ENTRY = np.dtype([("exposure", "<u8"), ("item", "<u8"), ("time", "<f8"), ("dwell", "<f4"), ("flags", "<u4")])
CLICKED, LONG, DISLIKED = 1, 2, 4
POSITIVE = CLICKED | LONG
ENGAGED = CLICKED | DISLIKED

# Skipped items have their own allowance, or on a feed with few clicks they would crowd out what the user chose.
MAX_ENGAGED = 500
MAX_SKIPPED = 50


def pack(exposures: pa.Table) -> Array:
    entries = np.empty(len(exposures), ENTRY)
    entries["exposure"] = exposures["exposure"].to_numpy()
    entries["item"] = exposures["item"].to_numpy()
    entries["time"] = seconds(exposures["timestamp"])
    entries["dwell"] = exposures["dwell_s"].to_numpy()
    bits = {"clicked": CLICKED, "long": LONG, "disliked": DISLIKED}
    entries["flags"] = sum(exposures[name].to_numpy() * bit for name, bit in bits.items())
    return entries


def by_user(exposures: pa.Table) -> Iterator[tuple[str, Array]]:
    """Each user with their entries, from exposures in time order."""
    users = exposures["user_id"].combine_chunks().dictionary_encode()
    codes = users.indices.to_numpy()
    entries, ends = pack(exposures).take(codes.argsort(kind="stable")), np.bincount(codes).cumsum().tolist()
    for user_id, start, end in zip(users.dictionary.to_pylist(), [0, *ends], ends, strict=False):
        yield user_id, entries[start:end]


def is_positive(flags: Array) -> Array:
    positive: Array = flags & POSITIVE == POSITIVE
    return positive


def history(entries: Array) -> tuple[Array, Array]:
    """What a model reads of one user's entries, which are in time order, and the position of each.

    The last engaged items come first, then the last skipped ones. Position 0 is the newest of its kind.
    """
    engaged = entries["flags"] & ENGAGED != 0
    chosen, skipped = engaged.nonzero()[0][-MAX_ENGAGED:], (~engaged).nonzero()[0][-MAX_SKIPPED:]
    positions = np.concatenate([np.arange(len(chosen))[::-1], np.arange(len(skipped))[::-1]])
    return entries.take(np.concatenate([chosen, skipped])), positions


@dataclass(frozen=True)
class Timelines:
    """Every user's entries, sorted by user and then by time. `user` numbers each entry's owner."""

    entries: Array
    user: Array

    @cached_property
    def first(self) -> Array:
        """For each entry, its user's first entry."""
        return np.searchsorted(self.user, self.user)

    @cached_property
    def cut(self) -> Array:
        """For each entry, the end of its user's strictly earlier entries. Items of one page do not see each other."""
        starts = np.ones(len(self.user), bool)
        starts[1:] = (np.diff(self.user) != 0) | (np.diff(self.entries["time"]) != 0)
        return np.maximum.accumulate(np.where(starts, np.arange(len(starts)), 0))

    @cached_property
    def _kinds(self) -> tuple[Array, Array]:
        engaged = self.entries["flags"] & ENGAGED != 0
        return engaged.nonzero()[0], (~engaged).nonzero()[0]

    def before(self, row: int) -> Array:
        """What was known of an entry's user just before it."""
        return self.entries[self.first[row] : self.cut[row]]

    def histories(self, rows: Array) -> tuple[Array, Array, Array]:
        """`history(before(row))` for many rows, flat: the entries' indices, their positions, and their owners.

        An owner is an index into `rows`. Owners are sorted.
        """
        parts = []
        for indices, limit in zip(self._kinds, (MAX_ENGAGED, MAX_SKIPPED), strict=True):
            end = np.searchsorted(indices, self.cut[rows])
            length = np.minimum(end - np.searchsorted(indices, self.first[rows]), limit)
            owner = np.repeat(np.arange(len(rows)), length)
            position = np.cumsum(length)[owner] - 1 - np.arange(len(owner))
            parts.append((indices[end[owner] - 1 - position], position, owner))
        index, position, owner = (np.concatenate(column) for column in zip(*parts, strict=True))
        order = np.argsort(owner, kind="stable")
        return index[order], position[order], owner[order]
