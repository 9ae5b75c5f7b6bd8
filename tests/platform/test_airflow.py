"""One story on a real scheduler, API server, DAG processor, MLflow server and Firstlight server.

Starting them is dear, so the story is one test, and each chapter goes on from the last.
"""

import json
import signal
import sqlite3
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import httpx
import psutil
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from tests.conftest import run_cli
from tests.platform.live import Airflow, ended, path_of, until, up
from tests.platform.loopback import Kubeflow, Webhook, listening
from tests.server import recommend

from firstlight.data.importing import import_table
from firstlight.data.records import Records
from firstlight.jobs.promote import promotion_lock
from firstlight.jobs.runs import Run, epoch
from firstlight.registry.versions import Registry
from firstlight.runtime import releases
from firstlight.schema import moment
from firstlight.simulation.world import World, WorldConfig

# A cluster policy sets the DAGs in the simulated world's January: of scheduled runs, it leaves one hourly run.
# Later hours are manual runs with no logical date, which work as of their `run_after`.
POLICY = """
from datetime import UTC, datetime, timedelta

def dag_policy(dag):
    hourly = dag.dag_id == "firstlight_hourly"
    dag.start_date = datetime(2026, 1, 19 if hourly else 1, tzinfo=UTC)
    dag.catchup = hourly
    dag.end_date = datetime(2026, 1, 19, tzinfo=UTC)

def task_policy(task):
    task.retry_delay = timedelta(seconds=1)
    if task.task_id == "wait_for_marker":
        task.poke_interval = 10
"""
SETTINGS = """
[platform]
inbox = "inbox"
marker = "events/%Y-%m-%d/%H/_SUCCESS"
approval_hours = 1
hourly_deadline_minutes = 0.1
"""
TRAINED = dict.fromkeys(["wait_for_marker", "import_files", "pipeline", "outcome"], "success")


def hour(n):
    return f"2026-01-19T{n:02}:00:00Z"


class Story:
    """`twin` has the same log, and goes through the same hours by `firstlight run`."""

    def __init__(self, home, twin, stack):
        self.home, self.twin, self.world = home, twin, World(WorldConfig())
        self.webhook, self.kubeflow = Webhook(), Kubeflow()
        self.configure()
        (home.folder("airflow") / "config").mkdir()
        (home.folder("airflow") / "config" / "airflow_local_settings.py").write_text(POLICY)
        # As on a cluster, models' files go through the MLflow server.
        self.registry = Registry(home)
        with closing(sqlite3.connect(home.folder("mlflow") / "mlflow.db")) as db, db:
            db.execute("UPDATE experiments SET artifact_location = 'mlflow-artifacts:/1' WHERE name = 'firstlight'")
        connection = {
            "conn_type": "http",
            "host": stack.enter_context(listening(self.kubeflow)),
            "password": Kubeflow.TOKEN,
        }
        env = {
            "FIRSTLIGHT_PLATFORM__WEBHOOK_URL": stack.enter_context(listening(self.webhook)),
            "AIRFLOW_CONN_KUBEFLOW": json.dumps(connection),
            "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3600",
            "AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT": "300",
            "AIRFLOW__DAG_PROCESSOR__DAG_FILE_PROCESSOR_TIMEOUT": "300",
        }
        self.process, self.services = stack.enter_context(up(home, f"--at={hour(3)}", env=env))
        self.airflow = Airflow(*self.services["Airflow"])
        address, key = self.services["Firstlight"]
        headers = {"Authorization": f"Bearer {Path(key).read_text().strip()}"}
        self.server = stack.enter_context(httpx.Client(base_url=address, headers=headers, timeout=60, trust_env=False))
        until(lambda: self.airflow("GET", "/dags")["total_entries"] == 5 or self.no_import_errors())

    def no_import_errors(self):
        errors = self.airflow("GET", "/importErrors")["import_errors"]
        assert not errors, errors

    def configure(self, more=""):
        (self.home.path / "firstlight.toml").write_text(SETTINGS + more)

    def drop(self, name, **tables):
        for stream, table in tables.items():
            folder = self.home.path / "inbox" / stream / name
            folder.mkdir(parents=True, exist_ok=True)
            pq.write_table(table, folder / "part-0.parquet")

    def complete(self, name):
        (self.home.path / "inbox" / "events" / name / "_SUCCESS").touch()

    def next_hour(self):
        step, name = self.world.step(), f"{moment(self.world.now - 1):%Y-%m-%d/%H}"
        self.drop(name, items=step.items, events=step.events)
        for stream, table in step._asdict().items():
            import_table(self.twin, stream, table)
        return name

    def served(self):
        # A shadow request is no impression, so the log stays the twin's.
        return recommend(self.server, "u1", shadow=True)["versions"]

    def same_verdict_as_the_command(self, run, *models):
        ours, theirs = self.airflow.facts(run)["models"], Records(self.twin).log.controls("verdicts")
        for model in models:
            keys = ("version", "champion", "verdict", "reasons")
            assert [ours[model][key] for key in keys] == [theirs[model][key] for key in keys]

    def index_run(self, number):
        run = until(lambda: self.airflow.runs("index", "asset_triggered")[number - 1 :])[0]
        assert self.airflow.finish(run) == {"pipeline": "success"}
        return self.airflow.facts(run)


