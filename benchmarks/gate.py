"""How often the gate promotes what it should, and what it should not.

Simulated worlds give candidates whose true closed-loop DUIC and dwell are known. The KuaiRand log gives plain retrains.
"""

import argparse
import dataclasses
import json
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from benchmarks.experiments import KUAIRAND
from benchmarks.gate_candidates import shuffled, spoiled, trained
from scipy.stats import spearmanr

from firstlight.data.importing import ImportOptions, import_files
from firstlight.evaluation.gate import Gate
from firstlight.evaluation.holdout import Holdout
from firstlight.evaluation.metrics import daily_impressions
from firstlight.features.dataset import Dataset
from firstlight.funnel.inputs import Policy
from firstlight.home import Home
from firstlight.jobs.snapshot import Snapshot
from firstlight.runtime.engine import Engine
from firstlight.runtime.model import Model
from firstlight.schema import DAY, Array
from firstlight.settings import Settings
from firstlight.simulation.loop import Loop, Slot
from firstlight.simulation.world import WorldConfig

WORLD = {"users": 5_000, "pages_per_day": 2_000, "providers": 700, "uploads_per_day": 140, "steps_per_day": 12}
MAIN_DAYS, SLOT_DAYS, TRUTH_DAYS = 7, 7, 2
# The gate was developed on worlds with seeds below 10.
SEEDS = (101, 102, 103, 104)
# In each world: sound retrains, candidates of each broken kind, and candidates of each graded loss.
COUNTS = {"full": (6, 1, 10), "small": (2, 1, 2)}
GRADED = ("graded noise", "graded narrowing", "graded clickbait", "graded brevity")


class Truth(NamedTuple):
    impressions: Array
    """Each item's on each day, in the slot."""
    dwell_s: float

    def against(self, champion: "Truth") -> tuple[float, float]:
        """The relative changes in DUIC and dwell. K is the champion's median, and at least 2."""
        k = max(2, np.median(champion.impressions))
        duic = (self.impressions >= k).sum() / (champion.impressions >= k).sum()
        return float(duic - 1), self.dwell_s / champion.dwell_s - 1


def history(seed: int, folder: Path) -> tuple[Loop, Path]:
    """A log of the main feed and then of the slot, and the champion that served its last day."""
    loop = Loop.warm_up(WorldConfig(seed=seed, **WORLD), MAIN_DAYS, Settings(seed=seed))
    for name, days in [("first", SLOT_DAYS - 1), ("champion", 1)]:
        champion = loop.train("two_tower", folder / name)
        loop = loop.run(days, Slot({"two_tower": champion}))
    return loop, champion


def closed_loop(loop: Loop, model: Model) -> Truth:
    """The coming days, with this model serving every user."""
    slot = Slot(engine=lambda state, _, policy: Engine(state, {"two_tower": model}, policy))
    served = loop.run(TRUTH_DAYS, slot).truth()
    return Truth(daily_impressions(served)["impressions"].to_numpy(), float(np.mean(served["dwell_s"])))


def candidates(
    dataset: Dataset, settings: Settings, seed: int, folder: Path, counts: tuple[int, int, int]
) -> Iterator[tuple[str, Callable[[], Model]]]:
    """Each candidate's kind, and a way to load it afresh."""
    (retrains, broken, graded), rng = counts, np.random.default_rng(seed)

    def fit(data: Dataset) -> Path:
        number = int(rng.integers(2**31))
        return trained(data, settings, number, folder / str(number))

    def spoil(kind: str, strength: float) -> Callable[[], Model]:
        return partial(spoiled, kind, strength, sound[rng.integers(retrains)], dataset, int(rng.integers(2**31)))

    sound, times = [fit(dataset) for _ in range(retrains)], dataset.timelines.entries["time"]
    yield from (("sound", partial(Model.load, path, "sound")) for path in sound)
    for n in range(broken):
        early = dataclasses.replace(dataset, labelled=times < times.min() + (n + 1) * DAY)
        yield "stale", partial(Model.load, fit(early), "stale")
        yield "shuffled", partial(Model.load, fit(shuffled(dataset, seed + n)), "shuffled")
        yield from ((kind, spoil(kind, 1)) for kind in ("random", "popularity", "collapsed", "clickbait"))
    yield from ((kind, spoil(kind, (n + rng.random()) / graded)) for kind in GRADED for n in range(graded))


