"""The live gate: a candidate serves one arm of a co-diverted experiment, until real traffic decides."""

from typing import Any

from firstlight.data.records import Records
from firstlight.errors import InputError
from firstlight.evaluation.live import canary_outcome
from firstlight.evaluation.verdict import Outcome
from firstlight.jobs import experiments as job
from firstlight.jobs.aliases import CANARIES, reconcile
from firstlight.jobs.audit import note
from firstlight.registry.versions import Registry
from firstlight.runtime import experiments, releases
from firstlight.runtime.experiments import Arm, Design
from firstlight.schema import DAY

# An hourly model is replaced long before a day of traffic could judge it.
DAILY_MODELS = ("two_tower", "ranker")


def wanted(records: Records, model: str, version: str) -> bool:
    champion = releases.champions(records).get(model, {}).get("version")
    return records.home.settings.gate.live and model in DAILY_MODELS and champion not in (None, version)


def start(records: Records, registry: Registry, model: str, version: str) -> str:
    """Make a version the challenger if it can be, and say what happened. The caller holds the promotion lock."""
    label, rules = f"{model} version {version}", records.home.settings.gate
    if running := records.log.controls(CANARIES).get(model):
        return f"{model} version {running['version']} is in a canary, which must end before another version starts one."
    name = f"canary-{model}-{version}-{len(experiments.stored(records.log)) + 1}"
    arms = (Arm(name="champion"), Arm.model_validate({"name": "challenger", "models": {model: version}}))
    canary = {"version": version, "champion": releases.champions(records)[model]["version"], "experiment": name}
    # Noted first, so that a crash cannot leave an experiment running that no watch knows of.
    records.log.control(CANARIES, {model: canary | {"looks": 0}})
    try:
        job.create(records.home, Design(name=name, arms=arms, share=rules.canary_share), records.at(None))
    except InputError as error:
        records.log.control(CANARIES, {model: None})
        return f"{label} passed, but there is no room for its canary: {error}"
    note(records, model, "canary", version, "the gate", "It passed the offline gate.")
    reconcile(records, registry, model)
    return f"{label} is the challenger, in the experiment {name}."


def look(records: Records, model: str, canary: dict[str, Any], at: float) -> tuple[Outcome, str] | None:
    """A canary's outcome and why, or None while it goes on. Only a further whole day of data makes a new look."""
    settings, experiment = records.home.settings, experiments.stored(records.log).get(canary["experiment"])
    champion = releases.champions(records)[model]["version"]
    if champion == canary["version"]:
        return "pass", "It is already the champion."
    if champion != canary["champion"]:
        return "inconclusive", "The champion changed during its canary."
    if experiment is None or experiment.end is not None:
        return "inconclusive", "Its experiment was stopped."
    if Registry(records.home).get(model, canary["version"]).tags.get("verdict") == "reject":
        return "reject", "It was rejected during its canary."
    days = min(int((min(at, records.at(None)) - experiment.start) // DAY), settings.gate.canary_days)
    if days <= canary["looks"]:
        return None
    results = job.analyze(records.home, experiment.name, experiment.start + days * DAY)["results"]
    outcome, why = canary_outcome(results, settings.gate)
    if outcome == "inconclusive" and days < settings.gate.canary_days:
        records.log.control(CANARIES, {model: canary | {"looks": days, "so_far": why}})
        return None
    return outcome, f"After day {days} of its canary: {why}"


def end(records: Records, registry: Registry, model: str, outcome: Outcome, why: str, at: float) -> None:
    canary = records.log.controls(CANARIES)[model]
    if canary["experiment"] in experiments.stored(records.log):
        job.stop(records.home, canary["experiment"], at)
    registry.tag(model, canary["version"], f"canary_{outcome}", why)
    if outcome != "pass":
        registry.tag(model, canary["version"], "verdict", outcome)
        note(records, model, "withdraw", canary["version"], "the live gate", why)
    records.log.control(CANARIES, {model: None})
    reconcile(records, registry, model)
