"""The table `raw`, split into records and bad rows."""

import json
from dataclasses import dataclass

import pyarrow as pa
from duckdb import DuckDBPyConnection

from firstlight.data.columns import Layout, Match
from firstlight.data.options import ImportOptions
from firstlight.data.reading import BadRow, Source, literal, quoted
from firstlight.data.values import Rule, parse_field
from firstlight.errors import InputError
from firstlight.schema import REQUIRED, conform


@dataclass(frozen=True)
class Validated:
    # In the stream's schema. `valid_from` is the record's own date, if it has one.
    records: pa.Table
    read: int
    bad: list[BadRow]


def validate(db: DuckDBPyConnection, source: Source, match: Match, layout: Layout, options: ImportOptions) -> Validated:
    """Raise at the first bad row, unless such rows are to be set aside."""
    rules = _parse(db, source, match, layout, options)
    cases = " ".join(
        f"WHEN {rule.broken} THEN {{'rule': {index}, 'value': {clean}::VARCHAR}}"
        for index, (_, clean, rule) in enumerate(rules)
    )
    db.execute(
        f"""CREATE OR REPLACE TABLE faults AS SELECT row, min(fault) AS fault
            FROM (SELECT row, CASE {cases} END AS fault FROM parsed) WHERE fault IS NOT NULL GROUP BY row"""
    )
    [(rows, faults)] = db.sql("SELECT (SELECT count(DISTINCT row) FROM parsed), count(*) FROM faults").fetchall()
    # With no good row the cause is the whole file's, and setting it aside would hide that.
    stop = not options.skip_bad_rows or rows == faults
    bad = source.malformed + _bad_rows(db, source, rules, limit=1 if stop else faults)
    bad.sort(key=lambda row: int(row.place.split()[-1]))
    if bad and stop:
        raise refusal(bad[0], faults + len(source.malformed), can_skip=rows > faults)
    return Validated(_records(db, match, layout), rows + len(source.malformed), bad)


def _parse(
    db: DuckDBPyConnection, source: Source, match: Match, layout: Layout, options: ImportOptions
) -> list[tuple[str, str, Rule]]:
    """Fill `parsed` with each field's cleaned input and value. Return each rule with its field's name and input."""
    blank = " AND ".join(f"tidy(c{index}::VARCHAR) IS NULL" for index in range(len(source.columns)))
    if source.delimiter:
        # Files that were joined end to end repeat their header.
        header = " AND ".join(f"trim(c{i}) = {literal(column)}" for i, column in enumerate(source.columns) if column)
        blank = f"({blank}) OR ({header})"
    picks = ", ".join(f"{sql} AS given{index}" for index, sql in enumerate(match.sql.values()))
    picked = f"SELECT rowid AS row, {picks} FROM raw WHERE CASE WHEN {blank} THEN false ELSE true END"
    decimal = options.decimal or _decimal_mark(db, source, picked, match, layout)
    cleans, values, rules = [], [], []
    for index, (name, given) in enumerate(zip(match.sql, db.sql(picked).types[1:], strict=True)):
        field = parse_field(name, str(given), layout, options, decimal)
        clean, value = f"clean{index}", f"value{index}"
        cleans.append(f"{field.clean.format(f'given{index}')} AS {clean}")
        values.append(f"{field.value.format(clean)} AS {value}")
        if name in REQUIRED[layout.stream]:
            rules.append((name, clean, Rule(f"{clean} IS NULL", "is empty, and is required", "Fill it in")))
        rules += [(name, clean, rule._replace(broken=rule.broken.format(clean, value))) for rule in field.rules]
    db.execute(
        f"""CREATE OR REPLACE TABLE parsed AS
            SELECT *, {", ".join(values)} FROM (SELECT row, {", ".join(cleans)} FROM ({picked}))"""
    )
    return rules


def _decimal_mark(db: DuckDBPyConnection, source: Source, picked: str, match: Match, layout: Layout) -> str:
    """A spreadsheet separates values with semicolons where its numbers have commas."""
    if source.delimiter == ";":
        for index, name in enumerate(match.sql):
            is_number = pa.types.is_floating(layout.types[name]) or name == "embedding"
            if is_number and db.sql(rf"FROM ({picked}) WHERE given{index} ~ '[^\[]*\d,\d.*' LIMIT 1").fetchall():
                return ","
    return "."


def _bad_rows(db: DuckDBPyConnection, source: Source, rules: list[tuple[str, str, Rule]], limit: int) -> list[BadRow]:
    columns = ", ".join(f"c{index}::VARCHAR" for index in range(len(source.columns)))
    found = db.sql(
        f"""SELECT row, fault.rule, fault.value, [{columns}]
            FROM faults JOIN raw ON raw.rowid = row ORDER BY row LIMIT {limit}"""
    ).fetchall()
    bad, places = [], enumerate(source.places)
    for row, rule_index, value, cells in found:
        name, _, rule = rules[rule_index]
        place = next((place for index, place in places if index == row), f"row {row + 1}")
        reason = f"{name} {rule.reason}" if value is None else f"{name} {quoted(value)} {rule.reason}"
        record = json.dumps(dict(zip(source.columns, cells, strict=True)), ensure_ascii=False)
        bad.append(BadRow(source.name, place, reason, rule.fix, record))
    return bad


def refusal(first: BadRow, count: int, *, can_skip: bool) -> InputError:
    others = f" It is the first of {count:,} bad rows." if count > 1 else ""
    skip = ", or set such rows aside with --skip-bad-rows" if can_skip else ""
    return InputError(f"{first.file}, {first.place}: {first.reason}.{others} Nothing was imported.\n{first.fix}{skip}.")


def _records(db: DuckDBPyConnection, match: Match, layout: Layout) -> pa.Table:
    values = {name: f"value{index}" for index, name in enumerate(match.sql)}
    columns = [f'{value} AS "{name}"' for name, value in values.items() if name not in layout.extras]
    if "updated_at" in values:
        columns.append(f"{values['updated_at']} AS valid_from")
    if extras := sorted(layout.extras.keys() & values.keys()):
        entries = ", ".join(f"{{'key': {literal(name)}, 'value': {values[name]}::VARCHAR}}" for name in extras)
        columns.append(f"map_from_entries(nullif([e FOR e IN [{entries}] IF e.value IS NOT NULL], [])) AS extras")
    table = db.sql(f"SELECT {', '.join(columns)} FROM parsed ANTI JOIN faults USING (row)").to_arrow_table()
    return conform(table, layout.stream)
