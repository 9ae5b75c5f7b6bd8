import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tests.records import T0, click, item, shown, store, table

from firstlight.data.records import merge_exposures
from firstlight.errors import InputError
from firstlight.home import Home
from firstlight.runtime.items import ItemState
from firstlight.schema import key_of

DECISION = {"timestamp": 5, "user_id": "u", "item_id": "a", "request_id": "r", "shadow": False, "impression": True}


def merged(events, decisions=(), has_dwell=True):
    return merge_exposures(table("events", events), table("decisions", decisions), has_dwell=has_dwell, good_click_s=10)


def test_an_exposure_keeps_its_earliest_time_and_longest_dwell():
    events = [click("u", "a", 9, 4, request_id="r"), click("u", "a", 30, 25, request_id="r")]
    (row,) = merged(events, [DECISION]).to_pylist()
    assert (row["timestamp"].timestamp(), row["dwell_s"], row["positive"]) == (T0 + 5, 25, True)
    assert (row["source"], row["item"]) == ("fresh", key_of("a"))


def test_a_retry_counts_once_and_a_real_repeat_twice():
    assert len(merged([shown("u", "a", 1), shown("u", "a", 1), shown("u", "a", 2)])) == 2


def test_a_positive_needs_ten_seconds_unless_the_log_has_no_dwell():
    clicks = [click("u", "a", 1, 9.99), click("u", "b", 2, 10), click("u", "c", 3, None)]
    assert merged(clicks)["positive"].to_pylist() == [False, True, False]
    assert merged(clicks, has_dwell=False).select(["positive", "dwell_s"]).to_pydict() == {
        "positive": [True] * 3,
        "dwell_s": [1] * 3,
    }


def test_a_decision_that_is_no_impression_only_gives_the_source():
    assert len(merged([], [DECISION | {"impression": False}, DECISION | {"shadow": True}])) == 0
    reported = merged([shown("u", "a", 6, request_id="r")], [DECISION | {"impression": False}])
    assert reported["source"].to_pylist() == ["fresh"]


def test_the_first_clicks_fix_whether_the_log_has_dwell(home):
    assert not store(home, events=[click("u", "a", 1, None)]).has_dwell
    assert not store(home, events=[click("u", "b", 2, 30)]).has_dwell


def test_the_newest_update_wins_whatever_the_arrival(home):
    store(home, items=[item("a", title="new", updated_at=9)])
    records = store(home, items=[item("a", title="old", updated_at=5), item("a", title="first")])
    assert records.current("items")["title"].to_pylist() == ["new"]
    assert len(records.versions("items")) == 3


def test_compaction_changes_no_read(home):
    for n in range(3):
        log = store(home, events=[shown("u", "a", n)], items=[item(str(n))]).log
    spans = [(after, until) for until in range(7) for after in range(until + 1)]
    before = [log.read("events", *span) for span in spans]
    log.compact()
    store(home, events=[shown("u", "a", 7)])
    assert list(home.folder("log").glob("events-*.parquet"))
    assert [log.read("events", *span) for span in spans] == before
    assert log.read("events")["arrival"].to_pylist() == [1, 3, 5, 7]
    assert (log.newest("events"), log.counts()["events"]) == (T0 + 7, 4)


def test_a_newer_home_is_refused(home):
    (home.path / "FORMAT").write_text("2\n")
    with pytest.raises(InputError, match="format 2"):
        Home.open(home.path)


EVENTS = st.fixed_dictionaries(
    {
        "user_id": st.sampled_from("uv"),
        "item_id": st.sampled_from("ab"),
        "timestamp": st.integers(0, 2),
        "kind": st.sampled_from(["impression", "click", "dislike"]),
        "dwell_s": st.sampled_from([None, 3.0, 30.0]),
        "request_id": st.sampled_from([None, "r"]),
    }
)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.lists(EVENTS, min_size=1, max_size=5), min_size=1, max_size=4))
def test_counting_batch_by_batch_with_repeats_equals_counting_the_whole(batches):
    def counts(parts):
        state = ItemState(feedback_delay_s=0)
        for part in parts:
            state.count(merged(part))
        return dict(zip(state.ids, state.table[["impressions", "positives"]].tolist(), strict=True))

    assert counts(batches[::-1] + batches) == counts([[event for batch in batches for event in batch]])
