"""The main list's pure stages."""

import numpy as np
import pytest

from firstlight.features.trend import HALF_LIVES_S, LiveTrend, Trend
from firstlight.funnel.inputs import ITEM
from firstlight.funnel.page import best_eligible, diversify, freshness, pool, slot_position
from firstlight.index import ExactIndex
from firstlight.index.similarity import Measure
from firstlight.schema import DAY
from firstlight.settings.page import PageSettings


def norm(vectors):
    return np.linalg.norm(vectors, axis=-1)


SIMILARITIES = {
    "dot": lambda items, query: items @ query,
    "cosine": lambda items, query: items @ query / norm(items) / norm(query),
    "euclidean": lambda items, query: -norm(items - query),
    "tempered": lambda items, query: (norm(items) * norm(query)) ** 0.3 * SIMILARITIES["cosine"](items, query),
}


@pytest.mark.parametrize("similarity", SIMILARITIES)
def test_an_inner_product_search_gives_each_similaritys_order(similarity):
    random, measure = np.random.default_rng(0), Measure(similarity, alpha=0.3)
    items, query = random.normal(size=(60, 5)) * random.lognormal(size=(60, 1)), random.normal(size=5)
    found, _ = ExactIndex(measure.items(items)).search(measure.query(query), 20)
    assert found.tolist() == np.argsort(-SIMILARITIES[similarity](items, query))[:20].tolist()
    items[0] = 0
    np.testing.assert_allclose(measure.plain(measure.items(items)), items, atol=1e-4)


def test_the_pool_holds_each_item_once_and_credits_the_list_that_ranked_it_highest():
    rows, source = pool([np.array([1, 2, 3]), np.array([], int), np.array([3, 1, 4, 5])])
    assert (rows.tolist(), source.tolist()) == ([1, 3, 2, 4, 5], [0, 2, 0, 2, 2])


def test_a_search_widens_until_enough_is_eligible():
    def search(k):
        return np.arange(1_000)[:k], -np.arange(1_000)[:k]

    assert best_eligible(search, lambda rows: rows % 100 == 99, 3)[0].tolist() == [99, 199, 299]
    assert best_eligible(search, lambda rows: rows == 500, 3)[0].tolist() == [500]


def test_diversity_of_topics_and_providers_rises_with_its_setting():
    random = np.random.default_rng(0)
    topic, providers = random.integers(1, 11, 300), random.integers(1, 11, 300)
    topics = np.column_stack([topic, np.zeros(300, int)])
    scores = np.exp(-(topic + providers) / 4 + random.normal(0, 0.05, 300))
    lists = [diversify(scores, topics, providers, diversity, 10) for diversity in (0, 1, 10)]
    assert lists[0].tolist() == np.argsort(-scores)[:10].tolist()
    for labels in (topic, providers):
        none, some, much = (len(set(labels[chosen])) for chosen in lists)
        assert none < some < much


def test_the_freshness_boost_halves_with_age():
    items = np.zeros(3, ITEM)
    items["published"] = np.array([100, 98, 0]) * DAY
    boost = freshness(items, PageSettings(freshness=0.5, freshness_half_life_days=2), 100 * DAY)
    assert boost == pytest.approx([1.5, 1.25, 1])


@pytest.mark.parametrize(("value", "position"), [(9, 1), (2.5, 2), (0, 4), (np.nan, 4)])
def test_the_slot_floats_by_its_value(value, position):
    assert slot_position(np.array([np.nan, 3, 1, 2]), value) == position


def test_a_server_counts_the_same_trend_as_training_in_any_order():
    random = np.random.default_rng(0)
    rows, times = random.integers(20, size=300), 1.7e9 + random.uniform(0, 9 * DAY, 300)
    trained, live = Trend(np.zeros((21, len(HALF_LIVES_S))), 0), LiveTrend()
    assert not live.popularity(np.arange(3))[:, :-1].any()
    trained.add(rows, times, times.max())
    for part in np.array_split(np.arange(300), 7):
        live.add(rows[part], times[part])
    np.testing.assert_allclose(live.popularity(np.r_[:20, 999]), trained.popularity(np.arange(21)), atol=1e-6)
