"""What servers load: a copy of each champion's files, named by the log. Serving needs no registry."""

import hashlib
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


def history(records: Records, model: str) -> list[dict[str, Any]]:
    """Every champion that a model has had, oldest first, each with its last index."""
    releases = (control.value for control in records.log.trail(TOPIC) if control.key == model)
    return list({release["promoted"]: release for release in releases}.values())


def digest(folder: Path) -> str:
    """A checksum of a version's files, which ties a verdict to what was judged."""
    total = hashlib.sha256()
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            total.update(path.relative_to(folder).as_posix().encode() + hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()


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

    kept = [control.value for control in records.log.trail(TOPIC) if control.key == model][-_KEPT:]
    # The previous champion stays too, so that a rollback needs no registry.
    kept += [past for past in history(records, model) if past["version"] == release["previous"]][-1:]
    for old in set(folder.parent.iterdir()) - {folder_of(records, each) for each in kept}:
        shutil.rmtree(old)
