"""Firstlight's Airflow DAGs, for the home that $FIRSTLIGHT_HOME names. Schedules are in its `platform` settings."""

from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from airflow.providers.standard.operators.hitl import ApprovalOperator
from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
from airflow.sdk import (
    DAG,
    Asset,
    AssetOrTimeSchedule,
    CronDataIntervalTimetable,
    DeadlineAlert,
    DeadlineReference,
    SyncCallback,
    chain,
)

from firstlight.home import Home
from firstlight.orchestration import notify, tasks
from firstlight.orchestration.operators import PipelineOperator

home = Home.open()
instance, settings = home.settings.instance, home.settings.platform
champions = Asset(f"{instance}_champions")
timeout = timedelta(minutes=settings.timeout_minutes)


def every(cron: str) -> CronDataIntervalTimetable:
    """A plain cron string would give runs no data interval."""
    return CronDataIntervalTimetable(cron, timezone="UTC")


def dag(name: str, schedule: Any, deadline_minutes: float | None, runbook: str, max_active_runs: int = 1) -> DAG:
    late = SyncCallback(notify.missed_deadline, {"home": str(home.path)})
    return DAG(
        f"{instance}_{name}",
        schedule=schedule,
        catchup=False,
        max_active_runs=max_active_runs,
        tags={instance},
        doc_md=(Path(__file__).parent / "runbooks" / f"{runbook}.md").read_text("utf-8"),
        deadline=DeadlineAlert(DeadlineReference.DAGRUN_QUEUED_AT, timedelta(minutes=deadline_minutes), late)
        if deadline_minutes
        else None,
        default_args={
            "owner": instance,
            "queue": settings.queue,
            "retries": settings.retries,
            "retry_delay": timedelta(minutes=1),
            "execution_timeout": timeout,
            "on_failure_callback": partial(notify.failed, home),
        },
    )


def training(name: str, cron: str, deadline_minutes: float) -> None:
    with dag(name, every(cron), deadline_minutes, "training"):
        before = [tasks.wait_for_marker(home, timeout)] if settings.marker else []
        before += [tasks.import_files(home)] if settings.inbox else []
        pipeline = PipelineOperator(task_id="pipeline", home=home, pipeline=name, max_active_tis_per_dag=1)
        facts: Any = pipeline.output
        inconclusive = tasks.gate_inconclusive(home, facts)
        chain(*before, pipeline)
        tasks.outcome(facts) >> [
            tasks.data_check_failed(facts),
            tasks.gate_rejected(home, facts),
            inconclusive,
            tasks.promoted(champions, facts),
            tasks.not_promoted(facts),
        ]
        if settings.approval_hours:
            # The wait is another DAG's, so that this run ends and the next can start.
            ask = TriggerDagRunOperator.partial(
                task_id="ask_for_approval", trigger_dag_id=f"{instance}_approval", logical_date=None
            )
            ask.expand(conf=inconclusive)


training("hourly", settings.hourly_schedule, settings.hourly_deadline_minutes)
training("daily", settings.daily_schedule, settings.daily_deadline_minutes)

on_promotion = AssetOrTimeSchedule(assets=champions, timetable=every(settings.index_schedule), batch_asset_events=True)
with dag("index", on_promotion, settings.hourly_deadline_minutes, "index"):
    PipelineOperator(task_id="pipeline", home=home, pipeline="index")

with dag("experiments", every(settings.experiments_schedule), settings.hourly_deadline_minutes, "experiments"):
    tasks.analyze(home)
    watched = tasks.watch(home)
    tasks.champions_changed(champions, watched)
    watched >> tasks.send_alerts(home)

if settings.approval_hours:
    with dag("approval", None, None, "approval", max_active_runs=256):
        answer = ApprovalOperator(
            task_id="wait_for_approval",
            subject="Promote {{ dag_run.conf.model }} version {{ dag_run.conf.version }}? The gate could not decide.",
            body="{% for reason in dag_run.conf.reasons %}- {{ reason }}\n{% endfor %}",
            defaults=ApprovalOperator.REJECT,
            response_timeout=timedelta(hours=settings.approval_hours),
        )
        tasks.approve(home, champions, answer.output)
