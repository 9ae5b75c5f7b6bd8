import dataclasses
import runpy
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from benchmarks.gate import kuairand
from benchmarks.gate_candidates import Spoiled, shuffled, spoiled, trained
from examples.own_model import DIM, export
from tests.conftest import run_cli
from tests.server import recommend, serving

from firstlight.evaluation.gate import Gate
from firstlight.evaluation.holdout import Holdout, held_out
from firstlight.evaluation.judge import Judge
from firstlight.evaluation.load_check import load_check
from firstlight.features.dataset import build_dataset, join_unversioned
from firstlight.features.encoder import Encoder
from firstlight.jobs.gate import gate
from firstlight.jobs.promote import advance
from firstlight.jobs.snapshot import Snapshot
from firstlight.runtime.model import Model
from firstlight.settings import Settings

pytestmark = pytest.mark.slow


def judge(template, candidate, champion=None, reference=None, **rules):
    snapshot, folder = template
    holdout = Holdout.of(
        snapshot.dataset("two_tower"), Settings(gate={"holdout_share": 0.3, "requests": 2_000} | rules)
    )
    champions = {"two_tower": champion or Model.load(folder, "1")}
    return Gate(holdout, snapshot.policy, "two_tower", champions, reference).judge(candidate)


def failed(verdict):
    return {(check.metric, check.against, check.users) for check in verdict.checks if check.outcome != "pass"}


def test_your_own_model_goes_through_the_gate_to_serving(platform, monkeypatch, tmp_path):
    monkeypatch.setenv("FIRSTLIGHT_HOME", str(platform.home.path))
    verdict = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "own_model.py"), run_name="__main__")[
        "verdict"
    ]
    assert verdict["verdict"] == "pass" and verdict["thresholds"]["dwell_margin"] == 0.1
    found = platform.registry.get("two_tower", "1")
    page = Path(platform.registry.client.download_artifacts(found.run_id, "gate/report.html", tmp_path)).read_text()
    assert found.tags["verdict"] == "pass" and "Dwell is an estimate" in page and "data:image/svg" in page
    with serving(platform.home, "--at", "2026-01-12", env={"FIRSTLIGHT_FUNNEL__UNIFORM_SHARE": "0"}) as client:
        assert recommend(client, "u1")["items"][0]["nominator"] == "two_tower"
    said = run_cli(platform.home.path, "gate", "two_tower", env={"FIRSTLIGHT_GATE__MIN_DWELL_S": "500"}, status=3)
    assert "against 500 for the floor" in said.stdout


def test_a_model_is_exactly_as_good_as_itself(template):
    verdict = judge(template, Model.load(template[1], "2"))
    assert verdict.outcome == "pass" and verdict.matches_reference
    assert {check.change for check in verdict.checks if check.against == "the champion"} == {0}


@pytest.mark.parametrize(("kind", "metric"), [("random", "rank"), ("popularity", "duic"), ("clickbait", "dwell")])
def test_each_check_stops_its_own_kind_of_harm(template, kind, metric):
    verdict = judge(template, spoiled(kind, 1, template[1], template[0].dataset("two_tower"), 1))
    assert verdict.outcome == "reject" and (metric, "the champion", None) in failed(verdict)


def test_small_losses_cannot_add_up(template):
    worse = [Model(Spoiled(template[1], template[0].catalogue, 1, noise=3), "2") for _ in range(2)]
    verdict = judge(template, *worse, reference=Model.load(template[1], "1"))
    assert verdict.outcome == "reject" and not verdict.matches_reference
    assert {against for _, against, _ in failed(verdict)} == {"the reference"}


def test_harm_to_one_slice_is_named(template):
    class BadInSpanish(Spoiled):
        def embed_user(self, profile, *history):
            return super().embed_user(profile, *history) * (-1 if profile["language"] == "es" else 1)

    candidate = Model(BadInSpanish(template[1], template[0].catalogue, 1), "2")
    verdict = judge(template, candidate, min_slice_users=50, dwell_margin=0.3, rank_margin=0.15, slice_factor=1)
    assert verdict.outcome == "reject" and ("rank", "the champion", "language es") in failed(verdict)
    assert not {users for _, _, users in failed(verdict)} & {None, "language en"}


def test_thin_traffic_widens_the_window_and_replays_it_as_the_latest(template):
    dataset = template[0].dataset("two_tower")
    wide, narrow = (Holdout.of(dataset, Settings(gate={"requests": requests})) for requests in (8_000, 50))
    assert dataset.at - wide.times[wide.rows[0]] > 6 * 86_400 > 86_400 >= dataset.at - narrow.times[narrow.rows[0]]
    assert held_out(dataset, Settings())[wide.rows].all() and wide.schedule[0] >= dataset.at - 86_400


def test_the_judge_reads_embeddings(template):
    dataset = template[0].dataset("two_tower")
    keys, entries = dataset.catalogue["key"].to_numpy(), dataset.timelines.entries.copy()
    entries["dwell"] *= 1 + 3 * (entries["item"] % 2)
    items = dataset.catalogue.drop_columns("embedding")
    items = items.append_column("embedding", pa.array([[1.0, 0.0] if key % 2 else [0.0, 1.0] for key in keys]))
    dataset = dataclasses.replace(
        dataset, items=items, timelines=dataclasses.replace(dataset.timelines, entries=entries)
    )
    unseen = np.setdiff1d(keys, entries["item"])
    _, dwell = Judge(dataset, Settings()).predict(np.arange(len(unseen)), unseen)
    assert dwell[unseen % 2 == 1].mean() > 2 * dwell[unseen % 2 == 0].mean()


