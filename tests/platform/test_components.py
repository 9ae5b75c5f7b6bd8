"""The compiled pipelines, and steps called in this process. test_airflow.py runs the YAML from end to end."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest
import yaml
from components import steps
from kfp import dsl
from tests.conftest import run_cli
from tests.jobs.test_pipelines import CLICKS, ITEMS, USERS
from tests.records import click, store

from firstlight.errors import FirstlightError, Stopped
from firstlight.home import Home
from firstlight.jobs.approve import approve
from firstlight.jobs.promote import HOLDS
from firstlight.jobs.runs import Run
from firstlight.jobs.snapshot import Snapshot
from firstlight.jobs.train import train
from firstlight.orchestration.pipelines import compile_pipeline
from firstlight.registry.versions import Registry
from firstlight.runtime import releases


def test_every_step_is_uncached_retried_and_sized_and_only_training_takes_a_gpu(home, tmp_path):
    (home.path / "firstlight.toml").write_text('[platform]\nimage = "ours:1"\ngpu = "nvidia.com/gpu"\nretries = 3\n')
    spec, placement = yaml.safe_load_all(
        compile_pipeline(Home.open(home.path), "daily", tmp_path / "daily.yaml").read_text()
    )
    graphs = [part["dag"] for part in (spec["root"], *spec["components"].values()) if "dag" in part]
    tasks = [task for graph in graphs for task in graph["tasks"].values()]
    assert not [task for task in tasks if task.get("cachingOptions", {}).get("enableCache")]
    leaves = [task for task in tasks if "executorLabel" in spec["components"][task["componentRef"]["name"]]]
    assert {task["retryPolicy"]["maxRetryCount"] for task in leaves} == {3}

    containers = {name: each["container"] for name, each in spec["deploymentSpec"]["executors"].items()}
    assert containers.keys() == placement["platforms"]["kubernetes"]["deploymentSpec"]["executors"].keys()
    assert {(each["image"], each["resources"]["resourceMemoryLimit"]) for each in containers.values()} == {
        ("ours:1", "8Gi")
    }
    assert not [each for each in containers.values() if "pip install" in " ".join(each["command"])]
    assert {name for name, each in containers.items() if "accelerator" in each["resources"]} == {
        "exec-train",
        "exec-train-2",
    }

    guards = [
        task
        for task in tasks
        if "promote" in spec["components"][task["componentRef"]["name"]].get("dag", {}).get("tasks", {})
    ]
    assert [task["triggerPolicy"]["condition"].endswith("gate-Output'] == 'pass'") for task in guards] == [True, True]


@pytest.mark.slow
def test_features_and_the_place_in_the_log_survive_being_handed_on(home, tmp_path):
    store(home, items=ITEMS, events=CLICKS)
    before = Snapshot(home)
    dataset = before.dataset("ranker")
    before.save(tmp_path / "features")
    store(home, events=[click("late", "1", 5)])
    after = Snapshot.load(home, tmp_path / "features")
    assert after.exposures == before.exposures
    for field in dataclasses.fields(dataset):
        ours, theirs = getattr(dataset, field.name), getattr(after.dataset("ranker"), field.name)
        if field.name == "timelines":
            assert (ours.entries == theirs.entries).all() and (ours.user == theirs.user).all()
        else:
            assert ours == theirs if isinstance(ours, pa.Table | float | int) else (ours == theirs).all()


@pytest.mark.slow
def test_the_hourly_steps_with_nothing_new_or_a_line_that_moved(home, tmp_path, monkeypatch):
    def trained():
        Snapshot(home).save(tmp_path / "features")
        features, model = dsl.Dataset(uri=str(tmp_path / "features")), dsl.Model(uri=str(tmp_path / "model"))
        steps.train.python_func("r", "realtime", features, model, dsl.Metrics())
        indexed = dsl.Model(uri=str(tmp_path / "indexed"))
        steps.index.python_func("r", features, model, indexed, dsl.Metrics())
        return indexed

    monkeypatch.setenv("FIRSTLIGHT_HOME", str(home.path))
    store(home, items=ITEMS, events=CLICKS)
    assert steps.register.python_func("r", trained()) == "1"
    assert steps.register.python_func("r", trained()) == "1", "it has no verdict yet"
    Registry(home).tag("realtime", "1", "verdict", "inconclusive")
    assert steps.register.python_func("r", trained()) == "none"

    store(home, events=[click(USERS[0], "3", 900)])
    child = trained()
    Registry(home).tag("realtime", "1", "verdict", "reject")
    with pytest.raises(FirstlightError, match="no longer the last checkpoint"):
        steps.register.python_func("r", child)
    assert "no longer the last checkpoint" in Run(home, "r").facts()["error"]


@pytest.mark.slow
def test_a_late_approval_overrides_no_rejection_no_hold_and_no_newer_champion(home):
    records, registry = store(home, items=ITEMS, events=CLICKS), Registry(home)
    for _ in range(2):
        version = train(Snapshot(home), "realtime", from_scratch=True)["version"]
        registry.record("realtime", version, {"verdict": "inconclusive", "champion": None}, "")

    records.log.control(HOLDS, {"realtime": {"by": "someone", "reason": "a drop"}})
    with pytest.raises(Stopped, match="on hold"):
        approve(home, "realtime", "2", "someone")
    records.log.control(HOLDS, {"realtime": None})
    approve(home, "realtime", "2", "someone")
    with pytest.raises(Stopped, match="version 2, is newer"):
        approve(home, "realtime", "1", "someone")
    registry.tag("realtime", "1", "verdict", "reject")
    with pytest.raises(Stopped, match="now reject"):
        approve(home, "realtime", "1", "someone")
    assert releases.champions(records)["realtime"]["version"] == "2"


@pytest.mark.slow
def test_a_step_that_fails_on_the_local_runner_gives_its_cause(home):
    (home.folder("runs") / "daily-00.left-by-a-killed-run").mkdir()
    result = run_cli(home.path, "pipeline", "run", "index", status=1, env={"FIRSTLIGHT_PLATFORM__RETRIES": "0"})
    assert "The index pipeline failed. The log has no events" in result.stderr
    assert list(home.folder("runs").iterdir()) == []


@pytest.mark.slow
def test_the_mlflow_project_runs_a_pipeline(home, tmp_path):
    store(home, items=ITEMS, events=CLICKS)
    command = [sys.executable, "-m", "mlflow", "run", home.path / "mlflow", "--env-manager=local"]
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "MLFLOW_TRACKING_URI": home.tracking_uri,
    }
    parameters = [f"-Phome={home.path}", "-Ppipeline=index"]
    result = subprocess.run([*command, *parameters], env=env, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert (result.returncode, result.stdout) == (0, "No index changed.\n"), result.stderr
