"""Real server processes."""

import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
from tests.conftest import run_cli
from tests.server import eventually, recommend, served, serving

from firstlight.data.records import Records
from firstlight.jobs.index import refresh_indexes
from firstlight.jobs.snapshot import Snapshot
from firstlight.runtime import releases
from firstlight.runtime.thresholds import current_policy

pytestmark = pytest.mark.slow

END_OF_WARM_UP = "2026-01-19T00:00:00Z"


@contextmanager
def under_load(client):
    """Shadow requests from two threads for as long as the block runs. Yields the answers; a failure is raised."""
    answers, stop = [], threading.Event()

    def ask():
        for n in range(50_000):
            answers.append(recommend(client, f"u{n % 2_000}", shadow=True))
            if stop.wait(0.02):
                return

    with ThreadPoolExecutor() as pool:
        threads = [pool.submit(ask) for _ in range(2)]
        try:
            yield answers
        finally:
            stop.set()
        for thread in threads:
            thread.result()


def test_an_upload_goes_from_its_first_audience_to_graduation_while_models_swap_under_load(trained_home):
    records, visitors = Records(trained_home), (f"visitor{n}" for n in itertools.count())
    policy, only_ours = current_policy(records), {"context": {"categories": ["launch"]}}
    with serving(trained_home, "--at", END_OF_WARM_UP, env={"FIRSTLIGHT_FUNNEL__UNIFORM_SHARE": "0"}) as client:

        def gather_clicks(count):
            for user_id in itertools.islice(visitors, count):
                answer = recommend(client, user_id, **only_ours)
                assert [item["item_id"] for item in answer["items"]] == ["ours"]
                event = {"user_id": user_id, "item_id": "ours", "request_id": answer["request_id"], "dwell_s": 40}
                client.post("/v1/events", json=[event | {"kind": "click"}]).raise_for_status()
            return client.get("/v1/items/ours").json()["stage"]

        def nominators():
            answers = [recommend(client, "probe", shadow=True, **only_ours) for _ in range(100)]
            return {item["nominator"] for answer in answers for item in answer["items"]}

        client.post("/v1/items", json=[{"item_id": "ours", "category": "launch"}]).raise_for_status()
        assert (gather_clicks(1), nominators()) == ("low", {"two_tower"})
        assert (gather_clicks(policy.low_cap + 2), nominators()) == ("middle", {"two_tower"})

        with under_load(client) as answers:
            run_cli(trained_home.path, "run", "hourly")
            eventually(lambda: "realtime" in answers[-1]["versions"])
            before = releases.champions(records)["two_tower"]["folder"]
            assert set(refresh_indexes(Snapshot(trained_home))) == {"two_tower", "realtime"}
            assert releases.champions(records)["two_tower"]["folder"] != before
            count = len(answers)
            eventually(lambda: len(answers) > count + 100)
        daily = {"two_tower": "1", "ranker": "1"}
        assert all(answer["versions"] in (daily, daily | {"realtime": "1"}) for answer in answers)
        assert all(answer["items"][0]["nominator"] in answer["versions"] for answer in answers)
        assert not [reason for answer in answers for reason in answer["fallbacks"] if reason.endswith("failed")]

        assert "realtime" in nominators()
        assert gather_clicks(policy.graduation - policy.low_cap - 3) == "graduated"
        assert nominators() == set()
        assert "tensorflow" not in Path(f"/proc/{client.process.pid}/maps").read_text()


def test_every_acknowledged_event_survives_kill_9_once(home):
    acknowledged = []

    def batch(name):
        return [
            {"user_id": f"u{n}", "item_id": "a", "kind": "click", "request_id": name, "dwell_s": 30} for n in range(5)
        ]

    def write(client, writer):
        with suppress(httpx.TransportError):
            for n in range(5_000):
                client.post("/v1/events", json=batch(f"{writer}-{n}")).raise_for_status()
                acknowledged.append(f"{writer}-{n}")
        return f"{writer}-{n}"

    with serving(home) as client, ThreadPoolExecutor() as pool:
        client.post("/v1/items", json=[{"item_id": "a"}]).raise_for_status()
        writers = [pool.submit(write, client, writer) for writer in range(4)]
        eventually(lambda: len(acknowledged) > 150)
        os.killpg(client.process.pid, signal.SIGKILL)
        in_doubt = [writer.result() for writer in writers]

    stored = Records(home).log.read("events")["request_id"].to_pylist()
    assert all(stored.count(name) == 5 for name in acknowledged)
    assert all(stored.count(name) in (0, 5) for name in in_doubt)
    with serving(home) as client:
        for name in in_doubt + acknowledged[-3:]:
            client.post("/v1/events", json=batch(name)).raise_for_status()
        assert client.get("/v1/items/a").json()["positives"] == 5 * len(acknowledged + in_doubt)


def test_writes_and_the_switch_reach_every_worker(home):
    with serving(home, "--workers", 2) as client:
        # A new connection each time, so that requests land on both workers.
        client.headers["Connection"] = "close"
        users = (f"u{n}" for n in itertools.count())

        def filled():
            return sum(bool(served(client, user_id)) for user_id in itertools.islice(users, 100))

        client.post("/v1/items", json=[{"item_id": "a"}]).raise_for_status()
        eventually(lambda: filled() == 100)
        run_cli(home.path, "slot", "pause")
        eventually(lambda: filled() == 0)
        assert recommend(client, "anyone")["fallbacks"] == ["paused"]
        run_cli(home.path, "slot", "ramp", 30)
        run_cli(home.path, "slot", "resume")
        eventually(lambda: 20 < filled() < 40)
