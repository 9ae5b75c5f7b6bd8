"""The real `kfp.Client`, against a stand-in. The time-out of an Airflow task is in test_airflow.py."""

import kfp_server_api
import pytest
from tests.platform.loopback import Kubeflow, listening

from firstlight.errors import FirstlightError
from firstlight.jobs.runs import Run
from firstlight.orchestration import cluster

pytestmark = pytest.mark.filterwarnings("ignore:This client only works")


@pytest.fixture
def kubeflow(home, monkeypatch):
    monkeypatch.setattr(cluster, "POLL_S", 0)
    kubeflow = Kubeflow()
    with listening(kubeflow) as address:
        kubeflow.task = lambda name="a", token=Kubeflow.TOKEN, **extra: cluster.connect(
            Run(home, name), address, token, extra
        )
        yield kubeflow


def crash(run):
    raise KeyboardInterrupt


def abandon(kubeflow, monkeypatch):
    """A task that submits its run and then dies."""
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cluster.time, "sleep", crash)
        kubeflow.task().execute("index", 0)


def test_a_run_is_submitted_with_its_time_and_account_and_awaited(kubeflow, tmp_path):
    states = iter(["PENDING", "RUNNING", "SUCCEEDED"])
    kubeflow.fate = lambda run: next(states)
    (tmp_path / "token").write_text(Kubeflow.TOKEN)
    kubeflow.task(token=None, token_file=str(tmp_path / "token"), namespace="feeds").execute("hourly", 3_600)
    (run,), (experiment,) = kubeflow.runs, kubeflow.experiments
    assert (run["state"], run["service_account"], experiment["namespace"]) == (
        "SUCCEEDED",
        "firstlight-pipeline",
        "feeds",
    )
    assert run["runtime_config"]["parameters"] == {"at": "1970-01-01T01:00:00+00:00", "run": "a"}
    assert run["pipeline_spec"]["pipeline_spec"]["pipelineInfo"]["name"] == "firstlight-hourly"


def test_a_retry_finds_its_run_whether_going_or_done(kubeflow, monkeypatch):
    abandon(kubeflow, monkeypatch)
    for _ in range(2):
        kubeflow.task().execute("index", 0)
    assert [run["state"] for run in kubeflow.runs] == ["SUCCEEDED"]
    kubeflow.task("b").execute("index", 0)
    assert (len(kubeflow.runs), len(kubeflow.experiments)) == (2, 1)


@pytest.mark.parametrize("state", ["FAILED", "CANCELED"])
def test_a_lost_run_fails_with_its_cause_and_a_retry_starts_anew(kubeflow, home, state):
    kubeflow.fate = lambda run: Run(home, "a").note(error="There are no positives.") or state
    with pytest.raises(FirstlightError, match=f"is {state}. There are no positives"):
        kubeflow.task().execute("index", 0)
    kubeflow.fate = lambda run: "SUCCEEDED"
    kubeflow.task().execute("index", 0)
    assert [run["state"] for run in kubeflow.runs] == [state, "SUCCEEDED"]


def test_stopping_ends_only_the_tasks_own_run(kubeflow, monkeypatch):
    abandon(kubeflow, monkeypatch)
    kubeflow.task("b").stop()
    assert kubeflow.runs[0]["state"] == "PENDING"
    kubeflow.task().stop()
    assert kubeflow.runs[0]["state"] == "CANCELING"


def test_a_wrong_token_is_refused(kubeflow):
    with pytest.raises(kfp_server_api.ApiException, match="401"):
        kubeflow.task(token="another")
