"""The data checks, which run before every training."""

import logging
from dataclasses import asdict, dataclass, replace
from typing import Any

from firstlight.data.answers import answers
from firstlight.data.checking import Check, data_docs, outcome, validate
from firstlight.data.findings import TOPIC, Outcome, keep_run
from firstlight.data.hours import HOUR, Hours
from firstlight.data.incidents import incidents
from firstlight.data.records import Records
from firstlight.data.suites import SUITES, Snapshot
from firstlight.errors import Stopped
from firstlight.home import Home
from firstlight.jobs.skew import skew
from firstlight.schema import DAY

logger = logging.getLogger(__name__)


class ChecksFailed(Stopped):
    def __init__(self, failed: list[Outcome]) -> None:
        super().__init__("\n  ".join(["The data checks failed.", *map(str, failed)]))
        self.names = [outcome.name for outcome in failed]


@dataclass(frozen=True)
class CheckResult:
    at: float
    outcomes: list[Outcome]

    @property
    def failed(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if not outcome.passed and outcome.blocks]

    @property
    def warned(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if not outcome.passed and not outcome.blocks]

    def summary(self) -> dict[str, Any]:
        return {
            "at": self.at,
            "passed": not self.failed,
            "failed": [outcome.name for outcome in self.failed],
            "warned": [outcome.name for outcome in self.warned],
        }

    def stop_if_failed(self) -> None:
        if self.failed:
            raise ChecksFailed(self.failed)


def check(home: Home, at: float | None = None) -> CheckResult:
    """Check the log up to `at`, and raise `Stopped` if a blocking check fails."""
    result = run_checks(home, at)
    result.stop_if_failed()
    return result


def run_checks(home: Home, at: float | None = None) -> CheckResult:
    """Check the log up to `at`, and store what was found."""
    logger.debug("Checking the data")
    records, settings = Records(home), home.settings.checks
    log = Snapshot.of(records, records.at(at))
    # Every hour since the last pass is judged, so a fault cannot age out of view while nobody answers it.
    cleared = records.log.controls(TOPIC).get("cleared", log.at - DAY)
    start = min(cleared, log.at - DAY)
    checks = _checks(records, log, start)
    checks = [replace(each, blocks=False) if each.name in settings.warn_only else each for each in checks]
    results = validate(checks)
    result = CheckResult(log.at, list(map(outcome, checks, results)))
    run = keep_run(home, result.outcomes, data_docs(results)) if settings.runs_kept else None
    # The log is kept for good, so it gets no user's rows.
    findings = [asdict(replace(each, sample=[])) for each in result.failed + result.warned]
    last = result.summary() | {"run": run, "findings": findings}
    moved = {"cleared": start if result.failed else log.at} if log.at >= cleared else {}
    # A backfill says nothing of the feed as it is now, so it neither raises nor clears an alert.
    if log.at >= cleared - HOUR:
        records.log.control(TOPIC, {"last": last} | moved)
    for each in result.warned:
        logger.warning("%s", each)
    return result


def _checks(records: Records, log: Snapshot, start: float) -> list[Check]:
    checks = [each for suite in SUITES for each in suite(log)]
    events = log.events.filter(log.events["timestamp"].is_valid())
    if not len(events):
        return checks
    hours = Hours(events, records.read("decisions"), log.tables["items"], start, log.at, answers(records.log))
    return [*incidents(hours, log.settings.checks), *checks, *skew(records, log)]
