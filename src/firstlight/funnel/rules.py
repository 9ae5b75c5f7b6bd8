"""Eligibility: the fresh and tail rule, the graduation filter, and each request's own rules."""

from collections.abc import Iterator

import numpy as np

from firstlight.funnel.inputs import Policy, Request
from firstlight.schema import DAY, Array


def retirements(items: Array, policy: Policy, now: float) -> Iterator[tuple[str, Array]]:
    """The rules that keep items from everyone, each as its name and a mask of the items that it drops."""
    yield "hidden", items["hidden"]
    yield "graduated", items["graduated"] | (items["positives"] >= policy.graduation)
    yield "expired", (items["published"] < now - policy.max_age_days * DAY) | (items["expires"] <= now)
    if policy.min_avg_rating is not None:
        yield "low_rating", items["rating"] < policy.min_avg_rating


def violations(items: Array, policy: Policy, request: Request) -> Iterator[tuple[str, Array]]:
    """Every rule that applies to a request."""
    yield from retirements(items, policy, request.now)
    yield "not_published", items["published"] > request.now
    if len(request.seen):
        yield "seen", among(items["key"], request.seen)
    if len(request.excluded):
        yield "excluded", among(items["key"], request.excluded)
    if request.regions is not None:
        yield "region", ~among(items["regions"], request.regions)
    if request.languages is not None:
        yield "language", ~among(items["language"], request.languages)
    if request.categories is not None:
        yield "category", ~among(items["category"], request.categories)
    if request.capped is not None:
        yield "provider_cap", among(items["provider"], request.capped)


def passing(rules: Iterator[tuple[str, Array]]) -> Array:
    _, dropped = next(rules)
    for _, mask in rules:
        dropped = dropped | mask
    return ~dropped


def reasons(rules: Iterator[tuple[str, Array]]) -> dict[int, str]:
    """For each dropped item, by its place, the first rule that drops it."""
    return {int(place): name for name, mask in reversed(list(rules)) for place in mask.nonzero()[0]}


def stage(item: Array, policy: Policy, now: float) -> str:
    """The stage of the one item in `item`."""
    retired = reasons(retirements(item, policy, now)).get(0)
    if retired and retired != "low_rating":
        return retired
    return "low" if item["positives"][0] < policy.low_cap else "middle"


def among(values: Array, ordered: Array) -> Array:
    """`np.isin` for a sorted second argument, at a fraction of its fixed cost."""
    if not len(ordered):
        return np.zeros(len(values), bool)
    found: Array = ordered.take(ordered.searchsorted(values), mode="clip") == values
    return found
