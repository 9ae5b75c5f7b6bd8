"""The gate's checks, and the verdict that they add up to."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np

from firstlight.schema import Array

Outcome = Literal["pass", "reject", "inconclusive"]

Z = 1.96
# Sampling is not all of the judge's error, so its interval is wider by both of these, chosen on development runs.
# It favours a model that learned from the same data as itself, and it sees only part of any loss.
_JUDGE_ERROR, _JUDGE_SHRINKAGE = 0.02, 0.4
NAMES = {"duic": "DUIC", "dwell": "Estimated dwell", "rank": "The rank of logged positives"}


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
    users: str | None = None
    """The slice, when the check is not of everyone."""

    def __str__(self) -> str:
        text = NAMES[self.metric] + (f" for {self.users}" if self.users else "")
        text += f" is {self.value:.4g}, against {self.baseline:.4g} for {self.against}"
        if self.change is None:
            return f"{text}."
        return f"{text}: {self.change:+.1%} (interval {self.low:+.1%} to {self.high:+.1%}), needs {self.bar:+.1%}."


def compare(metric: str, against: str, ours: Array, theirs: Array, bar: float, z: float = Z) -> Check:
    """Compare two sums over the same units, with a paired 95% interval by the delta method.

    It passes when the whole interval clears the bar, and rejects when the estimate does not.
    """
    value, baseline = float(ours.sum()), float(theirs.sum())
    if not np.isfinite(value):
        return Check(metric, against, "reject", 0.0, baseline)
    if not baseline > 0:
        return Check(metric, against, "pass" if value > 0 else "inconclusive", value, baseline)
    ratio = value / baseline
    change, error = ratio - 1, z * float(np.linalg.norm(ours - ratio * theirs)) / baseline
    if metric == "dwell":
        error += _JUDGE_ERROR + _JUDGE_SHRINKAGE * abs(change)
    outcome: Outcome = "pass" if change - error > bar else "reject" if change < bar else "inconclusive"
    return Check(metric, against, outcome, value, baseline, bar, change, change - error, change + error)


def floor(metric: str, value: float, least: float) -> Check:
    return Check(metric, "the floor", "pass" if value >= least else "reject", float(value), least)


@dataclass(frozen=True)
class Verdict:
    window: dict[str, float] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    k: float | None = None
    coverage: dict[str, dict[str, float]] = field(default_factory=dict)
    """Each side's DUIC at several K, for the report."""
    matches_reference: bool = False
    """Whether the candidate is no worse than the reference on any metric, and so may take its place."""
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

    @property
    def reasons(self) -> list[str]:
        """What decided it. A pass gives the checks of everyone, and leaves the slices to the report."""
        decisive = [check for check in self.checks if check.outcome == self.outcome]
        reasons = [str(check) for check in decisive if not (check.users and self.outcome == "pass")]
        if reasons and self.outcome == "inconclusive":
            reasons.append("More held-out requests would narrow this: raise gate.requests, or wait for more traffic.")
        return [*filter(None, [self.fault, self.lacking]), *reasons]

    def as_dict(self) -> dict[str, Any]:
        return {"verdict": self.outcome, "reasons": self.reasons, **asdict(self)}
