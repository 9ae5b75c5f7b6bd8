"""The columns of public data sets."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from firstlight.errors import InputError
from firstlight.schema import Stream


@dataclass(frozen=True)
class Preset:
    # As --map gives them.
    mapping: Mapping[str, str] = field(default_factory=dict)
    # SQL for our fields, with their columns in braces. It may read `first_events`.
    derived: Mapping[str, str] = field(default_factory=dict)
    timezone: str = "UTC"
    # The columns of a .dat file, which has no header.
    dat_columns: tuple[str, ...] = ()


_YEAR = r"'\s*\((\d\d\d\d)\)\s*$'"

PRESETS: dict[str, dict[Stream, Preset]] = {
    "kuairand": {
        "events": Preset(
            {"timestamp": "time_ms:ms", "item_id": "video_id", "dwell_s": "play_time_ms:ms"},
            {
                "kind": """unnest([CASE {is_click} WHEN '1' THEN 'click' WHEN '0' THEN 'impression' ELSE {is_click} END]
                    || CASE {is_hate} WHEN '1' THEN ['dislike'] WHEN '0' THEN [] ELSE [{is_hate}] END)""",
                "dwell_s": "CASE {is_click} WHEN '1' THEN {play_time_ms} END",
                "request_id": "{user_id} || '-' || {time_ms}",
            },
        ),
        "items": Preset(
            {
                "item_id": "video_id",
                "published_at": "upload_dt",
                "provider_id": "author_id",
                "category": "upload_type",
                "duration_s": "video_duration:ms",
            },
            {"topics": "replace({tag}, ',', '|')"},
            timezone="Asia/Shanghai",
        ),
        "users": Preset({"segment": "user_active_degree"}),
    },
    "movielens": {
        "events": Preset(
            {"item_id": "movieId"}, {"kind": "'click'"}, dat_columns=("userId", "movieId", "rating", "timestamp")
        ),
        "items": Preset(
            {"item_id": "movieId"},
            {
                # A film that nobody has rated is taken to be as old as the log.
                "published_at": """coalesce((SELECT first FROM first_events WHERE item_id = {movieId}),
                    (SELECT min(first) FROM first_events))""",
                "title": f"regexp_replace({{title}}, {_YEAR}, '')",
                "category": f"regexp_extract({{title}}, {_YEAR}, 1)",
                "topics": "nullif({genres}, '(no genres listed)')",
            },
            dat_columns=("movieId", "title", "genres"),
        ),
        "users": Preset(dat_columns=("userId", "gender", "age", "occupation", "zip")),
    },
}


def find_preset(name: str | None, stream: Stream) -> Preset:
    if name is None:
        return Preset()
    if name not in PRESETS:
        raise InputError(f"There is no preset {name!r}. Choose {' or '.join(PRESETS)}, or use --map.")
    return PRESETS[name][stream]
