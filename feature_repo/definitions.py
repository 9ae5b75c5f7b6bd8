"""Firstlight's Feast definitions. Paths are relative to this folder, inside the home."""

from pathlib import Path

from feast import Entity, FeatureService, FeatureView, Field, FileSource, PushSource, ValueType
from feast.types import Array, Bytes, Float32, Float64, Int64, Json, Map, String, UnixTimestamp

DATA = Path(__file__).resolve().parents[1] / "data" / "features"

item = Entity(name="item", join_keys=["item_id"], value_type=ValueType.STRING)
user = Entity(name="user", join_keys=["user_id"], value_type=ValueType.STRING)


def _source(name: str) -> FileSource:
    return FileSource(name=name, path=str(DATA / f"{name}.parquet"), timestamp_field="valid_from")


item_content = FeatureView(
    name="item_content",
    description="Every version of every item. Servers hold the newest in memory, so there is no online copy.",
    entities=[item],
    source=_source("items"),
    online=False,
    schema=[
        Field(name="item_id", dtype=String),
        Field(name="version", dtype=Int64),
        Field(name="published_at", dtype=UnixTimestamp),
        *(Field(name=name, dtype=String) for name in ("provider_id", "category", "language", "title", "description")),
        Field(name="topics", dtype=Array(String)),
        Field(name="duration_s", dtype=Float64),
        Field(name="avg_rating", dtype=Float64),
        Field(name="embedding", dtype=Array(Float32)),
        Field(name="extras", dtype=Map),
    ],
)

user_profile = FeatureView(
    name="user_profile",
    description="Every version of every user's attributes.",
    entities=[user],
    source=_source("users"),
    online=False,
    schema=[
        Field(name="user_id", dtype=String),
        Field(name="version", dtype=Int64),
        *(Field(name=name, dtype=String) for name in ("country", "language", "segment")),
        Field(name="extras", dtype=Map),
    ],
)

user_state = FeatureView(
    name="user_state",
    description="All that a request needs of a user, in one read: the newest profile, and packed exposures.",
    entities=[user],
    source=PushSource(name="log", batch_source=_source("user_state")),
    schema=[Field(name="user_id", dtype=String), Field(name="profile", dtype=Json), Field(name="entries", dtype=Bytes)],
)

two_tower = FeatureService(name="two_tower", features=[item_content, user_profile, user_state])
realtime = FeatureService(name="realtime", features=[item_content, user_profile, user_state])
ranker = FeatureService(name="ranker", features=[item_content, user_profile, user_state])
content = FeatureService(name="content", features=[item_content, user_profile, user_state])
wals = FeatureService(name="wals", features=[item_content, user_profile, user_state])
sgd_mf = FeatureService(name="sgd_mf", features=[item_content, user_profile, user_state])
softmax = FeatureService(name="softmax", features=[item_content, user_profile, user_state])
