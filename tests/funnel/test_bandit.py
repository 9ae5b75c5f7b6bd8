from collections import Counter

import numpy as np
import pytest
from tests.records import T0, click, item, shown, store, table

from firstlight.data.records import merge_exposures
from firstlight.features.user_state import UserState
from firstlight.funnel.bandit import fit_prior, posterior
from firstlight.funnel.inputs import Policy, Prior
from firstlight.runtime.engine import Engine
from firstlight.runtime.items import ItemState


def count(state, events):
    state.count(merge_exposures(table("events", events), table("decisions", []), has_dwell=True, good_click_s=10))


def test_the_fit_recovers_a_known_prior_and_ignores_thin_items():
    rng = np.random.default_rng(0)
    impressions = np.r_[rng.integers(100, 900, 3_000), np.full(3_000, 99)]
    positives = np.r_[rng.binomial(impressions[:3_000], rng.beta(2, 30, 3_000)), np.full(3_000, 99)]
    assert fit_prior(positives, impressions) == pytest.approx((2, 30), rel=0.07)


@pytest.mark.parametrize(
    ("positives", "impressions", "mean"),
    [([], [], 0.5), ([1, 3], [40, 58], 0.05), ([0] * 30, [200] * 30, 0), ([20] * 30, [200] * 30, 0.1)],
)
def test_thin_or_degenerate_data_gives_a_prior_that_feedback_can_move(positives, impressions, mean):
    alpha, beta = fit_prior(np.array(positives), np.array(impressions))
    assert alpha / (alpha + beta) == pytest.approx(mean, abs=0.002)
    assert 1 <= min(alpha, beta) <= 50.001


def test_an_impression_is_not_punished_before_its_feedback_could_arrive():
    state = ItemState(feedback_delay_s=30)
    count(state, [shown(f"u{n}", "a", 100 * n) for n in range(5)])
    assert posterior(state.table, Prior(1, 1))[1].tolist() == [1]
    count(state, [click("v", "b", 229)])
    assert posterior(state.table, Prior(1, 1))[1].tolist() == [3, 1]


@pytest.mark.parametrize("feedback_every_s", [30, 3_600])
def test_the_bandit_ends_on_the_best_items_with_live_or_hourly_feedback(home, feedback_every_s):
    rates = {f"i{n}": 0.05 + 0.005 * n for n in range(20)} | {"best": 0.5, "second": 0.5}
    state, rng, picks, clicks, impressions = ItemState(30), np.random.default_rng(0), [], [], []
    state.update(store(home, items=[item(name) for name in rates]).current("items"))
    engine = Engine(state, {}, Policy(low_cap=10**6, graduation=10**6))
    engine.refresh(T0)
    for now in range(0, 5 * 3_600, 10):
        name = state.ids[engine.fill(UserState(), engine.request(UserState(), T0 + now), rng).picks[0].row]
        picks.append(name)
        impressions.append(shown(f"u{now}", name, now))
        clicks += [click(f"u{now}", name, now)] * (rng.random() < rates[name])
        if now % 120 == 0:
            count(state, impressions)
            impressions = []
        if now % feedback_every_s == 0 and clicks:
            count(state, clicks)
            clicks = []
    last_hour = Counter(picks[-360:])
    assert {name for name, _ in last_hour.most_common(2)} == {"best", "second"}
    assert last_hour["best"] + last_hour["second"] > 0.8 * 360
