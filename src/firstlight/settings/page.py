"""Settings of the page: its candidate generators, its objective and its re-ranking."""

from typing import Literal, get_args

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from firstlight.settings.models import ModelSettings
from firstlight.settings.section import Section, Share

Generator = Literal["content", "wals", "sgd_mf", "softmax"]
GENERATORS: tuple[str, ...] = get_args(Generator)
Similarity = Literal["dot", "cosine", "euclidean", "tempered"]


class PageSettings(Section):
    generators: tuple[Generator, ...] = ()
    """The candidate generators that `run daily` trains and the main list draws on. The slot needs none."""
    candidates: PositiveInt = Field(100, le=5_000)
    """Candidates that each source adds to the pool."""
    objective: Literal["clicks", "watch_time", "blend"] = "blend"
    """Good clicks, expected dwell, or the two mixed by `funnel.dwell_weight`."""
    demand_weight: NonNegativeFloat = 2.0
    """The objective is multiplied by the ranker's chance that the user picks the item, to this power."""
    freshness: NonNegativeFloat = 0.2
    """A new item's score is raised by this share."""
    freshness_half_life_days: PositiveFloat = 1.0
    """The time in which that boost halves."""
    diversity: NonNegativeFloat = 0.2
    """A score is divided by (1 + the items above it of its topics and provider) to this power."""
    group_gap: Share = 0.2
    """`fairness` flags a group of users whose quality is clearly this far below everyone's."""


class SpaceSettings(Section):
    dim: int = Field(64, ge=2, le=1_024)
    """The width of an item's vector."""
    similarity: Similarity = "dot"
    """How users and items are compared. `dot` favours popular items, `cosine` ignores norms, `tempered` is between."""
    alpha: Share = 0.5
    """The power of the norms under `tempered`."""


class ContentSettings(SpaceSettings):
    dim: int = Field(256, ge=2, le=1_024)
    """The coordinates that tokens are hashed into."""
    similarity: Similarity = "cosine"
    """How users and items are compared. `dot` favours items with many tokens."""


class FactorSettings(SpaceSettings):
    dim: int = Field(32, ge=2, le=1_024)
    """The number of factors."""
    epochs: PositiveInt = 10
    """Passes over the matrix."""
    l2: PositiveFloat | Literal["auto"] = "auto"
    """The weight of the factors' squared norms. `auto` is the square root of the number of positives, over 30."""
    feature_weight: NonNegativeFloat = 0.3
    """The weight of a side feature's entry in the block matrix, where a positive weighs about 1. 0 leaves them out."""
    weights: Literal["dwell", "rating"] = "dwell"
    """What makes one positive weigh more than another in training."""
    half_life_days: PositiveFloat = 14.0
    """In training, a positive weighs half as much as one that is this much newer."""
    initial_norm: PositiveFloat = 0.1
    """The length of a random first vector. A rare item keeps much of it, so a long one would outrank common items."""


class WalsSettings(FactorSettings):
    unobserved_weight: PositiveFloat = 0.03
    """The weight with which every pair is pulled towards 0. Too little lets unrelated groups fold together."""


class SgdSettings(FactorSettings):
    epochs: PositiveInt = 25
    """Passes over the matrix."""
    gravity: NonNegativeFloat = 0.05
    """The weight with which every pair is pulled towards 0. Too little lets unrelated groups fold together."""
    learning_rate: PositiveFloat = 0.4
    """Adagrad's rate."""


class SoftmaxSettings(ModelSettings):
    dim: int = Field(64, ge=4, le=1_024)
    """The width of an item's vector."""
    epochs: PositiveInt = 2
    """Passes over the log."""
    hard_negatives: int = Field(32, ge=0, le=16_384)
    """Each example also faces this many of its highest-scoring negatives alone."""
