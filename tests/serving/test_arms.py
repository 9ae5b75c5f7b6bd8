import shutil

import pytest
from fastapi.testclient import TestClient
from tests.records import T0, click, item, shown, store
from tests.server import eventually, recommend, served

from firstlight.errors import Stopped
from firstlight.jobs import experiments as job
from firstlight.runtime.experiments import Design, files_of
from firstlight.serving.app import create_app
from firstlight.serving.worker import Worker

USERS = [f"u{n}" for n in range(24)]
PROVIDER = {f"i{n}": f"p{n % 20}" for n in range(40)}


def create(home, name="test", treatment=None, at=T0, **design):
    arms = [{"name": "control"}, {"name": "treatment", **(treatment or {})}]
    return job.create(home, Design(name=name, arms=arms, **design), at)


def upload(home, providers=PROVIDER):
    store(home, items=[item(id, provider_id=provider) for id, provider in providers.items()])


@pytest.mark.parametrize("split", ["provider", "item"])
@pytest.mark.parametrize("uniform_share", [0, 1])
def test_fallbacks_and_uniform_draws_exhaust_the_own_corpus_and_nothing_else(start, home, split, uniform_share):
    upload(home)
    client, experiment = start(funnel__uniform_share=uniform_share), create(home, split=split)
    create(home, "beside", split="user", share=0.1)
    client.worker.catch_up()
    # Arrivals, an item with no provider, and one that changes hands.
    later = {"late": "p99", "loner": None, "i0": "p1"}
    upload(home, later)
    client.worker.catch_up()
    unit = {id: provider if provider and split == "provider" else id for id, provider in (PROVIDER | later).items()}
    assert {experiment.arm_of(user) and experiment.arm_of(user).name for user in USERS} == {
        None,
        "control",
        "treatment",
    }
    for user in USERS:
        own = {id for id in unit if experiment.arm_of(unit[id]) == experiment.arm_of(user)}
        assert set(served(client, user, slots=50)) == own

    client.worker.catch_up()
    crossed = job.analyze(home, "test")["crossed"]["slot"]
    assert crossed["crossed"] == 0 < crossed["exposures"]
    job.stop(home, "test")
    client.worker.catch_up()
    assert set(served(client, "newcomer", slots=50)) == set(unit)


@pytest.mark.parametrize(
    ("treatment", "nominators"), [({"slot": False}, []), ({"funnel": {"uniform_share": 1}}, ["uniform"])]
)
def test_an_arm_has_its_own_settings_and_its_name_in_the_log(start, home, treatment, nominators):
    upload(home)
    experiment, client = create(home, treatment=treatment, split="user"), start(funnel__uniform_share=0)
    labels = {user: experiment.arm_of(user) and f"test/{experiment.arm_of(user).name}" for user in USERS}
    for user, label in labels.items():
        answer = recommend(client, user)
        assert answer.get("arm") == label
        assert [pick["nominator"] for pick in answer["items"]] == (
            nominators if label == "test/treatment" else ["bandit"]
        )
    client.worker.catch_up()
    logged = client.worker.records.log.read("decisions").to_pylist()
    assert logged and all(row["arm"] == labels[row["user_id"]] for row in logged)


def test_one_arms_feedback_does_not_move_the_others_prior(start, home):
    upload(home)
    experiment = create(home, share=0.5)
    events = [
        (click if experiment.arm_of(provider).name == "treatment" else shown)(f"v{n}", id, 1)
        for id, provider in PROVIDER.items()
        for n in range(5)
    ]
    store(home, events=[*events, click("w", "elsewhere", 100)])
    client = start()

    def betas():
        answers = (recommend(client, user, explain=True, shadow=True) for user in USERS)
        return {answer["arm"]: answer["explain"]["prior"]["beta"] for answer in answers}

    eventually(lambda: betas()["test/control"] > 50, timeout_s=30)
    assert betas()["test/treatment"] == 1


def test_the_route_filters_a_main_list_only_for_the_page(client, home):
    upload(home)

    def assign(user):
        client.worker.catch_up()
        return client.post("/v1/assignment", json={"user_id": user, "item_ids": [*PROVIDER, "new"]}).json()

    create(home, "slot")
    assert assign("u0")["allowed"] == [*PROVIDER, "new"]
    job.stop(home, "slot")
    experiment = create(home, treatment={"slot": False}, scope="page")
    for user in USERS:
        arm = experiment.arm_of(user)
        assert assign(user) == {
            "experiment": arm and "test",
            "arm": arm and arm.name,
            "scope": "page",
            "slot": arm != experiment.arms[1],
            "allowed": [id for id, provider in PROVIDER.items() if experiment.arm_of(provider) == arm],
            "unknown": ["new"],
        }
    assert client.post("/v1/assignment", json={"user_id": "u0"}).json()["allowed"] == []
    assert client.get("/v1/experiments").json() == [experiment.model_dump(mode="json")]
    assert client.post("/v1/assignment", json={"user_id": ""}).status_code == 422
    for method, path in (("POST", "assignment"), ("GET", "experiments")):
        assert client.request(method, f"/v1/{path}", headers={"Authorization": ""}).status_code == 401


@pytest.mark.slow
def test_an_arm_serves_a_passed_version_without_the_registry(trained_home):
    from firstlight.jobs.gate import gate
    from firstlight.jobs.snapshot import Snapshot
    from firstlight.jobs.train import train

    home, snapshot = trained_home, Snapshot(trained_home)
    train(snapshot, "two_tower")
    with pytest.raises(Stopped, match="version 2 has not passed the gate"):
        create(home, treatment={"models": {"two_tower": "2"}})
    assert gate(snapshot, "two_tower", "2")["verdict"] == "pass"
    experiment = create(home, treatment={"models": {"two_tower": "latest"}}, at=snapshot.at)
    shutil.rmtree(home.folder("mlflow"))

    def versions():
        headers = {"Authorization": f"Bearer {(home.path / 'keys' / 'admin').read_text().strip()}"}
        with TestClient(create_app(Worker(home, lambda: snapshot.at + 60)), headers=headers) as client:
            client.post("/v1/items", json=[{"item_id": "new"}]).raise_for_status()
            answers = [recommend(client, user) for user in USERS]
        assert all(answer["items"] for answer in answers)
        return {(answer.get("arm"), answer["versions"].get("two_tower")) for answer in answers}

    assert versions() == {(None, "1"), ("test/control", "1"), ("test/treatment", "2")}
    assert job.analyze(home, "test")["crossed"]["slot"]["crossed"] == 0
    shutil.rmtree(files_of(home, experiment))
    assert ("test/treatment", None) in versions(), "the champion must not stand in for a version that failed to load"
    assert "crossed arms" in job.analyze(home, "test")["withheld"]["duic"]
