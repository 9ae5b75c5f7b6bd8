"""Users' files and data frames, into the event log: all of an import, or none of it."""

import logging
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
from filelock import FileLock

from firstlight.data import reading
from firstlight.data.columns import Layout
from firstlight.data.log import EventLog
from firstlight.data.merging import Merged, merge_events, merge_versions
from firstlight.data.options import ImportOptions
from firstlight.data.records import query
from firstlight.data.validating import refusal, validate
from firstlight.data.values import MACROS
from firstlight.data.writing import write_table
from firstlight.errors import InputError
from firstlight.home import Home
from firstlight.schema import SCHEMAS, Stream, conform

__all__ = ["ImportOptions", "Summary", "import_files", "import_table"]

logger = logging.getLogger(__name__)

SAMPLE_ROWS = 3


@dataclass
class Summary:
    stream: Stream
    dry_run: bool
    files: int = 0
    read: int = 0
    added: int = 0
    # Repeats within the import.
    merged: int = 0
    already_stored: int = 0
    # Of those merged or already stored, the records that lost to a different one with the same ID and date.
    conflicts: int = 0
    set_aside: int = 0
    set_aside_file: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    ignored_columns: list[str] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)
    # In a dry run, the first records as they would be stored.
    sample: list[dict[str, Any]] = field(default_factory=list)


def import_files(
    home: Home, stream: Stream, paths: Iterable[Path | str], options: ImportOptions | None = None
) -> Summary:
    """Import files, and the files within folders."""
    with _Import.begin(home, stream, options) as work:
        for path in reading.list_files(paths):
            logger.debug("Reading %s", path)
            with _blaming(str(path)):
                work.add(work.load(path))
        return work.finish()


def import_table(home: Home, stream: Stream, table: Any, options: ImportOptions | None = None) -> Summary:
    """Import an Arrow table or a data frame, under the same rules as a file."""
    with _Import.begin(home, stream, options) as work:
        with _blaming("The table"):
            work.add(reading.load_table(work.db, pa.table(table), "The table"))
        return work.finish()


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except (
        duckdb.InvalidInputException,
        duckdb.IOException,
        duckdb.DataError,
        pa.ArrowInvalid,
        pa.ArrowTypeError,
    ) as error:
        raise InputError(f"{name} cannot be read: {str(error).splitlines()[0]}. Nothing was imported.") from error


