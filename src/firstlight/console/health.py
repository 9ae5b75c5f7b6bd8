"""Is it healthy? What is wrong, since when, and what to do."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from firstlight.console.scene import Scene
from firstlight.data.findings import outcomes_of
from firstlight.schema import DAY

# As in the alert rules.
MAX_LAG_S = 2 * 3_600
MAX_MODEL_AGE_S = {"realtime": DAY / 2, "two_tower": 3 * DAY, "ranker": 3 * DAY}


class Problem(NamedTuple):
    level: Literal["bad", "warn"]
    title: str
    detail: str
    fix: str
    entry: str
    """Its anchor in the runbook."""
    since: float | None = None
    command: str | None = None


def problems(scene: Scene) -> list[Problem]:
    """The worst first."""
    found = [*_checks(scene), *_slot(scene), *_models(scene)]
    return sorted(found, key=lambda problem: problem.level != "bad")


def _checks(scene: Scene) -> Iterator[Problem]:
    for outcome in outcomes_of(scene.records.home, scene.status["checks"] or {}):
        detail = f"{outcome.what[0].upper()}{outcome.what[1:]}."
        if not outcome.passed and outcome.blocks:
            fix = f"{outcome.fix}." + " To go on, accept or exclude the window:" * bool(outcome.command)
            title = f"Training is stopped by {outcome.name}"
            yield Problem("bad", title, detail, fix, outcome.entry, outcome.since, outcome.command)
        elif not outcome.passed and outcome.name != "events.late_items":
            yield Problem("warn", f"{outcome.name} warns", detail, f"{outcome.fix}.", outcome.entry, outcome.since)


def _slot(scene: Scene) -> Iterator[Problem]:
    if scene.status["slot"]["paused"]:
        detail, command = "Every request gets an empty slot.", "firstlight slot resume"
        yield Problem("warn", "The slot is paused", detail, "When it is safe:", "the-slot-is-paused", None, command)
    if not len(scene.fresh):
        detail = f"No item that may be served was published in the last {scene.policy.max_age_days:g} days."
        fix = "Import new items, or raise funnel.max_age_days."
        yield Problem("bad", "The slot is empty", detail, fix, "firstlightslotempty")
    if (lag := scene.status["log"]["lag_s"] or 0) > MAX_LAG_S:
        detail, fix = "Counts and models learn nothing meanwhile.", "Look at what sends or imports events."
        yield Problem("bad", "No events are arriving", detail, fix, "firstlightfeedlagging", scene.now - lag)


def _models(scene: Scene) -> Iterator[Problem]:
    status = scene.status
    for alert in status["alerts"].values():
        fix = "See the Models page."
        yield Problem("bad", "The gate raised an alert", alert["message"], fix, "firstlightgatealert", alert["at"])
    for model, hold in status["holds"].items():
        title, detail = f"Promotions of {model} are on hold", "Rolled back by {by}: {reason}".format(**hold)
        command = f"firstlight rollback {model} --release"
        yield Problem("warn", title, detail, "Once the cause is fixed:", "firstlightpromotionheld", None, command)
    if not status["champions"]:
        detail, fix = "The bandit fills the slot alone.", "Once the log has clicks:"
        yield Problem(
            "warn", "No model is serving yet", detail, fix, "firstlightnochampion", None, "firstlight run daily"
        )
    for model, ages in status["ages_s"].items():
        if ages["model"] > MAX_MODEL_AGE_S.get(model, float("inf")):
            title, detail = f"The {model} champion is old", f"It was promoted {ages['model'] / 3_600:,.0f} hours ago."
            fix = "See whether its runs fail, or the gate refuses them."
            yield Problem("warn", title, detail, fix, "firstlightmodelstale")
