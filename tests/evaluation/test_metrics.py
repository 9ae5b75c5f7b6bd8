from dataclasses import replace

import pyarrow as pa
import pytest

from firstlight.data.importing import import_files
from firstlight.data.options import ImportOptions
from firstlight.data.records import Records
from firstlight.errors import InputError
from firstlight.evaluation import metrics
from firstlight.evaluation.slices import user_slices
from firstlight.evaluation.study import Study
from firstlight.schema import DAY, TIME, conform, moment
from firstlight.settings.slot import FunnelSettings

SHOWN = {"timestamp": TIME, "user_id": "string", "item_id": "string", "dwell_s": "double", "source": "string"}


def shown(day, item, dwell=0.0, user="ann", source="main"):
    return dict(zip(SHOWN, (moment(day * DAY), user, item, dwell, source), strict=True), positive=dwell >= 10)


def log(rows):
    return pa.Table.from_pylist(rows, pa.schema(SHOWN | {"positive": "bool"}))


def study(rows, start=10, end=12, **items):
    """Times are in days. Each item is given as (provider, day published). Fresh is 2 days, and 2 positives graduate."""
    columns = {"item_id": list(items), "provider_id": [provider for provider, _ in items.values()]}
    catalogue = conform(pa.table(columns | {"published_at": [moment(day * DAY) for _, day in items.values()]}), "items")
    return Study(log(rows), catalogue, start * DAY, end * DAY, max_age_days=2, graduation=2)


def values(units):
    return dict(zip(units.ids.to_pylist(), units.values.tolist(), strict=True))


def test_summary_goes_by_utc_day():
    exposures = log([shown(0, "a", 30), shown(0.5, "a", 4), shown(0.999, "b"), shown(0.999, "c"), shown(1, "a")])
    assert metrics.summary(exposures, k=2) == {
        "exposures": 5,
        "positives": 1,
        "dwell_s": 34,
        "days": [
            {
                "day": "1970-01-01",
                "duic": 1,
                "exposures": 4,
                "positives": 1,
                "good_ctr": 0.25,
                "dwell_s": 34,
                "items": 3,
            },
            {"day": "1970-01-02", "duic": 0, "exposures": 1, "positives": 0, "good_ctr": 0, "dwell_s": 0, "items": 1},
        ],
    }
    assert metrics.daily_impressions(exposures)["impressions"].to_pylist() == [2, 1, 1, 1]


def test_summary_of_kuairand(shared_data, home):
    import_files(home, "events", (shared_data / "kuairand").glob("log_*.csv"), ImportOptions(preset="kuairand"))
    exposures = Records(home).exposures()
    summaries = [metrics.summary(exposures, k) for k in (1, 10, 100)]
    duic = [{day["day"]: day["duic"] for day in summary["days"]} for summary in summaries]
    assert [days["2022-04-26"] for days in duic] == [3_038, 339, 3]
    assert [days["2022-05-01"] for days in duic] == [3_285, 531, 8]
    assert (summaries[0]["exposures"], summaries[0]["positives"]) == (222_444, 83_837)
    assert summaries[0]["dwell_s"] == pytest.approx(4_587_142.48, abs=0.01)


def test_duic_is_a_daily_mean_for_each_provider():
    rows = [shown(10, "a")] * 2 + [shown(11, "a")] * 3 + [shown(11, "b")] * 2 + [shown(10, "c"), shown(11, "c")]
    outside = [shown(9, "c"), shown(12, "c")] * 2
    both = study(rows + outside, a=("p", 0), b=("p", 0), c=("q", 0))
    assert values(metrics.duic(both, k=2)) == {"p": 1.5, "q": 0}
    assert values(metrics.duic(replace(both, corpus_unit="item"), k=2)) == {"a": 1, "b": 0.5, "c": 0}


def test_impressed_items_count_once_and_an_item_with_no_provider_is_its_own():
    rows = [shown(10, "a"), shown(11, "a"), shown(9, "b"), shown(11, "c")]
    assert values(metrics.impressed_items(study(rows, a=("p", 0), b=("q", 0), c=(None, 0)))) == {"p": 1, "q": 0, "c": 1}


def test_uploads_over_time():
    whole = study([], a=("p", 9), b=("p", 10), c=("p", 11), d=("p", 11.5), e=("q", 1), later=("r", 12))
    assert values(metrics.uploads(whole)) == {"p": 3, "q": 0}
    assert [metrics.uploads(day).total for day in whole.periods(1)] == [1, 2]


