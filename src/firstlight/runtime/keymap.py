"""A map from 64-bit keys to small integers, for millions of keys and whole arrays at a time."""

import numpy as np
import numpy.typing as npt

from firstlight.schema import Array


class KeyMap:
    """Two sorted runs: inserts go to the short one, which joins the long one when it has grown."""

    def __init__(self, dtype: npt.DTypeLike, missing: int) -> None:
        self._empty = (np.empty(0, np.uint64), np.empty(0, dtype))
        self._long = self._short = self._empty
        self._missing = missing

    def get(self, keys: Array) -> Array:
        values = np.full(len(keys), self._missing, self._empty[1].dtype)
        for stored, held in (self._long, self._short):
            if len(stored):
                places = stored.searchsorted(keys)
                np.copyto(values, held.take(places, mode="clip"), where=stored.take(places, mode="clip") == keys)
        return values

    def set(self, keys: Array, values: Array) -> None:
        """`keys` must be distinct."""
        order = keys.argsort()
        keys, values = keys[order], values[order]
        for stored, held in (self._long, self._short):
            if len(stored):
                places = stored.searchsorted(keys)
                present = stored.take(places, mode="clip") == keys
                held[places[present]] = values[present]
                keys, values = keys[~present], values[~present]
        self._short = _insert(self._short, keys, values)
        if len(self._short[0]) > len(self._long[0]) // 32:
            self._long, self._short = _insert(self._long, *self._short), self._empty


def _insert(run: tuple[Array, Array], keys: Array, values: Array) -> tuple[Array, Array]:
    places = run[0].searchsorted(keys)
    return np.insert(run[0], places, keys), np.insert(run[1], places, values)


def grown(array: Array, rows: int) -> Array:
    """`array` with room for `rows`, and a last row of zeros that is never used, so that row -1 means unknown."""
    if rows < len(array):
        return array
    larger = np.zeros((rows + rows // 4 + 16, *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    return larger
