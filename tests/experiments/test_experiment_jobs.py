import hashlib
import json

import pyarrow as pa
import pytest
from tests.conftest import run_cli
from tests.records import T0, click, item, shown, store

from firstlight.data.records import Records
from firstlight.errors import InputError
from firstlight.jobs import experiments as job
from firstlight.runtime.experiments import Design, running
from firstlight.schema import DAY

USERS, PROVIDERS = [f"u{n}" for n in range(400)], [f"p{n}" for n in range(120)]


def create(home, name="test", treatment=None, control=None, **design):
    arms = [{"name": "control", **(control or {})}, {"name": "treatment", **(treatment or {})}]
    return job.create(home, Design(name=name, arms=arms, **design), at=T0)


def members(experiment, ids):
    return [[id for id in ids if experiment.arm_of(id) == arm] for arm in experiment.arms]


def decision(user_id, item_id, arm, versions="{}"):
    made = {"arm": arm, "versions": versions, "shadow": False, "impression": True, "request_id": user_id}
    return {"user_id": user_id, "item_id": item_id, "timestamp": 100, **made}


def log_arms(home, experiment, users=USERS):
    """Each user has a slot and a main item from their own arm. Dwell in the slot is 20 s or so, or 40 s if treated."""
    decisions, events = [], []
    arms = zip(experiment.arms, members(experiment, users), members(experiment, PROVIDERS), (20, 40), strict=True)
    for arm, own_users, own_items, dwell_s in arms:
        for n, user in enumerate(own_users):
            fresh, main = own_items[n % len(own_items)], own_items[(n + 1) % len(own_items)]
            decisions.append(decision(user, fresh, experiment.label(arm)))
            events += [click(user, fresh, 100, dwell_s + n % 3 - 1, request_id=user), click(user, main, 100)]
    return store(home, items=[item(id, provider_id=id) for id in PROVIDERS], decisions=decisions, events=events)


def results(found):
    return {row["metric"]: row for row in found["results"]}


def test_the_documented_hash_gives_the_arms(home):
    experiment = create(home)

    def bucket(salt, id):
        return int(hashlib.sha256(f"{salt}:{id}".encode()).hexdigest()[:8], 16) / 2**32

    expected = [int(bucket("arm.test", id) * 2) if bucket("traffic.test", id) < 0.5 else -1 for id in USERS]
    assert experiment.arms_of(pa.array(USERS)).tolist() == expected
    assert [experiment.arm_of(id) for id in USERS] == [(*experiment.arms, None)[place] for place in expected]
    assert experiment.arms_of(pa.array([None], pa.string())).tolist() == [-1]


def test_experiments_run_side_by_side_until_the_traffic_is_used_up(home):
    first, second = create(home, "first"), create(home, "second", split="user")
    assert all(bool(first.arm_of(id)) != bool(second.arm_of(id)) for id in USERS)
    with pytest.raises(InputError, match=r"needs 2\.0% of the traffic, and first, second left 0\.0%"):
        create(home, "third", share=0.01)
    job.stop(home, "first")
    third = create(home, "third")
    assert all(bool(first.arm_of(id)) == bool(third.arm_of(id)) for id in USERS)
    assert members(first, USERS) != members(third, USERS), "the arms are drawn anew"


@pytest.mark.parametrize(
    ("design", "message"),
    [
        ({"name": "first"}, "Choose another name"),
        ({"split": "item"}, "one way at a time"),
        ({"scope": "page"}, "one way at a time"),
        ({"treatment": {"funnel": {"nominate": 3}}}, "nominate = 3: no such setting"),
        ({"treatment": {"funnel": {"prescored": 60}}}, "must not exceed nominated"),
        ({"treatment": {"funnel": {"max_age_days": 30}}}, "kept for 14 days"),
        ({"treatment": {"slot": False, "funnel": {"prescored": 3}}}, "would do nothing"),
    ],
)
def test_a_conflicting_or_bad_experiment_is_refused(home, design, message):
    create(home, "first")
    with pytest.raises(InputError, match=message):
        create(home, **design)
    assert [experiment.name for experiment in running(Records(home).log)] == ["first"]


def test_a_planted_effect_is_found_and_the_rest_is_not(home):
    log_arms(home, create(home, scope="page", k=1))
    found = job.analyze(home, "test")
    assert [counts["crossed"] for counts in found["crossed"].values()] == [0, 0]
    assert found["withheld"] == {"discoverable_corpus": "no item has had its 7 days yet"}
    slot = results(found)["slot_dwell_s"]
    assert slot["relative"] == pytest.approx(1, abs=0.01) and slot["significant"]
    assert slot["interval"][0] < 1 < slot["interval"][1]
    assert results(found)["duic"]["relative"] == 0
    assert {(row["dimension"], row["group"]) for row in found["slices"]} >= {("activity", "emerging")}
    json.dumps(found, allow_nan=False)


