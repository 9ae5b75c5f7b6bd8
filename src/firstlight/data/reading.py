"""Users' files, loaded as they are into DuckDB's table `raw`, whose columns are c0, c1 and so on."""

import csv
import glob
import gzip
import itertools
import logging
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
from duckdb import DuckDBPyConnection

from firstlight.errors import InputError

logger = logging.getLogger(__name__)

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
PARQUET_SUFFIXES = (".parquet", ".pq")
SUFFIXES = (".csv", ".tsv", ".dat", *JSON_SUFFIXES, *PARQUET_SUFFIXES)
TITLE_LINES = 50

_MALFORMED = {
    "MISSING COLUMNS": "has fewer values than the header",
    "TOO MANY COLUMNS": "has more values than the header",
}
# These leave the rest of the file in doubt, so they cannot be set aside.
_FATAL = {
    "INVALID ENCODING": "is not in the expected encoding. Name the file's, such as --encoding cp1252 or utf-16",
    "UNQUOTED VALUE": 'has a stray or unclosed quote. Close it, and write a quote within a value as ""',
}


@dataclass(frozen=True)
class BadRow:
    file: str
    place: str
    reason: str
    fix: str
    record: str


@dataclass
class Source:
    """One file or table, while it sits in `raw`."""

    name: str
    columns: list[str]
    delimiter: str | None = None
    # Where each row of `raw` begins. It is lazy, as only a bad row needs it.
    places: Iterator[str] = field(default_factory=lambda: (f"row {row}" for row in itertools.count(1)))
    malformed: list[BadRow] = field(default_factory=list)


def squash(name: str) -> str:
    """A column's name without case, spaces or punctuation: `User ID` and `userId` are both `user_id`."""
    return re.sub(r"[\W_]", "", name.casefold())


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def list_files(paths: Iterable[Path | str]) -> list[Path]:
    files = []
    for path in map(Path, paths):
        if not path.exists():
            raise InputError(f"{path} does not exist. Nothing was imported.")
        files += _folder_files(path) if path.is_dir() else [path]
    return list(dict.fromkeys(files))


def _folder_files(folder: Path) -> list[Path]:
    files = []
    for file in sorted(filter(Path.is_file, folder.rglob("*"))):
        # Spark and Hive keep their markers and unfinished parts under such names.
        if any(part.startswith((".", "_")) for part in file.relative_to(folder).parts):
            continue
        if suffix(file) in SUFFIXES:
            files.append(file)
        else:
            logger.warning("Passed over %s, for its suffix. To import it, name it.", file)
    if not files:
        raise InputError(f"{folder} holds no file that ends in {', '.join(SUFFIXES)}. Nothing was imported.")
    return files


def load_table(db: DuckDBPyConnection, table: pa.Table, name: str) -> Source:
    db.register("given", table.rename_columns(_numbered(table.column_names)))
    db.execute("CREATE OR REPLACE TABLE raw AS FROM given")
    return Source(name, table.column_names)


def load_parquet(db: DuckDBPyConnection, path: Path) -> Source:
    scan = f"read_parquet({literal(glob.escape(str(path.resolve())))}, hive_types_autocast = false)"
    columns = db.sql(f"FROM {scan}").columns
    db.execute(f"CREATE OR REPLACE TABLE raw AS FROM {scan} AS file({', '.join(_numbered(columns))})")
    return Source(str(path), columns)


def copy_as_text(path: Path, copy: Path, encoding: str | None) -> None:
    """Write the file again as plain UTF-8 with one kind of line end. Bad bytes stay, for DuckDB to name their line."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with (
            opener(path, "rt", encoding=encoding or "utf-8-sig", errors="surrogateescape") as text,
            copy.open("w", encoding="utf-8", errors="surrogateescape", newline="\n") as target,
        ):
            shutil.copyfileobj(text, target, 1 << 20)
    except (OSError, EOFError, LookupError, UnicodeError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}. Nothing was imported.") from error


def load_json(db: DuckDBPyConnection, name: str, copy: Path) -> Source:
    """Every value is taken as text, since DuckDB's own JSON reader would retype IDs that look like dates."""
    if rejects := _read_csv(db, name, copy, ["line"], "\x01", quote="", skip=0):
        raise InputError(f"{name}, line {min(rejects)} holds a raw control character. Nothing was imported.")
    db.execute(
        """CREATE OR REPLACE TABLE lines AS SELECT rowid + 1 AS number, c0 AS text,
               coalesce(try(json_type(c0)) = 'OBJECT', false) AS sound FROM raw WHERE trim(c0, ' \t') <> ''"""
    )
    keys = db.sql("SELECT DISTINCT unnest(json_keys(text)) FROM lines WHERE sound ORDER BY 1").fetchall()
    columns = [key for (key,) in keys] or ["(no keys)"] * len(db.sql("FROM lines WHERE sound LIMIT 1").fetchall())
    pointers = ", ".join(literal("/" + key.replace("~", "~0").replace("/", "~1")) for key in columns or [""])
    values = ", ".join(f"v[{index + 1}] AS c{index}" for index in range(len(columns) or 1))
    db.execute(
        f"""CREATE OR REPLACE TABLE raw AS
            SELECT {values} FROM (SELECT json_extract_string(text, [{pointers}]) AS v FROM lines WHERE sound)"""
    )
    fix = "Write one JSON object on each line"
    malformed = [
        BadRow(name, f"line {number}", f"{quoted(text)} is not a JSON object", fix, text)
        for number, text in db.sql("SELECT number, text FROM lines WHERE NOT sound").fetchall()
    ]
    numbers = db.sql("SELECT number FROM lines WHERE sound").fetchnumpy()["number"]
    return Source(name, columns, places=(f"line {number}" for number in numbers), malformed=malformed)


