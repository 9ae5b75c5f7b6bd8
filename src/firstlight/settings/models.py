"""Settings of the models."""

from firstlight.settings.section import Section


class TwoTowerSettings(Section):
    item_id_and_popularity: bool = False
    """Give the item tower an ID embedding and popularity features, for the paper's ablation."""


class RealtimeSettings(Section):
    fresh_labels_only: bool = False
    """Train only on positives of fresh and tail items, as the paper does."""


class RankerSettings(Section):
    pass
