import numpy as np
import pyarrow as pa
import pytest

from firstlight.evaluation.live import canary_outcome, clear_drop
from firstlight.evaluation.statistics import relative_change
from firstlight.evaluation.study import Units
from firstlight.evaluation.verdict import Verdict, compare, floor
from firstlight.evaluation.verdict_page import verdict_page
from firstlight.schema import DAY, TIME
from firstlight.settings.gate import GateSettings

ONES = np.ones(100)
NOISE = np.tile([0.5, -0.5], 50)


@pytest.mark.parametrize(
    ("ours", "outcome"),
    [(0.95 * ONES, "pass"), (0.95 * ONES + NOISE, "inconclusive"), (0.85 * ONES, "reject"), (np.nan * ONES, "reject")],
)
def test_a_pass_needs_the_whole_interval_above_the_bar(ours, outcome):
    assert compare("rank", "the champion", ours, ONES, -0.1).outcome == outcome


def test_an_estimate_of_dwell_is_trusted_less_than_its_sample_size_suggests():
    assert compare("dwell", "the champion", 0.93 * ONES, ONES, -0.1).outcome == "inconclusive"


def test_one_failing_check_decides_and_no_check_is_no_pass():
    passing, failing = floor("duic", 5, 1), floor("dwell", 5, 9)
    assert [Verdict(checks=checks).outcome for checks in ([passing], [passing, failing], [])] == [
        "pass",
        "reject",
        "inconclusive",
    ]
    assert Verdict(checks=[passing, failing]).reasons == ["Estimated dwell is 5, against 9 for the floor."]


def test_text_stays_text_in_the_report():
    verdict = {"model": "ranker", "version": "1", "thresholds": {}, **Verdict(fault="<script>").as_dict()}
    assert "<script>" not in (page := verdict_page(verdict)) and "&lt;script&gt;" in page


def canary(effect, rng, days=7):
    """Looks each day at providers whose totals grow, until one decides. Dwell is plainly fine."""
    sizes = rng.lognormal(0, 0.5, (2, 1, 400)) * np.array([1, 1 + effect])[:, None, None]
    for totals in rng.poisson(sizes.repeat(days, axis=1) / 2).cumsum(axis=1).swapaxes(0, 1):
        change = relative_change(*(Units(pa.nulls(400), arm.astype(float)) for arm in totals))
        rows = [
            {"metric": "duic", **vars(change)},
            {"metric": "slot_dwell_s", "relative": 0, "interval": (-0.01, 0.01)},
        ]
        if (outcome := canary_outcome(rows, GateSettings())[0]) != "inconclusive":
            return outcome
    return "inconclusive"


def test_repeated_looks_rarely_promote_a_canary_on_the_margin():
    rng = np.random.default_rng(0)
    assert np.mean([canary(-GateSettings().duic_margin, rng) == "pass" for _ in range(200)]) <= 0.05
    assert (canary(0.1, rng), canary(-0.5, rng)) == ("pass", "reject")


def test_a_withheld_metric_never_promotes_a_canary():
    assert canary_outcome([{"metric": "duic", "relative": 1, "interval": (0.9, 1.1)}], GateSettings())[0] != "pass"


def two_days(dwell=1.0, items=500, size=2_000):
    rng, today = np.random.default_rng(0), np.arange(2_000 + size) >= 2_000
    times = np.concatenate([np.linspace(0, 3_599, 2_000), DAY + np.linspace(0, 3_599, size)])
    item = rng.integers(np.where(today, items, 500))
    columns = {"timestamp": pa.array((times * 1e6).astype(int), TIME), "item_id": item, "provider": item}
    seconds = rng.exponential(np.where(today, 10 * dwell, 10))
    return pa.table(columns | {"user_id": rng.integers(900, size=len(item)), "dwell_s": seconds})


@pytest.mark.parametrize(
    ("slot", "main", "fell"),
    [
        ({}, {}, None),
        ({"dwell": 0.85}, {}, None),
        ({"size": 500}, {}, None),
        ({"dwell": 0.4, "size": 100}, {}, None),
        ({"dwell": 0.4}, {"dwell": 0.4}, None),
        ({"dwell": 0.4}, {}, "dwell"),
        ({"items": 40}, {}, "DUIC"),
    ],
)
def test_only_a_clear_drop_that_is_the_slots_own_counts(slot, main, fell):
    found = clear_drop(two_days(**slot), two_days(**main), DAY, DAY + 3_600, 0.25)
    assert f"{fell} fell" in found if fell else found is None
