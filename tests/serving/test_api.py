import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from tests.records import click, item, store
from tests.server import eventually, recommend, served

from firstlight.serving.bodies import MAX_BATCH, MAX_BODY_BYTES

EVENT = {"user_id": "u", "item_id": "a", "kind": "click", "request_id": "r", "dwell_s": 30}


def post(client, stream, *records):
    return client.post(f"/v1/{stream}", json=records).raise_for_status().json()


def upload(client, *names, **fields):
    return post(client, "items", *({"item_id": name, **fields} for name in names))


def counts(client, item_id):
    status = client.get(f"/v1/items/{item_id}").json()
    return status["stage"], status["impressions"], status["positives"]


def test_with_no_champion_the_bandit_serves_and_nothing_twice(start):
    client = start(funnel__uniform_share=0)
    assert served(client, "u") == []
    upload(client, "a", "b", "c")
    post(client, "events", EVENT | {"kind": "dislike"})
    first = recommend(client, "u")
    assert first["items"][0]["nominator"] == "bandit"
    assert "two_tower_missing" in first["fallbacks"]
    assert {first["items"][0]["item_id"], *served(client, "u")} == {"b", "c"}
    assert served(client, "u") == []
    assert served(start(), "u") == [], "another worker reads it from the online store"
    assert 'firstlight_fallbacks_total{reason="two_tower_missing"}' in client.get("/metrics").text


def test_feedback_joins_its_decision_and_a_retry_counts_once(client):
    upload(client, "a")
    event = EVENT | {"request_id": recommend(client, "u")["request_id"]}
    assert counts(client, "a") == ("low", 1, 0)
    post(client, "events", event, event)
    post(client, "events", event)
    assert counts(client, "a") == ("low", 1, 1)
    assert client.worker.records.exposures()["source"].to_pylist() == ["fresh"]


def test_an_event_waits_for_its_item(client):
    post(client, "events", EVENT)
    assert client.get("/v1/items/a").status_code == 404
    upload(client, "a")
    assert counts(client, "a") == ("low", 1, 1)


def test_an_import_while_serving_graduates_an_item(start, home):
    client = start(funnel__graduation=2)
    upload(client, "a")
    store(home, events=[click("v", "a", 1), click("w", "a", 2)])
    eventually(lambda: not served(client, "u", shadow=True))
    assert counts(client, "a") == ("graduated", 2, 2)


@pytest.mark.parametrize(("body", "settings"), [({"shadow": True}, {}), ({}, {"events__client_impressions": True})])
def test_serving_without_an_impression_is_logged_but_marks_nothing(start, body, settings):
    client = start(**settings)
    upload(client, "a")
    assert served(client, "u", **body) == served(client, "u", **body) == ["a"]
    assert counts(client, "a") == ("low", 0, 0)
    assert client.worker.records.log.read("decisions")["shadow"].to_pylist() == [bool(body)] * 2


@pytest.mark.parametrize("uniform_share", [0, 1])
def test_context_regions_and_dates_bind_every_path(start, uniform_share):
    client = start(funnel__uniform_share=uniform_share)
    upload(client, "plain")
    upload(client, "french", language="fr", category="news", regions=["FR", "BE"])
    upload(client, "early", published_at="2026-01-02T00:00:00Z")
    upload(client, "over", expires_at="2026-01-01T00:30:00")

    def offered(**body):
        return sorted(served(client, "u", slots=5, shadow=True, **body))

    assert offered() == offered(context={"region": "US"}) == ["plain"]
    assert offered(context={"region": "be"}) == ["french", "plain"]
    assert offered(context={"region": "BE", "languages": ["FR"], "categories": ["news"]}) == ["french"]
    assert offered(context={"languages": ["xx"]}) == offered(exclude=["plain"]) == []
    client.worker.decisions.flush()
    assert client.worker.records.log.read("decisions")["probability"][0].as_py() == (1 if uniform_share else None)


def test_a_hidden_item_stays_hidden_until_restored(client):
    upload(client, "a/1")
    assert client.delete("/v1/items/a/1").status_code == 204
    upload(client, "a/1", title="again")
    assert (served(client, "u"), counts(client, "a/1")[0]) == ([], "hidden")
    client.post("/v1/items/a/1/restore").raise_for_status()
    assert served(client, "u") == ["a/1"]


def test_an_edit_does_not_make_an_item_fresh_again(client, home):
    store(home, items=[item("a", -30 * 86_400)])
    upload(client, "a", title="edited")
    assert counts(client, "a")[0] == "expired"
    assert client.worker.records.current("items")["title"].to_pylist() == ["edited"]


