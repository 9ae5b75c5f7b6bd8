"""Which tokens and IDs get a row, and what each row starts as."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow.compute as pc

from firstlight.features.dataset import Dataset
from firstlight.features.encoder import Card, EncodedItems, Encoder, Inputs, find
from firstlight.features.history import ENGAGED
from firstlight.features.tokens import ID, extra_numbers, item_numbers, item_tokens, profile_tokens, quantile_edges
from firstlight.features.trend import HALF_LIVES_S, Trend
from firstlight.schema import DAY, Array
from firstlight.settings import Settings
from firstlight.settings.models import ModelSettings

MAX_CONTENT_TOKENS = 500_000


@dataclass(frozen=True)
class Checkpoint:
    """What a warm start takes from an earlier version."""

    encoder: Encoder
    state: Inputs
    referred_at: Array
    """When a label or a history last referred to each ID."""

    @classmethod
    def load(cls, folder: Path) -> Self:
        with np.load(folder / "keras" / "state.npz") as state:
            return cls(Encoder.load(folder), dict(state), np.load(folder / "keras" / "referred_at.npy"))


def describe(kind: str, dataset: Dataset, settings: Settings, warm: Checkpoint | None) -> Card:
    """The model's shape and bucket edges. A warm start keeps those that its weights were trained with."""
    features, lengths = settings.features, pc.list_value_length(dataset.catalogue["embedding"]).drop_null().to_numpy()
    card = Card(
        kind=kind,
        dim=getattr(settings, kind).dim,
        at=dataset.at,
        ids=_reads_ids(kind, settings),
        embedding_width=int(np.bincount(lengths[lengths > 0], minlength=2)[1:].argmax()) + 1,
        features=features,
        item_edges={name: quantile_edges(values) for name, values in item_numbers(dataset.catalogue, features).items()},
        user_edges={name: quantile_edges(extra_numbers(dataset.users, name)) for name in features.user_numeric},
    )
    if warm:
        old = warm.encoder.card
        card.dim, card.embedding_width, card.ids, card.at = old.dim, old.embedding_width, old.ids, max(old.at, card.at)
        card.idf_power = old.idf_power
        card.item_edges |= {name: edges for name, edges in old.item_edges.items() if edges}
        card.user_edges |= {name: edges for name, edges in old.user_edges.items() if edges}
    return card


def _reads_ids(kind: str, settings: Settings) -> bool:
    chosen = getattr(getattr(settings, kind), "item_id_and_popularity", kind in ("realtime", "softmax"))
    return bool(settings.page.generators if chosen == "auto" else chosen)


def choose_ids(dataset: Dataset, examples: Array, settings: Settings, warm: Checkpoint | None) -> tuple[Array, Array]:
    """The items that get an ID row, and when each was last referred to: as an example, or engaged with before one."""
    entries, user = dataset.timelines.entries, dataset.timelines.user
    latest = np.full(user.max() + 1, -np.inf)
    np.maximum.at(latest, user[examples], entries["time"][examples])
    referred = (entries["flags"] & ENGAGED != 0) & (entries["time"] < latest[user]) & (dataset.item_row >= 0)
    referred[examples] = True
    keys, times = entries["item"][referred], latest[user[referred]]
    if warm:
        kept = warm.referred_at >= dataset.at - settings.realtime.evict_after_days * DAY
        kept &= np.isin(warm.encoder.ids, dataset.catalogue["key"].to_numpy())
        keys, times = np.append(keys, warm.encoder.ids[kept]), np.append(times, warm.referred_at[kept])
    ids, row = np.unique(keys, return_inverse=True)
    referred_at = np.full(len(ids), -np.inf)
    np.maximum.at(referred_at, row, times)
    return ids, referred_at


def build_encoder(
    card: Card, dataset: Dataset, ids: Array, settings: ModelSettings, warm: Checkpoint | None
) -> tuple[Encoder, EncodedItems, Array]:
    """The vocabularies, the dataset's items in them, and the length that each token's vector starts with."""
    keys, fields, owner = item_tokens(dataset.items, card.features, card.item_edges, card.ids)
    content, counts = np.unique(keys[(fields != ID) & (owner < dataset.catalogue_size)], return_counts=True)
    kept = np.argsort(-counts, kind="stable")[:MAX_CONTENT_TOKENS]
    tokens, first = np.unique(np.append(content[kept], ids), return_index=True)
    counts = np.append(counts[kept], np.ones(len(ids), int))[first]
    idf = (np.log1p(dataset.catalogue_size / counts) / np.log1p(dataset.catalogue_size)) ** card.idf_power
    # A rare token may never be trained, and would stay as noise.
    norms = settings.initial_norm * np.sqrt(counts / (counts + 2))

    users: list[dict[str, object]] = [{}, *dataset.users.to_pylist()]
    profiles = {key for user in users for key in profile_tokens(user, card.features, card.user_edges)}
    known = np.array(sorted(profiles), np.uint64)
    trend = Trend(np.zeros((len(ids) + 1, len(HALF_LIVES_S))), 0.0)
    if warm:
        known = np.union1d(known, warm.encoder.profiles)
        trend = Trend(warm.encoder.trend.counts[np.append(find(warm.encoder.ids, ids), -1)], warm.encoder.trend.at)
    encoder = Encoder(card, tokens, idf.astype(np.float32), ids, trend, known)
    return encoder, encoder.encode(dataset.items, keys, fields, owner), norms


def initial_tables(encoder: Encoder, norms: Array, warm: Checkpoint | None, random: np.random.Generator) -> Inputs:
    """Content tokens start at random, and IDs at zero, so that a new item starts as its content."""
    dim = encoder.card.dim - 1
    items = random.standard_normal((len(encoder.tokens), dim), np.float32)
    items *= norms[:, None] / dim**0.5
    items[find(encoder.tokens, encoder.ids)] = 0
    # The user table's last row stands for every unknown value, and is never trained.
    tables = {"item_rows": items, "query_rows": np.zeros((len(encoder.profiles) + 1, dim), np.float32)}
    for side in ("item", "query"):
        tables[f"{side}_squares"] = np.zeros((len(tables[f"{side}_rows"]), 1), np.float32)
    if warm:
        old = warm.encoder
        for side, before, after in [("item", old.tokens, encoder.tokens), ("query", old.profiles, encoder.profiles)]:
            source = find(before, after)
            kept = (source < len(before)).nonzero()[0]
            for name in (f"{side}_rows", f"{side}_squares"):
                tables[name][kept] = warm.state[name][source[kept]]
    return tables
