"""What a user may say about their files."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ImportOptions:
    preset: str | None = None
    # Ours to theirs: a column ("user_id": "uid"), with a unit ("dwell_s": "watch:ms"), or words ("click": "play,tap").
    mapping: Mapping[str, str] = field(default_factory=dict)
    kind: str | None = None
    time_format: str | None = None
    timezone: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    skip_bad_rows: bool = False
    dry_run: bool = False
