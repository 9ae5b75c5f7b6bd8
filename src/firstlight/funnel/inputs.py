"""What the funnel works on: item state, a policy, and one request."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from firstlight.schema import Array
from firstlight.settings.slot import FunnelSettings

# One record for each item, so that a candidate costs one memory access. Text is held as codes; 0 means none.
ITEM = np.dtype(
    [
        ("key", "u8"),
        ("published", "f8"),  # infinite until the item's record arrives
        ("expires", "f8"),
        ("valid_from", "f8"),
        ("rating", "f8"),
        ("impressions", "i4"),
        ("pending", "i4"),  # impressions whose feedback has not had the chance to arrive
        ("positives", "i4"),
        ("provider", "i4"),
        ("language", "i4"),
        ("category", "i4"),
        ("regions", "i4"),
        ("hidden", "?"),
        ("graduated", "?"),  # under an earlier, lower threshold
    ],
    align=True,
)


class Prior(NamedTuple):
    alpha: float
    beta: float


class Policy(FunnelSettings):
    """The funnel's settings, with `auto` resolved."""

    low_cap: int
    graduation: int


def _none() -> Array:
    return np.empty(0, np.uint64)


@dataclass(slots=True)
class Request:
    now: float
    slots: int = 1
    core_user: bool = False
    seen: Array = field(default_factory=_none)
    """Sorted keys of what the user has seen or disliked."""
    excluded: Array = field(default_factory=_none)
    """Sorted keys that the caller ruled out."""
    regions: Array | None = None
    """Sorted codes of the region sets that admit the request, or None to ignore regions."""
    languages: Array | None = None
    """Sorted codes of the languages asked for, or None for any."""
    categories: Array | None = None
    capped: Array | None = None
    """Sorted codes of the providers that have had their share."""
