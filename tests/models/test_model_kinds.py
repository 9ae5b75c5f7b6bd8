"""What is particular to each model."""

import numpy as np
import pyarrow as pa
import pytest

from firstlight.errors import FirstlightError, InputError
from firstlight.features.encoder import Encoder
from firstlight.schema import DAY, key_of
from firstlight.settings import Settings

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def first_run(fit):
    return fit("realtime")


def keys(*numbers):
    return np.array([key_of(f"i{number}") for number in numbers], np.uint64)


def scores(towers, world, user, items=None):
    query = towers.embed_user(*world.request(towers, world.dataset(), user))
    return towers.embed_items(world.items if items is None else items) @ query


def next_hour(world, new, items=None, at=None):
    """What a warm run gets: the timelines of the users in `new`, with only `new` labelled."""
    users = {event["user_id"] for event in new}
    events = [event for event in world.events if event["user_id"] in users] + new
    return world.dataset(
        events, items, at or world.end + 3_600, labels=lambda d: d.timelines.entries["time"] > world.end
    )


@pytest.mark.parametrize("ablation", [False, True])
def test_the_two_tower_tells_twins_apart_only_in_the_ablation(fit, world, ablation):
    section = world.settings.two_tower.model_copy(update={"item_id_and_popularity": ablation})
    towers = fit("two_tower", settings=world.settings.model_copy(update={"two_tower": section}))[1]
    item, twin = (towers.embed_items(world.make_items([1], item_id=name))[0] for name in ("i1", "twin"))
    assert np.array_equal(item[:-1], twin[:-1]) != ablation
    assert (item[-1] > twin[-1]) == ablation
    assert towers.knows(keys(1))[0] == ablation


def test_unlabelled_users_teach_a_nominator_nothing(fit, world, first_run):
    raid = [world.event(f"x{n}", item, world.end - 60 + item / 10) for n in range(50) for item in (3, 170)]
    dataset = world.dataset(world.events + raid, labels=lambda d: d.timelines.user < 120)
    for kind, (_, plain) in {"realtime": first_run, "two_tower": fit("two_tower")}.items():
        np.testing.assert_allclose(scores(fit(kind, dataset)[1], world, 3), scores(plain, world, 3), atol=1e-4)


def test_a_warm_run_learns_a_new_hit(fit, world, first_run):
    items = pa.concat_tables([world.items, world.make_items([200], provider_id="newcomer")])
    hits = [world.event(user, 200, world.end + 60 + user) for user in range(0, 120, 4)]
    towers = fit("realtime", next_hour(world, hits, items), warm=first_run[0])[1]
    assert [first_run[1].knows(keys(200))[0], towers.knows(keys(200))[0]] == [False, True]
    assert 200 not in np.argsort(-scores(first_run[1], world, 0, items))[:10]
    assert 200 in np.argsort(-scores(towers, world, 0, items))[:3]


def test_a_warm_run_on_a_handful_forgets_nothing_and_keeps_its_optimiser(fit, world, first_run):
    folder, towers = fit("realtime", next_hour(world, [world.event(1, 161, world.end + 60)]), warm=first_run[0])
    assert towers.knows(keys(*range(160))).all()
    for user in (2, 3):
        assert np.corrcoef(scores(towers, world, user)[:160], scores(first_run[1], world, user)[:160])[0, 1] > 0.99
    before, after = (
        np.load(version / "keras" / "state.npz")["item_squares"].sum() for version in (first_run[0], folder)
    )
    assert before < after < 1.1 * before
    # The new ID has had one step, so it is still close to its content.
    item, twin = (towers.embed_items(world.make_items([161], item_id=name))[0, :-1] for name in ("i161", "twin"))
    assert 0.95 < item @ twin < 1


def test_rows_that_nothing_refers_to_are_evicted(fit, world, first_run):
    smaller = world.items.filter(np.arange(200) % 13 != 0)
    folder, towers = fit(
        "realtime", next_hour(world, [world.event(1, 161, world.end + 60)], smaller), warm=first_run[0]
    )
    assert towers.knows(keys(13, 14)).tolist() == [False, True]
    before, after = (Encoder.load(version) for version in (first_run[0], folder))
    assert len(after.tokens) - len(after.ids) == len(before.tokens) - len(before.ids) - 1

    later = world.end + 40 * DAY
    towers = fit("realtime", next_hour(world, [world.event(1, 161, later)], at=later), warm=first_run[0])[1]
    clicked = {event["item_id"] for event in world.events if event["user_id"] == "u1" and event["kind"] == "click"}
    assert {f"i{n}" for n in towers.knows(keys(*range(200))).nonzero()[0]} == clicked | {"i161"}


def test_a_warm_start_from_another_kind_is_refused(fit, first_run):
    with pytest.raises(InputError, match="realtime model"):
        fit("ranker", warm=first_run[0])


def test_a_diverged_model_is_not_exported(fit, world):
    section = world.settings.realtime.model_copy(update={"learning_rate": 3e38})
    with pytest.raises(FirstlightError, match=r"diverged|agree"):
        fit("realtime", settings=world.settings.model_copy(update={"realtime": section}))


@pytest.mark.parametrize(("impressions", "has_dwell"), [(True, True), (False, True), (False, False)])
def test_the_ranker_prefers_what_the_user_likes(fit, world, impressions, has_dwell):
    events = [event for event in world.events if impressions or event["kind"] == "click"]
    dataset = world.dataset(events, has_dwell=has_dwell)
    towers = fit("ranker", dataset)[1]
    request, cold = world.request(towers, dataset, 2), towers.embed_items(world.items)[160:]
    good_click, dwell = towers.rank(*request, cold, np.zeros(40, int), np.zeros(40, int))
    liked = np.arange(40) % 4 == 2
    assert good_click[liked].mean() > 1.5 * good_click[~liked].mean()
    assert dwell[liked].mean() > 1.5 * dwell[~liked].mean()
    assert dwell.mean() / good_click.mean() == pytest.approx(40 if has_dwell else 1, rel=0.3)
    assert [len(part) for part in towers.rank(*request, cold[:0], np.zeros(0), np.zeros(0))] == [0, 0]


def test_the_ranker_reads_evidence(fit, world):
    random = np.random.default_rng(1)
    quality = random.choice([0.1, 0.8], 200)
    events = [
        world.event(user, item, world.start + random.integers(DAY), 40 if random.random() < quality[item] else None)
        for user in range(120)
        for item in random.choice(160, 40, replace=False)
    ]
    dataset = world.dataset(events)
    towers = fit("ranker", dataset)[1]
    twice = towers.embed_items(world.items)[[170, 170]]
    good_click, _ = towers.rank(*world.request(towers, dataset, 0), twice, np.array([2, 16]), np.array([20, 20]))
    assert good_click[1] > 2 * good_click[0]


def test_idf_weights_are_chosen_where_rare_tags_carry_the_taste(fit, world):
    random = np.random.default_rng(0)
    tags = [[f"rare{n % 40}", *(f"common{tag}" for tag in random.choice(20, 10))] for n in range(400)]
    items = world.table([{"item_id": f"i{n}", "topics": topics} for n, topics in enumerate(tags)], "items")
    events = [
        world.event(user, user % 40 + 40 * n, world.start + random.integers(DAY))
        for user in range(80)
        for n in range(10)
    ]
    folder, _ = fit("two_tower", world.dataset(events, items), Settings())
    assert Encoder.load(folder).card.idf_power == 0.7
    assert Encoder.load(fit("two_tower", settings=Settings())[0]).card.idf_power == 0.1
