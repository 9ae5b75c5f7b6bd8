"""Which of a file's columns feeds each of our fields."""

import difflib
import re
from dataclasses import dataclass

import pyarrow as pa

from firstlight.data.options import ImportOptions
from firstlight.data.presets import find_preset
from firstlight.data.reading import Source, literal, squash
from firstlight.errors import InputError
from firstlight.schema import KINDS, REQUIRED, SCHEMAS, SOURCES, TEXT, TIME, Stream
from firstlight.settings import Settings

SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0}
WORDS = {"kind": KINDS, "source": SOURCES}
_PLACEHOLDER = re.compile(r"\{(\w+)\}")


@dataclass(frozen=True)
class Match:
    """One file's columns against our fields."""

    sql: dict[str, str]
    understood: dict[str, str]
    ignored: list[str]
    hints: list[str]


class Layout:
    """The fields of a stream, and what the preset, --map and the settings say of them."""

    def __init__(self, stream: Stream, settings: Settings, options: ImportOptions) -> None:
        self.stream = stream
        self.preset = find_preset(options.preset, stream)
        self.types: dict[str, pa.DataType] = {
            field.name: field.type for field in SCHEMAS[stream] if field.name not in ("extras", "valid_from")
        }
        self.extras = {name: type_ for name, type_ in _extras(stream, settings).items() if name not in self.types}
        self.types |= self.extras
        self.derived = {ours: sql for ours, sql in self.preset.derived.items() if ours not in options.mapping}
        if options.kind:
            if stream != "events" or options.kind not in KINDS:
                raise InputError(f"--kind {options.kind}: it is for events, and is one of {', '.join(KINDS)}.")
            self.derived["kind"] = literal(options.kind)
        self.theirs: dict[str, str] = {}
        self.units: dict[str, str] = {}
        self.words = {field: {word: word for word in words} for field, words in WORDS.items() if field in self.types}
        for ours, theirs in {**self.preset.mapping, **options.mapping}.items():
            self._map(ours, theirs)

    def _map(self, ours: str, theirs: str) -> None:
        for field, words in self.words.items():
            if ours in WORDS[field]:
                words |= dict.fromkeys((word.strip().lower() for word in theirs.split(",")), ours)
                return
        if ours not in self.types:
            known = [*self.types, *(word for field in self.words for word in WORDS[field])]
            raise InputError(f"--map {ours}={theirs}: our name goes first, and is one of {', '.join(known)}.")
        column, _, unit = theirs.rpartition(":")
        if column and unit in SECONDS:
            if self.types[ours] != TIME and not ours.endswith("_s"):
                raise InputError(f"--map {ours}={theirs}: only a time or a duration takes a unit.")
            self.units[ours], theirs = unit, column
        self.theirs[ours] = theirs

    @property
    def required_columns(self) -> list[str]:
        return [self.theirs.get(ours, ours) for ours in REQUIRED[self.stream]]

    def match(self, source: Source) -> Match:
        sql, understood, used = {}, {}, set()
        for ours in self.types:
            derived, theirs = self.derived.get(ours), self.theirs.get(ours, ours)
            names = _PLACEHOLDER.findall(derived) if derived else [theirs]
            found = {name: index for name in names if (index := _find(source, name)) is not None}
            if missing := [name for name in names if name not in found]:
                if derived or ours in self.theirs or ours in REQUIRED[self.stream]:
                    raise InputError(_missing(source, ours, missing[0]))
                continue
            if derived:
                sql[ours] = derived.format_map({name: f"trim(c{index}::VARCHAR)" for name, index in found.items()})
            else:
                sql[ours] = f"c{found[theirs]}"
            columns = ", ".join(source.columns[index] for index in found.values()) or sql[ours]
            understood[ours] = f"{columns} ({self.units[ours]})" if ours in self.units else columns
            used |= set(found.values())
        ignored = [column for index, column in enumerate(source.columns) if index not in used and column]
        hints = [
            f"If {close[0]} is {ours}, add --map {ours}={close[0]}{':ms' if close[0].endswith('_ms') else ''}."
            for ours in self.types
            if ours not in sql and (close := _closest(ours, ignored, cutoff=0.8))
        ]
        return Match(sql, understood, ignored, hints)


def _extras(stream: Stream, settings: Settings) -> dict[str, pa.DataType]:
    features = settings.features
    categorical, numeric = {
        "items": (features.item_categorical, features.item_numeric),
        "users": (features.user_categorical, features.user_numeric),
    }.get(stream, ((), ()))
    return dict.fromkeys(categorical, TEXT) | dict.fromkeys(numeric, pa.float64())


def _find(source: Source, name: str) -> int | None:
    exact = [index for index, column in enumerate(source.columns) if column == name]
    found = exact or [index for index, column in enumerate(source.columns) if squash(column) == squash(name)]
    if len(found) > 1:
        twins = " and ".join(repr(source.columns[index]) for index in found)
        raise InputError(f"{source.name}: the columns {twins} are both {name}. Nothing was imported.\nRename one.")
    return found[0] if found else None


def _closest(name: str, columns: list[str], cutoff: float) -> list[str]:
    squashed = {squash(column): column for column in columns}
    return [squashed[close] for close in difflib.get_close_matches(squash(name), squashed, cutoff=cutoff)]


def _missing(source: Source, ours: str, theirs: str) -> str:
    close = _closest(theirs, source.columns, cutoff=0.5)
    has = (
        f"The closest: {', '.join(map(repr, close))}"
        if close
        else f"It has {', '.join(map(repr, source.columns[:30]))}"
    )
    other = ", or give every row one kind with --kind click" if ours == "kind" else ", or use a --preset"
    return (
        f"{source.name} has no column {theirs}. {has}. Nothing was imported.\n"
        f"Name the column with --map {ours}=COLUMN{other}."
    )
