import numpy as np
import pyarrow as pa
import pytest

from firstlight.jobs import experiments
from firstlight.jobs.promote import advance
from firstlight.jobs.rollback import release_hold
from firstlight.jobs.watch import watch
from firstlight.runtime.experiments import running
from firstlight.schema import DAY, TIME

pytestmark = pytest.mark.slow

USERS = pa.array([f"viewer{n}" for n in range(6_000)])


def serve(platform, start, dwell_s, experiment=None):
    """Log a day of the slot, in which each of the experiment's arms has its own mean dwell."""
    rng, items = np.random.default_rng(int(start)), platform.records.current("items")
    arm, item = np.full(len(USERS), -1), rng.integers(len(items), size=len(USERS))
    labels, versions = [None], ['{"two_tower": "1"}']
    if experiment:
        arm, corpus = experiment.arms_of(USERS), experiment.arms_of(items["provider_id"])
        item = np.array([rng.choice((corpus == place).nonzero()[0]) for place in arm])
        labels, versions = [*map(experiment.label, experiment.arms), None], [*versions, '{"two_tower": "2"}', *versions]
    times = pa.array((np.linspace(start + 1, start + DAY, len(USERS)) * 1e6).astype(int), TIME)
    shown = {"timestamp": times, "user_id": USERS, "item_id": items["item_id"].take(item)}
    shown["request_id"] = [f"{start}-{n}" for n in range(len(USERS))]
    decided = {
        "nominator": ["two_tower"] * len(USERS),
        "arm": np.array(labels)[arm],
        "versions": np.array(versions)[arm],
    }
    decided |= {"shadow": np.zeros(len(USERS), bool), "impression": np.ones(len(USERS), bool)}
    platform.records.log.append("decisions", pa.table(shown | decided))
    clicks = {"kind": ["click"] * len(USERS), "dwell_s": rng.exponential(np.atleast_1d(dwell_s)[arm])}
    platform.records.log.append("events", pa.table(shown | clicks))


@pytest.mark.parametrize(
    ("dwell_s", "action", "serving", "verdict"),
    [(60, "promoted", "2", "pass"), (3, "withdrawn", "1", "reject"), (20, "withdrawn", "1", "inconclusive")],
)
def test_a_canary_is_decided_by_real_traffic(platform, dwell_s, action, serving, verdict):
    platform.configure(
        "[gate]\nlive = true\ncanary_share = 0.5\ncanary_days = 2\nduic_margin = 0.6\ndwell_margin = 0.01"
    )
    assert advance(platform.home, platform.judged())["promoted"], "a first champion has no control"
    assert "is the challenger" in advance(platform.home, platform.judged())["reason"]
    assert "in a canary" in advance(platform.home, platform.judged())["reason"]
    assert (platform.serving(), platform.aliases["challenger"], watch(platform.home)) == ("1", "2", [])

    (experiment,) = running(platform.records.log)
    serve(platform, experiment.start, [20, dwell_s, 20], experiment)
    done = watch(platform.home)
    if verdict == "inconclusive":
        assert done == watch(platform.home) == []
        serve(platform, experiment.start + DAY, [20, dwell_s, 20], experiment)
        done = watch(platform.home)
    assert [each["action"] for each in done] == [action]
    assert platform.serving() == serving and platform.registry.get("two_tower", "2").tags["verdict"] == verdict
    assert "challenger" not in platform.aliases and not running(platform.records.log)


def test_a_canary_whose_experiment_is_stopped_is_withdrawn(platform):
    platform.configure("[gate]\nlive = true")
    for _ in range(2):
        advance(platform.home, platform.judged())
    experiments.stop(platform.home, running(platform.records.log)[0].name)
    assert [done["action"] for done in watch(platform.home)] == ["withdrawn"] and platform.serving() == "1"


@pytest.mark.parametrize(("dwell_s", "serving"), [(19, "2"), (8, "1")])
def test_the_watch_rolls_back_on_a_clear_drop(platform, dwell_s, serving):
    advance(platform.home, platform.judged())
    serve(platform, platform.records.at(None), 20)
    advance(platform.home, platform.judged())
    serve(platform, promoted := platform.records.at(None), dwell_s)
    done = watch(platform.home, promoted + DAY / 2)
    assert platform.serving() == serving and watch(platform.home, promoted + DAY / 2) == []
    assert len(done) == len(alerts := platform.records.log.controls("alerts")) == (serving == "1")
    if done:
        assert "dwell fell" in alerts["rollback:two_tower"]["message"]
        release_hold(platform.home, "two_tower")
        assert platform.records.log.controls("alerts") == {}
