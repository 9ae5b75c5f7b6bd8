"""The Airflow operator that runs a Kubeflow pipeline. It is imported when DAGs are parsed, so it starts light."""

import subprocess
import sys
from collections.abc import Callable
from typing import Any

import psutil
from airflow.sdk import BaseOperator, Connection, Context

from firstlight.errors import InputError, Stopped
from firstlight.home import Home
from firstlight.orchestration.processes import stop


def run_at(context: Context) -> float:
    """The end of the data interval. A run has none if an asset began it, or someone who gave no logical date."""
    run = context["dag_run"]
    if run.data_interval_end:
        return run.data_interval_end.timestamp()
    promotions = [event.extra for events in context["triggering_asset_events"].values() for event in events]
    return max((float(extra["at"]) for extra in promotions if "at" in extra), default=run.run_after.timestamp())


class PipelineOperator(BaseOperator):
    """Runs `daily`, `hourly` or `index`, and returns what the run noted: see `firstlight.jobs.runs`."""

    def __init__(self, *, home: Home, pipeline: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.home, self.pipeline = home, pipeline
        self._stop: Callable[[], None] = lambda: None

    def execute(self, context: Context) -> dict[str, Any]:
        from firstlight.jobs.runs import Run
        from firstlight.orchestration.pipelines import arguments, failure, sweep

        # A retry keeps the name, and so finds its run. Clearing changes it, and so starts again from the data checks.
        dag_run, at = context["dag_run"], run_at(context)
        run = Run(self.home, f"{dag_run.dag_id}/{dag_run.run_id}/{dag_run.clear_number}")
        if connection := self.home.settings.platform.kubeflow_connection:
            from firstlight.orchestration.cluster import connect

            found = Connection.get(connection)
            remote = connect(run, _address(found), found.password, found.extra_dejson)
            self._stop = remote.stop
            remote.execute(self.pipeline, at)
        else:
            options = [f"--name={run.name}", f"--at={arguments(run, at)['at']}", f"--home={self.home.path}"]
            command = [sys.executable, "-m", "firstlight", "pipeline", "run", self.pipeline, *options]
            # Airflow would show the runner's progress on standard error as errors.
            process = psutil.Popen(command, stderr=subprocess.STDOUT)
            self._stop = lambda: stop([process])
            status = process.wait()
            sweep(self.home)
            if status not in (0, Stopped.exit_status):
                raise failure(run, f"The {self.pipeline} pipeline failed.")
        if "at" not in (facts := run.facts()):
            raise failure(run, f"The pipeline noted nothing in {self.home.path}. Its steps must share this home.")
        return facts

    def on_kill(self) -> None:
        self._stop()


def _address(connection: Connection) -> str:
    """As Airflow's HTTP connections are read: the host may be a whole address, and the schema is the protocol."""
    if not connection.host:
        raise InputError(f"The connection {connection.conn_id} has no host. Give it the address of Kubeflow's API.")
    host = connection.host if "://" in connection.host else f"{connection.schema or 'https'}://{connection.host}"
    return f"{host}:{connection.port}" if connection.port else host
