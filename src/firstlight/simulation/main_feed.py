"""The platform's own recommender, which knows an item only by its feedback: the rich get richer."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from firstlight.schema import DAY, Array
from firstlight.simulation.behaviour import expect, interest
from firstlight.simulation.config import Luck, WorldConfig
from firstlight.simulation.population import Providers, Users

HALF_LIFE_DAYS = 5
GOOD_CLICK_S = 10
CANDIDATE_SHARE, MIN_CANDIDATES = 0.15, 100
# Recent positives that an average provider's followers are worth to a new upload.
FOLLOWER_POSITIVES = 0.5
PRIOR_POSITIVES, PRIOR_IMPRESSIONS = 2, 10
# Positives at which the recommender has half learned whom an item suits.
HALF_KNOWN_POSITIVES = 3


@dataclass(frozen=True)
class MainFeed:
    """Counts for each draft, from every position on the page, the slot included."""

    impressions: Array
    positives: Array
    recent: Array
    """Positives, fading with `HALF_LIFE_DAYS`."""

    @classmethod
    def established(cls, config: WorldConfig, users: Users, providers: Providers, items: Array) -> Self:
        """Counts for the back catalogue, as if today's traffic had always favoured big providers and good items."""
        rng = config.rng(Luck.HISTORY)
        reach = providers.followers[items["provider"]] ** 0.5 * np.exp(items["quality"] + rng.normal(size=len(items)))
        remembered = config.pages_per_day * config.page_size * HALF_LIFE_DAYS / np.log(2)
        impressions = rng.poisson(remembered * reach / reach.sum())
        audience = rng.integers(config.users, size=(50, 1))
        positives = rng.binomial(impressions, expect(users, audience, items, 0, GOOD_CLICK_S).good_click.mean(axis=0))
        return cls(impressions, positives, positives.astype(float))

    def grown(self, drafts: int) -> Self:
        return replace(self, **{name: np.pad(counts, (0, drafts)) for name, counts in vars(self).items()})

    def updated(self, shown: Array, dwell_s: Array, elapsed_s: float) -> Self:
        size = len(self.recent)
        positives = np.bincount(shown[dwell_s >= GOOD_CLICK_S], minlength=size)
        return replace(
            self,
            impressions=self.impressions + np.bincount(shown, minlength=size),
            positives=self.positives + positives,
            recent=self.recent * 0.5 ** (elapsed_s / DAY / HALF_LIFE_DAYS) + positives,
        )

    def popularity(self, providers: Providers, items: Array, now: float) -> Array:
        """The log of each draft's recent positives, with a fading head start for its provider's followers."""
        fade = 0.5 ** ((now - items["published_at"]) / DAY / HALF_LIFE_DAYS)
        weight: Array = np.log(0.01 + self.recent + FOLLOWER_POSITIVES * providers.followers[items["provider"]] * fade)
        return weight

    def scores(self, users: Users, user: Array, items: Array, rows: Array) -> Array:
        """Each user's score for each of `rows`, before noise."""
        positives = self.positives[rows]
        rate = (positives + PRIOR_POSITIVES) / (self.impressions[rows] + PRIOR_IMPRESSIONS)
        known = 0.5 + 0.5 * positives / (positives + HALF_KNOWN_POSITIVES)
        scores: Array = known * interest(users, user[:, None], items[rows]) + np.log(rate)
        return scores


def retrieve(corpus: Array, weights: Array) -> Array:
    """The rows of `corpus` with the highest weights."""
    count = max(MIN_CANDIDATES, round(CANDIDATE_SHARE * len(corpus)))
    return corpus if count >= len(corpus) else corpus[np.argpartition(-weights[corpus], count)[:count]]
