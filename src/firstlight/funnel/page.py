"""The main list's stages: pool the sources' candidates, re-rank them, and place the slot among them."""

from collections.abc import Callable, Iterator

import numpy as np

from firstlight.funnel.inputs import Policy, Request
from firstlight.funnel.rules import violations
from firstlight.funnel.slot import Search
from firstlight.schema import DAY, Array
from firstlight.settings.page import PageSettings

_FOREVER_DAYS, _NEVER = 1e6, 2**31 - 1


def whole_corpus(policy: Policy) -> Policy:
    """The policy under which one nominator covers every item, however old or successful."""
    limits = {"max_age_days": _FOREVER_DAYS, "graduation": _NEVER, "provider_cap": None}
    return policy.model_copy(update=limits | {"nominators": "two_tower"})


def main_rules(items: Array, policy: Policy, request: Request) -> Iterator[tuple[str, Array]]:
    """The slot's rules, but for those that keep it fresh and spread: the main list is where a graduate goes."""
    rules = violations(items, whole_corpus(policy), request)
    return (rule for rule in rules if rule[0] not in ("graduated", "provider_cap"))


def best_eligible(search: Search, eligible: Callable[[Array], Array], wanted: int) -> tuple[Array, Array]:
    """A source's best rows that pass the mask `eligible`, and their scores. The search widens until it has enough."""
    k = wanted + wanted // 2
    while True:
        rows, scores = search(k)
        kept = eligible(rows).nonzero()[0][:wanted]
        if len(kept) == wanted or len(rows) < k:
            return rows[kept], scores[kept]
        k *= 4


def pool(lists: list[Array]) -> tuple[Array, Array]:
    """The lists' distinct rows, taking turns, and the number of the list that ranked each highest."""
    rows = np.concatenate(lists)
    source = np.repeat(np.arange(len(lists)), [len(each) for each in lists])
    turns = np.concatenate([np.arange(len(each)) for each in lists]).argsort(kind="stable")
    first = turns[np.sort(np.unique(rows[turns], return_index=True)[1])]
    return rows[first], source[first]


def freshness(items: Array, settings: PageSettings, now: float) -> Array:
    """What each item's score is multiplied by."""
    age_days = np.maximum(now - items["published"], 0) / DAY
    boost: Array = 1 + settings.freshness * 0.5 ** (age_days / settings.freshness_half_life_days)
    return boost


def likeness(topics: Array, providers: Array, place: int) -> Array:
    """How like the item at `place` each item is: the share of its topics that they have, plus 1 for its provider."""
    alike: Array = (providers == providers[place]).astype(float)
    own = [topic for topic in topics[place].tolist() if topic]
    for topic in own:
        alike[(topics == topic).nonzero()[0]] += 1 / len(own)
    return alike


def diversify(scores: Array, topics: Array, providers: Array, diversity: float, size: int) -> Array:
    """The places of `size` items, each the best that is left once its likeness to those above counts against it."""
    left, repeats, chosen = np.log(np.maximum(scores, 1e-300)), np.zeros(len(scores)), []
    for _ in range(min(size, len(scores))):
        chosen.append(best := int((left - diversity * np.log1p(repeats)).argmax()))
        left[best] = -np.inf
        repeats += likeness(topics, providers, best)
    return np.array(chosen, int)


def slot_position(main_values: Array, slot_value: float) -> int:
    """The slot floats: it goes below as many main items as are worth more, or are of unknown worth (NaN)."""
    return int((~(main_values <= slot_value)).sum())
