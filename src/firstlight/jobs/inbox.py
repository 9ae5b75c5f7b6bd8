"""Import the files that have appeared in the inbox: a folder, or an S3 prefix."""

import logging
from datetime import datetime, timedelta
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

import fsspec
from filelock import FileLock

from firstlight.data.importing import ImportOptions, import_files
from firstlight.data.log import EventLog
from firstlight.data.reading import SUFFIXES, suffix
from firstlight.errors import InputError
from firstlight.home import Home
from firstlight.schema import Stream, moment

log = logging.getLogger(__name__)

_IMPORTED = "inbox"
_STREAMS: tuple[Stream, ...] = ("items", "users", "events")


class Inbox:
    def __init__(self, home: Home) -> None:
        self._home, self._settings = home, home.settings.platform
        address = self._settings.inbox
        if not address:
            raise InputError("There is no inbox. Set platform.inbox to a folder or an s3:// prefix.")
        self._address = address.rstrip("/") if "://" in address else str(home.path / Path(address).expanduser())
        self._files, self._root = fsspec.url_to_fs(self._address, use_listings_cache=False)

    def is_complete(self, at: float) -> bool:
        """Whether the last whole hour before `at` has its marker."""
        hour = moment(at).replace(minute=0, second=0, microsecond=0) - timedelta(hours=1)
        return not self._settings.marker or self._files.exists(f"{self._root}/{hour:{self._settings.marker}}")

    def import_new(self) -> dict[str, int]:
        """Import what is new or has changed, and return the records added to each stream."""
        if not self._files.exists(self._root):
            raise InputError(f"The inbox {self._address} does not exist. Create it, or change platform.inbox.")
        events = EventLog(self._home)
        with FileLock(self._home.folder("locks") / "inbox.lock"):
            found = self._files.find(self._root, detail=True)
            stamps = {path.removeprefix(f"{self._root}/"): _stamp(facts) for path, facts in found.items()}
            imported, added = events.controls(_IMPORTED), {}
            new = [name for name in stamps if imported.get(name) != stamps[name] and self._is_ready(name, stamps)]
            for stream in _STREAMS:
                if names := [name for name in new if name.startswith(f"{stream}/")]:
                    added[str(stream)] = self._import(stream, names)
                    # A crash before this only repeats the import, which adds nothing twice.
                    events.control(_IMPORTED, {name: stamps[name] for name in names})
        return added

    def _is_ready(self, name: str, present: dict[str, str]) -> bool:
        """Leave out markers, the unfinished parts of Spark and Kafka sinks, and any hour still being written."""
        parts = PurePosixPath(name).parts
        if suffix(Path(name)) not in SUFFIXES or any(part.startswith((".", "_", "+tmp")) for part in parts):
            return False
        pattern, _, marker = (self._settings.marker or "").rpartition("/")
        folder = "/".join(parts[: pattern.count("/") + 1])
        try:
            datetime.strptime(folder, pattern)  # noqa: DTZ007
        except ValueError:
            return True
        return "%" in marker or f"{folder}/{marker}" in present

    def _import(self, stream: Stream, names: list[str]) -> int:
        try:
            options = ImportOptions(**self._settings.import_options.get(stream, {}))  # type: ignore[arg-type]
        except TypeError as error:
            raise InputError(f"platform.import_options.{stream} is not valid: {error}.") from error
        with TemporaryDirectory() as scratch:
            copies = [Path(scratch, f"{number}-{PurePosixPath(name).name}") for number, name in enumerate(names)]
            for name, copy in zip(names, copies, strict=True):
                self._files.get_file(f"{self._root}/{name}", str(copy))
            try:
                summary = import_files(self._home, stream, copies, options)
            except InputError as error:
                message = str(error)
                for name, copy in zip(names, copies, strict=True):
                    message = message.replace(str(copy), f"{self._address}/{name}")
                raise InputError(message) from None
        log.info(
            "%s: %d records added from %d files, %d set aside.", stream, summary.added, len(names), summary.set_aside
        )
        return summary.added


def _stamp(facts: dict[str, Any]) -> str:
    """Changes when the file does. S3 gives an ETag, and a folder a time."""
    return f"{facts['size']} {facts.get('ETag') or facts.get('mtime')}"