def everything_listens_on_loopback_behind_a_login(story):
    family = story.process.children(recursive=True)
    sockets = [each for each in psutil.net_connections() if each.pid in [member.pid for member in family]]
    listeners = {f"http://{each.laddr.ip}:{each.laddr.port}" for each in sockets if each.status == "LISTEN"}
    assert listeners == {address for address, _ in story.services.values()}
    for name, path in {"MLflow": "/api/2.0/mlflow/registered-models/search", "Airflow": "/api/v2/dags"}.items():
        assert httpx.get(story.services[name][0] + path, trust_env=False).status_code == 401
    assert story.served() == {}


def a_manual_daily_run_promotes_and_the_server_swaps(story):
    items, users, events = story.world.warm_up(14)
    story.drop("2026-01-18/22", items=items, users=users, events=events)
    story.complete("2026-01-18/22")
    end = moment(Records(story.twin).at(None)).isoformat()
    start = "2026-01-18T00:00:00Z"
    run = story.airflow.trigger("daily", start, data_interval_start=start, data_interval_end=end)
    story.airflow.unpause("index")
    assert story.airflow.finish(run) == TRAINED | {"promoted": "success"}
    story.same_verdict_as_the_command(run, "two_tower", "ranker")
    until(lambda: story.served() == {"two_tower": "1", "ranker": "1"})

    address, password = story.services["MLflow"]
    alias = f"{address}/api/2.0/mlflow/registered-models/alias?name=firstlight.ranker&alias=champion"
    assert httpx.get(alias, auth=("admin", password), trust_env=False).json()["model_version"]["version"] == "1"
    assert list((story.home.folder("mlflow") / "served").rglob("*.onnx"))

    refreshed = story.index_run(1)
    assert (refreshed["at"], list(refreshed["indexes"])) == (epoch(end), ["two_tower"])


def a_scheduled_hourly_run_waits_for_its_marker(story):
    name = story.next_hour()
    story.airflow.unpause("hourly")
    (run,) = until(lambda: story.airflow.runs("hourly", "scheduled"))
    until(lambda: story.airflow.tasks(run)["wait_for_marker"] == "up_for_reschedule")
    until(lambda: run["dag_run_id"] in [body["run_id"] for body in story.webhook.of("missed_deadline")])
    assert "firstlight_daily" not in [body["dag_id"] for body in story.webhook]
    assert story.airflow.tasks(run)["import_files"] is None
    story.complete(name)
    run_cli(story.twin.path, "run", "hourly", "--at", hour(1))

    assert story.airflow.finish(run) == TRAINED | {"promoted": "success"}
    assert story.airflow.facts(run)["at"] == epoch(hour(1))
    story.same_verdict_as_the_command(run, "realtime")
    until(lambda: story.served().get("realtime") == "1")
    assert story.index_run(2)["indexes"].keys() == {"two_tower", "realtime"}


def a_rejected_model_leaves_the_champion(story):
    story.complete(story.next_hour())
    story.configure("[gate]\nmin_duic = 1e6\n")
    run = story.airflow.trigger("hourly", run_after=hour(2))
    run_cli(story.twin.path, "run", "hourly", "--at", hour(2), status=3, env={"FIRSTLIGHT_GATE__MIN_DUIC": "1e6"})
    assert story.airflow.finish(run) == TRAINED | {"gate_rejected": "success"}
    story.same_verdict_as_the_command(run, "realtime")
    assert "promoted" not in story.airflow.facts(run)["models"]["realtime"], "the promote step must not run"
    assert story.served()["realtime"] == story.registry.aliases("realtime")["champion"] == "1"
    (told,) = story.webhook.of("gate_rejected")
    assert "realtime version 2 was rejected" in told["text"]
    story.configure()


def an_inconclusive_version_waits_for_approval(story):
    # To spare a training, the task finds its run already finished, as a retry would, with version 2 undecided.
    story.registry.tag("realtime", "2", "verdict", "inconclusive")
    undecided = {"realtime": {"version": "2", "verdict": "inconclusive", "reasons": ["Too few requests."]}}
    Run(story.home, "firstlight_hourly/undecided/0").note(at=epoch(hour(2)), models=undecided, finished=True)
    story.airflow.unpause("approval")
    run = story.airflow.trigger("hourly", run_after=hour(2), dag_run_id="undecided")
    assert story.airflow.finish(run) == TRAINED | {"gate_inconclusive": "success", "ask_for_approval": "success"}
    (story.approval,) = story.airflow.runs("approval", "operator_triggered")
    until(lambda: story.airflow.tasks(story.approval)["wait_for_approval"] == "awaiting_input")