@pytest.mark.parametrize(
    ("published", "slot", "main", "counts"),
    [
        pytest.param(10, [], [12.5, 15], 1, id="two within 3 days of expiry"),
        pytest.param(10, [], [12.5, 15.1], 0, id="one too late"),
        pytest.param(10, [], [11, 12.5], 0, id="one before expiry"),
        pytest.param(10, [12.5], [13], 0, id="one from the slot"),
        pytest.param(10, [10.1, 10.2], [11, 11.5], 1, id="two after graduation"),
        pytest.param(10, [], [10.1, 10.2, 11, 11.5], 1, id="graduated with no slot"),
        pytest.param(10, [10.1, 10.2], [13, 14], 0, id="the days run from graduation"),
        pytest.param(16, [], [18.5, 19], 0, id="not observed for 3 days"),
        pytest.param(16, [16.1, 16.2], [17, 18], 0, id="observed only because it graduated"),
        pytest.param(9, [9.1, 9.2], [11.5, 12], 0, id="graduated before the start"),
    ],
)
def test_discoverable_corpus_at_2_positives_in_3_days(published, slot, main, counts):
    rows = [shown(day, "a", 20, source="fresh") for day in slot] + [shown(day, "a", 20, source=None) for day in main]
    rows += [shown(13, "a", 9)] * 2
    assert values(metrics.discoverable_corpus(study(rows, end=20, a=("p", published)), 2, 3)) == {"p": counts}


PAGES = study(
    [
        shown(9, "old", 99),
        shown(10, "new", 20, source="fresh"),
        shown(10, "week", 30),
        shown(10, "old", 40),
        shown(11, "new", 5, user="bob", source="fresh"),
        shown(11, "new", 0, user="bob", source="fresh"),
        shown(11, "unknown", 0, user="cat"),
        shown(11, "new", 7, user="dan"),
        shown(11, "old", 0, user="dan"),
    ],
    new=("p", 9.5),
    week=("p", 5),
    old=("q", 0),
)


@pytest.mark.parametrize(
    ("name", "ann_bob_cat_dan", "mean"),
    [
        ("dwell_s", [90, 5, 0, 7], 102 / 4),
        ("good_ctr", [3, 0, 0, 0], 3 / 8),
        ("fresh_dwell_s", [20, 5, 0, 7], 32 / 4),
        ("fresh_7_day_positives", [2, 0, 0, 0], 2 / 4),
        ("slot_dwell_s", [20, 5, 0, 0], 25 / 4),
        ("slot_good_ctr", [1, 0, 0, 0], 1 / 3),
    ],
)
def test_user_metrics(name, ann_bob_cat_dan, mean):
    units = metrics.user_metrics(PAGES)[name]
    assert (units.values.tolist(), units.mean) == (ann_bob_cat_dan, mean)


def test_user_metrics_by_corpus_and_for_a_slice():
    by_corpus = metrics.user_metrics(PAGES, by="corpus")
    assert values(by_corpus["dwell_s"]) == {"p": 62, "q": 40}
    assert by_corpus["dwell_s"].denominators.tolist() == [5, 2]
    assert by_corpus["slot_good_ctr"].denominators.tolist() == [3, 0]
    bob = metrics.user_metrics(PAGES, by="corpus", users=pa.array(["bob"]))
    assert (values(bob["dwell_s"]), bob["good_ctr"].denominators.tolist()) == ({"p": 5, "q": 0}, [2, 0])


def test_a_providers_size_is_fixed_before_the_start():
    quiet = {f"quiet{n}": (f"p{n}", 0) for n in range(10)}
    rows = [shown(9, "hit", 10), shown(11, "hit", 500), *[shown(10, "quiet0", 10)] * 3]
    rows += [shown(11, "quiet0", 2), shown(11, "debut", 1)]
    whole = study(rows, hit=("big", 0), debut=("newcomer", 10.5), **quiet)
    assert metrics.user_metrics(whole)["small_provider_dwell_s"].total == 33
    assert [metrics.user_metrics(day)["small_provider_dwell_s"].total for day in whole.periods(1)] == [30, 3]


def test_slices_take_activity_from_before_the_start():
    active = {"ann": range(3, 11), "bob": [8, 9, 9.5, 10], "cat": range(10, 20), "gone": [9]}
    rows = [shown(day, "a", user=user) for user, days in active.items() for day in days]
    users = conform(pa.table({"user_id": ["ann", "bob"], "country": ["DE", "DE"], "language": ["de", "en"]}), "users")
    slices = user_slices(study(rows, end=20, a=("p", 0)), users, FunnelSettings())
    assert {key: ids.to_pylist() for key, ids in slices.items()} == {
        ("activity", "core"): ["ann"],
        ("activity", "casual"): ["bob"],
        ("activity", "emerging"): ["cat"],
        ("country", "DE"): ["ann", "bob"],
        ("country", "unknown"): ["cat"],
        ("language", "de"): ["ann"],
        ("language", "en"): ["bob"],
        ("language", "unknown"): ["cat"],
        ("segment", "unknown"): ["ann", "bob", "cat"],
    }


def test_an_empty_log():
    empty = study([])
    assert metrics.summary(empty.exposures, 1) == {"exposures": 0, "positives": 0, "dwell_s": 0, "days": []}
    every = metrics.corpus_metrics(empty, 1, 1, 1) | metrics.user_metrics(empty)
    assert {units.mean for units in every.values()} == {None}
    assert user_slices(empty, conform(pa.table({}), "users"), FunnelSettings()) == {}
    with pytest.raises(InputError, match="must end after"):
        study([], end=10)
