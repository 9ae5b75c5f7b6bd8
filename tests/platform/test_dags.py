import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

# What the `airflow` extra does not install cannot be imported here.
WORKER = """
import json, runpy, sys
sys.modules.update(dict.fromkeys(["tensorflow", "keras", "tf2onnx", "feast", "great_expectations"]))
from airflow.sdk.definitions._internal.contextmanager import DagContext

DagContext.current_autoregister_module_name = "__main__"
runpy.run_path(sys.argv[1])
heavy = {"numpy", "pandas", "pyarrow", "mlflow", "kfp", "onnxruntime", "scann", "duckdb"} & sys.modules.keys()
dags = {}
for dag, _ in DagContext.autoregistered_dags:
    dag.validate()
    guarded = all(task.on_failure_callback and task.retries and task.execution_timeout for task in dag.tasks)
    dags[dag.dag_id] = [bool(dag.doc_md), bool(dag.deadline), dag.catchup, dag.max_active_runs, guarded]

import firstlight.jobs.approve, firstlight.jobs.experiments, firstlight.jobs.inbox, firstlight.jobs.watch
import firstlight.orchestration.cluster
print(json.dumps([sorted(heavy), dags]))
"""


def test_the_dags_parse_with_no_ml_library_and_a_worker_needs_no_training_library(home):
    env = {
        "FIRSTLIGHT_HOME": str(home.path),
        "FIRSTLIGHT_INSTANCE": "clips",
        "AIRFLOW_HOME": str(home.path / "airflow"),
    }
    command = [sys.executable, "-c", WORKER, home.path / "dags" / "firstlight_dags.py"]
    result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    heavy, dags = json.loads(result.stdout.splitlines()[-1])
    assert heavy == []
    assert dags == {
        f"clips_{name}": [True, True, False, 1, True] for name in ("hourly", "daily", "index", "experiments")
    }
