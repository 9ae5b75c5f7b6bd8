import numpy as np
import pytest
from tests.records import T0, click, item, shown, store

from firstlight.features.history import DISLIKED, ENTRY, MAX_ENGAGED, POSITIVE
from firstlight.features.online import OnlineUsers
from firstlight.features.user_state import UserState, fold
from firstlight.home import Home
from firstlight.jobs.snapshot import Snapshot
from firstlight.schema import DAY, key_of
from firstlight.settings.slot import FunnelSettings


def test_no_feature_from_at_or_after_an_event_reaches_its_training_row(home):
    rich = {"topics": ["x", "y"], "embedding": [0.5, 1.0], "extras": {"mood": "calm"}}
    store(
        home,
        items=[item("a", avg_rating=1.0, **rich), item("a", avg_rating=5.0, updated_at=20), item("b", updated_at=99)],
        users=[{"user_id": "u", "segment": "new"}, {"user_id": "u", "segment": "loyal", "valid_from": 25}],
        events=[
            click("u", "a", 10),
            click("u", "a", 20),
            shown("u", "b", 20),
            click("u", "a", 30),
            click("v", "a", 30),
        ],
    )
    dataset = Snapshot(home).dataset("two_tower")
    on_a = np.flatnonzero(dataset.timelines.entries["item"] == key_of("a"))
    items = dataset.items.take(dataset.item_row[on_a]).to_pylist(maps_as_pydicts="strict")
    assert [row["avg_rating"] for row in items] == [1, 1, 5, 5]
    assert {name: items[0][name] for name in rich} == rich
    assert dataset.users.take(dataset.user_row[on_a[:3]])["segment"].to_pylist() == ["new", "new", "loyal"]
    assert dataset.user_row[on_a[3]] == -1
    assert np.flatnonzero(dataset.labelled).tolist() == on_a.tolist(), "b was not known at its exposure"
    assert [(dataset.timelines.before(row)["time"] - T0).tolist() for row in on_a] == [[], [10], [10, 20, 20], []]


def test_the_online_store_equals_the_log_however_events_arrive(home):
    online = OnlineUsers(store(home))
    late, first = click("u", "a", 40, 25, request_id="r"), shown("u", "a", 10, request_id="r")
    for events in ([click("u", "b", 20)], [late], [shown("u", "c", 50), first], [late]):
        store(home, events=events, users=[{"user_id": "u", "country": "FR"}])
        online.catch_up()
    user, expected = online.read("u"), Snapshot(home).users(["u"])["u"]
    assert user.entries.tolist() == expected.entries.tolist()
    assert (len(user.entries), user.profile["country"]) == (3, "FR")
    assert len(online.read("stranger").entries) == 0


def test_a_longer_max_age_brings_back_what_was_pruned(home, monkeypatch):
    events = [shown("u", str(day), day * DAY) for day in range(100)]
    online = OnlineUsers(store(home, events=events))
    online.catch_up()
    assert len(online.read("u").entries) == 50
    monkeypatch.setenv("FIRSTLIGHT_FUNNEL__MAX_AGE_DAYS", "80")
    OnlineUsers(store(Home.open(home.path))).catch_up()
    assert len(online.read("u").entries) == 81


def test_a_heavy_user_keeps_every_dislike_and_all_that_could_still_be_served():
    entries = np.zeros(3_000, ENTRY)
    entries["exposure"] = entries["item"] = np.arange(3_000)
    entries["time"], entries["flags"] = np.arange(3_000) * DAY / 50, POSITIVE
    entries["flags"][0] = DISLIKED
    kept = fold(entries[:-1], entries[-1:], max_age_days=20)
    assert kept["item"].tolist() == [0, *range(1_999, 3_000)]
    assert len(UserState(entries=kept).history[0]) == MAX_ENGAGED


@pytest.mark.parametrize(("days", "level"), [(0, "emerging"), (1, "emerging"), (2, "casual"), (7, "core")])
def test_activity_counts_recent_days(days, level):
    entries = np.zeros(days + 9, ENTRY)
    entries["time"] = [*(np.arange(9) * DAY), *((30 - np.arange(days)[::-1]) * DAY)]
    assert UserState(entries=entries).activity(30 * DAY, FunnelSettings()) == level
