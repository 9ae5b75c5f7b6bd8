"""The items of a simulated world: what is true of them, and what their features show.

Every upload that might happen is drawn as a draft, the same under every policy. A provider's traction then decides
which drafts are published, so an item keeps its ID and its nature from one policy to the next.
"""

import numpy as np
import pyarrow as pa

from firstlight.schema import DAY, TIME, Array, conform
from firstlight.simulation.config import Luck, WorldConfig
from firstlight.simulation.population import (
    CATEGORIES,
    LANGUAGES,
    STYLES,
    TOPICS,
    TOPICS_PER_CATEGORY,
    Providers,
    names,
)

ITEM = np.dtype(
    [
        ("published_at", "f8"),
        ("provider", "i8"),
        ("topics", "i8", 2),
        ("style", "f8", STYLES),
        ("language", "i8"),
        ("quality", "f8"),
        ("bait", "?"),
        ("duration_s", "f8"),
        ("reluctance", "f8"),  # the draft is published if its provider's drive is above this
    ]
)
BACK_CATALOGUE_DAYS = 60
MAX_DRIVE = 2.0
HALF_DRIVE_POSITIVES = 10

FORMATS = np.array(["basics", "tips", "diary", "review", "guide", "highlights", "explained", "challenge"])
BAIT_WORDS = np.array(["Shocking ", "Unbelievable ", "Secret "])


def drive(traction: Array) -> Array:
    """The multiple of their base rate at which providers upload, given their recent positives."""
    multiple: Array = 1 + (MAX_DRIVE - 1) * traction / (traction + HALF_DRIVE_POSITIVES)
    return multiple


def draw_drafts(config: WorldConfig, providers: Providers, day: int, first_row: int) -> tuple[Array, pa.Table]:
    """One day's drafts, or with `day` -1 the back catalogue: the truth, and the records."""
    rng, midnight = config.rng(Luck.DRAFTS, day + 1), config.start.timestamp() + max(day, 0) * DAY
    if day < 0:
        times = midnight - rng.uniform(1, BACK_CATALOGUE_DAYS * DAY, config.back_catalogue)
    else:
        times = midnight + rng.uniform(0, DAY, rng.poisson(config.uploads_per_day * MAX_DRIVE))
    items = _draw_truth(rng, providers, np.sort(np.floor(times)))
    return items, _draw_records(rng, providers, items, first_row)


def _draw_truth(rng: np.random.Generator, providers: Providers, times: Array) -> Array:
    n = len(times)
    items = np.zeros(n, ITEM)
    items["published_at"] = times
    items["provider"] = provider = rng.choice(len(providers.ids), n, p=providers.upload_share)
    first = np.where(rng.random(n) < 0.7, providers.topic[provider], rng.integers(len(TOPICS), size=n))
    items["topics"] = np.column_stack([first, (first + rng.integers(1, len(TOPICS), n)) % len(TOPICS)])
    style = providers.style[provider] + rng.normal(size=(n, STYLES))
    items["style"] = style / np.linalg.norm(style, axis=1, keepdims=True)
    items["language"] = providers.language[provider]
    items["quality"] = 0.6 * providers.quality[provider] + 0.8 * rng.normal(size=n)
    items["bait"] = rng.random(n) < providers.bait_rate[provider]
    items["duration_s"] = rng.lognormal(np.log(75), 0.8, n).clip(12, 1_200).round()
    items["reluctance"] = rng.uniform(0, MAX_DRIVE, n)
    return items


def _draw_records(rng: np.random.Generator, providers: Providers, items: Array, first_row: int) -> pa.Table:
    n, topics = len(items), TOPICS[items["topics"]]
    loud = rng.random(n) < np.where(items["bait"], 0.6, 0.03)
    title = np.where(loud, rng.choice(BAIT_WORDS, n), "") + topics[:, 0] + " " + rng.choice(FORMATS, n)
    rating = 3.6 + 0.25 * items["quality"] - 0.3 * items["bait"] + 0.45 * rng.normal(size=n)
    columns = {
        "item_id": names("i", first_row + np.arange(n)),
        "published_at": times_of(items["published_at"]),
        "provider_id": providers.ids.take(items["provider"].copy()),
        "topics": pa.FixedSizeListArray.from_arrays(pa.array(topics.ravel()), 2),
        "category": np.array(list(CATEGORIES))[items["topics"][:, 0] // TOPICS_PER_CATEGORY],
        "language": LANGUAGES[items["language"]],
        "title": np.strings.capitalize(title),
        "duration_s": items["duration_s"].copy(),
        "avg_rating": pa.array(rating.clip(1, 5).round(1), mask=rng.random(n) < 0.3),
    }
    return conform(pa.table(columns), "items")


def times_of(epoch_s: Array) -> pa.Array:
    return pa.array((epoch_s * 1e6).astype(np.int64), TIME)
