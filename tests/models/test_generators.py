"""Folding, fold-in, and the rest of what is particular to the generators and the page's ranker."""

import numpy as np
import pyarrow as pa
import pytest

from firstlight.features.buckets import place_buckets
from firstlight.features.feedback import observation_weights
from firstlight.features.history import ENTRY, POSITIVE, history
from firstlight.schema import DAY, key_of
from firstlight.settings import Settings

pytestmark = pytest.mark.slow

GROUPS = 10


def factors(folder):
    return dict(np.load(folder / "factors.npz"))


@pytest.mark.parametrize(
    ("kind", "without", "cure"),
    [("wals", {"unobserved_weight": 1e-6}, {}), ("sgd_mf", {"gravity": 0}, {})],
)
def test_groups_that_never_meet_fold_together_until_gravity_parts_them(fit, world, kind, without, cure):
    """Nothing tells the groups apart but who watches what."""
    items, random = world.table([{"item_id": f"i{n}"} for n in range(200)], "items"), np.random.default_rng(0)
    events = [
        world.event(user, user % GROUPS + GROUPS * n, world.start + n)
        for user in range(200)
        for n in random.choice(20, 12, replace=False)
    ]
    dataset, same = world.dataset(events, items), np.arange(200) % GROUPS == np.arange(GROUPS)[:, None]

    def foreign_score(section):
        """The best score that a user gives another group's item, where their own score 1."""
        section = {"dim": GROUPS, "l2": 0.05, "feature_weight": 0, "epochs": 40, **section}
        towers = fit(kind, dataset, Settings(**{kind: section}))[1]
        vectors = towers.embed_items(items)
        entries = np.zeros(10, ENTRY)
        entries["flags"], entries["dwell"] = POSITIVE, 30
        scores = np.array([vectors @ towers.embed_user({}, *history(entries), vectors[own][:10], 0) for own in same])
        return np.where(same, -np.inf, scores).max(axis=1).mean() / scores[same].mean()

    assert foreign_score(without) > 0.4
    assert foreign_score(cure) < 0.15


def closed_form(others, liked, weights, gravity, l2):
    """The minimum of the objective over one vector, as one dense least squares problem."""
    rows = [np.sqrt(weights)[:, None] * liked, np.sqrt(gravity) * others, np.sqrt(l2) * np.eye(others.shape[1])]
    wanted = np.zeros(sum(map(len, rows)))
    wanted[: len(weights)] = np.sqrt(weights)
    return np.linalg.lstsq(np.vstack(rows), wanted)[0]


@pytest.mark.parametrize("similarity", ["dot", "euclidean", "cosine"])
def test_a_users_fold_in_equals_the_closed_form_solve(fit, world, similarity):
    settings = Settings(wals={"dim": 6, "l2": 2, "feature_weight": 0, "similarity": similarity})
    folder, towers = fit("wals", settings=settings)
    saved, request = factors(folder), world.request(towers, world.dataset(), 5)
    liked = request[1][observation_weights(request[1]) > 0]
    rows = saved["items"][saved["keys"].searchsorted(liked["item"])]
    section = settings.wals
    expected = closed_form(saved["items"], rows, observation_weights(liked), section.unobserved_weight, section.l2)
    expected /= np.linalg.norm(expected) if similarity == "cosine" else 1
    np.testing.assert_allclose(towers.embed_user(*request)[:-1], expected, atol=1e-4)


def test_an_items_fold_in_gives_what_training_would_have(fit, world):
    """Training ends on the items' half-step, so an item whose row is removed must get the same one back."""
    folder, towers = fit(
        "wals", settings=Settings(wals={"dim": 4, "feature_weight": 0, "epochs": 50, "half_life_days": 1e6})
    )
    saved, dataset, key = factors(folder), world.dataset(), key_of("i3")
    kept = saved["keys"] != key
    np.savez(folder / "factors.npz", **saved | {name: saved[name][kept] for name in ("keys", "items")})
    timelines, towers = dataset.timelines, type(towers)(folder)
    assert towers.fold_in_items(({}, timelines.entries[timelines.user == user]) for user in range(120)) == 1
    folded, trained = type(towers)(folder).embed_items(world.make_items([3]))[0, :-1], saved["items"][~kept][0]
    assert np.linalg.norm(folded - trained) < 0.1 * np.linalg.norm(trained)


