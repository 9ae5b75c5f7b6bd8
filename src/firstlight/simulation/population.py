"""The users and providers of a simulated world."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from firstlight.schema import Array, conform
from firstlight.simulation.config import Luck, WorldConfig

CATEGORIES = {
    "food": ("baking", "grilling", "noodles", "coffee"),
    "sport": ("football", "running", "climbing", "tennis"),
    "music": ("guitar", "piano", "jazz", "techno"),
    "science": ("space", "biology", "maths", "robots"),
    "travel": ("cities", "hiking", "trains", "islands"),
    "craft": ("woodwork", "knitting", "pottery", "drawing"),
}
TOPICS = np.array([topic for topics in CATEGORIES.values() for topic in topics])
TOPICS_PER_CATEGORY = len(TOPICS) // len(CATEGORIES)
STYLES = 4

LANGUAGES = np.array(["en", "es", "de"])
COUNTRIES = np.array(["US", "GB", "MX", "ES", "DE"])
COUNTRY_SHARES = (0.45, 0.15, 0.15, 0.10, 0.15)
COUNTRY_LANGUAGE = np.array([0, 0, 1, 1, 2])
SEGMENTS = np.array(["mobile", "desktop", "tv"])
SEGMENT_SHARES = (0.6, 0.25, 0.15)


@dataclass(frozen=True)
class Users:
    table: pa.Table
    taste: Array
    """For each topic, with unit variance."""
    style: Array
    """For qualities of an item that no feature shows."""
    language: Array
    eagerness: Array
    pages_per_day: Array


@dataclass(frozen=True)
class Providers:
    ids: pa.Array
    topic: Array
    style: Array
    language: Array
    quality: Array
    followers: Array
    """Relative to the mean."""
    upload_share: Array
    bait_rate: Array


def names(prefix: str, numbers: Array) -> pa.Array:
    return pa.array([f"{prefix}{number}" for number in numbers.tolist()], pa.string())


def draw_users(config: WorldConfig) -> Users:
    rng, n = config.rng(Luck.USERS), config.users
    country = rng.choice(len(COUNTRIES), n, p=COUNTRY_SHARES)
    segment = rng.choice(len(SEGMENTS), n, p=SEGMENT_SHARES)
    taste = (
        0.4**0.5 * rng.normal(size=(n, len(CATEGORIES))).repeat(TOPICS_PER_CATEGORY, axis=1)
        + 0.45**0.5 * rng.normal(size=(n, len(TOPICS)))
        + 0.1**0.5 * rng.normal(size=len(TOPICS))
        + 0.05**0.5 * rng.normal(size=(len(SEGMENTS), len(TOPICS)))[segment]
    )
    activity = np.exp(rng.normal(size=n).clip(max=2.5))
    language = COUNTRY_LANGUAGE[country]
    profile = {"country": COUNTRIES[country], "language": LANGUAGES[language], "segment": SEGMENTS[segment]}
    return Users(
        table=conform(pa.table({"user_id": names("u", np.arange(n)), **profile}), "users"),
        taste=taste,
        style=rng.normal(size=(n, STYLES)),
        language=language,
        eagerness=rng.normal(size=n),
        pages_per_day=config.pages_per_day * activity / activity.sum(),
    )


def draw_providers(config: WorldConfig) -> Providers:
    rng, n = config.rng(Luck.PROVIDERS), config.providers
    quality = rng.normal(size=n)
    size = 0.3 * quality + 0.91**0.5 * rng.normal(size=n)
    followers = np.exp(1.5 * size)
    uploads = np.exp(0.5 * size + 0.85 * rng.normal(size=n))
    return Providers(
        ids=names("p", np.arange(n)),
        topic=rng.integers(len(TOPICS), size=n),
        style=rng.normal(size=(n, STYLES)),
        language=rng.choice(COUNTRY_LANGUAGE, n, p=COUNTRY_SHARES),
        quality=quality,
        followers=followers / followers.mean(),
        upload_share=uploads / uploads.sum(),
        bait_rate=np.where(rng.random(n) < 0.1, 0.6, 0.03),
    )