def load_dat(db: DuckDBPyConnection, name: str, copy: Path, columns: list[str]) -> Source:
    """MovieLens's own format: `::` between values, with no header and no quotes."""
    rejects = _read_csv(db, name, copy, columns, "::", quote="", skip=0)
    return _delimited(name, columns, "::", rejects, ((n, line != "\n") for n, line in enumerate(_lines(copy), 1)))


def load_csv(db: DuckDBPyConnection, name: str, copy: Path, wanted: Iterable[str]) -> Source:
    """The header is the first line that names a wanted column.

    DuckDB's sniffer sees that line alone: given the rows too, one bad row makes it skip those above as a title.
    """
    top = [(n, line) for n, line in enumerate(itertools.islice(_lines(copy), TITLE_LINES), 1) if line.strip()]
    if not top:
        return load_table(db, pa.table({"": pa.array([], pa.string())}), name)
    names = set(map(squash, wanted))
    number, header = next((each for each in top if names & set(map(squash, re.split("[,;|\t]", each[1])))), top[0])
    if "\0" in header:
        raise InputError(f"{name} is not CSV in UTF-8. Save it as that, or name its encoding, as --encoding utf-16.")
    if number > top[0][0]:
        logger.info("%s: the header is on line %d, so the lines above it were passed over.", name, number)
    sample = copy.with_name("header")
    sample.write_text(header, "utf-8")
    [(delimiter,)] = db.execute("SELECT Delimiter FROM sniff_csv(?, comment = '')", [str(sample)]).fetchall()
    columns = [column.strip() for column in next(csv.reader([header], delimiter=delimiter))]
    rejects = _read_csv(db, name, copy, columns, delimiter, quote='"', skip=number)
    records = _records(copy, delimiter, number, keep_blank=len(columns) == 1)
    return _delimited(name, columns, delimiter, rejects, records)


def _read_csv(
    db: DuckDBPyConnection, name: str, copy: Path, columns: list[str], delimiter: str, *, quote: str, skip: int
) -> dict[int, tuple[str, str]]:
    """Fill `raw`, and return the fault and text of each malformed record, by its number."""
    db.execute("DROP TABLE IF EXISTS reject_errors; DROP TABLE IF EXISTS reject_scans")
    db.execute(
        """CREATE OR REPLACE TABLE raw AS FROM read_csv($file, auto_detect = false, header = false, skip = $skip,
               columns = $columns, delim = $delimiter, quote = $quote, escape = $quote, store_rejects = true)""",
        {
            "file": str(copy),
            "skip": skip,
            "columns": dict.fromkeys(_numbered(columns), "VARCHAR"),
            "delimiter": delimiter,
            "quote": quote,
        },
    )
    found = db.sql(
        "SELECT DISTINCT line, error_type, trim(csv_line, chr(10)) FROM reject_errors ORDER BY ALL"
    ).fetchall()
    for line, fault, text in found:
        if fault not in _MALFORMED:
            reason = _FATAL.get(fault, f"cannot be read ({fault.lower()})")
            raise InputError(f"{name}, line {line}: {quoted(text)} {reason}. Nothing was imported.")
    return {line: (_MALFORMED[fault], text) for line, fault, text in found}


def _delimited(
    name: str,
    columns: list[str],
    delimiter: str,
    rejects: dict[int, tuple[str, str]],
    records: Iterator[tuple[int, bool]],
) -> Source:
    """`records` gives each record's first line, and whether DuckDB reads it: a quoted value may span lines."""
    for_rows, for_rejects = itertools.tee(enumerate(records, 1))
    fix = "Give it one value for each column, and quote values that hold the delimiter"
    malformed = []
    for number, (line, _) in itertools.islice(for_rejects, max(rejects, default=0)):
        if number in rejects:
            reason, text = rejects[number]
            if text.strip(f"{delimiter} \t"):
                malformed.append(BadRow(name, f"line {line}", f"{quoted(text)} {reason}", fix, text))
    places = (f"line {line}" for number, (line, read) in for_rows if read and number not in rejects)
    return Source(name, columns, delimiter, places, malformed)


def _records(copy: Path, delimiter: str, skip: int, *, keep_blank: bool) -> Iterator[tuple[int, bool]]:
    yield from ((line, False) for line in range(1, skip + 1))
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(itertools.islice(_lines(copy), skip, None), delimiter=delimiter, skipinitialspace=True)
    line = skip + 1
    for record in reader:
        yield line, keep_blank or bool(record)
        line = skip + reader.line_num + 1


def _lines(copy: Path) -> Iterator[str]:
    with copy.open(encoding="utf-8", errors="replace") as lines:
        yield from lines


def _numbered(columns: list[str]) -> list[str]:
    return [f"c{index}" for index in range(len(columns))]


def quoted(value: str) -> str:
    """A user's value, cut short and with control characters spelled out, for a message."""
    return f'"{repr(value[:80])[1:-1]}{"..." if len(value) > 80 else ""}"'
