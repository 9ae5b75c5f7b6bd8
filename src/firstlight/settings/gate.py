"""Settings of the model gate."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from firstlight.settings.section import Section, Share


class GateSettings(Section):
    duic_k: PositiveInt | Literal["auto"] = "auto"
    """K of DUIC@K. `auto` is the median of the champion's replayed daily impressions, and at least 2."""
    holdout_share: float = Field(0.1, gt=0, le=0.5)
    """The share of users, fixed by a salted hash, that no model trains on and the gate replays."""
    window_hours: PositiveFloat = 24
    """The window of held-out requests, which widens until it holds `requests`."""
    requests: PositiveInt = 8_000
    """How many held-out requests the gate replays. Where the log has fewer, each is replayed up to four times."""
    min_exposures: PositiveInt = 2_000
    """With fewer held-out exposures than this, the verdict is inconclusive."""
    duic_margin: Share = 0.15
    """The largest loss of DUIC against the champion."""
    dwell_margin: Share = 0.10
    """The largest loss of estimated dwell against the champion."""
    rank_margin: Share = 0.04
    """The largest loss in the dwell-weighted rank of logged positives against the champion."""
    min_duic: NonNegativeFloat = 0
    """An absolute floor on replayed DUIC."""
    min_dwell_s: NonNegativeFloat = 0
    """An absolute floor on estimated dwell for each request."""
    reference_factor: float = Field(1.5, ge=1)
    """Against the reference version, each margin is this many times as wide."""
    slice_factor: float = Field(2.0, ge=1)
    """Within a slice of users, the margins of dwell and rank are this many times as wide."""
    min_slice_users: int = Field(100, ge=10)
    """A slice is checked when it has this many held-out users."""
    live: bool = False
    """A daily model that passes goes to a canary, and is promoted only if real DUIC and dwell hold."""
    canary_share: float = Field(0.25, gt=0, le=0.5)
    """The share of users and providers in each of a canary's two arms."""
    canary_days: PositiveInt = 7
    """A canary is judged after each whole day, and withdrawn if this many leave it undecided."""
    watch_hours: float = Field(24, ge=0, le=24)
    """How long after a promotion a clear drop rolls it back. 0 turns the watch off."""
    watch_drop: float = Field(0.25, gt=0, lt=1)
    """The fall in the slot's dwell or DUIC that counts as a clear drop."""
    keep_versions: PositiveInt = 30
    """The newest versions of each model that pruning keeps, beside any that is in use."""
