"""SQL that turns a column into one of our fields, and the rules that its values must meet."""

import time
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from firstlight import schema
from firstlight.data.columns import SECONDS, WORDS, Layout
from firstlight.data.options import ImportOptions
from firstlight.data.reading import literal

MACROS = r"""
CREATE MACRO tidy(text) AS nullif(CASE WHEN unicode(text) IN (9, 10, 32, 160) OR unicode(text[-1]) IN (9, 10, 32, 160)
    THEN trim(text, chr(9) || chr(10) || ' ' || chr(160)) ELSE text END, '');
CREATE MACRO present(text) AS CASE WHEN text NOT IN ('NULL', 'null', 'None', 'NA', 'N/A', '#N/A', '\N') THEN text END;
-- A data frame turns whole numbers into floats as soon as one is missing.
CREATE MACRO whole(number) AS
    CASE WHEN number = trunc(number) AND abs(number) < 2 ** 53 THEN number::BIGINT::VARCHAR ELSE number::VARCHAR END;
CREATE MACRO split_list(text) AS coalesce(
    CASE WHEN text[1] = '[' THEN coalesce(try(from_json(text, '["VARCHAR"]')), try_cast(text AS VARCHAR[])) END,
    string_split(text, '|'));
-- Seconds, milliseconds, microseconds or nanoseconds, within 1979 to 2103, where neither they nor 20260213 overlap.
CREATE MACRO epoch_scale(number) AS CASE WHEN number BETWEEN 3e8 AND 4.2e9 THEN 1e6
    WHEN number BETWEEN 3e11 AND 4.2e12 THEN 1e3 WHEN number BETWEEN 3e14 AND 4.2e15 THEN 1
    WHEN number BETWEEN 3e17 AND 4.2e18 THEN 1e-3 END;
CREATE MACRO from_epoch(number, scale) AS try(make_timestamptz(round(number * scale)::BIGINT));
-- A time with no zone goes through TIMESTAMP: cast straight, it would take the zone named by an earlier row.
CREATE MACRO from_iso(text) AS CASE
    WHEN regexp_full_match(text, '\d{4}[-/]\d\d?[-/]\d\d?([T ]\d\d?:\d\d(:\d\d(\.\d+)?)?)?')
        THEN try_cast(text AS TIMESTAMP)::TIMESTAMPTZ
    WHEN regexp_full_match(text, '\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?(Z|[-+]\d\d(:?\d\d)?)')
        THEN try_cast(text AS TIMESTAMPTZ)
    WHEN regexp_full_match(text, '(?i)\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d([.,]\d+)?)? ?(Z|UTC|GMT|[-+]\d\d(:?\d\d)?)')
        THEN try_cast(regexp_replace(regexp_replace(replace(upper(text), ',', '.'), ' ?(UTC|GMT)$| ([-+Z])', '\2'),
            '^(.{16})([-+Z]|$)', '\1:00\2') || if(text ILIKE '%UTC' OR text ILIKE '%GMT', 'Z', '') AS TIMESTAMPTZ)
    END;
"""

_MEND = "Correct the value"


class Rule(NamedTuple):
    broken: str
    reason: str
    fix: str = _MEND


@dataclass(frozen=True)
class Field:
    """SQL templates. In `clean`, {0} is the column. In `value` and the rules, {0} is `clean` and {1} is `value`."""

    clean: str
    value: str
    rules: list[Rule]


def parse_field(name: str, given: str, layout: Layout, options: ImportOptions, decimal: str) -> Field:
    """How to read the field from a column whose DuckDB type is `given`."""
    type_ = layout.types[name]
    text = "tidy(whole({0}))" if given in ("FLOAT", "DOUBLE") else "tidy({0}::VARCHAR)"
    if pa.types.is_list(type_):
        parts = "{0}" if given.endswith("]") else f"split_list(present({text}))"
        return _embedding(parts, given, _number("part", decimal, options)) if name == "embedding" else _list(parts)
    if type_ == schema.TIME:
        return _time(name, given, text, layout.units.get(name), options.time_format)
    if name in WORDS and name in layout.words:
        return _word(name, text, layout.words[name])
    if type_ == schema.TEXT:
        return _text(name, text, required=name in schema.REQUIRED[layout.stream])
    if given in ("FLOAT", "DOUBLE"):
        return _quantity(name, "{0}", "{0}::DOUBLE", layout.units.get(name))
    return _quantity(name, f"present({text})", _number("{0}", decimal, options), layout.units.get(name))


def _escaped(sql: str) -> str:
    return sql.replace("{", "{{").replace("}", "}}")


def _text(name: str, text: str, *, required: bool) -> Field:
    is_id = name.endswith("_id")
    limit = schema.MAX_ID_LENGTH if is_id else schema.MAX_TEXT_LENGTH
    rules = [Rule(f"length({{1}}) > {limit}", f"is longer than {limit:,} characters", "Shorten it")]
    if is_id:
        rounded = r"contains({1}, '+') AND regexp_full_match({1}, '\d([.,]\d+)?[Ee]\+\d+')"
        rules.append(Rule(rounded, "is an ID that was rounded as a number", "Export the column as text"))
        rules.append(Rule(r"regexp_matches({1}, '[\x00-\x1f]')", "holds a control character"))
    return Field(f"present({text})" if is_id and not required else text, "{0}", rules)


