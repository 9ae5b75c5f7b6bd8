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
    """The window of requests to replay. It widens until it holds `requests`."""
    requests: PositiveInt = 8_000
    """How many held-out requests the gate replays, when the log has them."""
    min_exposures: PositiveInt = 2_000
    """With fewer held-out exposures than this, the verdict is inconclusive."""
    duic_margin: Share = 0.15
    """The largest loss of DUIC against the champion."""
    dwell_margin: Share = 0.10
    """The largest loss of estimated dwell against the champion."""
    rank_margin: Share = 0.10
    """The largest loss in the dwell-weighted rank of logged positives against the champion."""
    min_duic: NonNegativeFloat = 0
    """An absolute floor on replayed DUIC."""
    min_dwell_s: NonNegativeFloat = 0
    """An absolute floor on estimated dwell for each request."""