def test_an_item_with_no_events_is_the_average_of_its_category(fit, world):
    items = world.items.set_column(4, "category", pa.array([f"k{n % 5}" for n in range(200)]))
    towers = fit("wals", world.dataset(items=items))[1]
    vectors = towers.embed_items(items)[:, :-1]
    members = towers.knows(items["key"].to_numpy()) & (np.arange(200) % 5 == 2)
    np.testing.assert_allclose(vectors[167], vectors[members].mean(axis=0), atol=1e-5)


@pytest.mark.parametrize("weights", ["dwell", "rating"])
def test_longer_dwell_or_a_higher_rating_weighs_more(fit, world, weights):
    events = [
        world.event(user, item, world.start, dwell=600 if item == 0 else 30) | {"rating": 5 if item == 1 else 1}
        for user in range(5)
        for item in range(3)
    ]
    towers = fit("wals", world.dataset(events), Settings(wals={"dim": 2, "l2": 1, "weights": weights}))[1]
    long, praised, plain = towers.embed_items(world.items)[:3, -1]
    assert long > 1.01 * plain
    assert (praised > 1.01 * plain) == (weights == "rating")


def test_hard_negatives_push_the_best_rival_harder():
    import tensorflow as tf

    from firstlight.models.losses import sampled_softmax

    user, items = tf.constant([[1.0, 1.0]]), tf.Variable([[2.0, 0], [1.9, 0]] + [[0.0, 0]] * 30)
    batch = {"log_q": tf.zeros(32), "positives": [0], "targets": tf.constant([0]), "hits": tf.zeros((0, 2), tf.int32)}

    def share(hard_negatives):
        with tf.GradientTape() as tape:
            loss = sampled_softmax(user, items, batch, hard_negatives)
        pushes = tf.convert_to_tensor(tape.gradient(loss, items))[1:, 0].numpy()
        return pushes[0] / pushes.sum()

    assert share(1) > 2 * share(0)


def test_a_planted_position_bias_is_recovered_and_not_served(fit, world):
    """Every item is as good, but the old recommender mostly put topics 0 and 1 on top."""
    random, looks, events = np.random.default_rng(0), {0: 1.0, 1: 0.6, 4: 0.3}, []
    for user in range(400):
        for item in random.choice(160, 50, replace=False):
            position = int(random.choice(list(looks), p=[0.6, 0.3, 0.1] if item % 4 < 2 else [0.1, 0.3, 0.6]))
            dwell = 40 if random.random() < 0.5 * looks[position] else None
            events.append(world.event(user, item, world.start + random.integers(DAY), dwell) | {"position": position})

    def advantage(events):
        """The served dwell of the favoured topics over that of the others."""
        dataset = world.dataset(events)
        folder, towers = fit("ranker", dataset)
        cold, none = towers.embed_items(world.items)[160:], np.zeros(40)
        dwell = sum(towers.rank(*world.request(towers, dataset, user), cold, none, none)[1] for user in range(8))
        return folder, dwell[np.arange(40) % 4 < 2].mean() / dwell[np.arange(40) % 4 >= 2].mean()

    import keras

    folder, debiased = advantage(events)
    head = keras.saving.load_model(folder / "keras" / "ranker_head.keras")
    learned = np.exp(head.position_bias(place_buckets(np.array(list(looks), float))).numpy()[:, 1])
    assert learned / learned[0] == pytest.approx(list(looks.values()), abs=0.08)
    assert debiased == pytest.approx(1, abs=0.12)
    assert advantage([event | {"position": None} for event in events])[1] > debiased + 0.15
