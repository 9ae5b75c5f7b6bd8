"""The transforms and batches, which need no TensorFlow."""

import numpy as np
import pytest

from firstlight.features.encoder import find
from firstlight.features.history import is_positive
from firstlight.features.tokens import FIELDS, item_tokens, token
from firstlight.features.trend import HALF_LIVES_S, Trend
from firstlight.models.batches import Batches, evidence_before
from firstlight.models.vocabulary import build_encoder, describe
from firstlight.settings.slot import FeatureSettings


def words(world, *titles):
    items = world.table([{"item_id": str(n), "title": title} for n, title in enumerate(titles)], "items")
    keys, fields, owner = item_tokens(items, FeatureSettings(), {"duration_s": [], "avg_rating": []}, ids=False)
    return [keys[(owner == n) & (fields == FIELDS.index("title"))].tolist() for n in range(len(titles))]


def test_text_is_normalised_and_each_word_counts_once(world):
    plain, missing, empty, loud = words(world, "café हिन्दी", None, " ?! ", "CAFE\u0301, हिन्दी: Café!")
    assert sorted(plain) == sorted(loud) == sorted([token("word", "café"), token("word", "हिन्दी")])
    assert missing == empty == []


def test_unspaced_scripts_are_read_as_characters_and_pairs(world):
    tokyo, tower, kyoto = map(set, words(world, "東京", "東京タワー", "京東"))
    assert len(tokyo) == 3
    assert tokyo < tower
    assert len(tokyo & kyoto) == 2


def test_find_sends_unknown_keys_past_the_end():
    keys = np.array([0, 5, 2**64 - 1, 7], np.uint64)
    assert find(np.array([5, 7], np.uint64), keys).tolist() == [2, 0, 2, 1]
    assert find(keys[:0], keys).tolist() == [0] * 4


def test_a_trend_does_not_depend_on_when_positives_arrive():
    ids, times = np.array([0, 1, 0]), np.array([0.0, 3_600, 7_200])
    at_once, late = (Trend(np.zeros((3, len(HALF_LIVES_S))), 0) for _ in range(2))
    at_once.add(ids, times, 7_200)
    late.add(ids[2:], times[2:], 7_200)
    late.add(ids[:2], times[:2], 3_600)
    assert at_once.counts[:, 0].tolist() == [1.25, 0.5, 0]
    np.testing.assert_allclose(late.popularity(ids), at_once.popularity(ids))


def test_evidence_counts_strictly_earlier_exposures(world):
    dataset = world.dataset()
    entries, (positives, trials) = dataset.timelines.entries, evidence_before(dataset)
    for row in range(0, len(entries), 13):
        earlier = entries[(entries["item"] == entries["item"][row]) & (entries["time"] < entries["time"][row])]
        assert (positives[row], trials[row]) == (is_positive(earlier["flags"]).sum(), len(earlier))


@pytest.fixture
def batches(world):
    dataset = world.dataset()
    card = describe("two_tower", dataset, world.settings, None)
    settings = world.settings.two_tower.model_copy(update={"negatives": 40})
    encoder, items, _ = build_encoder(card, dataset, np.empty(0, np.uint64), settings, None)
    return Batches(dataset, encoder, items, settings, np.random.default_rng(0))


def test_log_q_makes_the_sample_stand_for_the_whole_pool(batches):
    proposal, rows = np.cumsum(np.linspace(1, 5, 200)), np.arange(10)
    draws = [batches.batch(rows, proposal, batches.encoder.trend, False)["labels"]["log_q"] for _ in range(200)]
    assert max(map(len, draws)) <= 50
    assert np.mean([np.exp(-log_q).sum() for log_q in draws]) == pytest.approx(200, rel=0.02)


def test_what_a_user_has_seen_is_not_their_negative(batches):
    entries, rows = batches.entries, is_positive(batches.entries["flags"]).nonzero()[0][:60]
    labels = batches.batch(rows, np.zeros(1), batches.encoder.trend, False)["labels"]
    column = dict(zip(entries["item"][rows].tolist(), labels["targets"].tolist(), strict=True))
    assert len(column) == len(labels["log_q"]) < len(rows)
    seen = {(n, key) for n, row in enumerate(rows) for key in batches.dataset.timelines.before(row)["item"].tolist()}
    assert set(map(tuple, labels["hits"].tolist())) == {(n, column[key]) for n, key in seen if key in column}