def _word(name: str, text: str, words: dict[str, str]) -> Field:
    cases = " ".join(f"WHEN {_escaped(literal(theirs))} THEN '{ours}'" for theirs, ours in words.items())
    fix = f"Say what it means, as in --map {WORDS[name][1]}=WORD"
    rule = Rule("{0} IS NOT NULL AND {1} IS NULL", f"is not one of {', '.join(WORDS[name])}", fix)
    return Field(text, f"CASE lower({{0}}) {cases} END", [rule])


def _number(text: str, decimal: str, options: ImportOptions) -> str:
    """Thousands marks are read only once --decimal has said which mark is which."""
    other = "," if decimal == "." else "."
    plain = f"CASE WHEN NOT contains({text}, '{other}') THEN try_cast(replace({text}, ',', '.') AS DOUBLE) END"
    if not options.decimal:
        return plain
    grouped = _escaped(rf"'-?[1-9]\d{{0,2}}([{other} \x{{a0}}\x{{202f}}]\d{{3}})+([{decimal}]\d+)?'")
    digits = f"replace(regexp_replace({text}, '[^-0-9{decimal}]', '', 'g'), ',', '.')"
    return f"CASE WHEN regexp_full_match({text}, {grouped}) THEN {digits}::DOUBLE ELSE {plain} END"


def _quantity(name: str, clean: str, value: str, unit: str | None) -> Field:
    rules = [
        Rule(
            "{0} IS NOT NULL AND {1} IS NULL",
            "is not a plain number",
            "Write a bare number (for 1,234.5 give --decimal '.', and for 1.234,5 --decimal ',')",
        ),
        Rule("NOT isfinite({1})", "is not a finite number", "Leave it empty"),
    ]
    if name in ("dwell_s", "duration_s", "position"):
        rules.append(Rule("{1} < 0", "is negative"))
    if name == "dwell_s":
        fix = "Give the unit, as in --map dwell_s=COLUMN:ms"
        rules.append(Rule(f"{{1}} > {schema.MAX_DWELL_S}", f"is more than {schema.MAX_DWELL_S:,.0f} seconds", fix))
    if name == "position":
        rules.append(Rule("{1} <> trunc({1}) OR {1} >= 2 ** 31", "is not a whole number below 2,147,483,648"))
    scale = SECONDS[unit or "s"]
    # Dividing gives the very float that the same value written in seconds does.
    return Field(clean, f"{value} / {round(1 / scale)}" if scale < 1 else f"{value} * {scale}", rules)


def _time(name: str, given: str, text: str, unit: str | None, time_format: str | None) -> Field:
    earliest = 1971 if name in ("timestamp", "updated_at") else 1000
    fix = "Give the format with --time-format, as in '%d/%m/%Y %H:%M' or '%m/%d/%Y %H:%M'"
    rules = [
        Rule("{0} IS NOT NULL AND {1} IS NULL", "is not an ISO 8601 time, nor epoch seconds or milliseconds", fix),
        Rule(
            f"{{1}} NOT BETWEEN TIMESTAMPTZ '{earliest}-01-01 00:00:00Z' AND TIMESTAMPTZ '9999-12-31 23:59:59.999999Z'",
            f"is not within the years {earliest} to 9999",
        ),
    ]
    if time_format:
        rules[0] = Rule(rules[0].broken, f"is not a time in the format {time_format}", "Correct --time-format")
    if name in ("timestamp", "updated_at"):
        latest = time.time() + schema.CLOCK_SKEW_S
        rules.append(Rule(f"{{1}} > to_timestamp({latest})", "is in the future", "Check the clock and --timezone"))
    if given.startswith(("TIMESTAMP", "DATE")):
        return Field("{0}", "{0}::TIMESTAMPTZ", rules)
    number = "try_cast(replace({0}, ',', '.') AS DOUBLE)"
    scale = round(SECONDS[unit] * 1e6, 3) if unit else f"epoch_scale({number})"
    value = rf"if(regexp_full_match({{0}}, '\d+([.,]\d+)?'), from_epoch({number}, {scale}), from_iso({{0}}))"
    if time_format:
        value = f"coalesce(try_strptime({{0}}, {_escaped(literal(time_format))})::TIMESTAMPTZ, {value})"
    return Field(f"present({text})", value, rules)


def _list(parts: str) -> Field:
    rules = [
        Rule(f"len({{1}}) > {schema.MAX_LIST_LENGTH}", f"has more than {schema.MAX_LIST_LENGTH:,} entries"),
        Rule(
            f"list_max([length(part) FOR part IN {{1}}]) > {schema.MAX_ID_LENGTH}",
            f"has an entry longer than {schema.MAX_ID_LENGTH} characters",
        ),
    ]
    return Field(parts, "nullif([tidy(part) FOR part IN ({0}::VARCHAR[]) IF tidy(part) IS NOT NULL], [])", rules)


def _embedding(parts: str, given: str, number: str) -> Field:
    value = "try_cast({0} AS FLOAT[])" if given.endswith("]") else f"[try_cast({number} AS FLOAT) FOR part IN {{0}}]"
    rules = [
        Rule(
            "len([part FOR part IN {1} IF isfinite(part)]) < len({0})",
            "is not a list of finite numbers",
            "Write it as 0.1|0.2 or [0.1, 0.2]",
        ),
        Rule(f"len({{1}}) > {schema.MAX_EMBEDDING_LENGTH}", f"has more than {schema.MAX_EMBEDDING_LENGTH:,} numbers"),
        Rule(
            "len({1}) <> coalesce(getvariable('embedding_length'), (SELECT mode(len({1})) FROM parsed))",
            "differs in length from the other embeddings, here or in the log",
            "Embed every item with the same model",
        ),
    ]
    return Field(parts, f"nullif({value}, [])", rules)
