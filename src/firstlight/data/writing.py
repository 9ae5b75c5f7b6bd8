"""Tables written for users."""

from pathlib import Path

import duckdb
import pyarrow as pa

from firstlight.data.reading import JSON_SUFFIXES, PARQUET_SUFFIXES, literal, suffix
from firstlight.data.records import query
from firstlight.errors import InputError

_FORMATS = {
    ".csv": "csv",
    ".tsv": "csv, DELIMITER '\t'",
    **dict.fromkeys(JSON_SUFFIXES, "json"),
    **dict.fromkeys(PARQUET_SUFFIXES, "parquet"),
}
# A spreadsheet runs a cell that starts with one of these, unless it is a plain number. An apostrophe keeps it text.
_DEFUSED = r"""CASE WHEN regexp_matches({0}, '^([\t\r\n]|\s*[-=+@])') AND NOT regexp_full_match({0}, '-\d+(\.\d+)?')
    THEN '''' || {0} ELSE {0} END"""


def write_table(table: pa.Table, path: Path | str) -> None:
    """Write CSV, TSV, JSON Lines or Parquet, as the suffix says."""
    path = Path(path)
    if (format_ := _FORMATS.get(suffix(path))) is None:
        raise InputError(f"{path}: the name must end in one of {', '.join(_FORMATS)}.")
    columns = ", ".join(map(_cell, table.schema)) if format_.startswith("csv") else "*"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        query(
            f"COPY (SELECT {columns} FROM records) TO {literal(str(path.resolve()))} (FORMAT {format_})", records=table
        )
    except (OSError, duckdb.IOException) as error:
        raise InputError(f"{path} cannot be written: {error}.") from error


def _cell(field: pa.Field) -> str:
    name: str = '"' + field.name.replace('"', '""') + '"'
    if pa.types.is_integer(field.type) or pa.types.is_floating(field.type):
        return name
    text = f"array_to_string({name}, '|')" if pa.types.is_list(field.type) else f"{name}::VARCHAR"
    return f"{_DEFUSED.format(text)} AS {name}"
