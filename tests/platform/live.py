"""A real `firstlight up`, and the calls that a person would make to its Airflow."""

import os
import re
import signal
import sys
import time
from contextlib import contextmanager, suppress

import httpx
import psutil
from tests.server import free_port

from firstlight.orchestration.processes import stop

LIMIT_S = 1_200


def until(condition):
    """Wait, gently: each look costs Airflow's API server some work. The limit only stops a hang."""
    deadline = time.monotonic() + LIMIT_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(2)
    return result


def ended(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True


class Airflow:
    def __init__(self, address, password):
        self._client = httpx.Client(base_url=address, timeout=120, trust_env=False, headers={"Connection": "close"})
        token = self._client.post("/auth/token", json={"username": "admin", "password": password}).json()
        self._client.headers["Authorization"] = f"Bearer {token['access_token']}"

    def __call__(self, method, path, **body):
        answer = self._client.request(method, f"/api/v2{path}", json=body or None)
        assert answer.is_success, answer.text
        return answer.json()

    def unpause(self, dag):
        self("PATCH", f"/dags/firstlight_{dag}", is_paused=False)

    def trigger(self, dag, logical_date=None, **body):
        self.unpause(dag)
        return self("POST", f"/dags/firstlight_{dag}/dagRuns", logical_date=logical_date, **body)

    def runs(self, dag, kind):
        found = self("GET", f"/dags/firstlight_{dag}/dagRuns?order_by=id")["dag_runs"]
        return [run for run in found if run["run_type"] == kind]

    def tasks(self, run):
        found = self("GET", f"{path_of(run)}/taskInstances")["task_instances"]
        return {task["task_id"]: task["state"] for task in found if task["state"] != "skipped"}

    def finish(self, run):
        """The state of each task that was not skipped, once the run has ended."""
        until(lambda: self("GET", path_of(run))["state"] in ("success", "failed"))
        return self.tasks(run)

    def facts(self, run):
        return self("GET", f"{path_of(run)}/taskInstances/pipeline/xcomEntries/return_value?deserialize=true")["value"]


def path_of(run):
    return f"/dags/{run['dag_id']}/dagRuns/{run['dag_run_id']}"


@contextmanager
def up(home, *arguments, env):
    """Yields the process, and the address and login that it printed for each service."""
    ports = [f"--{name}={free_port()}" for name in ("port", "airflow-port", "mlflow-port")]
    printed = home.path / "up.out"
    with printed.open("w") as output:
        command = [sys.executable, "-m", "firstlight", "up", f"--home={home.path}", *ports, *arguments]
        process = psutil.Popen(command, env=os.environ | env, stdout=output, stderr=output)
    try:
        until(lambda: process.poll() is not None or "Ctrl-C" in printed.read_text())
        assert process.poll() is None, printed.read_text()
        services = re.findall(r"^(\w+) +(http\S+) .* (\S+)$", printed.read_text(), re.MULTILINE)
        yield process, {name: (address, login) for name, address, login in services}
    finally:
        if process.poll() is None:
            process.send_signal(signal.SIGINT)
            psutil.wait_procs([process], 120)
            stop([process])
