"""The Thompson pre-scorer: a Beta posterior over each item's good click rate (the paper's equation 1)."""

import numpy as np

from firstlight.funnel.inputs import Prior
from firstlight.schema import DAY, Array

PRIOR_MIN_IMPRESSIONS = 100
PRIOR_MIN_ITEMS = 20
# Items that barely differ send the fit to infinity, where no feedback could move a posterior.
_MAX_PRIOR_WEIGHT = 50.0


def trials(items: Array) -> Array:
    """The impressions that count: a positive at once, any other when its feedback has had the chance to arrive."""
    counted: Array = np.maximum(items["impressions"] - items["pending"], items["positives"])
    return counted


def posterior(items: Array, prior: Prior) -> tuple[Array, Array]:
    return prior.alpha + items["positives"], prior.beta + (trials(items) - items["positives"])


def thompson(items: Array, prior: Prior, keep: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """The places of the `keep` items with the highest sampled rewards, best first, and those rewards."""
    rewards = rng.beta(*posterior(items, prior))
    best = (-rewards).argsort()[:keep]
    return best, rewards[best]


def fresh_prior(items: Array, max_age_days: float, now: float) -> Prior:
    """The prior fitted on the items within `max_age_days`, graduated or not."""
    fresh = items.compress((items["published"] >= now - max_age_days * DAY) & (items["published"] <= now))
    return fit_prior(fresh["positives"], trials(fresh))


def fit_prior(positives: Array, impressions: Array) -> Prior:
    """Beta-binomial maximum likelihood on well-observed items; with too few, a weak prior at the pooled rate."""
    rate = (positives.sum() + 1) / (impressions.sum() + 2)
    weak = Prior(2.0, max(float(2 * (1 - rate) / rate), 1.0))
    observed = impressions >= PRIOR_MIN_IMPRESSIONS
    hits, misses = positives[observed], (impressions - positives)[observed]
    if len(hits) < PRIOR_MIN_ITEMS or not hits.any() or not misses.any():
        return weak

    from scipy.optimize import minimize
    from scipy.special import betaln, digamma

    def loss(logs: Array) -> tuple[float, Array]:
        a, b = np.exp(logs)
        shared = digamma(a + b) - digamma(a + b + hits + misses)
        slope_a, slope_b = digamma(a + hits) - digamma(a) + shared, digamma(b + misses) - digamma(b) + shared
        return betaln(a, b) - betaln(a + hits, b + misses).mean(), -np.array([a * slope_a.mean(), b * slope_b.mean()])

    fit = minimize(loss, np.log(weak), jac=True, method="L-BFGS-B", bounds=[(-3, 14)] * 2, tol=1e-12)
    alpha, beta = np.exp(fit.x)
    shrink = min(1.0, _MAX_PRIOR_WEIGHT / min(alpha, beta))
    return Prior(float(alpha * shrink), float(beta * shrink))