def test_named_further_fields_are_stored_and_others_reported(start):
    client = start(features__user_numeric='["age"]')
    assert post(client, "users", {"user_id": "u", "age": 30, "email": "x"})["ignored_fields"] == ["email"]
    client.worker.catch_up()
    assert client.worker.users.read("u").profile["extras"] == [["age", "30"]]
    assert "age" in client.post("/v1/users", json=[{"user_id": "u", "age": "old"}]).json()["detail"]


def test_explain_accounts_for_every_candidate(start):
    client = start(funnel__uniform_share=0)
    upload(client, *map(str, range(30)))
    answer = recommend(client, "u", exclude=["7"], explain=True)
    why = answer["explain"]
    dropped = {entry["item_id"]: entry["reason"] for entry in why["dropped"]}
    assert (len(why["nominated"]["bandit"]), len(why["prescored"]), dropped["7"]) == (29, 10, "excluded")
    assert {*dropped, answer["items"][0]["item_id"]} == set(map(str, range(30)))


@pytest.mark.parametrize(
    ("route", "body", "status", "names"),
    [
        ("events", "[{", 400, "Invalid JSON"),
        ("events", json.dumps(EVENT), 422, "array"),
        ("events", json.dumps([EVENT, EVENT | {"user_id": 7}]), 422, "body[1].user_id"),
        ("events", json.dumps([EVENT | {"dwell_s": float("nan")}]), 422, "dwell_s"),
        ("events", json.dumps([EVENT | {"dwell_s": "30"}]), 422, "dwell_s"),
        ("events", json.dumps([EVENT | {"kind": "like"}]), 422, "kind"),
        ("events", json.dumps([EVENT | {"request_id": None}]), 422, "request_id or a timestamp"),
        ("events", json.dumps([EVENT, EVENT | {"timestamp": "2100-01-01T00:00:00Z"}]), 422, "body[1].timestamp"),
        ("events", json.dumps([EVENT] * (MAX_BATCH + 1)), 422, str(MAX_BATCH)),
        ("events", " " * (MAX_BODY_BYTES + 1), 413, f"{MAX_BODY_BYTES:,}"),
        ("items", json.dumps([{"item_id": "a", "published_at": "2100-01-01T00:00:00Z"}]), 422, "published_at"),
        ("items", '[{"item_id": "a", "embedding": [1]}, {"item_id": "b", "embedding": [1, 2]}]', 422, "embedding"),
        ("items", json.dumps([{"item_id": "a" * 257}]), 422, "256"),
        ("users", json.dumps([{"user_id": "\0progress"}]), 422, "user_id"),
        ("recommend", '{"user_id": "u", "slots": 0}', 422, "slots"),
        ("recommend", '{"user_id": "u", "shadw": true}', 422, "shadw"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_is_named_and_stores_nothing(client, route, body, status, names):
    response = client.post(f"/v1/{route}", content=body)
    assert (response.status_code, response.headers["content-type"]) == (status, "application/problem+json")
    assert names in response.json()["detail"]
    assert client.worker.records.log.head() == 0


def test_every_route_but_health_needs_a_key_with_its_scope(client, home):
    routes = [
        (method, path) for path, methods in client.get("/openapi.json").json()["paths"].items() for method in methods
    ]
    anonymous = {"Authorization": ""}
    open_routes = {
        path for method, path in routes if client.request(method, path, headers=anonymous).status_code != 401
    }
    assert open_routes == {"/healthz", "/readyz"}
    assert client.get("/docs", headers=anonymous).status_code == 401

    (home.path / "keys" / "serve").write_text("old\nnew\n")
    client.worker.keys.reload()
    serve_only = {"Authorization": "Bearer new"}
    assert client.post("/v1/recommend", json={"user_id": "u"}, headers=serve_only).status_code == 200
    assert client.post("/v1/events", json=[], headers=serve_only).status_code == 403


class _Ranker(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        time.sleep(3 if body["user_id"] == "slow" else 0)
        scores = [1] if body["user_id"] == "short" else [int(item_id) for item_id in body["item_ids"]]
        self.send_response(500 if body["user_id"] == "error" else 200)
        self.end_headers()
        self.wfile.write(json.dumps({"scores": scores}).encode())


@pytest.mark.slow
def test_a_callers_ranker_decides_and_its_failures_fall_back(start):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Ranker) as ranker:
        threading.Thread(target=ranker.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{ranker.server_port}"
        client = start(serving__ranker_url=url, serving__ranker_timeout_s=2, funnel__uniform_share=0)
        upload(client, "1", "2", "3", "4")
        assert served(client, "u", slots=3) == ["4", "3", "2"]
        for user_id in ("slow", "short", "error"):
            answer = recommend(client, user_id)
            assert (len(answer["items"]), answer["fallbacks"][-1]) == (1, "ranker_failed")
        ranker.shutdown()
