"""A trained model on its way to the registry: a folder that one step of a pipeline can hand to the next."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from firstlight.jobs.index import write_index
from firstlight.jobs.snapshot import Snapshot

FILES = "model"
_CARD = "candidate.json"


@dataclass
class Candidate:
    model: str
    params: dict[str, Any]
    metrics: dict[str, float]
    tags: dict[str, str]

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        """None when the training had nothing new to learn from."""
        card = json.loads((folder / _CARD).read_text())
        return cls(**card) if card else None


def save(candidate: Candidate | None, folder: Path) -> dict[str, float]:
    """Returns the candidate's metrics."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _CARD).write_text(json.dumps(candidate and asdict(candidate)))
    return candidate.metrics if candidate else {}


def add_index(snapshot: Snapshot, folder: Path) -> dict[str, float]:
    """Index the candidate in `folder`, unless it is a ranker. Returns its metrics."""
    candidate = Candidate.load(folder)
    if candidate and candidate.model != "ranker":
        index = write_index(snapshot, candidate.model, folder / FILES)
        candidate.metrics |= {"index_items": len(index), "index_recall": index.recall}
    return save(candidate, folder)
