"""Items and users as tokens. A token is a 64-bit key, so that arrays can hold it."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from contextlib import suppress
from math import isfinite, nan
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from firstlight.schema import Array, key_of
from firstlight.settings.slot import FeatureSettings

# Every item holds the one token of `any`, so none is empty.
FIELDS = ("any", "id", "provider_id", "category", "language", "topics", "title", "description", "number", "extra")
ID = FIELDS.index("id")
PROFILE = ("country", "language", "segment")
MAX_WORDS = 128

# Scripts that put no space between words are read as single characters and pairs of them.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー]"
# A number falls in one coarse and one fine bucket, so that near values share a token.
_FINE_BUCKETS, _BUCKET_WIDTHS = 16, (1, 4)

Edges = Mapping[str, list[float]]


def token(name: str, value: object) -> int:
    # Inverted, so that no item ID can spell a token.
    return key_of(f"{name}={value}") ^ (2**64 - 1)


def number(text: str | None) -> float:
    with suppress(TypeError, ValueError):
        return float(text)  # type: ignore[arg-type]
    return nan


def quantile_edges(values: Array) -> list[float]:
    values = values[np.isfinite(values)]
    return np.quantile(values, np.arange(1, _FINE_BUCKETS) / _FINE_BUCKETS).tolist() if len(values) else []


def _extra(table: pa.Table, name: str) -> pa.Array:
    return pc.map_lookup(table["extras"].combine_chunks(), name, "last")


def extra_numbers(table: pa.Table, name: str) -> Array:
    coded = _extra(table, name).fill_null("").dictionary_encode()
    values: Array = np.array([number(text) for text in coded.dictionary.to_pylist()])[coded.indices.to_numpy()]
    return values


def item_numbers(items: pa.Table, features: FeatureSettings) -> dict[str, Array]:
    numbers = {name: items[name].to_numpy() for name in ("duration_s", "avg_rating")}
    return numbers | {name: extra_numbers(items, name) for name in features.item_numeric}


def _categories(name: str, values: pa.Array, owner: Array) -> tuple[Array, Array]:
    present = pc.not_equal(values, "").fill_null(False)
    coded = values.filter(present).dictionary_encode()
    keys = np.array([token(name, value) for value in coded.dictionary.to_pylist()], np.uint64)
    return keys[coded.indices.to_numpy()], owner[present.to_numpy(zero_copy_only=False)]


def _words(texts: pa.Array) -> tuple[Array, Array]:
    texts = pc.utf8_lower(pc.utf8_normalize(pc.utf8_slice_codeunits(texts, 0, 16 * MAX_WORDS), "NFKC"))
    texts = pc.replace_substring_regex(pc.replace_substring_regex(texts, r"[^\pL\pN\pM]+", " "), _UNSPACED, r" \0 ")
    lists = pc.list_slice(pc.ascii_split_whitespace(pc.ascii_trim_whitespace(texts)), 0, MAX_WORDS)
    words = lists.flatten()
    keys, at = _categories("word", words, np.arange(len(words)))
    owner = pc.list_parent_indices(lists).to_numpy()[at]
    unspaced = pc.match_substring_regex(words, f"^{_UNSPACED}").to_numpy(zero_copy_only=False)[at]
    paired = unspaced[:-1] & unspaced[1:] & (owner[:-1] == owner[1:])
    pairs = keys[:-1][paired] * np.uint64(0x9E3779B97F4A7C15) + keys[1:][paired]
    return np.concatenate([keys, pairs]), np.concatenate([owner, owner[1:][paired]])


def _fields(items: pa.Table, features: FeatureSettings, edges: Edges) -> Iterator[tuple[str, Array, Array]]:
    rows = np.arange(len(items))
    yield "any", np.full(len(items), token("any", ""), np.uint64), rows
    for name in ("provider_id", "category", "language"):
        yield name, *_categories(name, items[name].combine_chunks(), rows)
    topics = items["topics"].combine_chunks()
    yield "topics", *_categories("topics", topics.flatten(), np.repeat(rows, topics.value_lengths().fill_null(0)))
    for name in ("title", "description"):
        if items[name].null_count < len(items):
            yield name, *_words(items[name].combine_chunks())
    for name, values in item_numbers(items, features).items():
        owner = rows[np.isfinite(values)]
        fine = np.searchsorted(edges[name], values[owner], side="right")
        for width in _BUCKET_WIDTHS:
            keys = np.array([token(f"{name}/{width}", bucket // width) for bucket in range(_FINE_BUCKETS)], np.uint64)
            yield "number", keys[fine], owner
    for name in features.item_categorical:
        yield "extra", *_categories(name, _extra(items, name), rows)


def item_tokens(items: pa.Table, features: FeatureSettings, edges: Edges, ids: bool) -> tuple[Array, Array, Array]:
    """The items' distinct tokens, flat and sorted by item: keys, fields, and the row of each one's item."""
    parts = list(_fields(items, features, edges))
    if ids:
        parts.append(("id", items["key"].to_numpy(), np.arange(len(items))))
    field = np.concatenate([np.full(len(keys), FIELDS.index(name), np.int32) for name, keys, _ in parts])
    key, owner = (np.concatenate([part[column] for part in parts]) for column in (1, 2))
    # One stable sort on the item and a token's first bits brings repeats together, at a third of a lexsort's cost.
    order = np.argsort(owner.astype(np.uint64) << np.uint64(40) | key >> np.uint64(24), kind="stable")
    key, field, owner = key[order], field[order], owner[order]
    first = np.ones(len(key), bool)
    first[1:] = (key[1:] != key[:-1]) | (owner[1:] != owner[:-1])
    return key[first], field[first], owner[first]


def group_tokens(items: pa.Table) -> tuple[Array, Array]:
    """Each item's category; or with none, its topics; or with neither, `any`. Flat: keys, and each one's item row."""
    no_numbers: Edges = {"duration_s": [], "avg_rating": []}
    keys, fields, owner = item_tokens(items, FeatureSettings(), no_numbers, ids=False)
    preference = np.zeros(len(FIELDS), int)
    preference[[FIELDS.index(name) for name in ("any", "topics", "category")]] = 1, 2, 3
    best = np.zeros(len(items), int)
    np.maximum.at(best, owner, preference[fields])
    chosen = preference[fields] == best[owner]
    return keys[chosen], owner[chosen]


def profile_tokens(profile: Mapping[str, Any], features: FeatureSettings, edges: Edges) -> list[int]:
    """One token for each of a user's features. A missing value is the empty one."""
    extras = dict(profile.get("extras") or ())
    tokens = [token(name, profile.get(name) or "") for name in PROFILE]
    tokens += [token(name, extras.get(name) or "") for name in features.user_categorical]
    for name in features.user_numeric:
        value = number(extras.get(name))
        tokens.append(token(name, bisect_right(edges[name], value) if isfinite(value) else ""))
    return tokens
