"""The page's routes before any model is trained."""

import pytest
from tests.records import click, item, shown, store
from tests.serving.conftest import start  # noqa: F401

from firstlight.schema import DAY


@pytest.fixture
def client(home, start):  # noqa: F811
    """`old0` to `old5` have 6 to 1 positives, and only `new` is fresh."""
    fields = [{"topics": [f"t{n % 2}"], "language": "de" if n == 4 else "en"} for n in range(6)]
    items = [item(f"old{n}", -30 * DAY, **fields[n]) for n in range(6)] + [item("new")]
    items += [item("local", -30 * DAY, regions=["FR"]), item("gone", -30 * DAY, expires_at=0), item("later", 9 * DAY)]
    events = [click(f"fan{k}", f"old{n}", -k) for n in range(6) for k in range(6 - n)]
    store(home, items=items, events=[*events, shown("picky", "old0", 0), shown("picky", "old1", 0, kind="dislike")])
    return start(page__diversity=0)


def page(client, user_id, **body):
    return client.post("/v1/page", json={"user_id": user_id, **body}).raise_for_status().json()


def ids(answer):
    return [each["item_id"] for each in answer["items"]]


def test_a_new_user_gets_what_is_popular_and_the_slot(client):
    answer = page(client, "stranger", size=4)
    assert ids(answer) == ["old0", "old1", "old2", "new"]
    assert [each["source"] for each in answer["items"]] == ["main", "main", "main", "fresh"]
    assert ids(page(client, "stranger", size=50)) == ["old3", "old4", "old5"]


def test_main_items_are_logged_as_main_exposures_with_their_positions(client):
    answer = page(client, "u", size=3)
    page(client, "u", shadow=True)
    event = {"user_id": "u", "item_id": "old1", "kind": "click", "dwell_s": 40, "request_id": answer["request_id"]}
    client.post("/v1/events", json=[event]).raise_for_status()
    client.worker.catch_up()
    rows = [row for row in client.worker.records.exposures().to_pylist() if row["user_id"] == "u"]
    assert sorted((row["item_id"], row["source"], row["position"], row["positive"]) for row in rows) == [
        ("new", "fresh", None, False),
        ("old0", "main", 0, False),
        ("old1", "main", 1, True),
    ]


def test_our_list_drops_what_is_seen_disliked_hidden_or_filtered(client):
    client.delete("/v1/items/old2").raise_for_status()
    assert ids(page(client, "picky", exclude=["old3", "new"], shadow=True)) == ["old4", "old5"]
    assert ids(page(client, "picky", context={"languages": ["de"]})) == ["old4"]
    assert "local" in ids(page(client, "picky", context={"region": "fr"}))


def test_the_callers_list_keeps_its_order_and_no_item_comes_twice(client):
    client.delete("/v1/items/old2").raise_for_status()
    assert ids(page(client, "a", size=4, main=["x", "old5", "x", "old2", "old0", "old1"])) == [
        "x",
        "old5",
        "old0",
        "new",
    ]
    assert [each["source"] for each in page(client, "b", main=["new", "old0"])["items"]] == ["main", "main"]
    assert ids(page(client, "c", main=[])) == ["new"]


def test_the_main_list_goes_on_while_the_slot_is_paused(client):
    client.worker.records.log.control("slot", {"paused": True})
    client.worker.catch_up()
    answer = page(client, "u", size=3)
    assert (ids(answer), answer["fallbacks"][0]) == (["old0", "old1", "old2"], "paused")


def test_a_graduated_item_moves_to_the_main_list(client):
    client.worker.records.log.control("graduated", {"new": True})
    client.worker.catch_up()
    assert {each["item_id"]: each["source"] for each in page(client, "u")["items"]}["new"] == "main"


def test_related_items_need_no_model_and_no_wait(client):
    client.post("/v1/items", json=[{"item_id": "a/b", "topics": ["t1"]}]).raise_for_status()
    assert ids(client.get("/v1/items/a/b/related?k=3").json()) == ["old1", "old3", "old5"]
    assert client.get("/v1/items/nothing/related").status_code == 404


def test_bad_requests_are_refused(client):
    assert client.post("/v1/page", json={"user_id": "u", "size": 0}).status_code == 422
    assert client.get("/v1/items/new/related?k=0").status_code == 422
    nobody = {"Authorization": "Bearer wrong"}
    assert client.post("/v1/page", json={"user_id": "u"}, headers=nobody).status_code == 401
    assert client.get("/v1/items/new/related", headers=nobody).status_code == 401
    assert "/v1/page" in client.get("/openapi.json").json()["paths"]
