"""Incidents planted in a simulated log, and on-call's answers to them."""

import json

import numpy as np
import pytest
from benchmarks.checks import INCIDENTS, home_with, log_of, plant, planted
from tests.conftest import run_cli
from tests.records import T0, click, item, shown, store

from firstlight.data.answers import Answer
from firstlight.data.records import Records
from firstlight.errors import InputError, Stopped
from firstlight.features.online import OnlineUsers
from firstlight.home import Home
from firstlight.jobs.answer import answer
from firstlight.jobs.check import check, run_checks
from firstlight.jobs.snapshot import Snapshot
from firstlight.jobs.train import last_checkpoint, train
from firstlight.registry.versions import Registry
from firstlight.runtime.follower import Follower
from firstlight.schema import DAY
from firstlight.simulation.world import WorldConfig

HOUR = 3_600
EVENING = WorldConfig().start.timestamp() + 5 * DAY + 20 * HOUR


def exclude(home, start, end, user_id=None, action="exclude"):
    return answer(home, Answer(action, start, end, "a test", "on-call", user_id))


@pytest.mark.slow
@pytest.mark.parametrize("incident", INCIDENTS)
def test_an_incident_is_named_first(incident):
    name, found = planted(0, incident, EVENING, seed=1)
    assert found[:1] == [name]


@pytest.mark.slow
@pytest.mark.parametrize("action", ["accept", "exclude"])
def test_a_bad_hour_blocks_every_later_run_until_it_is_answered(tmp_path, action):
    log = log_of(0)
    events, _ = plant(log, "dwell_in_ms", EVENING, np.random.default_rng(0))
    records = home_with(tmp_path, log | {"events": events}, 0, EVENING + 2 * DAY)
    records.log.append(
        "events", log["events"].filter(log["events"]["timestamp"].cast("int64").to_numpy() > EVENING * 1e6)
    )
    assert not run_checks(records.home, EVENING - HOUR).failed
    for at in (EVENING, EVENING + 2 * DAY):
        (failed,) = run_checks(records.home, at).failed
        assert (failed.name, failed.window) == ("events.dwell_unit", "2026-01-10T19:00:00Z/2026-01-10T20:00:00Z")
    assert float(failed.sample[0]["dwell_s"]) > 1_000
    exclude(records.home, failed.since, failed.until, action=action)
    assert not check(records.home, EVENING + 2 * DAY).warned


def test_a_silence_is_a_stall_only_where_earlier_days_were_busy(home):
    busy = [shown(f"u{n}", "a", day * DAY + 12 * HOUR + n) for day in range(4) for n in range(40)]
    store(home, items=[item("a")], events=[click("u", "a", 0), *busy])
    assert not check(home, T0 + 4 * DAY + 11 * HOUR).warned
    with pytest.raises(Stopped, match=r"events\.stalled"):
        check(home, T0 + 4 * DAY + 13 * HOUR)
    exclude(home, T0 + 4 * DAY, T0 + 4 * DAY + 13 * HOUR, action="accept")
    check(home, T0 + 4 * DAY + 13 * HOUR)


def test_an_exclusion_undoes_counts_graduation_the_prior_and_histories(home, monkeypatch):
    fair = [shown(f"u{n}", "a", n) for n in range(20)] + [click("u", "a", 100), click("u", "b", HOUR + 50)]
    records = store(
        home, items=[item("a"), item("b"), item("c")], events=fair + [click("bot", "b", HOUR + n) for n in range(30)]
    )
    for graduation in ("10", "100"):
        monkeypatch.setenv("FIRSTLIGHT_FUNNEL__GRADUATION", graduation)
        follower = Follower(Records(Home.open(home.path)), lambda: T0 + 2 * HOUR)
    online = OnlineUsers(records)

    def state():
        follower.catch_up()
        online.catch_up()
        row = follower.state.table[follower.state.row("b")]
        return int(row["positives"]), bool(row["graduated"]), len(online.read("bot").entries)

    assert state() == (31, True, 30)
    inflated = follower.engine.funnel.prior
    result = exclude(follower.records.home, T0 + HOUR, T0 + 2 * HOUR, "bot")
    assert (result["events"], result["ungraduated"]) == (30, ["b"])
    assert state() == (1, False, 0)
    assert follower.engine.funnel.prior.beta > inflated.beta
    assert "bot" not in Snapshot(home).exposures["user_id"].to_pylist()
    exclude(follower.records.home, T0 + HOUR, T0 + 2 * HOUR, "bot", action="accept")
    assert state() == (31, True, 30)


def test_a_rebuild_mends_the_online_store(home):
    online = OnlineUsers(store(home, items=[item("a")], events=[click("u", "a", 5), click("v", "a", 6)]))
    online.catch_up()
    online._write([("u", online._read(["v"])[0])])
    assert check(home).summary()["warned"] == ["features.skew"]
    online.rebuild()
    assert not check(home).warned


def test_an_answer_needs_a_window_and_a_reason(home):
    with pytest.raises(InputError, match="must end after"):
        exclude(home, T0, T0)
    with pytest.raises(InputError, match="reason"):
        answer(home, Answer("exclude", T0, T0 + 1, " ", "on-call"))


@pytest.mark.slow
def test_the_command_names_the_versions_trained_on_a_window_and_no_warm_start_uses_them(trained_home):
    train(Snapshot(trained_home), "realtime")
    arguments = ("check", "exclude", "2026-01-17T09", "--reason", "a bad release", "--json")
    result = json.loads(run_cli(trained_home.path, *arguments).stdout)
    assert result["window"] == "2026-01-17T09:00:00Z/2026-01-17T10:00:00Z"
    named = {(version["model"], version["champion"]) for version in result["trained_on"]}
    assert named == {("two_tower", True), ("ranker", True), ("realtime", False)}
    assert last_checkpoint(Registry(trained_home)) is None
    assert not check(trained_home).warned
    clean = train(Snapshot(trained_home), "realtime")["version"]
    assert len(exclude(trained_home, result["start"], result["end"])["trained_on"]) == 3
    assert str(last_checkpoint(Registry(trained_home)).version) == clean
