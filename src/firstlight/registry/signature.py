"""What a registered model takes and gives when it is called through `mlflow.pyfunc`."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pandas as pd
import pyarrow as pa
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec
from mlflow.types.schema import Array as ListOf
from mlflow.types.schema import DataType, Map

from firstlight.features.history import ENTRY, POSITIVE, history
from firstlight.runtime.spaces import Space
from firstlight.runtime.towers import Towers
from firstlight.schema import ITEMS, Array, conform, key_of

_TEXT = ("provider_id", "category", "language", "title", "description")
_OPTIONAL: dict[str, Any] = {
    **dict.fromkeys(_TEXT, DataType.string),
    **dict.fromkeys(("duration_s", "avg_rating", "dwell_s"), DataType.double),
    "topics": ListOf(DataType.string),
    "embedding": ListOf(DataType.double),
    "extras": Map(DataType.string),
    **dict.fromkeys(("user_id", "country", "user_language", "segment"), DataType.string),
}

SIGNATURE = ModelSignature(
    inputs=Schema([ColSpec("string", "item_id"), *(ColSpec(kind, name, False) for name, kind in _OPTIONAL.items())]),
    outputs=Schema([TensorSpec(np.dtype(np.float32), (-1, -1))]),
    params=ParamSchema([ParamSpec("tower", "string", "item")]),
)


def embed(towers: Towers | Space, rows: pd.DataFrame, tower: str) -> Array:
    """With `tower="item"`, a vector for each row.

    With `tower="query"`, the rows are what users just watched, oldest first, and each `user_id` gets a vector.
    """
    present = [field for field in ITEMS if field.name in rows]
    keys = np.array([key_of(item_id) for item_id in rows["item_id"]], np.uint64)
    items = conform(pa.Table.from_pandas(rows, pa.schema(present), preserve_index=False), "items")
    vectors = towers.embed_items(items.append_column("key", pa.array(keys)))
    if tower == "item":
        return vectors
    if tower != "query" or towers.kind == "ranker":
        raise ValueError(f"tower must be 'item' or, for a nominator, 'query'; not {tower!r}")

    rows = rows.reindex(columns=list(_OPTIONAL)).reset_index(drop=True)
    entries = np.zeros(len(rows), ENTRY)
    entries["exposure"], entries["item"], entries["flags"] = rows.index, keys, POSITIVE
    entries["dwell"] = rows["dwell_s"].fillna(0)
    queries = []
    for _, watched in rows.groupby("user_id", sort=False, dropna=False):
        profile = watched.iloc[-1][["country", "user_language", "segment"]].rename({"user_language": "language"})
        read, positions = history(entries[watched.index])
        queries.append(towers.embed_user(profile.dropna().to_dict(), read, positions, vectors[read["exposure"]], 0.0))
    return np.array(queries)


def tower_signatures(folder: Path) -> dict[str, dict[str, Any]]:
    """The tensors that each tower's ONNX file takes and gives, as MLflow signatures."""

    def schema(tensors: Any) -> Schema:
        specs: list[Any] = []
        for tensor in tensors:
            kind = tensor.type.tensor_type
            dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
            specs.append(TensorSpec(dtype, [dim.dim_value or -1 for dim in kind.shape.dim], tensor.name))
        return Schema(specs)

    graphs = {file.stem: onnx.load(file, load_external_data=False).graph for file in sorted(folder.glob("*.onnx"))}
    return {name: ModelSignature(schema(g.input), schema(g.output)).to_dict() for name, g in graphs.items()}
