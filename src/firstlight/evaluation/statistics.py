"""Comparing the arms of an experiment, and planning one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import tea_tasting
from scipy import optimize, stats
from tea_tasting.aggr import Aggregates

from firstlight.evaluation.study import Units

CONFIDENCE, POWER = 0.95, 0.8
# An arm's variance cannot be estimated from fewer units than this with anything to count.
MIN_UNITS = 10
# A mismatch voids every result, so a sound experiment should almost never show one.
MISMATCH_P = 0.001


@dataclass(frozen=True)
class Change:
    control: float | None
    treatment: float | None
    relative: float | None
    """Treatment over control, less 1. None where the control is 0 or an arm is empty."""
    interval: tuple[float, float] | None
    """Of `relative`, at 95%. None where the data cannot support one."""

    @property
    def significant(self) -> bool:
        return self.interval is not None and not self.interval[0] <= 0 <= self.interval[1]


class SampleRatio(NamedTuple):
    p_value: float
    mismatch: bool


def relative_change(
    control: Units, treatment: Units, corpus: tuple[Units, Units] | None = None, adding: bool = True
) -> Change:
    """Welch's interval for the log of the ratio, by the delta method.

    A user metric of a co-diverted experiment must also give `corpus`: the two arms' same metric by provider or item.
    Each arm drew its own corpus, and an interval over users alone takes the luck of that draw for an effect.
    Providers compete for their arm's attention, and may also add to it. Where they cannot, as in a slot that is
    filled whoever is there, set `adding` to false.
    """
    before, after = control.mean, treatment.mean
    if not before or after is None:
        return Change(before, after, None, None)
    margins = [_log_margin(control, treatment)]
    if corpus:
        margins += map(_competing_margin, corpus)
        if adding and control.denominators is None:
            margins.append(_log_margin(*map(_as_sum, corpus)))
    ratio = after / before
    return Change(before, after, ratio - 1, _interval(ratio, math.hypot(*margins)))


def paired_change(control: Sequence[float], treatment: Sequence[float]) -> Change:
    """For figures from branches of the same worlds, one pair for each world: a t interval for the log of the ratio."""
    before, after = float(np.mean(control)), float(np.mean(treatment))
    if not before:
        return Change(before, after, None, None)
    ratio = after / before
    if len(control) < 2 or not after:
        return Change(before, after, ratio - 1, None)
    error = stats.sem(np.divide(treatment, after) - np.divide(control, before))
    margin = float(stats.t.ppf((1 + CONFIDENCE) / 2, len(control) - 1) * error)
    return Change(before, after, ratio - 1, _interval(ratio, margin))


def sample_ratio(counts: Sequence[int], shares: Sequence[float]) -> SampleRatio:
    """Whether the arms' counts of randomised units fit their planned shares. Count providers, not their items."""
    total = sum(counts)
    p_value = float(stats.chisquare(counts, np.divide(shares, sum(shares)) * total).pvalue) if total else 1.0
    return SampleRatio(p_value, p_value < MISMATCH_P)


def detectable_effect(
    history: Units, control_share: float, treatment_share: float, corpus: Units | None = None, adding: bool = True
) -> float | None:
    """The relative change found with 80% power by arms with these shares of the units, over as long as `history`.

    `corpus` and `adding` are as for `relative_change`. None where the smaller arm would be too small for an interval.
    """
    forms = [] if corpus is None else [corpus]
    if adding and history.denominators is None:
        forms = [*forms, *map(_as_sum, forms)]
    effect = math.hypot(*(_detectable(units, control_share, treatment_share) for units in (history, *forms)))
    return effect if effect > 0 else None


def days_needed(detectable: Mapping[float, float], effect: float) -> int | None:
    """The days that it takes to detect `effect`, given `detectable_effect` for histories of several lengths in days.

    Time averages out a unit's daily noise, but not how units differ, so the variance is fitted as a + b / days. None
    means that these histories show no length to be enough: the arms need more units.
    """
    if len(detectable) < 2:
        return min((math.ceil(days) for days, found in detectable.items() if found <= abs(effect)), default=None)
    days, variance = np.array(list(detectable)), np.square(list(detectable.values()))
    (floor, noise), _ = optimize.nnls(np.column_stack([1 / variance, 1 / days / variance]), np.ones(len(days)))
    return max(1, math.ceil(noise / (effect**2 - floor))) if effect**2 > floor else None


def _interval(ratio: float, margin: float) -> tuple[float, float] | None:
    return (ratio / math.exp(margin) - 1, ratio * math.exp(margin) - 1) if margin > 0 else None


def _log_margin(control: Units, treatment: Units) -> float:
    """Half the width of the interval for the log of the ratio, or NaN where it cannot be estimated."""
    if not (_suffices(control) and _suffices(treatment)):
        return math.nan
    with np.errstate(divide="ignore", invalid="ignore"):  # arms with no variance give NaN
        result = _test().analyze_aggregates(_aggregates(control), _aggregates(treatment))
    return math.log1p(result.rel_effect_size_ci_upper) - math.log1p(result.rel_effect_size)


def _competing_margin(corpus: Units) -> float:
    """One arm's margin from which providers it drew to compete for its attention.

    One provider can take most of an arm. It then sets the rate that it is measured against, and the delta method
    misses it. So this is a jackknife, with as many degrees of freedom as there are providers in effect.
    """
    if not _suffices(corpus):
        return math.nan
    values, weights = corpus.values, np.ones(len(corpus)) if corpus.denominators is None else corpus.denominators
    without = np.log((values.sum() - values) / (weights.sum() - weights))
    effective = weights.sum() ** 2 / np.square(weights).sum()
    return float(stats.t.ppf((1 + CONFIDENCE) / 2, max(effective - 1, 1)) * np.sqrt((len(corpus) - 1) * without.var()))


def _as_sum(corpus: Units) -> Units:
    return replace(corpus, denominators=None)


def _detectable(history: Units, control_share: float, treatment_share: float) -> float:
    if not _suffices(history, min(control_share, treatment_share)):
        return math.nan
    aggregates = _aggregates(history)
    if aggregates.ratio_var("value", "denominator") <= 0:
        return 0
    size = round(len(history) * (control_share + treatment_share))
    test = _test(ratio=treatment_share / control_share, n_obs=size)
    return float(test.solve_power_from_aggregates(aggregates, "rel_effect_size")[0].rel_effect_size)


def _suffices(units: Units, share: float = 1) -> bool:
    return bool(share * np.count_nonzero(units.values) >= MIN_UNITS)


def _test(**plan: Any) -> tea_tasting.RatioOfMeans:
    levels: dict[str, Any] = {"confidence_level": CONFIDENCE, "alpha": 1 - CONFIDENCE, "power": POWER}
    return tea_tasting.RatioOfMeans("value", "denominator", **levels, **plan)


def _aggregates(units: Units) -> Aggregates:
    columns = np.stack([units.values, np.ones(len(units)) if units.denominators is None else units.denominators])
    names, covariance = ("value", "denominator"), np.cov(columns)
    means, variances = (dict(zip(names, row.tolist(), strict=True)) for row in (columns.mean(1), covariance.diagonal()))
    return Aggregates(len(units), means, variances, {names: float(covariance[0, 1])})
