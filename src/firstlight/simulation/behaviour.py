"""How a simulated user responds to an item. Users and items broadcast against each other."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtr, ndtri

from firstlight.schema import Array
from firstlight.simulation.population import Users

DWELL_SIGMA = 0.9
# Of a click shorter than this, the share that ends in a dislike.
REGRET_S, DISLIKE_RATE = 5, 0.1


class Expected(NamedTuple):
    good_click: Array
    dwell_s: Array


class Responses(NamedTuple):
    clicked: Array
    dwell_s: Array
    disliked: Array


def interest(users: Users, user: Array, items: Array) -> Array:
    """How well the item suits the user, whatever its quality."""
    topics = items["topics"]
    topical = 0.9 * users.taste[user, topics[..., 0]] + 0.4 * users.taste[user, topics[..., 1]]
    stylistic = np.einsum("...i,...i->...", users.style[user], items["style"])
    suits: Array = 0.9 * topical + 0.45 * stylistic - 1.0 * (users.language[user] != items["language"])
    return suits


def expect(users: Users, user: Array, items: Array, position: Array | int, good_click_s: float) -> Expected:
    """The exact means of what `respond` draws."""
    click, log_median = _propensities(users, user, items, position)
    duration = items["duration_s"]
    long = ndtr((log_median - np.log(max(good_click_s, 1e-9))) / DWELL_SIGMA) * (duration >= good_click_s)
    # The mean of a log-normal that is cut off at the item's end.
    end = (np.log(duration) - log_median) / DWELL_SIGMA
    dwell = np.exp(log_median + DWELL_SIGMA**2 / 2) * ndtr(end - DWELL_SIGMA) + duration * ndtr(-end)
    return Expected(click * long, click * dwell)


def respond(users: Users, user: Array, items: Array, position: Array, luck: Array) -> Responses:
    """`luck` holds three uniform draws for each exposure."""
    click, log_median = _propensities(users, user, items, position)
    clicked = luck[:, 0] < click
    dwell = clicked * np.minimum(np.exp(log_median + DWELL_SIGMA * ndtri(luck[:, 1])), items["duration_s"])
    return Responses(clicked, dwell, clicked & (dwell < REGRET_S) & (luck[:, 2] < DISLIKE_RATE))


def _propensities(users: Users, user: Array, items: Array, position: Array | int) -> tuple[Array, Array]:
    """The chance of a click, and the log of the median dwell after one."""
    suits, quality, bait = interest(users, user, items), items["quality"], items["bait"]
    looks = (1.0 + position) ** -0.5
    click = looks * expit(-0.8 + suits + 0.5 * quality + 1.2 * bait + 0.4 * users.eagerness[user])
    log_median = np.log(20) + 0.4 * np.log(items["duration_s"] / 75) + 0.25 * suits + 0.4 * quality - 1.5 * bait
    return click, log_median
