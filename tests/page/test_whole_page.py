"""The generators through the daily pipeline to a server, and as the simulator's main recommender."""

import shutil

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from tests.records import T0, click, item, store
from typer.testing import CliRunner

from firstlight.cli import app
from firstlight.errors import Stopped
from firstlight.home import Home
from firstlight.jobs import pipelines
from firstlight.jobs.gate import gate
from firstlight.jobs.index import refresh_indexes
from firstlight.jobs.nominate import nominate
from firstlight.jobs.promote import promote
from firstlight.jobs.rollback import rollback
from firstlight.jobs.snapshot import Snapshot
from firstlight.registry.versions import Registry
from firstlight.runtime import releases
from firstlight.runtime.page import MainRecommender
from firstlight.schema import key_of
from firstlight.serving.app import create_app
from firstlight.serving.worker import Worker
from firstlight.settings import Settings
from firstlight.settings.page import GENERATORS, PageSettings
from firstlight.simulation.demo import import_world
from firstlight.simulation.loop import Loop, Slot
from firstlight.simulation.world import World, WorldConfig

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def _whole(tmp_path_factory):
    folder = Home.create(tmp_path_factory.mktemp("whole")).path
    (folder / "firstlight.toml").write_text(f"[page]\ngenerators = {list(GENERATORS)}\n[gate]\nrequests = 1500\n")
    import_world(home := Home.open(folder), World(WorldConfig()), days=14)
    return folder, {verdict["model"]: verdict for verdict in pipelines.daily(Snapshot(home))}


@pytest.fixture
def whole(_whole, tmp_path):
    return Home.open(shutil.copytree(_whole[0], tmp_path / "whole"))


def test_the_daily_run_promotes_the_generators_that_the_settings_choose(_whole):
    outcomes = {model: verdict["verdict"] for model, verdict in _whole[1].items()}
    assert outcomes == dict.fromkeys(("two_tower", "ranker", *GENERATORS), "pass"), _whole[1]


def test_a_page_pools_every_generator_and_the_slot_floats(whole):
    now = Snapshot(whole).at
    worker = Worker(whole, lambda: now)
    headers = {"Authorization": f"Bearer {(whole.path / 'keys' / 'admin').read_text().strip()}"}
    with TestClient(create_app(worker), headers=headers) as client:
        pages = [client.post("/v1/page", json={"user_id": f"u{n}", "size": 20}).json() for n in range(40)]
        assert {reason for page in pages for reason in page["fallbacks"]} <= {"realtime_missing"}
        assert all(len({each["item_id"] for each in page["items"]}) == 20 for page in pages)
        assert {each["nominator"] for page in pages for each in page["items"]} >= set(GENERATORS)
        assert len({[each["source"] for each in page["items"]].index("fresh") for page in pages}) > 3

        twin = worker.records.current("items").select(["item_id", "provider_id", "topics", "title"]).to_pylist()[7]
        client.post("/v1/items", json=[twin | {"item_id": "upload"}]).raise_for_status()
        assert twin["item_id"] in [
            each["item_id"] for each in client.get("/v1/items/upload/related?k=3").json()["items"]
        ]

        def mean_duration(objective):
            settings = PageSettings(generators=GENERATORS, objective=objective, demand_weight=0)
            engine, users = worker.follower.engine, [worker.users.read(f"u{n}") for n in range(50, 70)]
            with worker.follower.lock:
                main = MainRecommender(engine, settings)
                picks = [pick for user in users for pick in main.recommend(user, engine.request(user, now), 10).picks]
            durations = worker.records.current("items").to_pandas().set_index("item_id")["duration_s"]
            return durations[[engine.state.ids[pick.row] for pick in picks]].mean()

        assert mean_duration("clicks") < mean_duration("blend") < mean_duration("watch_time")

        worker.follower.engine.models["wals"].query = None
        answer = client.post("/v1/page", json={"user_id": "u1"}).json()
        assert ("wals_failed" in answer["fallbacks"], len(answer["items"])) == (True, 10)


def test_the_gate_stops_a_generator_whose_items_are_shuffled(whole):
    snapshot, registry = Snapshot(whole), Registry(whole)
    with registry.download("wals", "1") as folder:
        saved = dict(np.load(folder / "factors.npz"))
        np.savez(folder / "factors.npz", **saved | {"items": np.random.default_rng(0).permutation(saved["items"])})
        version = registry.register("wals", folder, {}, {}, {"data_at": str(snapshot.at)})
    assert gate(snapshot, "wals", version)["verdict"] == "reject"
    with pytest.raises(Stopped):
        promote(whole, "wals", version)
    promote(whole, "wals", version, force=True, reason="a drill")
    assert rollback(whole, "wals", reason="the drill is over") == "1"


def test_an_index_run_folds_in_an_item_that_has_had_its_first_positives(whole):
    now = Snapshot(whole).at - T0
    records = store(whole, items=[item("hit", now)], events=[click(f"u{n}", "hit", now + n) for n in range(30)])

    def knows():
        return releases.load(records, releases.champions(records)["wals"]).towers.knows([key_of("hit")])[0]

    assert not knows()
    assert refresh_indexes(Snapshot(whole)).keys() == {"two_tower", *GENERATORS}
    assert knows()
    assert nominate(Snapshot(whole), "page", ["u1", "nobody"], 5, None, None)["rank"].to_pylist() == [1, 2, 3, 4, 5] * 2


def test_content_nominates_with_no_training(home):
    items = [item(f"i{n}", -1e7, topics=[f"t{n % 3}"]) for n in range(9)]
    store(home, items=items, events=[click("u", "i1", 0)])
    users, out = home.path / "users.txt", home.path / "top.csv"
    users.write_text("u")
    for model, k, expected in [("content", 2, {"i4", "i7"}), ("page", 9, {f"i{n}" for n in range(9)} - {"i1"})]:
        arguments = ["nominate", model, "--users", users, "-k", k, "--out", out, "--home", home.path]
        CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert set(pd.read_csv(out)["item_id"]) == expected


def test_the_simulator_can_use_it_as_the_main_recommender(tmp_path):
    loop = Loop.warm_up(WorldConfig(), 5, Settings(page={"generators": ["wals"]}))
    models = {kind: loop.train(kind, tmp_path / kind) for kind in ("wals", "ranker")}

    def main_exposures(main):
        after = loop.run(0.5, Slot(models, main=main))
        shown = after.exposures.slice(len(loop.exposures)).to_pandas().query("source == 'main'")
        return set(zip(shown["user_id"], shown["item_id"], strict=True)), shown["positive"].mean()

    (ours, our_rate), (its_own, its_rate) = main_exposures(True), main_exposures(False)
    assert len(ours) == len(its_own) > 2 * len(ours & its_own)
    assert our_rate > 0.6 * its_rate