def kuairand(folder: Path) -> tuple[Dataset, Settings, Policy]:
    Home.create(folder / "home").path.joinpath("firstlight.toml").write_text("[funnel]\nmax_age_days = 60\n")
    home = Home.open(folder / "home")
    for stream, start in (("events", "log"), ("items", "video"), ("users", "user")):
        import_files(home, stream, KUAIRAND.glob(f"{start}*"), ImportOptions(preset="kuairand"))
    snapshot = Snapshot(home)
    snapshot.resolve_thresholds()
    return snapshot.dataset("two_tower"), snapshot.settings, snapshot.policy


def judge_world(seed: int, counts: tuple[int, int, int]) -> list[dict]:
    """Each candidate's true changes against the champion, beside the gate's estimate and verdict."""
    with TemporaryDirectory() as scratch:
        loop, champion = history(seed, Path(scratch))
        dataset, baseline = loop.dataset(), closed_loop(loop, Model.load(champion, "champion"))
        champions = {"two_tower": Model.load(champion, "champion")}
        gate, rows = Gate(Holdout.of(dataset, loop.settings), loop.policy(), "two_tower", champions), []
        for kind, load in candidates(dataset, loop.settings, seed, Path(scratch), counts):
            (duic, dwell), verdict = closed_loop(loop, load()).against(baseline), gate.judge(load())
            found = {c.metric: c.change for c in verdict.checks if c.against == "the champion" and not c.users}
            rules = loop.settings.gate
            row = {"kind": kind, "dwell": dwell, "estimate": found["dwell"], "passed": verdict.outcome == "pass"}
            rows.append(row | {"bad": duic < -rules.duic_margin or dwell < -rules.dwell_margin})
            print(
                f"world {seed}  {kind:17} true DUIC {duic:+6.1%} dwell {dwell:+6.1%}",
                "  gate's DUIC {duic:+6.1%} dwell {dwell:+6.1%} rank {rank:+6.1%} ".format(**found),
                verdict.outcome,
                flush=True,
            )
    return rows


def judge_kuairand() -> list[bool]:
    """Whether each of five plain retrains passes against each one trained before it."""
    with TemporaryDirectory() as scratch:
        dataset, settings, policy = kuairand(Path(scratch))
        holdout, passed = Holdout.of(dataset, settings), []
        folders = [trained(dataset, settings, seed, Path(scratch, str(seed))) for seed in range(201, 206)]
        for place, champion in enumerate(folders[:-1]):
            gate = Gate(holdout, policy, "two_tower", {"two_tower": Model.load(champion, champion.name)})
            for retrain in folders[place + 1 :]:
                verdict = gate.judge(Model.load(retrain, retrain.name))
                passed.append(verdict.outcome == "pass")
                why = "" if passed[-1] else verdict.reasons[0]
                print(f"KuaiRand {retrain.name} against {champion.name}: {verdict.outcome} {why}", flush=True)
    return passed


def figures(rows: list[dict]) -> dict:
    def share(passed: list[bool]) -> float | None:
        return round(float(np.mean(passed)), 4) if passed else None

    bad = [row for row in rows if row["bad"]]
    graded = [row["passed"] for row in bad if row["kind"] in GRADED]
    sound = [row["passed"] for row in rows if row["kind"] == "sound"]
    correlation = spearmanr([row["dwell"] for row in rows], [row["estimate"] for row in rows]).statistic
    return {
        "bad_promoted": share([row["passed"] for row in bad]),
        "near_margin_promoted": share(graded),
        "good_promoted": share(sound),
        "dwell_rank_correlation": round(float(correlation), 4),
        "counts": {"candidates": len(rows), "bad": len(bad), "graded_bad": len(graded), "sound": len(sound)},
        "simulated_pages_per_day": WORLD["pages_per_day"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=COUNTS, default="full")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS, help="One simulated world for each.")
    parser.add_argument("--kuairand", action="store_true", help="Judge plain retrains on the real log instead.")
    options = parser.parse_args()
    if options.kuairand:
        passed = judge_kuairand()
        print(json.dumps({"kuairand_retrains_passed": sum(passed) / len(passed), "comparisons": len(passed)}))
        return
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        worlds = pool.map(partial(judge_world, counts=COUNTS[options.size]), options.seeds)
        print(json.dumps(figures([row for world in worlds for row in world])))


if __name__ == "__main__":
    main()
