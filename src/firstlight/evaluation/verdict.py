"""The gate's checks, and the verdict that they add up to."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np

from firstlight.schema import Array

Outcome = Literal["pass", "reject", "inconclusive"]

_Z = 1.96
_NAMES = {"duic": "DUIC", "dwell": "Estimated dwell", "rank": "The rank of logged positives"}


@dataclass(frozen=True)
class Check:
    metric: str
    against: str
    outcome: Outcome
    value: float
    baseline: float
    bar: float | None = None
    """The least relative change that passes."""
    change: float | None = None
    low: float | None = None
    high: float | None = None

    def __str__(self) -> str:
        text = f"{_NAMES[self.metric]} is {self.value:.4g}, against {self.baseline:.4g} for {self.against}"
        if self.change is None:
            return f"{text}."
        return f"{text}: {self.change:+.1%} (95% interval {self.low:+.1%} to {self.high:+.1%}), needs {self.bar:+.0%}."


def compare(metric: str, against: str, ours: Array, theirs: Array, bar: float) -> Check:
    """Compare two sums over the same units, with a paired interval by the delta method.

    It passes when the whole interval clears the bar, and rejects when the estimate does not.
    """
    value, baseline = float(ours.sum()), float(theirs.sum())
    if not np.isfinite(value):
        return Check(metric, against, "reject", 0.0, baseline)
    if not baseline > 0:
        return Check(metric, against, "pass" if value > 0 else "inconclusive", value, baseline)
    ratio = value / baseline
    error = _Z * float(np.linalg.norm(ours - ratio * theirs)) / baseline
    change = ratio - 1
    outcome: Outcome = "pass" if change - error > bar else "reject" if change < bar else "inconclusive"
    return Check(metric, against, outcome, value, baseline, bar, change, change - error, change + error)


def floor(metric: str, value: float, least: float) -> Check:
    return Check(metric, "the floor", "pass" if value >= least else "reject", float(value), least)


@dataclass(frozen=True)
class Verdict:
    window: dict[str, float]
    checks: list[Check] = field(default_factory=list)
    k: float | None = None
    lacking: str | None = None
    """What data is missing, when there was too little to judge."""
    fault: str | None = None
    """Why the candidate could not be loaded or run."""

    @property
    def outcome(self) -> Outcome:
        outcomes = {check.outcome for check in self.checks}
        if self.fault or "reject" in outcomes:
            return "reject"
        return "pass" if outcomes == {"pass"} and not self.lacking else "inconclusive"

    def as_dict(self) -> dict[str, Any]:
        reasons = [self.fault or self.lacking] if not self.checks else []
        reasons += [str(check) for check in self.checks if check.outcome == self.outcome]
        return {"verdict": self.outcome, "reasons": reasons, **asdict(self)}
