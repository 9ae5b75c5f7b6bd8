from collections import Counter

import numpy as np
import pytest

from firstlight.funnel.inputs import ITEM, Policy, Prior, Request
from firstlight.funnel.routing import funnel_of, route
from firstlight.funnel.rules import reasons, violations
from firstlight.funnel.slot import Funnel
from firstlight.schema import DAY

NOW = 100 * DAY


def catalogue(size):
    items = np.zeros(size, ITEM)
    items["key"] = items["provider"] = np.arange(size)
    items["published"], items["expires"], items["rating"] = NOW - DAY, np.inf, np.nan
    return items


def policy(**changes):
    return Policy(**{"low_cap": 2, "graduation": 20, "uniform_share": 0, "two_tower_share": 1} | changes)


def in_order(rows):
    return lambda k: (np.array(rows[:k], int), -np.arange(len(rows[:k]), dtype=float))


def broken(_):
    raise RuntimeError("broken")


def fill(items, nominators, ranker=None, request=None, seed=0, **changes):
    funnel = Funnel(items, np.arange(len(items)), policy(**changes), Prior(1, 1))
    return funnel.fill(request or Request(NOW), nominators, ranker, np.random.default_rng(seed))


def test_fifty_are_nominated_ten_prescored_and_the_rankers_best_is_served():
    result = fill(catalogue(500), {"two_tower": in_order(range(500))}, lambda rows: rows.astype(float))
    assert result.nominations["two_tower"].eligible.tolist() == list(range(50))
    assert len(result.prescored) == 10
    assert [(pick.row, pick.nominator) for pick in result.picks] == [(result.prescored.max(), "two_tower")]


def test_each_rule_drops_its_item():
    items = catalogue(13)
    items["hidden"][0], items["positives"][1], items["graduated"][2] = True, 20, True
    items["published"][3], items["expires"][4], items["rating"][5] = NOW - 7 * DAY - 1, NOW, 1.5
    items["published"][6], items["regions"][9], items["language"][10], items["category"][11] = NOW + 1, 1, 1, 1
    items["positives"][12], items["published"][12] = 19, NOW - 7 * DAY
    none = np.array([0])
    request = Request(NOW, 1, False, items["key"][[7]], items["key"][[8]], none, none, none)
    expected = ["hidden", "graduated", "graduated", "expired", "expired", "low_rating", "not_published"]
    expected += ["seen", "excluded", "region", "language", "category"]
    assert reasons(violations(items, policy(min_avg_rating=2), request)) == dict(enumerate(expected))


def test_the_search_widens_past_what_the_user_has_seen():
    request = Request(NOW, seen=np.arange(999, dtype=np.uint64))
    assert fill(catalogue(1_000), {"two_tower": in_order(range(1_000))}, request=request).picks[0].row == 999


@pytest.mark.parametrize(
    ("nominators", "nominator", "fallbacks"),
    [
        ({"realtime": in_order([0]), "two_tower": in_order([1])}, "realtime", []),
        ({"realtime": broken, "two_tower": in_order([1])}, "two_tower", ["realtime_failed"]),
        ({"realtime": in_order([]), "two_tower": broken}, "bandit", ["realtime_exhausted", "two_tower_failed"]),
        ({}, "bandit", ["realtime_missing", "two_tower_missing"]),
    ],
)
def test_the_slot_degrades_and_says_so(nominators, nominator, fallbacks):
    result = fill(catalogue(3), {"bandit": in_order([2]), **nominators}, np.ones_like, two_tower_share=0)
    assert (result.picks[0].nominator, result.fallbacks) == (nominator, fallbacks)


@pytest.mark.parametrize("ranker", [broken, lambda rows: np.full(len(rows), np.nan)])
def test_a_failed_ranker_leaves_the_thompson_order(ranker):
    result = fill(catalogue(60), {"two_tower": in_order(range(60))}, ranker)
    assert (result.picks[0].row, result.fallbacks) == (result.prescored[0], ["ranker_failed"])


def test_the_uniform_draw_is_uniform_over_the_eligible_and_gives_its_probability():
    items, request = catalogue(6), Request(NOW, seen=np.array([0], np.uint64))
    items["hidden"][1] = True
    picks = [
        fill(items, {"bandit": in_order([2])}, None, request, seed, uniform_share=1).picks[0] for seed in range(800)
    ]
    assert {(pick.nominator, pick.probability) for pick in picks} == {("uniform", 0.25)}
    assert Counter(pick.row for pick in picks) == pytest.approx(dict.fromkeys(range(2, 6), 200), abs=45)


def test_under_a_cap_a_prolific_provider_does_not_crowd_out_the_other_slots():
    items = catalogue(500)
    items["provider"][:400] = 0
    assert len(fill(items, {"two_tower": in_order(range(500))}, None, Request(NOW, 5), provider_cap=0.5).picks) == 5


@pytest.mark.parametrize("eligible", [3, 30_000])
def test_a_large_corpus_gives_the_draws_probability_from_a_sample(eligible):
    items = catalogue(60_000)
    items["hidden"][eligible:] = True
    picks = [fill(items, {}, seed=seed, uniform_share=1).picks[0] for seed in range(30)]
    assert max(pick.row for pick in picks) < eligible
    assert np.mean([1 / pick.probability for pick in picks]) == pytest.approx(eligible, rel=0.02)


@pytest.mark.parametrize("uniform_share", [0, 0.5, 1])
def test_several_slots_repeat_no_item_and_under_a_cap_no_provider(uniform_share):
    items, nominators = catalogue(30), {"two_tower": in_order(range(30))}
    result = fill(items, nominators, request=Request(NOW, slots=25), uniform_share=uniform_share)
    assert len({pick.row for pick in result.picks}) == 25
    items["provider"] %= 3
    result = fill(items, nominators, request=Request(NOW, slots=25), uniform_share=uniform_share, provider_cap=0.5)
    assert sorted(pick.row % 3 for pick in result.picks) == [0, 1, 2]


@pytest.mark.parametrize(
    ("changes", "core_user", "share"),
    [
        ({"two_tower_share": 0.8}, False, 0.2),
        ({"core_realtime_share": 0.4}, True, 0.4),
        ({"core_realtime_share": 0.4, "two_tower_share": 0}, False, 0),
        ({"nominators": "realtime"}, False, 1),
        ({"nominators": "two_tower", "two_tower_share": 0}, False, 0),
        ({"nominators": "both"}, False, 1),
    ],
)
def test_the_share_routed_to_realtime(changes, core_user, share):
    rng, chosen, request = np.random.default_rng(0), policy(**changes), Request(NOW, core_user=core_user)
    assert np.mean(["realtime" in route(chosen, request, rng)[0] for _ in range(4_000)]) == pytest.approx(
        share, abs=0.02
    )


def test_an_item_past_the_cap_stays_with_the_two_tower_until_realtime_knows_it():
    items, learned = catalogue(3), np.array([True, False, True])
    items["positives"] = [1, 2, 2]
    assert funnel_of("two_tower", items, policy(), learned).tolist() == [True, True, False]
    assert funnel_of("realtime", items, policy(), learned).tolist() == [False, False, True]
    assert funnel_of("realtime", items, policy(nominators="realtime"), learned).all()
