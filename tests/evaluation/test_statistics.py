import numpy as np
import pyarrow as pa
import pytest
from scipy import stats

from firstlight.evaluation.statistics import (
    Change,
    days_needed,
    detectable_effect,
    paired_change,
    relative_change,
    sample_ratio,
)
from firstlight.evaluation.study import Units


def units(values, denominators=None):
    columns = [np.array(column, float) for column in (values, denominators) if column is not None]
    return Units(pa.arange(0, len(values)), *columns)


def test_the_interval_is_the_delta_methods():
    change = relative_change(units([9, 11] * 50), units([18, 22] * 50))
    # Each arm's mean has a relative variance of 0.01 / 99.
    factor = np.exp(stats.t.ppf(0.975, 198) * np.sqrt(0.02 / 99))
    assert (change.control, change.treatment, change.relative, change.significant) == (10, 20, 1, True)
    assert change.interval == pytest.approx((2 / factor - 1, 2 * factor - 1))


def test_a_rate_is_pooled_but_its_units_stay_the_users():
    few, many = (units([n, 0] * 10, [n, 3 * n] * 10) for n in (1, 1_000))
    assert relative_change(many, many).control == 0.25
    assert relative_change(many, many).interval == pytest.approx(relative_change(few, few).interval)


def test_the_luck_of_the_corpus_widens_a_co_diverted_interval():
    users = units([9, 11] * 50), units([10, 12] * 50)
    providers = units([1] * 19 + [981]), units([1] * 19 + [1_081])
    alone, both = relative_change(*users), relative_change(*users, corpus=providers)
    assert alone.relative == both.relative
    assert alone.significant and both.interval and not both.significant
    assert relative_change(*users, corpus=(units([1_000]), units([1_100]))).interval is None


def test_providers_that_only_compete_widen_it_by_their_rates_alone():
    users, sizes = (units([9, 11] * 50), units([10, 12] * 50)), [10, 190] * 10
    like_rates = (units(np.add(sizes, 0.1), sizes),) * 2
    assert relative_change(*users, corpus=like_rates, adding=False).significant
    assert not relative_change(*users, corpus=like_rates).significant


def test_the_luck_of_the_corpus_raises_the_detectable_effect():
    users, providers = units([9, 11] * 200), units([5, 15] * 50, [1, 1] * 50)
    alone, drawn = detectable_effect(users, 0.5, 0.5), detectable_effect(providers, 0.5, 0.5)
    assert detectable_effect(users, 0.5, 0.5, providers, adding=False) == pytest.approx(np.hypot(alone, drawn))
    assert detectable_effect(users, 0.05, 0.05, providers) is None, "an arm would have five providers"


def test_a_paired_change_ignores_how_much_the_worlds_differ():
    change = paired_change([100, 200, 300], [109, 222, 329])
    # The treated figures are 1.1 times the others, give or take -1, 2 and -1.
    factor = np.exp(stats.t.ppf(0.975, 2) * 1 / 220)
    assert change.relative == pytest.approx(0.1) and change.significant
    assert change.interval == pytest.approx((1.1 / factor - 1, 1.1 * factor - 1))
    assert paired_change([1], [2]).interval is None and paired_change([0, 0], [1, 2]).relative is None


def test_a_provider_that_takes_most_of_an_arm_cannot_vouch_for_its_rate():
    users = units([9, 11] * 50), units([12, 14] * 50)
    even, ruled = units([9, 11] * 50, [1] * 100), units([9, 11] * 50 + [12_000], [1] * 100 + [900])
    assert relative_change(*users, corpus=(even, even), adding=False).significant
    assert not relative_change(*users, corpus=(even, ruled), adding=False).significant


def test_a_provider_that_crowds_out_the_others_widens_it_too():
    users = units([9, 11] * 50), units([10, 12] * 50)
    even, crowded = (units([49, 51] * 50 + [0], [100] * 100 + [giant]) for giant in (0, 10_000))
    assert relative_change(*users, corpus=(even, even)).significant
    assert not relative_change(*users, corpus=(crowded, even)).significant


@pytest.mark.parametrize(
    ("control", "treatment", "expected"),
    [
        ([], [1], Change(None, 1, None, None)),
        ([1], [], Change(1, None, None, None)),
        ([0] * 50, [1, 3] * 25, Change(0, 2, None, None)),
        ([1, 3] * 25, [0] * 50, Change(2, 0, -1, None)),
        ([1, 3] * 25, [0] * 49 + [200], Change(2, 4, 1, None)),
        ([2] * 50, [3] * 50, Change(2, 3, 0.5, None)),
    ],
    ids=["no control", "no treatment", "control of 0", "treatment of 0", "one unit has it all", "no variance"],
)
def test_thin_data_gives_no_interval(control, treatment, expected):
    change = relative_change(units(control), units(treatment))
    assert change == expected
    assert not change.significant


def test_sample_ratio():
    assert sample_ratio([900, 50, 50], [0.9, 0.05, 0.05]) == (1, False)
    assert not sample_ratio([5_050, 4_950], [0.05, 0.05]).mismatch
    assert sample_ratio([5_200, 4_800], [0.05, 0.05]).mismatch
    assert not sample_ratio([0, 0], [0.5, 0.5]).mismatch


def test_the_detectable_effect_is_found_four_times_in_five():
    rng = np.random.default_rng(0)
    effect = detectable_effect(units(rng.gamma(2, size=10_000)), 0.3, 0.1)
    arms = ((units(rng.gamma(2, size=3_000)), units((1 + effect) * rng.gamma(2, size=1_000))) for _ in range(400))
    assert np.mean([relative_change(*pair).significant for pair in arms]) == pytest.approx(0.8, abs=0.07)


def test_nothing_is_detectable_in_too_small_an_arm_or_with_no_variance():
    assert detectable_effect(units([1, 2] * 50), 0.5, 0.05) is None
    assert detectable_effect(units([1] * 100), 0.5, 0.5) is None


def test_days_needed_knows_that_time_cannot_replace_units():
    detectable = {days: (0.03**2 + 0.1**2 / days) ** 0.5 for days in (1, 2, 4)}
    assert days_needed(detectable, 0.05) == 7  # 0.01 / (0.0025 - 0.0009) = 6.25
    assert days_needed(detectable, -0.5) == 1
    assert days_needed(detectable, 0.02) is None
    assert [days_needed({3: 0.1}, effect) for effect in (0.2, 0.05)] == [3, None]
    assert days_needed({}, 0.1) is None
