"""What every model must do."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from firstlight.errors import FirstlightError, InputError
from firstlight.features.encoder import Encoder
from firstlight.features.history import ENTRY, history, is_positive
from firstlight.runtime.towers import Towers, load_towers

pytestmark = pytest.mark.slow


@pytest.fixture
def neural(trained):
    if not isinstance(trained[1], Towers):
        pytest.skip("this is about Keras towers and their batches")


def batches_for(folder, dataset, world):
    from firstlight.models.batches import Batches

    encoder = Encoder.load(folder)
    settings = getattr(world.settings, encoder.card.kind)
    return Batches(dataset, encoder, encoder.items(dataset.items), settings, np.random.default_rng(0))


def no_history(towers, now):
    return *history(np.empty(0, ENTRY)), np.zeros((0, towers.dim), np.float32), now


def test_finds_each_users_taste_among_items_with_no_events(trained, world):
    towers, dataset = trained[1], world.dataset()
    cold = towers.embed_items(world.items)[160:]
    best = [np.argsort(-cold @ towers.embed_user(*world.request(towers, dataset, user)))[:10] for user in range(20)]
    assert np.mean([top % 4 == user % 4 for user, top in enumerate(best)]) > 0.8


def test_an_empty_history_falls_back_on_the_profile(trained, world):
    towers = trained[1]
    items, empty = towers.embed_items(world.items)[160:], no_history(towers, world.end)
    assert np.ptp(items @ towers.embed_user({}, *empty)) > 0
    assert np.isfinite(towers.embed_user({"country": "new", "extras": [("age", "old")]}, *empty)).all()
    profiles = [{"country": f"c{topic}", "language": f"l{topic}", "extras": None} for topic in range(4)]
    queries = np.array([towers.embed_user(profile, *empty) for profile in profiles])
    topics = items.reshape(-1, 4, towers.dim).mean(axis=0)
    assert ((topics - topics.mean(axis=0)) @ queries.T).argmax(axis=1).tolist() == [0, 1, 2, 3]


def test_embeds_no_items_and_items_that_it_knows_nothing_about(trained, world):
    towers = trained[1]
    assert towers.embed_items(world.items.slice(0, 0)).shape == (0, towers.dim)
    assert towers.knows(np.empty(0, np.uint64)).shape == (0,)
    odd = {"topics": ["new", None, ""], "title": "!", "embedding": [np.nan] * 3, "duration_s": np.inf}
    bare = world.table([{"item_id": "bare"}, {"item_id": "odd", **odd}, {"item_id": "x", "embedding": [1]}], "items")
    vectors = towers.embed_items(bare)
    assert vectors.dtype == np.float32
    assert np.isfinite(vectors).all() and vectors.any(axis=1).all()
    if isinstance(towers, Towers):
        np.testing.assert_allclose(np.linalg.norm(vectors[:, :-1], axis=1), 1, atol=1e-4)
    assert not towers.knows(bare["key"].to_numpy()).any()


def test_an_items_vector_does_not_depend_on_its_batch(trained, world):
    towers, items = trained[1], world.make_items(range(600))
    alone = [towers.embed_items(items.slice(row, 1))[0] for row in (0, 7, 599)]
    np.testing.assert_allclose(towers.embed_items(items)[[0, 7, 599]], alone, atol=1e-5)


def test_an_unknown_item_in_a_history_changes_nothing(trained, world):
    towers = trained[1]
    profile, entries, positions, vectors, now = world.request(towers, world.dataset(), 1)
    without = towers.embed_user(profile, entries[1:], positions[1:], vectors[1:], now)
    vectors[0] = 0
    np.testing.assert_allclose(towers.embed_user(profile, entries, positions, vectors, now), without, atol=1e-4)


def test_the_saved_keras_towers_on_a_training_batch_agree_with_serving(trained, neural, world):
    import keras
    import tensorflow as tf

    (folder, towers), dataset = trained, world.dataset()
    batches, rows = batches_for(folder, dataset, world), np.arange(0, len(dataset.labelled), 97)
    batch = tf.nest.map_structure(tf.constant, batches.batch(rows, np.zeros(1), batches.encoder.trend, training=False))
    state = np.load(folder / "keras" / "state.npz")
    item, query = (keras.saving.load_model(folder / "keras" / f"{side}_tower.keras") for side in ("item", "query"))
    tables = {side: tf.gather(state[f"{side}_rows"], index) for side, index in batch["rows"].items()}
    items = item.call(batch["item"] | {"table": tables["item"]})
    users = query.call(batch["query"] | {"table": tables["query"], "vectors": items}).numpy()

    vectors = dict(zip(world.items["key"].to_pylist(), towers.embed_items(world.items), strict=True))
    for row, user, target in zip(rows, users, items.numpy()[batch["labels"]["targets"]], strict=True):
        entry, (entries, positions) = dataset.timelines.entries[row], history(dataset.timelines.before(row))
        seen = np.array([vectors[key] for key in entries["item"].tolist()], np.float32).reshape(-1, towers.dim)
        profile = dataset.users.to_pylist()[dataset.user_row[row]]
        np.testing.assert_allclose(towers.embed_user(profile, entries, positions, seen, entry["time"]), user, atol=1e-3)
        np.testing.assert_allclose(vectors[int(entry["item"])], target, atol=1e-4)


def test_nothing_from_an_exposures_time_or_later_reaches_its_row(trained, neural, world):
    cut = world.start + 48 * 3_600

    def rows_at_cut(events):
        """The inputs of the rows at the cut, as an epoch gives them."""
        dataset = world.dataset(events)
        batches, times = batches_for(trained[0], dataset, world), dataset.timelines.entries["time"]
        batches.encoder.trend.counts[:], batches.encoder.trend.totals[:], batches.encoder.trend.at = 0, 0, 0
        examples = ((times >= cut) | is_positive(dataset.timelines.entries["flags"])).nonzero()[0]
        found, make = {}, batches.batch

        def record(rows, proposal, trend, training):
            for row in rows[times[rows] == cut]:
                one = make(np.array([row]), np.zeros(1), trend, False)
                found[row] = one["item"], one["query"], one["labels"].get("evidence")

        batches.batch = record
        list(batches.epoch(examples, np.ones(len(dataset.items), bool), False))
        return found

    def flipped(since):
        """The same exposures, with every reaction from `since` on reversed."""
        other = {"click": {"kind": "impression", "dwell_s": None}, "impression": {"kind": "click", "dwell_s": 99}}
        return [row | other[row["kind"]] if row["timestamp"].timestamp() >= since else row for row in world.events]

    original = rows_at_cut(world.events)
    assert len(original) > 20
    np.testing.assert_equal(rows_at_cut(flipped(cut)), original)
    with pytest.raises(AssertionError):
        np.testing.assert_equal(rows_at_cut(flipped(cut - 3_600)), original)


def test_a_seed_repeats_a_run_whatever_ran_between(trained, kind, fit, world):
    def vector(towers):
        return towers.embed_user(*world.request(towers, world.dataset(), 3))

    reseeded = fit(kind, settings=world.settings.model_copy(update={"seed": 1}))[1]
    assert np.allclose(vector(reseeded), vector(trained[1])) == (kind == "content")
    np.testing.assert_allclose(vector(fit(kind)[1]), vector(trained[1]), atol=1e-5)


def test_serves_from_a_copy_without_tensorflow_and_refuses_a_newer_format(trained, kind, tmp_path):
    copy = shutil.copytree(trained[0], tmp_path / "copy", ignore=shutil.ignore_patterns("keras"))
    script = "import sys, pathlib, firstlight.runtime.towers as t; print(t.load_towers(pathlib.Path(sys.argv[1])).kind)"
    script += "; print(*sys.modules)"
    words = subprocess.run([sys.executable, "-c", script, copy], capture_output=True, text=True).stdout.split()
    assert words[0] == kind
    assert not {"tensorflow", "keras", "implicit", "firstlight.models"} & set(words)
    (copy / "model.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(FirstlightError, match="format 99"):
        load_towers(copy)


@pytest.mark.parametrize("count", [1, 5])
def test_a_tiny_log_trains(kind, fit, world, count):
    events = [world.event(0, item, world.start + item) for item in range(count)]
    towers = fit(kind, world.dataset(events, world.items.slice(0, count)))[1]
    assert np.isfinite(towers.embed_items(world.items) @ towers.embed_user({}, *no_history(towers, world.end))).all()


def test_says_why_there_is_nothing_to_learn_from(kind, fit, world):
    if kind == "content":
        pytest.skip("it learns nothing")
    with pytest.raises(InputError, match="good_click_s"):
        fit(kind, world.dataset([world.event(0, 0, world.start, dwell=2)]))
    with pytest.raises(InputError, match="unknown"):
        fit(kind, world.dataset([world.event(0, 999, world.start)]))
    with pytest.raises(InputError, match="held out"):
        fit(kind, world.dataset(labels=lambda dataset: False))