@pytest.mark.parametrize("sparse", ["positions on clicks alone", "no users", "clicks alone"])
def test_the_judge_copes_with_a_sparse_log(template, sparse):
    snapshot = template[0]
    exposures, users = snapshot.exposures, snapshot.records.current("users")
    if sparse == "positions on clicks alone":
        positions = pc.if_else(exposures["clicked"], pc.add(exposures["position"], 1), None)
        exposures = exposures.drop_columns("position").append_column("position", positions)
    logged = exposures.filter(exposures["positive"]) if sparse == "clicks alone" else exposures
    join = join_unversioned(snapshot.catalogue, users.slice(0, 0) if sparse == "no users" else users)
    dataset = build_dataset(logged, snapshot.catalogue, join, snapshot.at)
    rows = held_out(dataset, Settings()).nonzero()[0]
    good_click, _ = Judge(dataset, Settings()).predict(rows, dataset.timelines.entries["item"][rows])
    # Random items stand in for as many non-clicks as there are clicks.
    rate = 0.55 if sparse == "clicks alone" else np.mean(exposures["positive"])
    assert good_click.mean() == pytest.approx(rate, rel=0.25) and good_click.std() > 0.02


def test_an_empty_window_or_an_unknown_holdout_is_inconclusive(platform):
    advance(platform.home, platform.judged())
    version, snapshot = platform.register(), Snapshot(platform.home)
    for share, why in [("0.000001", "have 0 exposures"), ("0", "might grade itself")]:
        platform.registry.tag("two_tower", version, "holdout_share", share)
        verdict = gate(snapshot, "two_tower", version)
        assert verdict["verdict"] == "inconclusive" and why in verdict["reasons"][0]
        assert not advance(platform.home, verdict)["promoted"]
    assert platform.serving() == "1"


def test_a_missing_corrupt_or_discarded_version_is_rejected(platform):
    advance(platform.home, platform.judged())
    shutil.rmtree(platform.files(platform.register()))
    next(platform.files(platform.register()).rglob("query_tower.onnx")).write_bytes(b"not a model")
    platform.registry.tag("two_tower", platform.register(), "rolled_back", "to version 1")
    for version, why in [("2", "no files"), ("3", "load check failed"), ("4", "discarded by a rollback")]:
        verdict = gate(Snapshot(platform.home), "two_tower", version)
        assert verdict["verdict"] == "reject" and why in verdict["reasons"][0]
    assert platform.serving() == "1"


def test_the_load_check_finds_each_fault(template, tmp_path):
    folder, catalogue = shutil.copytree(template[1], tmp_path / "model"), template[0].catalogue
    encoder = Encoder.load(folder)
    inputs = encoder.items(catalogue).padded(np.arange(8), encoder.trend)
    (item,) = onnxruntime.InferenceSession(folder / "item_tower.onnx").run(None, inputs)
    np.savez(folder / "item_tower.npz", **inputs, item=item)
    assert load_check(folder, "two_tower", catalogue) == {"keras_gap": pytest.approx(0, abs=1e-6), "index_recall": 1}
    assert "registered as ranker" in load_check(folder, "ranker", catalogue)["fault"]
    np.savez(folder / "item_tower.npz", **inputs, item=item + 0.1)
    assert "differs from Keras" in load_check(folder, "two_tower", catalogue)["fault"]
    np.save(folder / "indexed.npy", np.load(folder / "indexed.npy")[1:])
    assert "differ in length" in load_check(folder, "two_tower", catalogue)["fault"]
    export(np.full((len(encoder.tokens), DIM), np.nan), folder)
    assert "not all finite" in load_check(folder, "two_tower", catalogue)["fault"]


def test_on_kuairand_useless_models_are_rejected(shared_data, tmp_path):
    dataset, settings, policy = kuairand(tmp_path)
    settings = settings.model_copy(update={"two_tower": settings.two_tower.model_copy(update={"epochs": 1})})
    sound, untrained = trained(dataset, settings, 1, tmp_path / "sound"), tmp_path / "untrained"
    # Untrained: the sound model's vocabulary and graphs, with a table of random vectors.
    tower = onnx.load(shutil.copytree(sound, untrained) / "item_tower.onnx")
    table = next(tensor for tensor in tower.graph.initializer if tensor.name == "table")
    table.raw_data = np.random.default_rng(0).normal(0, 0.1, table.dims).astype(np.float32).tobytes()
    onnx.save(tower, untrained / "item_tower.onnx")
    useless = [
        Model.load(untrained, "untrained"),
        Model.load(trained(shuffled(dataset, 1), settings, 1, tmp_path / "shuffled"), "shuffled"),
        *(spoiled(kind, 1, sound, dataset, 1) for kind in ("random", "popularity")),
    ]
    judge = Gate(Holdout.of(dataset, settings), policy, "two_tower", {"two_tower": Model.load(sound, "1")}).judge
    assert {model.version: judge(model).outcome for model in useless} == {model.version: "reject" for model in useless}