class _Import:
    def __init__(
        self, home: Home, stream: Stream, options: ImportOptions, db: duckdb.DuckDBPyConnection, scratch: Path
    ) -> None:
        self.home, self.stream, self.options, self.db, self.scratch = home, stream, options, db, scratch
        self.layout = Layout(stream, home.settings, options)
        self.log = EventLog(home)
        self.stored = self.log.read(stream)
        self.summary = Summary(stream, options.dry_run)
        self.records = [SCHEMAS[stream].empty_table()]
        self.bad: list[reading.BadRow] = []
        db.execute(MACROS)
        self._apply_options()
        if stream == "items":
            self._know_items()

    @classmethod
    @contextmanager
    def begin(cls, home: Home, stream: Stream, options: ImportOptions | None) -> Iterator["_Import"]:
        # One import at a time, so that each sees what the last one stored.
        with (
            FileLock(home.folder("log") / "import.lock"),
            tempfile.TemporaryDirectory(prefix="firstlight-") as scratch,
            duckdb.connect(config={"autoinstall_known_extensions": False, "temp_directory": f"{scratch}/spill"}) as db,
        ):
            db.execute("SET enable_progress_bar = false")
            yield cls(home, stream, options or ImportOptions(), db, Path(scratch))

    def _apply_options(self) -> None:
        zone, time_format = self.options.timezone or self.layout.preset.timezone, self.options.time_format
        if not self.db.execute("SELECT name FROM pg_timezone_names() WHERE name = ?", [zone]).fetchall():
            raise InputError(f"--timezone {zone}: there is no such zone. Write it as Europe/Paris or UTC.")
        self.db.execute(f"SET TimeZone = {reading.literal(zone)}")
        if self.options.decimal not in (None, ".", ","):
            raise InputError(f"--decimal {self.options.decimal}: the decimal mark is a point or a comma.")
        if time_format:
            with _blaming(f"--time-format {time_format}"):
                self.db.execute(f"SELECT try_strptime('', {reading.literal(time_format)}) IS NULL")

    def _know_items(self) -> None:
        """Give the rules and the presets what they need from the log."""
        self.db.register("stored", self.stored.select(["embedding"]))
        self.db.execute("SET VARIABLE embedding_length = (SELECT mode(nullif(len(embedding), 0)) FROM stored)")
        if "published_at" in self.layout.derived:
            sql = "SELECT item_id, min(timestamp) AS first FROM events GROUP BY ALL"
            first_events = query(sql, events=self.log.read("events"))
            if not len(first_events):
                raise InputError("An item's first event stands in for its publish time. Import the events first.")
            self.db.register("first_events", first_events)

    def load(self, path: Path) -> reading.Source:
        suffix, name, copy = reading.suffix(path), str(path), self.scratch / "text"
        if suffix in reading.PARQUET_SUFFIXES:
            return reading.load_parquet(self.db, path)
        reading.copy_as_text(path, copy, self.options.encoding)
        if suffix in reading.JSON_SUFFIXES:
            return reading.load_json(self.db, name, copy)
        if suffix == ".dat" and self.layout.preset.dat_columns:
            return reading.load_dat(self.db, name, copy, list(self.layout.preset.dat_columns))
        return reading.load_csv(self.db, name, copy, self.layout.required_columns)

    def add(self, source: reading.Source) -> None:
        summary = self.summary
        summary.files += 1
        if not any(source.columns):
            if source.malformed:
                raise refusal(source.malformed[0], len(source.malformed), can_skip=False)
            logger.warning("%s is empty.", source.name)
            return
        match = self.layout.match(source)
        validated = validate(self.db, source, match, self.layout, self.options)
        self.records.append(validated.records)
        self.bad += validated.bad
        summary.read += validated.read
        summary.columns |= match.understood
        summary.ignored_columns = list(dict.fromkeys(summary.ignored_columns + match.ignored))
        summary.hints = list(dict.fromkeys(summary.hints + match.hints))
        if self.stream == "items":
            self.db.register("added", validated.records.select(["embedding"]))
            self.db.execute(
                """SET VARIABLE embedding_length =
                   coalesce(getvariable('embedding_length'), (SELECT max(len(embedding)) FROM added))"""
            )

    def finish(self) -> Summary:
        logger.debug("Merging with the log")
        self.db.execute("DROP TABLE IF EXISTS raw; DROP TABLE IF EXISTS parsed; DROP TABLE IF EXISTS lines")
        summary, records, now = self.summary, pa.concat_tables(self.records), datetime.now(UTC)
        merged = self._merge(records, now)
        new = conform(merged.new, self.stream)
        summary.added, summary.conflicts, summary.set_aside = len(new), merged.conflicts, len(self.bad)
        summary.merged, summary.already_stored = len(records) - merged.distinct, merged.distinct - len(new)
        if self.options.dry_run:
            rows = records.slice(0, SAMPLE_ROWS).to_pylist(maps_as_pydicts="strict")
            summary.sample = [{name: value for name, value in row.items() if value is not None} for row in rows]
            return summary
        if self.bad:
            file = self.home.folder("set_aside") / f"{self.stream}-{now:%Y%m%dT%H%M%S%f}.csv"
            write_table(pa.Table.from_pylist([asdict(row) for row in self.bad]), file)
            summary.set_aside_file = str(file)
        if len(new):
            logger.debug("Storing %d records", len(new))
            self.log.append(self.stream, new)
        return summary

    def _merge(self, records: pa.Table, now: datetime) -> Merged:
        if self.stream == "items" or self.stream == "users":
            return merge_versions(self.stream, records, self.stored, now)
        return merge_events(records, self.stored)
