import getpass
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from mlflow.exceptions import MlflowException
from tests.conftest import run_cli

from firstlight.data.log import EventLog
from firstlight.errors import FirstlightError, InputError, Stopped
from firstlight.jobs import experiments
from firstlight.jobs.audit import audit
from firstlight.jobs.promote import advance, promote
from firstlight.jobs.rollback import release_hold, rollback
from firstlight.jobs.watch import watch
from firstlight.registry.versions import Registry
from firstlight.runtime.experiments import Arm, Design

pytestmark = pytest.mark.slow


def champions(platform, count):
    for _ in range(count):
        assert advance(platform.home, platform.judged())["promoted"]


def test_only_a_pass_on_current_data_against_the_present_champion_promotes(platform):
    outdated = platform.judged()
    champions(platform, 1)
    refused = {
        "not judged against the present champion": outdated,
        "has not passed": platform.judged("inconclusive"),
        "older data": platform.judged(at=0.5),
    }
    for why, verdict in refused.items():
        result = advance(platform.home, verdict)
        assert not result["promoted"] and why in result["reason"]
        with pytest.raises(Stopped, match=why):
            promote(platform.home, "two_tower", verdict["version"])
    assert platform.serving() == "2"


def test_of_two_promotions_at_once_one_wins(platform):
    champions(platform, 1)
    verdicts = [platform.judged(), platform.judged()]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda verdict: advance(platform.home, verdict)["promoted"], verdicts))
    assert sorted(results) == [False, True]
    winner = verdicts[results.index(True)]["version"]
    assert platform.serving() == winner
    assert platform.aliases == {"champion": winner, "previous": "1", "reference": "1"}


class Crash(BaseException):
    pass


@pytest.mark.parametrize(
    ("owner", "step", "serving"), [(shutil, "copystat", "1"), (EventLog, "control", "1"), (Registry, "alias", "2")]
)
def test_a_crash_leaves_one_whole_model_and_a_retry_finishes(platform, monkeypatch, owner, step, serving):
    champions(platform, 1)
    verdict, real = platform.judged(), getattr(owner, step)

    def crash(*arguments, **options):
        if owner is shutil and "releases" not in str(arguments[1]):
            return real(*arguments, **options)
        raise Crash

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(owner, step, crash)
        advance(platform.home, verdict)
    assert platform.serving() == serving
    assert watch(platform.home) == [] and platform.aliases["champion"] == serving
    assert advance(platform.home, verdict)["promoted"]
    assert platform.serving() == platform.aliases["champion"] == "2"
    assert len(list((platform.home.folder("releases") / "two_tower").iterdir())) == 2


@pytest.mark.parametrize("damage", ["missing", "corrupt"])
def test_files_damaged_after_the_verdict_never_reach_servers_even_by_force(platform, damage):
    champions(platform, 1)
    files = platform.files(platform.judged()["version"])
    if damage == "missing":
        shutil.rmtree(files)
    else:
        next(files.rglob("item_tower.onnx")).write_bytes(b"not a model")
    for force in (False, True):
        with pytest.raises(FirstlightError, match=r"no files|not those that the gate judged|fails the load check"):
            promote(platform.home, "two_tower", "2", reason="needed now", force=force)
    assert platform.serving() == platform.aliases["champion"] == "1"


def test_forcing_needs_a_reason_and_the_trail_keeps_it(platform):
    champions(platform, 1)
    platform.judged("reject")
    with pytest.raises(InputError, match="needs a reason"):
        promote(platform.home, "two_tower", "2", force=True, reason=" ")
    run_cli(platform.home.path, "promote", "two_tower", "--force", "--reason", "a launch")
    assert platform.aliases["reference"] == "2"
    run_cli(platform.home.path, "rollback", "two_tower", "--reason", "complaints")
    release_hold(platform.home, "two_tower", by="on-call")
    trail = json.loads(run_cli(platform.home.path, "audit", "--json").stdout)["audit"]
    assert [(entry["action"], entry["version"], entry["by"], entry["reason"]) for entry in trail] == [
        ("promote", "1", "the gate", "It passed the gate."),
        ("force", "2", getpass.getuser(), "a launch"),
        ("rollback", "1", getpass.getuser(), "complaints"),
        ("release", None, "on-call", None),
    ]
    assert platform.aliases == {"champion": "1", "reference": "1"}


def test_a_rollback_resets_the_warm_start_and_holds_promotions(platform):
    champions(platform, 2)
    platform.judged("inconclusive")
    assert rollback(platform.home, "two_tower") == platform.serving() == "1"
    later = platform.judged()
    watch(platform.home)
    verdicts = [version.tags["verdict"] for version in platform.registry.versions("two_tower")]
    assert verdicts == ["pass", "reject", "reject", "pass"]
    assert "on hold" in advance(platform.home, later)["reason"]
    with pytest.raises(InputError, match="no earlier champion"):
        rollback(platform.home, "two_tower")
    release_hold(platform.home, "two_tower")
    assert advance(platform.home, later)["promoted"] and platform.serving() == "4"


def test_a_rollback_works_while_mlflow_is_away(platform, monkeypatch):
    champions(platform, 2)

    def away(*_):
        raise MlflowException("no answer")

    with monkeypatch.context() as patch:
        patch.setattr(Registry, "__init__", away)
        rollback(platform.home, "two_tower")
    assert platform.serving() == "1"
    assert watch(platform.home) == []
    assert platform.aliases["champion"] == "1" and platform.registry.get("two_tower", "2").tags["verdict"] == "reject"


def test_an_alias_moved_by_hand_reaches_no_server_and_raises_an_alert(platform):
    champions(platform, 1)
    platform.registry.alias("two_tower", "champion", platform.judged("reject")["version"])
    assert platform.serving() == "1"
    assert [done["action"] for done in watch(platform.home)] == ["alias_restored"]
    assert platform.aliases["champion"] == "1" and watch(platform.home) == []
    alert = platform.records.log.controls("alerts")["alias:two_tower"]
    assert "moved by hand to version 2" in alert["message"]
    platform.records.log.control("alerts", {"alias:two_tower": alert | {"at": alert["at"] - 90_000}})
    watch(platform.home)
    assert platform.records.log.controls("alerts") == {}
    assert len(audit(platform.home)) == 1


def test_pruning_spares_what_an_alias_or_an_experiment_uses(platform):
    platform.configure("[gate]\nkeep_versions = 1\nwatch_hours = 0")
    champions(platform, 3)
    arms = (Arm(name="a"), Arm(name="b", models={"two_tower": platform.judged()["version"]}))
    experiments.create(platform.home, Design(name="test", arms=arms, k=2))
    platform.registry.alias("two_tower", "mine", platform.judged()["version"])
    second = platform.files("2")
    assert second.is_dir()
    champions(platform, 1)
    assert [str(version.version) for version in platform.registry.versions("two_tower")] == list("65431")
    assert not second.exists()


def test_pruning_spares_the_reference_that_a_rollback_would_restore(platform):
    platform.configure("[gate]\nkeep_versions = 1\nwatch_hours = 0")
    champions(platform, 3)
    advance(platform.home, platform.judged(matches_reference=True))
    assert [str(version.version) for version in platform.registry.versions("two_tower")] == list("431")


def test_the_reference_moves_only_to_a_version_that_matches_it(platform):
    champions(platform, 2)
    assert platform.aliases["reference"] == "1"
    advance(platform.home, platform.judged(matches_reference=True))
    assert platform.aliases["reference"] == "3"
