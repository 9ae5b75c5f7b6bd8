from collections import Counter
from types import SimpleNamespace

import numpy as np
from tests.records import T0, click, item, store

from firstlight.features.user_state import UserState
from firstlight.funnel.inputs import Policy, Request
from firstlight.home import Home
from firstlight.index import ExactIndex
from firstlight.runtime import thresholds
from firstlight.runtime.engine import Engine
from firstlight.runtime.follower import Follower
from firstlight.runtime.items import ItemState
from firstlight.runtime.keymap import KeyMap
from firstlight.runtime.model import INDEXED, Model
from firstlight.runtime.pool import Pool
from firstlight.schema import DAY


def state_of(home, items):
    state = ItemState(30)
    state.update(store(home, items=items).current("items"))
    return state


def test_a_key_map_agrees_with_a_dict():
    rng, ours, theirs = np.random.default_rng(0), KeyMap(np.int64, missing=-1), {}
    for size in [1, 900, *[7] * 60]:
        keys, values = rng.choice(2_000, size, replace=False).astype(np.uint64), rng.integers(99, size=size)
        ours.set(keys, values)
        theirs |= zip(keys.tolist(), values.tolist(), strict=True)
    assert ours.get(np.arange(2_000, dtype=np.uint64)).tolist() == [theirs.get(key, -1) for key in range(2_000)]


def test_a_pool_skips_indexed_items_that_left_or_changed_and_finds_those_that_joined(home):
    state, rng = state_of(home, [item(str(n)) for n in range(400)]), np.random.default_rng(0)
    model = Model(SimpleNamespace(dim=8), "1")
    model.vectors = rng.normal(size=(401, 8)).astype(np.float32)
    model.index, model.indexed = ExactIndex(model.vectors[:300].copy()), state.table[list(INDEXED.names)][:300].copy()
    state.table["valid_from"][200:250], model.vectors[200:250] = T0, -model.vectors[200:250]
    rows, query = np.arange(150, 400), rng.normal(size=8).astype(np.float32)
    best = rows[np.argsort(-model.vectors[rows] @ query)].tolist()
    pool = Pool(model, state)
    pool.update(np.arange(400), state.table, np.ones(400, bool))
    pool.update(np.arange(150), state.table[:150], np.zeros(150, bool))
    assert pool.search(query, 50)[0].tolist() == best[:50]
    assert pool.search(query, 999)[0].tolist() == best


def test_a_partial_refresh_takes_in_the_changed_rows_and_sweeps_up_the_expired(home, monkeypatch):
    monkeypatch.setattr("firstlight.runtime.engine.SWEEP", 4)
    state = state_of(home, [item(str(n)) for n in range(10)])
    engine = Engine(state, {}, Policy(low_cap=2, graduation=20))
    engine.refresh(T0)
    changed = state.update(store(home, items=[item("new", 8 * DAY)]).current("items", after=1))
    engine.refresh(T0 + 8 * DAY, changed=changed)
    assert (len(engine.funnel.servable), state.row("new") in engine.funnel.servable) == (7, True)
    for _ in range(2):
        engine.refresh(T0 + 8 * DAY, changed=changed[:0])
    assert engine.funnel.servable.tolist() == [state.row("new")]


def test_the_provider_cap_binds_the_uniform_draw_too(home):
    state = state_of(home, [item(str(n), provider_id="big" if n > 19 else str(n)) for n in range(100)])
    engine = Engine(state, {}, Policy(low_cap=2, graduation=20, provider_cap=0.1, uniform_share=0.5))
    engine.refresh(T0)
    rng, served = np.random.default_rng(0), Counter()
    for _ in range(1_500):
        request = engine.request(UserState(), T0)
        fill = engine.fill(UserState(), request, rng)
        engine.served(fill, request)
        served[int(state.ids[fill.picks[0].row]) > 19] += 1
    assert 100 < served[True] <= 0.1 * 1_500


def test_auto_is_resolved_once(home):
    records = store(home)
    thresholds.resolve_auto(records, np.arange(101))
    thresholds.resolve_auto(records, np.arange(1_001))
    policy = thresholds.current_policy(records)
    assert (policy.graduation, policy.low_cap) == (90, 9)


def test_graduation_outlasts_a_higher_threshold(home, monkeypatch):
    store(home, items=[item("a"), item("b")], events=[click("u", "a", 1), click("v", "a", 2), click("u", "b", 3)])
    for graduation in ("2", "100"):
        monkeypatch.setenv("FIRSTLIGHT_FUNNEL__GRADUATION", graduation)
        follower = Follower(store(Home.open(home.path)), lambda: T0 + 9)
        follower.catch_up()
        eligible = follower.engine.funnel.eligible(np.arange(2), Request(T0 + 9))
        assert [follower.state.ids[row] for row in eligible] == ["b"]
