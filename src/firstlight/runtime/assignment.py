"""The salted hash that assigns users, providers and items to arms and to the holdout."""

import hashlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from firstlight.schema import Array


def bucket(salt: str, id: str) -> float:
    """A number in [0, 1): the first 8 hex digits of the SHA-256 of `salt:id` in UTF-8, over 2 ** 32.

    In DuckDB: `('0x' || left(sha256(salt || ':' || id), 8))::BIGINT / 4294967296`.
    """
    return int.from_bytes(hashlib.sha256(f"{salt}:{id}".encode()).digest()[:4], "big") / 2**32


def buckets(salt: str, ids: pa.Array | pa.ChunkedArray) -> Array:
    """`bucket` of each ID, hashing each distinct one once. A null has no bucket, and gives NaN."""
    distinct = pc.unique(ids)
    values = np.array([np.nan if id is None else bucket(salt, id) for id in distinct.to_pylist()], np.float64)
    return values.take(np.asarray(pc.index_in(ids, distinct)))
