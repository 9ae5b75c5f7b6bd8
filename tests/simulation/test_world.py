from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest

from firstlight.data.records import merge_exposures
from firstlight.errors import InputError
from firstlight.runtime.assignment import buckets
from firstlight.schema import DAY, DECISIONS, EVENTS, ITEMS, USERS, seconds
from firstlight.simulation.world import World, WorldConfig

START = datetime(2030, 3, 1, 7, 30, tzinfo=UTC)
SMALL = WorldConfig(seed=1, start=START, users=300, pages_per_day=300, steps_per_day=6)


def frame(events):
    return merge_exposures(events, DECISIONS.empty_table(), has_dwell=True, good_click_s=10).to_pandas()


def run(world, steps, choose):
    """Fill every slot with `choose(item IDs, number of requests)`."""
    events = [world.step(choose(world.items["item_id"], len(world.requests()))).events for _ in range(steps)]
    return frame(pa.concat_tables(events))


def recent(ids, n):
    return np.random.default_rng(len(ids)).choice(ids.to_pylist()[-500:], n).tolist()


@pytest.fixture(scope="module")
def warm():
    world = World(WorldConfig())
    items, users, events = world.warm_up(14)
    return world, items, users, events, frame(events).merge(items.to_pandas(), on="item_id", how="left")


def test_the_warm_up_is_a_valid_log(warm):
    world, items, users, events, shown = warm
    assert (items.schema, users.schema, events.schema) == (ITEMS, USERS, EVENTS)
    assert 55_000 < len(shown) < 70_000
    assert set(shown.source) == {"main"}
    assert (shown.timestamp > shown.published_at).all()
    assert (shown.dwell_s <= shown.duration_s).all()
    assert not shown.duplicated(["user_id", "item_id"]).any()
    assert world.now == world.config.start.timestamp() + 14 * DAY >= seconds(events["timestamp"]).max()


def test_the_main_list_favours_old_popular_items_and_top_positions(warm):
    _, items, _, _, shown = warm
    assert shown.item_id.value_counts().head(len(items) // 10).sum() > 0.7 * len(shown)
    assert 0.02 < (shown.timestamp - shown.published_at < np.timedelta64(7, "D")).mean() < 0.15
    assert shown.groupby("position").clicked.mean().is_monotonic_decreasing


def test_clickbait_is_clicked_and_left(warm):
    clicks = warm[0].copy()
    shown = run(clicks, 200, recent).query("source == 'fresh'").merge(clicks.items.to_pandas(), on="item_id")
    loud = shown.title.str.match("Shocking|Unbelievable|Secret")
    assert shown[loud].clicked.mean() > shown[~loud].clicked.mean()
    assert shown[loud & shown.clicked].dwell_s.mean() < 0.8 * shown[~loud & shown.clicked].dwell_s.mean()


def test_a_seed_fixes_the_world():
    first = World(SMALL).warm_up(1)
    assert first == World(SMALL).warm_up(1)
    assert first[2] != World(replace(SMALL, seed=2)).warm_up(1)[2]
    assert seconds(first[2]["timestamp"]).min() >= START.timestamp()


def test_branches_are_independent_and_share_their_luck():
    world = World(SMALL)
    world.warm_up(1.5)
    treated, expected = run(world.copy(), 12, recent), World(SMALL).warm_up(3.5)[2]
    control = world.warm_up(2)[2]
    assert control == expected.slice(len(expected) - len(control))
    top = [shown.query("position == 0").set_index("request_id").sort_index() for shown in (frame(control), treated)]
    same = top[0].item_id == top[1].item_id
    assert same.mean() > 0.5
    assert (top[0].dwell_s == top[1].dwell_s)[same].all()


def test_the_slot_shows_what_it_is_given():
    world = World(SMALL)
    requests = world.requests()["request_id"].to_pylist()
    shown = frame(world.step(["i7" if row % 2 else None for row in range(len(requests))]).events)
    slot = shown.query("source == 'fresh'")
    assert sorted(slot.request_id) == sorted(requests[1::2])
    assert set(zip(slot.item_id, slot.position, strict=True)) == {("i7", SMALL.slot_position)}
    assert len(shown) == len(requests) * SMALL.page_size


def test_a_repeat_is_never_clicked():
    slot = run(World(SMALL), 12, lambda ids, n: ["i7"] * n).query("source == 'fresh'")
    repeat = slot.duplicated("user_id")
    assert slot[~repeat].clicked.any() and repeat.any() and not slot[repeat].clicked.any()


def test_feedback_averages_to_the_truth():
    world = World(WorldConfig(users=20_000, pages_per_day=10_000, steps_per_day=12))
    slot = run(world, 18, recent).query("source == 'fresh'")
    truth = world.expected(slot.user_id.tolist(), slot.item_id.tolist())
    for observed, expected in zip((slot.positive, slot.dwell_s), truth, strict=True):
        for half in (expected < np.median(expected), expected >= np.median(expected)):
            errors = (observed - expected)[half]
            assert abs(errors.mean()) < 3.5 * errors.sem()


def test_traction_brings_more_uploads():
    config = replace(SMALL, providers=40, back_catalogue=200, pages_per_day=100)
    world = World(config)
    ignored = World(replace(config, pages_per_day=0.001))
    assert len(world.warm_up(5)[0]) - 200 > 1.15 * (len(ignored.warm_up(5)[0]) - 200)


def test_a_diverted_main_list_stays_in_its_arm():
    def arm(ids):
        return (3 * buckets("trial", pa.array(ids))).astype(int)

    world = World(SMALL)
    world.divert(lambda users: arm(users["user_id"]), lambda items: arm(items["provider_id"]))
    items, _, events = world.warm_up(4)
    shown = frame(events).merge(items.to_pandas(), on="item_id")
    assert set(arm(shown.user_id)) == {0, 1, 2}
    assert (shown.published_at > START).any()
    assert (arm(shown.user_id) == arm(shown.provider_id)).all()


def test_a_corpus_that_runs_out_gives_short_pages():
    shown = frame(World(replace(SMALL, back_catalogue=3, uploads_per_day=0.001)).warm_up(2)[2])
    assert set(shown.groupby("user_id").size()) == {3}


def test_bad_input_is_named():
    world = World(SMALL)
    with pytest.raises(InputError, match="1 slots"):
        world.step(["i1"])
    world.step()
    with pytest.raises(InputError, match="no 'i1600' yet"):
        world.step(["i1600"] * len(world.requests()))
    with pytest.raises(InputError, match="without None"):
        world.expected(["u1"], [None])
    for bad in ({"users": 0}, {"slot_position": 5}, {"start": START.replace(tzinfo=None)}):
        with pytest.raises(InputError, match=next(iter(bad))):
            WorldConfig(**bad)
