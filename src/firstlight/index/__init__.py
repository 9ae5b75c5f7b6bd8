"""Nearest-neighbour search by inner product."""

from firstlight.index.building import Index, build_index, load_index
from firstlight.index.exact import ExactIndex

__all__ = ["ExactIndex", "Index", "build_index", "load_index"]
