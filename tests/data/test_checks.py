import json
import re

import pyarrow as pa
import pytest
from tests.conftest import run_cli

from firstlight.data.findings import kept_docs, outcomes_of
from firstlight.data.log import EventLog
from firstlight.errors import Stopped
from firstlight.home import Home
from firstlight.jobs.check import check, run_checks
from firstlight.schema import DAY, moment

START = 1_772_618_400


def add_events(home, count=10, start=START, **columns):
    row = {"user_id": "u", "item_id": "0", "kind": "click", "dwell_s": 20.0} | columns
    rows = [{"timestamp": moment(start + second)} | row for second in range(count)]
    EventLog(home).append("events", pa.Table.from_pylist(rows))


def configured(home, text):
    (home.path / "firstlight.toml").write_text(text)
    return Home.open(home.path)


@pytest.fixture
def tiny(home):
    EventLog(home).append("items", pa.table({"item_id": list("01234"), "published_at": [moment(START)] * 5}))
    return home


def test_a_few_late_items_only_warn(tiny):
    add_events(tiny)
    add_events(tiny, item_id="late")
    summary = {"at": START + 9, "passed": True, "failed": [], "warned": ["events.late_items"]}
    assert check(tiny).summary() == summary
    assert summary.items() <= EventLog(tiny).controls("checks")["last"].items()


def test_a_flood_of_unknown_items_stops_the_run_from_its_time_on(tiny):
    add_events(tiny)
    add_events(tiny, 100, START + 100, item_id="007")
    assert check(tiny, START + 50).summary()["warned"] == []
    with pytest.raises(Stopped, match=r'unknown_items: 100 of 110 (.|\n)*"item_id": "007"'):
        check(tiny)
    assert EventLog(tiny).controls("checks")["last"]["failed"] == ["events.unknown_items"]


def test_each_bad_value_fails_its_own_check(tiny):
    add_events(tiny)
    for bad in [{"user_id": None}, {"kind": "view"}, {"dwell_s": -1.0}, {"rating": float("nan")}, {"source": "x"}]:
        add_events(tiny, 1, **bad)
    items = {"item_id": list("567"), "duration_s": [1.0, 1.0, -1.0], "embedding": [[1.0], [1.0], [1.0, 2.0]]}
    EventLog(tiny).append(
        "items", pa.table(items | {"extras": pa.array([[("age", "old")]] * 3, pa.map_("str", "str"))})
    )
    home = configured(tiny, "[features]\nitem_numeric = ['age', 'size']\n[checks]\nwarn_only = ['events.source.range']")
    result = run_checks(home)
    assert {outcome.name: outcome.offending for outcome in result.failed} == {
        "items.schema": 1,
        "items.numeric_features": 3,
        "events.user_id.null": 1,
        "items.published_at.null": 3,
        "events.dwell_s.range": 1,
        "events.rating.range": 1,
        "items.duration_s.range": 1,
        "events.kind.range": 1,
        "embeddings.length": 1,
    }
    assert result.summary()["warned"] == ["events.source.range"]


@pytest.mark.parametrize(("before", "after"), [(20.0, None), (None, 20.0)])
def test_dwell_that_stops_or_starts_blocks(tiny, before, after):
    add_events(tiny, 5_000, dwell_s=before)
    add_events(tiny, 400, START + 2 * DAY, dwell_s=after)
    with pytest.raises(Stopped, match=r"clicks\.dwell: 400 of 1,000"):
        check(tiny)


def test_dwell_reported_after_its_click_is_no_mismatch(tiny):
    add_events(tiny)
    add_events(tiny, dwell_s=None)
    assert not check(tiny).warned


def test_a_time_before_every_event_names_the_cause(tiny):
    add_events(tiny)
    with pytest.raises(Stopped, match="no events up to 2026-03-03"):
        check(tiny, START - DAY)


def test_embeddings_and_fields_of_the_newest_items(home):
    add_events(home)
    items = [
        {"item_id": str(n), "published_at": moment(START - n), "embedding": [1.0, n * (n > 40)]} for n in range(120)
    ]
    items[-1]["embedding"] = [1.0, float("nan")]
    EventLog(home).append(
        "items", pa.Table.from_pylist([{"title": "a" if n > 50 else None} | items[n] for n in range(120)])
    )
    summary = run_checks(home).summary()
    assert (summary["failed"], summary["warned"]) == (
        ["embeddings.finite"],
        ["embeddings.collapsed", "items.title.gone"],
    )


def test_only_the_last_runs_keep_rows_and_data_docs_which_load_nothing(tiny):
    add_events(tiny)
    add_events(tiny, user_id="private", item_id="late", source="<script>alert(1)</script>")
    home = configured(tiny, "[checks]\nruns_kept = 2")
    for _ in range(3):
        run_checks(home)
    runs = [control.value for control in EventLog(home).trail("checks") if control.key == "last"]
    assert "private" not in str(runs)
    assert ["private" in str(outcomes_of(home, run)) for run in runs] == [False, True, True]
    assert sorted(kept_docs(home)) == [run["run"] for run in runs[1:]]
    page = kept_docs(home)[runs[-1]["run"]].read_text()
    assert "events.source.range" in page
    assert not re.search(r"<script|<link|<img|<a |alert\(1|url\(|@import", page)


@pytest.mark.slow
def test_the_command_reports_a_log_with_no_items(home):
    add_events(home)
    result = run_cli(home.path, "check", "--json", status=3)
    assert "items.count" in json.loads(result.stdout)["failed"]
    assert "firstlight import items" in result.stderr
