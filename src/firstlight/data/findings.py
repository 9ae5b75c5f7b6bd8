"""What the data checks found. Servers read this, so it needs no Great Expectations."""

import json
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from firstlight.data.answers import window_text
from firstlight.home import Home
from firstlight.schema import moment

TOPIC = "checks"


@dataclass(frozen=True)
class Outcome:
    name: str
    blocks: bool
    passed: bool
    rows: int
    offending: int | None
    """None where the check judges the table and not its rows."""
    fault: str
    fix: str
    sample: list[dict[str, str]] = field(default_factory=list)
    since: float | None = None
    until: float | None = None
    """Set where the fault lies within known hours, which on-call can then accept or exclude."""

    @property
    def what(self) -> str:
        return ("" if self.offending is None else f"{self.offending:,} of {self.rows:,} ") + self.fault

    @property
    def window(self) -> str | None:
        return None if self.since is None or self.until is None else window_text(self.since, self.until)

    @property
    def command(self) -> str | None:
        """The answer that on-call most likely wants, if the producer cannot mend the data."""
        if not (self.window and self.blocks):
            return None
        verb, narrowed = "accept" if self.name == "events.stalled" else "exclude", self.name == "events.bot"
        return f"firstlight check {verb} {self.window}{' --user ID' * narrowed} --reason TEXT"

    @property
    def entry(self) -> str:
        """Its anchor in the runbook. The checks of each field, such as `events.kind.null`, share one."""
        parts = self.name.split(".")
        return "".join(["stream", "field", parts[2]] if len(parts) == 3 else parts)

    @property
    def runbook(self) -> str:
        return f"docs/runbook.md#{self.entry}"

    def __str__(self) -> str:
        since = "" if self.since is None else f", since {moment(self.since):%Y-%m-%d %H:%M} UTC"
        lines = [f"{self.name}: {self.what}{since}. {self.fix}."]
        lines += [json.dumps(row, ensure_ascii=False) for row in self.sample]
        if self.command:
            lines.append(f"To go on, accept or exclude the window: {self.command}")
        return "\n    ".join([*lines, f"Runbook: {self.runbook}"])


def keep_run(home: Home, outcomes: list[Outcome], data_docs: str) -> str:
    """Store a run's sample rows and Data Docs, drop the oldest runs', and return the run's name."""
    folder, run = home.folder("checks"), f"{moment(time.time()):%Y%m%dT%H%M%S%f}"
    (folder / f"{run}.html").write_text(data_docs, "utf-8")
    (folder / f"{run}.json").write_text(json.dumps([asdict(outcome) for outcome in outcomes]))
    for suffix in ("html", "json"):
        for old in sorted(folder.glob(f"*.{suffix}"), reverse=True)[home.settings.checks.runs_kept :]:
            old.unlink(missing_ok=True)
    return run


def kept_docs(home: Home) -> dict[str, Path]:
    """The Data Docs of each run that still has them."""
    return {path.stem: path for path in home.folder("checks").glob("*.html")}


def outcomes_of(home: Home, summary: dict[str, Any]) -> list[Outcome]:
    """A run's outcomes: all of them while its files are kept, and afterwards its failures, with no sample rows."""
    try:
        stored = json.loads((home.folder("checks") / f"{summary.get('run')}.json").read_text())
    except FileNotFoundError:
        stored = summary.get("findings", [])
    return [Outcome(**fields) for fields in stored]
