"""The DAGs' small tasks. Each function adds one to the DAG in hand; the jobs are imported only when it runs."""

import logging
from datetime import timedelta
from typing import Any

from airflow.sdk import Asset, get_current_context, task
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from firstlight.errors import InputError, Stopped
from firstlight.home import Home
from firstlight.orchestration.notify import notify
from firstlight.orchestration.operators import run_at

log = logging.getLogger(__name__)

Facts = dict[str, Any]
_SENT = "alerts_sent"


def wait_for_marker(home: Home, timeout: timedelta) -> Any:
    @task.sensor(mode="reschedule", poke_interval=30, timeout=timeout.total_seconds())
    def wait_for_marker() -> bool:
        from firstlight.jobs.inbox import Inbox

        return Inbox(home).is_complete(run_at(get_current_context()))

    return wait_for_marker()


def import_files(home: Home) -> Any:
    @task(multiple_outputs=False)
    def import_files() -> dict[str, int]:
        from firstlight.jobs.inbox import Inbox

        try:
            return Inbox(home).import_new()
        except InputError as error:
            raise AirflowFailException(str(error)) from None

    return import_files()


@task.branch
def outcome(facts: Facts) -> list[str]:
    """The tasks that name what happened. There are none when an hour held nothing new."""
    return ["data_check_failed"] if "stopped" in facts else sorted(set(map(_ending, _models(facts))))


def _ending(model: Facts) -> str:
    if model["verdict"] == "pass":
        return "promoted" if model["promoted"] else "not_promoted"
    return "gate_rejected" if model["verdict"] == "reject" else "gate_inconclusive"


def _models(facts: Facts, ending: str | None = None) -> list[Facts]:
    models = [{"model": name, "at": facts["at"], **model} for name, model in facts.get("models", {}).items()]
    return [model for model in models if ending in (None, _ending(model))]


@task
def data_check_failed(facts: Facts) -> None:
    raise AirflowFailException(f"{facts['stopped']} Nothing was trained, and servers keep their models.")


def gate_rejected(home: Home, facts: Any) -> Any:
    return _report(home, "gate_rejected", "was rejected", facts)


def gate_inconclusive(home: Home, facts: Any) -> Any:
    return _report(home, "gate_inconclusive", "could not be judged", facts)


def _report(home: Home, ending: str, words: str, facts: Any) -> Any:
    @task(task_id=ending)
    def report(facts: Facts) -> list[Facts]:
        models = _models(facts, ending)
        for model in models:
            said = f"{model['model']} version {model['version']} {words}, and servers keep what they had."
            notify(home, ending, " ".join([said, *model["reasons"]]), get_current_context())
        return models

    return report(facts)


def promoted(champions: Asset, facts: Any) -> Any:
    @task(outlets=[champions])
    def promoted(facts: Facts) -> None:
        _announce(champions, _models(facts, "promoted"))

    return promoted(facts)


@task
def not_promoted(facts: Facts) -> None:
    for model in _models(facts, "not_promoted"):
        log.info("%s version %s passed. %s", model["model"], model["version"], model["reason"])


def _announce(champions: Asset, changes: list[Facts]) -> None:
    """The index DAG's run takes its time from this event."""
    versions = {change["model"]: change["version"] for change in changes}
    get_current_context()["outlet_events"][champions].extra = {"at": changes[0]["at"], "versions": versions}


def analyze(home: Home) -> Any:
    @task
    def analyze() -> list[str]:
        from firstlight.jobs.experiments import analyze_running

        return [result["name"] for result in analyze_running(home, run_at(get_current_context()))]

    return analyze()


def watch(home: Home) -> Any:
    @task
    def watch() -> list[Facts]:
        from firstlight.jobs.watch import watch

        context = get_current_context()
        if context["dag_run"].run_type == "backfill":
            raise AirflowSkipException("The watch acts on today's champions, so a backfill leaves it out.")
        return [{**action, "at": run_at(context)} for action in watch(home, run_at(context))]

    return watch()


def champions_changed(champions: Asset, actions: Any) -> Any:
    @task(outlets=[champions])
    def champions_changed(actions: list[Facts]) -> None:
        if not (changes := [action for action in actions if action["action"] in ("promoted", "rolled_back")]):
            raise AirflowSkipException("No champion changed.")
        _announce(champions, changes)

    return champions_changed(actions)


def send_alerts(home: Home) -> Any:
    # A watch that crashes may have raised an alert first.
    @task(trigger_rule="none_skipped")
    def send_alerts() -> None:
        from firstlight.data.log import EventLog

        events = EventLog(home)
        for alert in events.trail("alerts", after=events.controls(_SENT).get("until", 0)):
            if alert.value:
                notify(home, "alert", alert.value["message"], get_current_context())
            events.control(_SENT, {"until": alert.id})

    return send_alerts()


def approve(home: Home, champions: Asset, answer: Any) -> Any:
    @task(outlets=[champions])
    def approve(answer: Facts) -> None:
        from firstlight.jobs.approve import approve

        context = get_current_context()
        asked = dict(context["dag_run"].conf or {})
        try:
            approve(home, asked["model"], asked["version"], by=answer["responded_by_user"]["name"])
        except Stopped as error:
            notify(home, "approval_lapsed", str(error), context)
            raise AirflowSkipException(str(error)) from None
        _announce(champions, [asked])

    return approve(answer)
