"""What a request knows of its user, and how new exposures fold into it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from firstlight.features.history import DISLIKED, ENGAGED, ENTRY, MAX_ENGAGED, MAX_SKIPPED, history
from firstlight.schema import DAY, Array
from firstlight.settings.slot import FunnelSettings

ACTIVITY_DAYS = 14


@dataclass(frozen=True)
class UserState:
    profile: Mapping[str, Any] = field(default_factory=dict)
    entries: Array = field(default_factory=lambda: np.empty(0, ENTRY))

    @cached_property
    def history(self) -> tuple[Array, Array]:
        return history(self.entries)

    def activity(self, now: float, settings: FunnelSettings) -> Literal["core", "casual", "emerging"]:
        times = self.entries["time"]
        days = len(np.unique(times[(times > now - ACTIVITY_DAYS * DAY) & (times <= now)] // DAY))
        return "core" if days >= settings.core_days else "casual" if days >= settings.casual_days else "emerging"


def fold(stored: Array, arrived: Array, max_age_days: float) -> Array:
    """One user's entries with new ones merged in, whatever their order and however often they arrive.

    Kept are the history, every dislike, and whatever is recent enough to be eligible still or to count as activity.
    """
    entries = np.frombuffer(stored.tobytes() + arrived.tobytes(), ENTRY)
    if len(stored) and (arrived["time"][0] <= stored["time"][-1] or _repeats(stored, arrived)):
        entries = _merge(entries)
    if len(entries) <= MAX_SKIPPED:
        return entries
    keep = entries["time"] >= entries["time"][-1] - max(max_age_days, ACTIVITY_DAYS) * DAY
    if not keep[0]:
        engaged = entries["flags"] & ENGAGED != 0
        keep[engaged.nonzero()[0][-MAX_ENGAGED:]] = True
        keep[(~engaged).nonzero()[0][-MAX_SKIPPED:]] = True
        entries = entries.compress(keep | (entries["flags"] & DISLIKED != 0))
    return entries


def _repeats(stored: Array, arrived: Array) -> bool:
    return len(arrived) > 16 or bool((stored["exposure"] == arrived["exposure"][:, None]).any())


def _merge(entries: Array) -> Array:
    entries = entries.take(entries["exposure"].argsort())
    _, starts = np.unique(entries["exposure"], return_index=True)
    merged = entries.take(starts)
    merged["time"] = np.minimum.reduceat(entries["time"], starts)
    merged["dwell"] = np.maximum.reduceat(entries["dwell"], starts)
    merged["flags"] = np.bitwise_or.reduceat(entries["flags"], starts)
    return merged.take(merged["time"].argsort(kind="stable"))