def a_bad_batch_stops_its_dag_before_training(story):
    events = story.world.step().events
    in_ms = events.set_column(events.column_names.index("dwell_s"), "dwell_s", pc.multiply(events["dwell_s"], 1000))
    story.drop("2026-01-19/02", events=in_ms)
    story.complete("2026-01-19/02")
    run = story.airflow.trigger("hourly", run_after=hour(3))
    assert story.airflow.finish(run) == TRAINED | {"data_check_failed": "failed"}
    assert story.airflow.facts(run).keys() == {"at", "stopped", "finished"}
    assert str(story.registry.get("realtime", "latest").version) == "2"
    (told,) = until(lambda: story.webhook.of("data_check_failed"))
    assert "dwell" in told["text"]
    assert story.webhook.of("failed") == []


def an_approval_promotes_under_the_approvers_name(story):
    question = f"{path_of(story.approval)}/taskInstances/wait_for_approval/-1/hitlDetails"
    assert "realtime version 2" in story.airflow("GET", question)["subject"]
    story.airflow("PATCH", question, chosen_options=["Approve"], params_input={})
    assert story.airflow.finish(story.approval) == {"wait_for_approval": "success", "approve": "success"}
    until(lambda: story.served()["realtime"] == "2")
    assert releases.champions(Records(story.home))["realtime"]["by"] == "admin"
    assert story.index_run(3)["at"] == epoch(hour(2))


def a_backfill_gets_its_own_time_and_replaces_nothing(story):
    before, start = releases.champions(Records(story.home)), "2026-01-18T10:30:00Z"
    story.airflow("POST", "/backfills", dag_id="firstlight_index", from_date=start, to_date=start)
    (run,) = until(lambda: story.airflow.runs("index", "backfill"))
    assert story.airflow.finish(run) == {"pipeline": "success"}
    assert story.airflow.facts(run)["at"] == epoch("2026-01-18T11:30:00Z")
    assert releases.champions(Records(story.home)) == before


def the_watch_reports_an_alias_moved_by_hand(story):
    story.registry.alias("realtime", "champion", "1")
    run = story.airflow.trigger("experiments", run_after=hour(3))
    assert story.airflow.finish(run) == dict.fromkeys(["analyze", "watch", "send_alerts"], "success")
    assert story.registry.aliases("realtime")["champion"] == "2"
    assert ["moved by hand" in told["text"] for told in story.webhook.of("alert")] == [True]


def a_killed_task_stops_its_local_run(story):
    def runner_and_step():
        found = []
        for member in story.process.children(recursive=True):
            with suppress(psutil.Error):
                found += [member] if "firstlight_index/killed" in " ".join(member.cmdline()) else []
        return found if len(found) > 1 else None

    # The step cannot end while this lock is held.
    with promotion_lock(story.home):
        run = story.airflow.trigger("index", run_after=hour(3), dag_run_id="killed")
        running = until(runner_and_step)
        story.airflow("PATCH", f"{path_of(run)}/taskInstances/pipeline", new_state="failed")
        until(lambda: ended(running))
    assert story.airflow.finish(run) == {"pipeline": "failed"}
    until(lambda: not list(story.home.folder("runs").iterdir()))


def on_a_cluster_a_run_that_times_out_is_stopped_and_tried_again(story):
    story.configure('kubeflow_connection = "kubeflow"\ntimeout_minutes = 1\n')
    story.kubeflow.fate = lambda run: "RUNNING" if len(story.kubeflow.runs) == 1 else "FAILED"
    run = story.airflow.trigger("index", run_after=hour(3), dag_run_id="remote")
    assert story.airflow.finish(run) == {"pipeline": "failed"}
    assert [remote["state"] for remote in story.kubeflow.runs] == ["CANCELING", "FAILED"]
    assert epoch(story.kubeflow.runs[0]["runtime_config"]["parameters"]["at"]) == epoch(hour(3))
    until(lambda: [told for told in story.webhook.of("failed") if "is FAILED" in told["text"]])


def ctrl_c_stops_everything(story):
    family = story.process.children(recursive=True)
    story.process.send_signal(signal.SIGINT)
    assert story.process.wait(300) == 0
    until(lambda: ended(family))


@pytest.mark.slow
def test_the_platform(home, trained_home):
    with ExitStack() as stack:
        story = Story(home, trained_home, stack)
        everything_listens_on_loopback_behind_a_login(story)
        a_manual_daily_run_promotes_and_the_server_swaps(story)
        a_scheduled_hourly_run_waits_for_its_marker(story)
        a_rejected_model_leaves_the_champion(story)
        an_inconclusive_version_waits_for_approval(story)
        a_bad_batch_stops_its_dag_before_training(story)
        an_approval_promotes_under_the_approvers_name(story)
        a_backfill_gets_its_own_time_and_replaces_nothing(story)
        the_watch_reports_an_alias_moved_by_hand(story)
        a_killed_task_stops_its_local_run(story)
        on_a_cluster_a_run_that_times_out_is_stopped_and_tried_again(story)
        ctrl_c_stops_everything(story)
