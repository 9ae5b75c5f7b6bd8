"""What servers load: a copy of each champion's files, named by the log. Serving needs no registry."""

import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from firstlight.data.records import Records
from firstlight.runtime.model import Model

TOPIC = "champions"
# Servers that are still loading an older release need it to stay for a while.
_KEPT = 3


def champions(records: Records) -> dict[str, dict[str, Any]]:
    """Each model's current release: its `version`, `folder`, and how it came to be."""
    return records.log.controls(TOPIC)


def folder_of(records: Records, release: dict[str, Any]) -> Path:
    return records.home.folder("releases") / str(release["folder"])


def load(records: Records, release: dict[str, Any]) -> Model:
    return Model.load(folder_of(records, release), release["version"])


def publish(records: Records, model: str, source: Path, release: dict[str, Any]) -> None:
    """Make `source` what servers load. One log write commits it, so a crash leaves the old release or the new, whole.

    The caller holds the promotion lock.
    """
    release = {**release, "folder": f"{model}/{release['version']}-{uuid.uuid4().hex[:8]}"}
    folder = folder_of(records, release)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("keras"))
    for path in (*folder.rglob("*"), folder, folder.parent):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
    load(records, release)
    records.log.control(TOPIC, {model: release})

    recent = [control.value for control in records.log.trail(TOPIC) if control.key == model][-_KEPT:]
    for old in set(folder.parent.iterdir()) - {folder_of(records, kept) for kept in recent}:
        shutil.rmtree(old)