@pytest.mark.parametrize(
    ("design", "withheld"),
    [
        ({"split": "user"}, {"duic", "impressed_items", "discoverable_corpus", "uploads"}),
        ({"scope": "slot"}, {"discoverable_corpus", "uploads"}),
        ({"split": "item", "scope": "page", "discovered_days": 0.001}, {"uploads"}),
    ],
)
def test_what_a_design_cannot_measure_is_withheld(home, design, withheld):
    log_arms(home, create(home, **design))
    found = job.analyze(home, "test")
    assert set(found["withheld"]) == withheld and not withheld & set(results(found))
    assert results(found)["slot_dwell_s"]["significant"]


@pytest.mark.parametrize("scope", ["slot", "page"])
def test_a_main_feed_that_ignores_the_split_spoils_only_the_page(home, scope):
    experiment = create(home, scope=scope)
    log_arms(home, experiment)
    treated_item = members(experiment, PROVIDERS)[1][0]
    outsiders = [id for id in USERS if not experiment.arm_of(id)]
    store(home, events=[shown(user, treated_item, 200) for user in members(experiment, USERS)[0][:4] + outsiders[:3]])
    found = job.analyze(home, "test")
    if scope == "page":
        assert found["crossed"]["main"]["crossed"] == 7 and "in the main feed" in found["withheld"]["duic"]
        assert set(results(found)) == {"slot_dwell_s", "slot_good_ctr"}
    else:
        assert "main" not in found["crossed"] and {"duic", "dwell_s"} <= set(results(found))


@pytest.mark.parametrize("fault", ["item", "arm", "version", "off"])
def test_a_slot_that_crossed_arms_spoils_everything(home, fault):
    experiment = create(home, control={"slot": fault != "off"})
    log_arms(home, experiment)
    users, (own, other) = members(experiment, USERS)[0], members(experiment, PROVIDERS)
    extra = [
        decision(user, other[0] if fault == "item" else own[-1], None if fault == "arm" else "test/control")
        for user in users[:5]
    ]
    store(home, decisions=[made | {"request_id": "again"} for made in extra])
    if fault == "version":
        changed = experiment.model_dump(mode="json")
        changed["arms"][0]["models"] = {"ranker": "7"}
        Records(home).log.control("experiments", {"test": changed})
    found = job.analyze(home, "test")
    assert found["crossed"]["slot"]["crossed"] == (5 if fault in ("item", "arm") else len(users) + 5)
    assert found["results"] == found["slices"] == [] and "crossed arms in the slot" in found["withheld"]["dwell_s"]


def test_an_arm_that_lost_its_users_voids_the_results(home):
    experiment = create(home)
    lost = set(members(experiment, USERS)[1][30:])
    log_arms(home, experiment, [id for id in USERS if id not in lost])
    found = job.analyze(home, "test")
    assert found["sample_ratio"]["users"]["mismatch"] and not found["sample_ratio"]["providers"]["mismatch"]
    assert found["results"] == []


def test_results_end_at_the_stop_and_only_running_ones_are_stored(home):
    assert job.analyze_running(home) == []
    experiment = create(home)
    records = log_arms(home, experiment)
    assert job.analyze(home, "test", at=T0)["results"] == []
    (result,) = job.analyze_running(home, T0 + DAY)
    job.analyze_running(home, T0 + 1)
    assert records.log.controls("experiment_results") == {"test": json.loads(json.dumps(result))}

    job.stop(home, "test", T0 + DAY)
    assert job.stop(home, "test", T0 + 9 * DAY).end == T0 + DAY
    store(home, events=[click(user, "p0", 2 * DAY, source="fresh") for user in USERS])
    assert results(job.analyze(home, "test"))["dwell_s"] == results(result)["dwell_s"]
    assert job.analyze_running(home) == []


@pytest.mark.slow
def test_the_commands(home):
    def experiment(*arguments, status=0):
        return run_cli(home.path, "experiment", *arguments, status=status, env={"COLUMNS": "120"})

    arms = ("--arm", "treatment:funnel.nominated=100,funnel.provider_cap=none", "--at", "2026-01-01")
    assert "Nothing was started" in experiment("create", "test", *arms, "--dry-run").stdout
    created = json.loads(experiment("create", "test", *arms, "--scope", "page", "--json").stdout)["experiment"]
    assert [arm["funnel"] for arm in created["arms"]] == [{}, {"nominated": 100, "provider_cap": None}]
    assert "cannot take 'seed=3'" in experiment("create", "b", "--arm", "b:seed=3", status=2).stderr
    assert "name = '../b'" in experiment("create", "../b", "--arm", "b", status=2).stderr

    log_arms(home, job.find(Records(home), "test"))
    assert "slot_dwell_s" in experiment("analyze", "--slices").stdout
    assert "Choose one of test" in experiment("stop", "other", status=2).stderr
    experiment("stop", "test")
    assert "No experiment is running" in experiment("analyze").stdout
