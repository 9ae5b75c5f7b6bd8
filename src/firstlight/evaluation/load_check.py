"""Does a version work at all? It is loaded as a server would load it, in a process of its own."""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnxruntime
import pyarrow as pa
from pyarrow import feather

from firstlight.features.history import ENTRY, POSITIVE
from firstlight.features.user_state import UserState
from firstlight.funnel.inputs import Policy
from firstlight.index import ExactIndex, load_index
from firstlight.index.building import MIN_RECALL
from firstlight.runtime.engine import NOMINATORS, Engine
from firstlight.runtime.items import ItemState
from firstlight.runtime.model import Model
from firstlight.schema import Array
from firstlight.settings.page import GENERATORS

TIMEOUT_S = 300
_ITEMS, _USERS, _HISTORY, _K = 500, 100, 5, 50
# These users are made up and few, so their recall may fall a little short of what the build measured.
_RECALL_SLACK = 0.15


def load_check(folder: Path, name: str, catalogue: pa.Table) -> dict[str, Any]:
    """What was measured, or the `fault`. A file that crashes or hangs its reader cannot take the gate with it."""
    with TemporaryDirectory() as scratch:
        items = Path(scratch) / "items.arrow"
        feather.write_feather(catalogue.take(np.arange(0, len(catalogue), 1 + len(catalogue) // _ITEMS)), items)
        command = [sys.executable, "-m", __name__, str(folder), name, str(items)]
        try:
            ran = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S)
        except subprocess.TimeoutExpired:
            return {"fault": f"The load check did not end within {TIMEOUT_S} s."}
    if ran.returncode:
        cause = (ran.stderr.strip().splitlines() or [f"exit status {ran.returncode}"])[-1]
        return {"fault": f"The load check failed: {cause.replace(f'{folder}/', '')[:500]}"}
    measured: dict[str, Any] = json.loads(ran.stdout.splitlines()[-1])
    return measured


def _check(folder: Path, name: str, items: pa.Table) -> dict[str, Any]:
    model, state = Model.load(folder, "candidate"), ItemState(0)
    _require(model.towers.kind == name, f"it is a {model.towers.kind} model, registered as {name}.")
    state.update(items)
    model.add(state, items)
    _require(np.isfinite(model.vectors).all(), "the item tower's outputs are not all finite.")
    now = float(state.table["published"].max())
    users = [UserState(), *(_viewer(state, now, seed) for seed in range(_USERS))]
    queries = np.array([model.query(user, state.rows(user.history[0]["item"]), now) for user in users])
    _require(np.isfinite(queries).all(), "the query tower's outputs are not all finite.")
    _smoke("two_tower" if name in GENERATORS else name, model, state, now)
    recall = None if name == "ranker" else _recall(folder, queries)
    return {"keras_gap": _keras_gap(folder), "index_recall": recall}


def _viewer(state: ItemState, now: float, seed: int) -> UserState:
    entries = np.zeros(_HISTORY, ENTRY)
    entries["item"] = np.random.default_rng(seed).choice(state.table["key"], _HISTORY)
    entries["time"], entries["dwell"], entries["flags"] = now - 3_600, 30, POSITIVE
    return UserState({}, entries)


def _smoke(name: str, model: Model, state: ItemState, now: float) -> None:
    """One request through the funnel, with every item eligible, must be answered by the model itself."""
    state.table["published"], state.table["expires"], state.table["regions"] = now, np.inf, 0
    route = name if name in NOMINATORS else "two_tower"
    engine = Engine(state, {name: model}, Policy(low_cap=1, graduation=1, nominators=route, uniform_share=0))
    engine.refresh(now)
    fill = engine.fill(UserState(), engine.request(UserState(), now), np.random.default_rng(0))
    if fill.errors:
        raise fill.errors[0]
    answered = fill.picks[0].nominator == name if name in NOMINATORS else fill.ranker_scores is not None
    _require(answered, "a request was answered by a fallback.")


def _recall(folder: Path, queries: Array) -> float:
    index = load_index(folder / "index")
    _require(len(index) == len(np.load(folder / "indexed.npy")), "the index and its list of items differ in length.")
    if isinstance(index, ExactIndex):
        _require(np.isfinite(index.vectors).all(), "the index's vectors are not all finite.")
        return index.recall
    found = [np.mean(index.search(query, _K)[1] >= index.exact.search(query, _K)[1][-1] - 1e-4) for query in queries]
    recall = float(np.mean(found))
    _require(recall >= MIN_RECALL - _RECALL_SLACK, f"the index's recall is {recall:.2f}.")
    return recall


def _keras_gap(folder: Path) -> float | None:
    """How far ONNX is from Keras, on the example that an export may leave beside each tower."""
    gaps = []
    for file in folder.glob("*_tower.npz"):
        session, example = onnxruntime.InferenceSession(file.with_suffix(".onnx")), np.load(file)
        names = [output.name for output in session.get_outputs()]
        outputs = session.run(names, {tensor.name: example[tensor.name] for tensor in session.get_inputs()})
        for name, output in zip(names, outputs, strict=True):
            gaps.append(float(np.abs(output - example[name]).max()))
            agrees = np.allclose(output, example[name], rtol=1e-3, atol=1e-3)
            _require(agrees, f"ONNX differs from Keras by {gaps[-1]:.3g} in `{name}`.")
    return max(gaps, default=None)


def _require(holds: object, fault: str) -> None:
    if not holds:
        sys.exit(fault)


if __name__ == "__main__":
    print(json.dumps(_check(Path(sys.argv[1]), sys.argv[2], feather.read_table(sys.argv[3]))))
