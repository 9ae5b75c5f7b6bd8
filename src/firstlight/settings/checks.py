"""Settings of the data checks."""

from pydantic import NonNegativeInt

from firstlight.settings.section import Section, Share


class CheckSettings(Section):
    max_unknown_item_share: Share = 0.2
    """A run stops when more than this share of the events name items that the log lacks."""
    tolerated_unknown_events: NonNegativeInt = 50
    """This many events on unknown items never stop a run, however small the log."""
    max_dwell_mismatch_share: Share = 0.25
    """A run stops when more than this share of recent clicks disagree with `events.has_dwell`."""
    warn_only: tuple[str, ...] = ()
    """Names of blocking checks that should only warn."""
