"""Settings of the data checks."""

from firstlight.settings.section import Section


class CheckSettings(Section):
    pass
