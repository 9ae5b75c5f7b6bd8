"""Settings of the slot: what counts as feedback, the funnel, and the server."""

from typing import Literal, Self

from pydantic import Field, HttpUrl, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from firstlight.settings.section import Section, Share


class EventSettings(Section):
    good_click_s: NonNegativeFloat = 10
    """A click with this much dwell is a positive."""
    has_dwell: bool | Literal["auto"] = "auto"
    """Whether clicks carry dwell. Without it every click is a positive. `auto` follows the first clicks stored."""
    client_impressions: bool = False
    """The client reports its own impressions, so serving an item does not count as one."""
    feedback_delay_s: NonNegativeFloat = 30
    """An impression counts against an item once the log holds a click made this much later."""


class FeatureSettings(Section):
    item_categorical: tuple[str, ...] = ()
    """Further item columns to store and use as categories."""
    item_numeric: tuple[str, ...] = ()
    """Further item columns to store and use as numbers."""
    user_categorical: tuple[str, ...] = ()
    """Further user columns to store and use as categories."""
    user_numeric: tuple[str, ...] = ()
    """Further user columns to store and use as numbers."""


class FunnelSettings(Section):
    max_age_days: PositiveFloat = 7
    """An item is fresh for this long after it is published."""
    low_cap: PositiveInt | Literal["auto"] = "auto"
    """Positives at which an item moves to the middle funnel. `auto` is a tenth of `graduation`."""
    graduation: PositiveInt | Literal["auto"] = "auto"
    """Positives at which an item leaves the slot for good. `auto` is the items' 90th percentile, and at least 20."""
    min_avg_rating: float | None = None
    """Items rated below this are not served. Unrated items are."""
    nominators: Literal["multi_funnel", "two_tower", "realtime", "both"] = "multi_funnel"
    """One nominator for each request; or the paper's baselines: one alone up to graduation, or both every time."""
    two_tower_share: Share = 0.8
    """The share of requests that go to the two-tower nominator."""
    core_realtime_share: Share | None = None
    """When set, this share of core users' requests go to the real-time nominator, and all others to the two-tower."""
    core_days: PositiveInt = Field(7, le=14)
    """A core user was active on this many of the last 14 days."""
    casual_days: PositiveInt = Field(2, le=14)
    """A casual user was active on this many of the last 14 days. Users below it are emerging."""
    nominated: PositiveInt = Field(50, le=5_000)
    """Candidates that a nominator returns."""
    prescored: PositiveInt = 10
    """Candidates that the Thompson pre-scorer passes to the ranker."""
    dwell_weight: Share = 0.5
    """The ranker's score is good click ** (1 - weight) * expected dwell ** weight."""
    uniform_share: Share = 0.01
    """The share of slots drawn uniformly from the eligible items."""
    provider_cap: float | None = Field(None, gt=0, le=1)
    """The largest share of recent slots that one provider may fill."""

    @model_validator(mode="after")
    def _narrows(self) -> Self:
        if self.prescored > self.nominated:
            raise ValueError(f"prescored ({self.prescored}) must not exceed nominated ({self.nominated})")
        if self.low_cap != "auto" and self.graduation != "auto" and self.low_cap > self.graduation:
            raise ValueError(f"low_cap ({self.low_cap}) must not exceed graduation ({self.graduation})")
        return self


class ServingSettings(Section):
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = Field(8000, ge=1, le=65_535)
    """The port to listen on."""
    ranker_url: HttpUrl | None = None
    """Your own ranker, called in place of Firstlight's."""
    ranker_timeout_s: PositiveFloat = 0.1
    """How long to wait for it before using the Thompson order."""


class RegistrySettings(Section):
    tracking_uri: str | None = None
    """An MLflow server. By default the registry is a SQLite file in the home."""
