"""The data checks, which run before every training."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from firstlight.data.checking import Outcome, evaluate
from firstlight.data.records import Records
from firstlight.data.suites import SUITES, Snapshot
from firstlight.errors import Stopped
from firstlight.home import Home

logger = logging.getLogger(__name__)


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
        """Names only: this is kept for good, so it must hold no user's rows."""
        return {
            "at": self.at,
            "passed": not self.failed,
            "failed": [outcome.name for outcome in self.failed],
            "warned": [outcome.name for outcome in self.warned],
        }

    def stop_if_failed(self) -> None:
        if self.failed:
            raise Stopped("\n  ".join(["The data checks failed.", *map(str, self.failed)]))


def check(home: Home, at: float | None = None) -> CheckResult:
    """Check the log up to `at`, and raise `Stopped` if a blocking check fails."""
    result = run_checks(home, at)
    result.stop_if_failed()
    return result


def run_checks(home: Home, at: float | None = None) -> CheckResult:
    """Check the log up to `at`, and store the summary."""
    logger.debug("Checking the data")
    records = Records(home)
    log = Snapshot.of(records, records.at(at))
    warn_only = home.settings.checks.warn_only
    checks = (each for suite in SUITES for each in suite(log))
    result = CheckResult(
        log.at, evaluate(replace(each, blocks=False) if each.name in warn_only else each for each in checks)
    )
    records.log.control("checks", {"last": result.summary()})
    for outcome in result.warned:
        logger.warning("%s", outcome)
    return result
