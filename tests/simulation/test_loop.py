import json

import numpy as np
import pyarrow.compute as pc
import pytest

from firstlight.errors import InputError
from firstlight.evaluation.holdout import held_out
from firstlight.features.history import is_positive
from firstlight.schema import DAY, seconds
from firstlight.settings import Settings
from firstlight.simulation.loop import Loop, Slot
from firstlight.simulation.world import WorldConfig

SMALL = WorldConfig(users=300, providers=60, back_catalogue=200, uploads_per_day=20, pages_per_day=200, steps_per_day=4)


@pytest.fixture(scope="module")
def warm():
    return Loop.warm_up(SMALL, 4)


@pytest.fixture(scope="module")
def bandit(warm):
    return warm.run(4, Slot())


def test_a_branch_repeats_exactly_and_leaves_its_origin_alone(warm, bandit):
    assert warm.run(4, Slot()).events.equals(bandit.events)
    assert bandit.start == warm.world.now == bandit.world.now - 4 * DAY
    assert len(warm.decisions) == 0


def test_two_short_runs_carry_the_counts_and_histories_of_one(warm, bandit):
    halves = warm.run(2, Slot()).run(2, Slot())
    assert (
        not halves.decisions.group_by(["user_id", "item_id"])
        .aggregate([([], "count_all")])
        .filter(pc.field("count_all") > 1)
    )
    assert len(halves.decisions) == len(bandit.decisions) > len(halves.truth()) > 0


def test_the_slot_shows_each_decision_once_and_only_fresh_unseen_items(bandit):
    shown = bandit.exposures.filter(pc.field("source") == "fresh")
    assert len(shown) == len(bandit.decisions) and shown["nominator"].null_count == 0
    aged = shown.join(bandit.world.items.select(["item_id", "published_at"]), "item_id")
    assert (seconds(aged["timestamp"]) - seconds(aged["published_at"])).max() <= 7 * DAY
    first = bandit.exposures.group_by(["user_id", "item_id"]).aggregate([("timestamp", "min")])
    joined = shown.join(first, ["user_id", "item_id"])
    assert joined["timestamp"].equals(joined["timestamp_min"])


def test_feedback_graduates_items(warm):
    after = warm.run(3, Slot(settings=Settings(funnel={"graduation": 1})))
    positive = after.exposures.filter(pc.field("positive")).group_by("item_id").aggregate([("timestamp", "min")])
    served = after.decisions.join(positive, "item_id", join_type="inner")
    assert 0 <= (seconds(served["timestamp"]) - seconds(served["timestamp_min"])).max() < SMALL.step_s


def test_the_truth_matches_what_happened(bandit):
    chance = bandit.truth()["good_click"].to_numpy()
    positives = len(bandit.exposures.filter((pc.field("source") == "fresh") & pc.field("positive")))
    assert abs(positives - chance.sum()) < 4 * np.sqrt(chance.sum())


def test_no_slot_makes_no_decisions(warm):
    after = warm.run(1, None)
    assert len(after.events) > len(warm.events) and len(after.truth()) == 0


def test_a_step_with_no_visitors_is_no_fault():
    quiet = Loop.warm_up(WorldConfig(users=20, providers=5, back_catalogue=30, pages_per_day=5), 0)
    assert 0 < len(quiet.run(1, Slot()).decisions) < 24


def test_a_run_shorter_than_a_step_is_refused(warm):
    with pytest.raises(InputError, match="at least one step"):
        warm.run(0.01, None)


@pytest.mark.slow
def test_retraining_learns_only_from_new_labels_of_users_not_held_out(warm, tmp_path, monkeypatch):
    from firstlight.models import training

    fitted, fit = [], training.train
    monkeypatch.setattr(training, "train", lambda kind, data, *rest: (fitted.append(data), fit(kind, data, *rest)))
    after = warm.run(2, Slot({"realtime": warm.train("realtime", tmp_path / "first")}), retrain={"realtime": 1})

    first, second = fitted
    assert held_out(first, warm.settings).any() and not (first.labelled & held_out(first, warm.settings)).any()
    learned = second.timelines.entries[second.labelled]
    assert learned["time"].min() >= warm.world.now and is_positive(learned["flags"]).any()
    assert {json.loads(text)["realtime"] for text in after.decisions["versions"].to_pylist()} == {"first", "step-4"}
    assert "realtime" in after.decisions["nominator"].to_pylist()
