"""Query multiplexing: which nominator a request goes to, and which items each may nominate (paper, 3.3 and 5)."""

import numpy as np

from firstlight.funnel.inputs import Policy, Request
from firstlight.schema import Array

Route = tuple[tuple[str, ...], ...]

# Each step lists the nominators to ask together. A later step is the fallback of the one before it.
_TWO_TOWER: Route = (("two_tower",), ("bandit",))
_REALTIME: Route = (("realtime",), *_TWO_TOWER)
_FIXED: dict[str, Route] = {
    "two_tower": _TWO_TOWER,
    "realtime": _REALTIME,
    "both": (("two_tower", "realtime"), ("bandit",)),
}


def route(policy: Policy, request: Request, rng: np.random.Generator) -> Route:
    if policy.core_realtime_share is None:
        realtime_share = 1 - policy.two_tower_share
    else:
        realtime_share = policy.core_realtime_share * request.core_user
    return _FIXED.get(policy.nominators) or (_REALTIME if rng.random() < realtime_share else _TWO_TOWER)


def funnel_of(nominator: str, items: Array, policy: Policy, learned: Array) -> Array:
    """A mask of the items that a nominator covers. `learned` marks those that the real-time model knows.

    An item past `low_cap` stays with the two-tower until the real-time model knows it, so it never drops out between.
    """
    if nominator == "bandit" or policy.nominators in ("two_tower", "realtime"):
        return np.ones(len(items), bool)
    middle: Array = (items["positives"] >= policy.low_cap) & learned
    return middle if nominator == "realtime" else ~middle
