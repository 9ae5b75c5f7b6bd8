import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from tests.conftest import run_cli
from tests.records import T0, click, item, shown, store
from tests.server import recommend, serving

from firstlight.data.records import Records
from firstlight.errors import InputError, Stopped
from firstlight.evaluation.holdout import SALT
from firstlight.features.online import OnlineUsers
from firstlight.jobs import pipelines
from firstlight.jobs.nominate import nominate
from firstlight.jobs.snapshot import Snapshot
from firstlight.jobs.train import train
from firstlight.registry.versions import Registry
from firstlight.runtime import releases
from firstlight.runtime.assignment import bucket
from firstlight.schema import DAY

pytestmark = pytest.mark.slow

USERS = [user for user in map("u{}".format, range(40)) if bucket(SALT, user) >= 0.1]
ITEMS = [item(str(n), topics=[str(n % 2)]) for n in range(5)]
CLICKS = [click(user, str((n + k) % 5), 10 * n + k) for n, user in enumerate(USERS) for k in (0, 2)]


def test_the_kuairand_log_goes_from_files_to_a_served_video(home, shared_data):
    (home.path / "firstlight.toml").write_text("[funnel]\nmax_age_days = 60\n")
    files = {"items": "video_features_basic", "users": "user_features", "events": "log_standard_4_22_to_5_08"}
    for stream, name in files.items():
        run_cli(home.path, "import", stream, shared_data / "kuairand" / f"{name}_pure.csv", "--preset", "kuairand")

    for k, expected in {1: [3_038, 3_285], 10: [339, 531], 100: [3, 8]}.items():
        metrics = json.loads(run_cli(home.path, "metrics", "--k", k, "--json").stdout)
        assert [day["duic"] for day in metrics["days"] if day["day"] in ("2022-04-26", "2022-05-01")] == expected
    assert (metrics["exposures"], metrics["positives"]) == (222_444, 83_837)
    assert metrics["dwell_s"] == pytest.approx(4_587_142.48, abs=0.01)
    assert metrics["prior"] == pytest.approx({"alpha": 2.9356, "beta": 4.6420}, abs=1e-4)

    assert "funnel.graduation = 27" in run_cli(home.path, "run", "daily").stderr
    assert json.loads(run_cli(home.path, "status", "--json").stdout)["champions"] == {"two_tower": "1", "ranker": "1"}
    with serving(home, "--at", "2022-05-08T16:00:00Z", env={"FIRSTLIGHT_FUNNEL__UNIFORM_SHARE": "0"}) as client:
        for user_id in ("712", "a stranger"):
            (video,) = recommend(client, user_id)["items"]
            assert video["nominator"] == "two_tower"
            assert client.get(f"/v1/items/{video['item_id']}").json()["stage"] in ("low", "middle")


