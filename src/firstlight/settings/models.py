"""Settings of the models."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from firstlight.settings.section import Section

IdfPower = Annotated[float, Field(ge=0, le=2)] | Literal["auto"]


class ModelSettings(Section):
    dim: int = Field(128, ge=4, le=1_024)
    """The width of an item's vector."""
    epochs: PositiveInt = 6
    """The most passes over the log. Training stops sooner when held-out items stop improving."""
    batch_size: int = Field(1_024, ge=2, le=16_384)
    """The most examples in one step. A small log takes smaller steps."""
    negatives: int = Field(512, ge=1, le=16_384)
    """Items drawn as negatives for each step, beside the batch's own."""
    learning_rate: PositiveFloat = 0.1
    """Adagrad's rate for the embedding tables."""
    token_dropout: float = Field(0.1, ge=0, lt=1)
    """The share of an item's tokens hidden in each step."""
    idf_power: IdfPower = 1.0
    """A token weighs its inverse document frequency to this power. `auto` lets held-out items choose."""
    initial_norm: PositiveFloat = 0.3
    """The length of a common token's random first vector. Longer ones keep closer to plain matching of tokens."""


class TwoTowerSettings(ModelSettings):
    learning_rate: PositiveFloat = 0.06
    """Adagrad's rate for the embedding tables."""
    idf_power: IdfPower = "auto"
    """A token weighs its inverse document frequency to this power. `auto` lets held-out items choose."""
    initial_norm: PositiveFloat = 1
    """The length of a common token's random first vector. Longer ones keep closer to plain matching of tokens."""
    item_id_and_popularity: bool = False
    """Give the item tower an ID embedding and popularity features, for the paper's ablation."""


class RealtimeSettings(ModelSettings):
    epochs: PositiveInt = 2
    """Passes over the log in a first run. A warm run makes one."""
    fresh_labels_only: bool = False
    """Train only on positives of fresh and tail items, as the paper does."""
    evict_after_days: PositiveFloat = 30
    """A warm run drops the ID row of an item that no label or history has referred to for this long."""


class RankerSettings(ModelSettings):
    dim: int = Field(64, ge=4, le=1_024)
    """The width of an item's vector."""
    epochs: PositiveInt = 4
    """The most passes over the log. Training stops sooner when held-out items stop improving."""
    item_id_and_popularity: bool | Literal["auto"] = "auto"
    """Learn demand from IDs, recent popularity and age, for the main list. `auto` follows `page.generators`."""
    id_epochs: PositiveInt = 2
    """Passes over the log when it reads IDs, which held-out items cannot judge."""
