"""What the API takes and gives, and its limits."""

from datetime import UTC, datetime
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StringConstraints, model_validator

from firstlight import schema

MAX_BODY_BYTES = 8 * 2**20
MAX_BATCH = 10_000
MAX_SLOTS = 50
MAX_EXCLUDED = 10_000


def _utc(time: datetime) -> datetime:
    if time.year < 1000:
        raise ValueError("the year must be 1000 or later")
    return time.replace(tzinfo=time.tzinfo or UTC)


# Spaces around a value are dropped, as they are on import, so that both ways in give the same ID.
Id = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1, max_length=schema.MAX_ID_LENGTH, pattern=r"^[^\x00-\x1f]*$"),
]
Text = Annotated[str, StringConstraints(strip_whitespace=True, max_length=schema.MAX_TEXT_LENGTH)]
Names = Annotated[list[Id], Field(max_length=schema.MAX_LIST_LENGTH)]
Time = Annotated[datetime, Field(strict=False), AfterValidator(_utc)]
Float32 = Annotated[float, Field(ge=-1e38, le=1e38)]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="forbid", use_attribute_docstrings=True)


class Record(Body):
    """Further fields are stored when the settings name them. The answer lists the others."""

    model_config = ConfigDict(extra="allow")


class Item(Record):
    item_id: Id
    published_at: Time | None = None
    """By default now or, for an item that is already known, unchanged."""
    provider_id: Id | None = None
    topics: Names | None = None
    category: Text | None = None
    language: Text | None = None
    title: Text | None = None
    description: Text | None = None
    duration_s: float | None = Field(None, ge=0)
    avg_rating: float | None = None
    embedding: list[Float32] | None = Field(None, min_length=1, max_length=schema.MAX_EMBEDDING_LENGTH)
    regions: Names | None = None
    expires_at: Time | None = None
    updated_at: Time | None = None


class User(Record):
    user_id: Id
    country: Text | None = None
    language: Text | None = None
    segment: Text | None = None
    updated_at: Time | None = None
    """By default now."""


class Event(Record):
    user_id: Id
    item_id: Id
    kind: Literal["impression", "click", "dislike"]
    timestamp: Time | None = None
    """By default now."""
    request_id: Id | None = None
    dwell_s: float | None = Field(None, ge=0, le=schema.MAX_DWELL_S)
    rating: float | None = None
    position: int | None = Field(None, ge=0, lt=2**31)
    source: Literal["fresh", "main"] | None = None

    @model_validator(mode="after")
    def _recognisable(self) -> Self:
        if self.request_id is None and self.timestamp is None:
            raise ValueError("an event needs a request_id or a timestamp, so that its retry can be recognised")
        return self


class Stored(BaseModel):
    stored: int
    ignored_fields: list[str]


class Context(Body):
    region: Id | None = None
    """Items that name regions are served only to requests from one of them."""
    languages: Names | None = None
    categories: Names | None = None


class Recommend(Body):
    user_id: Id
    slots: int = Field(1, ge=1, le=MAX_SLOTS)
    exclude: list[Id] | None = Field(None, max_length=MAX_EXCLUDED)
    context: Context | None = None
    explain: bool = False
    shadow: bool = False
    """Log the decision, but count no impression and mark nothing seen."""


class Served(BaseModel):
    item_id: str
    source: Literal["fresh", "main"]
    nominator: str
    score: float


class Recommendation(BaseModel):
    request_id: str
    items: list[Served]
    versions: dict[str, str]
    fallbacks: list[str]
    """What was missing, failed or had nothing left; or why the slot was withheld."""
    arm: str | None = None
    """`EXPERIMENT/ARM`, for a user who is in one."""
    explain: dict[str, object] | None = None


class ItemStatus(BaseModel):
    item_id: str
    stage: Literal["low", "middle", "graduated", "expired", "hidden"]
    impressions: int
    positives: int
    published_at: datetime
    posterior: dict[str, float]