def test_a_champion_has_its_lineage_and_loads_in_a_fresh_process(trained_home):
    registry = Registry(trained_home)
    run = registry.client.get_run(registry.get("two_tower", "1").run_id).data
    assert {"data_start", "data_end", "code_version"} <= run.tags.keys()
    assert (run.params["funnel.nominated"], run.metrics["index_recall"]) == ("50", 1)

    script = f"""
import json, mlflow, pandas
mlflow.set_tracking_uri({registry.uri!r})
model = mlflow.pyfunc.load_model("models:/firstlight.two_tower@champion")
rows = pandas.DataFrame({{"item_id": ["a", "b", "c"], "topics": [["x"], ["y"], []], "user_id": ["u", "u", "v"]}})
shapes = [model.predict(rows).shape, model.predict(rows, params={{"tower": "query"}}).shape]
print(json.dumps([shapes, sorted(model.metadata.metadata)]))"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=trained_home.path)
    assert result.returncode == 0, result.stderr
    dim = releases.load(Records(trained_home), releases.champions(Records(trained_home))["two_tower"]).towers.dim
    assert json.loads(result.stdout) == [[[3, dim], [2, dim]], ["item_tower", "query_tower"]]


def test_the_online_store_and_the_training_join_give_a_user_the_same_vector(trained_home):
    records = store(trained_home, events=[shown("u1", "i0", 19 * DAY)])
    snapshot, online = Snapshot(trained_home), OnlineUsers(records)
    dataset, model = snapshot.dataset("two_tower"), releases.load(records, releases.champions(records)["two_tower"])
    model.add(snapshot.state, snapshot.catalogue)
    (row,) = np.flatnonzero(dataset.timelines.entries["time"] == snapshot.at)

    served = online.read("u1")  # as the daily run left it, just before that exposure
    assert served.profile["country"]
    past, positions, _ = dataset.timelines.histories(np.array([row]))
    assert len(past) > 0
    vectors = model.towers.embed_items(dataset.items.take(dataset.item_row[past]))
    (profile,) = dataset.users.take([dataset.user_row[row]]).to_pylist()
    trained = model.towers.embed_user(profile, dataset.timelines.entries[past], positions, vectors, snapshot.at)
    history_rows = snapshot.state.rows(served.history[0]["item"])
    assert model.query(served, history_rows, snapshot.at) == pytest.approx(trained, abs=1e-5)


def test_nominations_are_ranked_fresh_and_unseen(trained_home, tmp_path):
    (tmp_path / "users.txt").write_bytes(b"\xef\xbb\xbfu1\r\n\r\nstranger\r\n")
    options = ("--users", tmp_path / "users.txt", "-k", 20, "--out", tmp_path / "top.csv")
    run_cli(trained_home.path, "nominate", "two_tower", *options)
    top, snapshot = pd.read_csv(tmp_path / "top.csv"), Snapshot(trained_home)
    assert top["user_id"].tolist() == ["u1"] * 20 + ["stranger"] * 20
    assert top["rank"].tolist() == [*range(1, 21)] * 2
    assert top.groupby("user_id")["score"].is_monotonic_decreasing.all()
    published = snapshot.catalogue.to_pandas().set_index("item_id")["published_at"]
    assert published[top["item_id"]].min().timestamp() >= snapshot.at - 7 * DAY

    seen = snapshot.exposures.to_pandas().query("user_id == 'u1'")["item_id"].tolist()
    unseen = next(item_id for item_id in published.index if item_id not in seen)
    assert nominate(snapshot, "ranker", ["u1"], 5, [*seen, unseen], "1")["item_id"].to_pylist() == [unseen]
    with pytest.raises(InputError, match="'nothing'"):
        nominate(snapshot, "two_tower", ["u1"], 5, ["nothing"], None)


def test_five_items_train_and_nominate_but_are_too_few_to_promote(home):
    records = store(home, items=ITEMS, events=CLICKS)
    verdicts = pipelines.daily(Snapshot(home))
    assert {verdict["verdict"] for verdict in verdicts} == {"inconclusive"}
    assert "the gate needs 2,000" in verdicts[0]["reasons"][0]
    assert releases.champions(records) == {}
    assert sorted(nominate(Snapshot(home), "two_tower", USERS[:1], 50, None, None)["item_id"].to_pylist()) == list(
        "134"
    )


@pytest.mark.parametrize(
    ("items", "events", "error", "cause"),
    [
        (ITEMS, [], InputError, "no events"),
        (ITEMS, [event | {"dwell_s": 2.0} for event in CLICKS], InputError, "no positives.*dwell_s of 10"),
        ([row | {"published_at": -9 * DAY} for row in ITEMS], CLICKS, InputError, "Nothing is fresh.*max_age_days"),
        (ITEMS, [event | {"item_id": "?"} for event in CLICKS], Stopped, "data checks failed"),
    ],
)
def test_a_log_that_cannot_train_names_the_cause(home, items, events, error, cause):
    store(home, items=items, events=events)
    with pytest.raises(error, match=cause):
        pipelines.daily(Snapshot(home))


def test_a_line_of_checkpoints_sees_each_positive_once(home):
    def learned(at=None):
        result = train(Snapshot(home, at and T0 + at), "realtime")
        return result and result["metrics"]["positives"]

    u, v = USERS[:2]
    store(home, items=ITEMS, events=[*CLICKS, shown(u, "1", 400, request_id="r"), click(v, "new", 401)])
    store(home, events=[click(v, "4", 900)])
    assert learned(at=500) == len(CLICKS)
    assert learned(at=500) is None

    # One that came late, one whose click came since, one whose item came since, one past the last run; and a retry.
    store(home, items=[item("new")], events=[click(u, "3", 5), click(u, "1", 450, request_id="r"), CLICKS[0]])
    assert learned() == 4
    Registry(home).tag("realtime", "2", "verdict", "reject")
    assert learned() == 4
    assert Registry(home).get("realtime", "3").tags["parent"] == "1"
    assert learned(at=500) is None, "a backfill must not move the line back"
    assert [verdict["verdict"] for verdict in pipelines.hourly(Snapshot(home))] == ["inconclusive"], "it was unjudged"
    assert pipelines.hourly(Snapshot(home)) == []
