"""Whether the feed's clock has moved by whole hours, as when a producer starts to write local time."""

import numpy as np

from firstlight.data.hours import LEAD_IN, Hours
from firstlight.schema import Array

# One hour is left out: daylight saving moves a real audience by as much.
SHIFTS = [shift for shift in range(-12, LEAD_IN + 1) if abs(shift) > 1]
SPAN = 24 + LEAD_IN
# A shift must leave this much less unexplained than an outage or a surge would, as a share and in squared errors.
BETTER_BY, SQUARED_ERRORS = 0.4, 16


def best_shift(hours: Hours) -> tuple[int, Array]:
    """The shift that best explains the last hours' users, and each hour's severity."""
    usual, severity = hours.usual(hours.users), np.zeros(len(hours.starts))
    usual, elapsed, seen = usual[-SPAN:], hours.elapsed[-SPAN:], hours.users[-SPAN:]
    counted = (hours.usable & (hours.open | (hours.starts < hours.starts[hours.open].min(initial=np.inf))))[-SPAN:]
    if not np.isfinite(usual[counted]).all() or not seen[counted].any():
        return 0, severity
    usual, place = np.nan_to_num(usual), np.arange(SPAN)

    def errors(expected: Array) -> Array:
        """For each row, the squared error once it is scaled to the day's level. Square roots even out the noise."""
        roots, actual = np.sqrt(expected * elapsed)[:, counted], np.sqrt(seen[counted])
        level = np.clip(roots @ actual / (roots**2).sum(1), 0.7, 1.4)
        squared: Array = 4 * ((actual - level[:, None] * roots) ** 2).sum(1)
        return np.nan_to_num(squared, nan=np.inf)

    # From an onset on, each hour's users land `shift` hours away. The first onset lies before the span.
    onsets = np.append(-SPAN, place)[:, None]
    moved = [
        usual * (place < onsets)
        + np.where((place - shift >= onsets) & (place - shift < SPAN), usual[_same_hour(place - shift)], 0)
        * np.where(place - shift == SPAN - 1, elapsed[-1], 1)
        for shift in SHIFTS
    ]
    fits = errors(np.concatenate(moved))
    first, last = np.triu_indices(SPAN + 1)
    within = (place >= first[:, None]) & (place < last[:, None])
    plain = min(errors(usual * np.where(within, factor, 1)).min() for factor in (0, 0.5, 1.5, 2, 3))
    which, onset = divmod(int(fits.argmin()), len(onsets))
    shift, gain = SHIFTS[which], plain - fits.min()
    began = max(int(onsets[onset, 0]) + min(shift, 0), 0)
    severity[began - SPAN :] = min(gain / plain / BETTER_BY, gain / SQUARED_ERRORS)
    return shift, severity * (hours.elapsed > 0) * hours.usable


def _same_hour(places: Array) -> Array:
    return np.where(places < 0, places + 24, np.where(places >= SPAN, places - 24, places))
