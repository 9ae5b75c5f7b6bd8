import json

import pyarrow.compute as pc
import pytest
from benchmarks import paper
from tests.conftest import run_cli

from firstlight.errors import InputError
from firstlight.evaluation.experiment import Analysis
from firstlight.evaluation.planning import plan
from firstlight.evaluation.statistics import Change
from firstlight.runtime.experiments import Experiment
from firstlight.settings import Settings
from firstlight.simulation.loop import Loop, Slot
from firstlight.simulation.sweep import SIMPLE, Trial, Variant
from firstlight.simulation.world import WorldConfig


@pytest.fixture(scope="module")
def warm():
    return Loop.warm_up(WorldConfig(steps_per_day=2).scaled(450, 40), 4)


def experiment(warm, **design):
    fixed = {"k": 2, "discovered_positives": 1, "max_age_days": 7, "graduation": 20, "start": warm.world.now}
    fixed |= {"traffic_salt": "t", "arm_salt": "a", "low": 0, "high": 0.9, "share": 0.45}
    return Experiment(name="e", arms=[{"name": "off", "slot": False}, {"name": "on"}], **fixed | design)


def test_only_a_co_diverted_page_shows_what_the_slot_does_to_the_corpus(warm):
    page = experiment(warm, scope="page")
    loop = warm.run(3, Slot(experiment=page))
    found = Analysis(page, loop.study(), loop.decisions).result()
    assert [counts["crossed"] for counts in found["crossed"].values()] == [0, 0]
    fresh = next(row for row in found["results"] if row["metric"] == "fresh_7_day_positives")
    assert fresh["relative"] > 0 and len(found["uploads_over_time"]) == 3

    loop = warm.run(1, Slot(experiment=experiment(warm, scope="slot")))
    assert "in the main feed" in Analysis(page, loop.study(), loop.decisions).withheld["duic"]


def test_smaller_arms_and_a_diverted_corpus_detect_less(warm):
    def detectable(**design):
        found = plan(experiment(warm, **design), warm.exposures, warm.world.items, 0.05)
        assert found["days"] == 3
        return {row["metric"]: row["detectable"] for row in found["metrics"]}

    by_user = detectable(split="user")
    assert "duic" not in by_user and by_user["slot_dwell_s"] is None
    assert by_user["dwell_s"] < detectable(split="user", share=0.1)["dwell_s"]
    assert by_user["dwell_s"] < detectable(scope="page")["dwell_s"]


def test_the_simple_policies_are_what_they_say(warm, tmp_path):
    trial = Trial(warm, tmp_path, 12)
    assert set(trial.run(SIMPLE["random"], 0.5).decisions["nominator"].to_pylist()) == {"uniform"}
    newest = warm.world.items.sort_by("published_at")["item_id"][-1]
    assert pc.unique(trial.run(SIMPLE["newest first"], 0.5).decisions["item_id"]).to_pylist() == [newest.as_py()]


def test_a_change_wins_over_the_environment(monkeypatch):
    monkeypatch.setenv("FIRSTLIGHT_FUNNEL__NOMINATED", "70")
    monkeypatch.setenv("FIRSTLIGHT_FUNNEL__PRESCORED", "7")
    funnel = Variant({"funnel.nominated": "20"}).settings(Settings()).funnel
    assert (funnel.nominated, funnel.prescored) == (20, 7)


@pytest.mark.parametrize("change", [{"seed": 1}, {"funnel.nominate": 1}, {"funnel.two_tower_share": 2}])
def test_a_bad_change_is_refused(change):
    with pytest.raises(InputError, match=next(iter(change)).removeprefix("funnel.")):
        Variant(change).settings(Settings())


@pytest.mark.parametrize(
    ("interval", "claim", "sign"),
    [
        ((0.1, 0.3), "+7.2%", "agrees"),
        ((0.1, 0.3), "-0.12%", "disagrees"),
        ((-0.3, -0.1), "-1.4%", "agrees"),
        ((0.1, 0.3), "neutral", "disagrees"),
        ((-0.1, 0.3), "up", "undecided"),
    ],
)
def test_a_sign_counts_only_outside_its_interval(interval, claim, sign):
    assert paper.sign(Change(1, 1, sum(interval) / 2, interval), claim) == sign


@pytest.mark.parametrize(("our_duic", "rival", "ratio"), [(10, "Thompson", 2), (11, "random", 4)])
def test_the_rival_is_the_best_simple_policy_that_covers_as_much(our_duic, rival, ratio):
    figures = dict.fromkeys(SIMPLE, (1, 0.3)) | {"random": (9, 0.1), "Thompson": (10, 0.2), paper.OURS: (our_duic, 0.4)}
    world = {"long": {name: {"duic": duic, "slot_good_ctr": ctr} for name, (duic, ctr) in figures.items()}}
    assert paper.against_best_simple([world], "duic") == {"policy": rival, "ratio": ratio, "interval": None}


@pytest.mark.slow
def test_the_command_sweeps_and_plots(home, tmp_path):
    small = ("--days", 1, "--pages-per-day", 150, "--uploads-per-day", 15, "--out", tmp_path / "sweep.svg")
    result = json.loads(run_cli(home.path, "simulate", *small, "--sweep", "funnel.uniform_share=1", "--json").stdout)
    dwell = {name: found["slot_dwell_s"]["treatment"] for name, found in result["policies"].items()}
    assert dwell["no slot"] == 0 < dwell["funnel.uniform_share=1"] < dwell["your settings"]
    assert "funnel.uniform_share" in (tmp_path / "sweep.svg").read_text()
    assert "needs a setting and its values" in run_cli(home.path, "simulate", "--sweep", "x", status=2).stderr
    assert "--out must be" in run_cli(home.path, "simulate", "--out", tmp_path / "x.txt", status=2).stderr
