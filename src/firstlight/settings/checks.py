"""Settings of the data checks."""

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from firstlight.settings.section import Section, Share


class CheckSettings(Section):
    max_unknown_item_share: Share = 0.2
    """A run stops when more than this share of the events name items that the log lacks."""
    tolerated_unknown_events: NonNegativeInt = 50
    """This many events on unknown items never stop a run, however small the log."""
    max_dwell_mismatch_share: Share = 0.25
    """A run stops when more than this share of recent clicks disagree with `events.has_dwell`."""
    max_lag_minutes: PositiveFloat = 120
    """A run stops when the newest event is older than this, unless earlier days were as quiet. An hour only warns."""
    max_user_events_per_hour: PositiveInt = 300
    """A run stops when one user has more events than this in an hour, and five times the usual busiest user's."""
    runs_kept: NonNegativeInt = 48
    """How many runs keep their sample rows and Data Docs."""
    warn_only: tuple[str, ...] = ()
    """Names of blocking checks that should only warn."""
