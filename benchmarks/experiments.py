"""Whether experiment intervals keep their word: false alarms in A/A splits, and coverage of a planted effect."""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from firstlight.data.importing import import_files
from firstlight.data.options import ImportOptions
from firstlight.data.records import Records, merge_exposures
from firstlight.evaluation.experiment import Analysis
from firstlight.evaluation.metrics import corpus_metrics, user_metrics
from firstlight.evaluation.statistics import relative_change, sample_ratio
from firstlight.evaluation.study import Study
from firstlight.home import Home
from firstlight.runtime.assignment import buckets
from firstlight.runtime.experiments import Experiment
from firstlight.schema import DAY, DECISIONS, seconds
from firstlight.simulation.loop import Loop, Slot
from firstlight.simulation.world import World, WorldConfig

KUAIRAND = Path(__file__).parents[2] / "shared" / "data" / "kuairand"
SPLITS, PLANTED_SPLITS, SMALL_SPLITS, CLOSED_LOOPS = 2_000, 1_000, 1_000, 100
K, DISCOVERED_POSITIVES, DISCOVERED_DAYS, GRADUATION = 3, 1, 3, 20
PLANTED_LOSS = 0.15
# Worlds differ most in how far one provider dominates, so the closed loops are spread over several.
LOOP_SEEDS = range(20, 25)


def exposures_of(*events):
    return merge_exposures(pa.concat_tables(events), DECISIONS.empty_table(), has_dwell=True, good_click_s=10)


def run_with_random_slot(world, days):
    """Show an upload of the last week, drawn at random, in every slot. Returns the events."""
    rng, events = np.random.default_rng(world.config.seed), []
    for _ in range(days * world.config.steps_per_day):
        items = world.items
        fresh = items["item_id"].filter(seconds(items["published_at"]) > world.now - 7 * DAY)
        events.append(world.step(fresh.take(rng.integers(len(fresh), size=len(world.requests())))).events)
    return events


def simulated_study(seed):
    world = World(WorldConfig(seed=seed))
    history, start = world.warm_up(7)[2], world.now
    exposures = exposures_of(history, *run_with_random_slot(world, 14))
    return Study(exposures, world.items, start, world.now, max_age_days=7, graduation=GRADUATION)


def kuairand_study():
    """Its videos are all 2 weeks old when the log begins, so 21 days of freshness end within the study."""
    with tempfile.TemporaryDirectory() as folder:
        home = Home.create(Path(folder) / "home")
        for stream, pattern in (("items", "video_*.csv"), ("events", "log_*.csv")):
            import_files(home, stream, KUAIRAND.glob(pattern), ImportOptions(preset="kuairand"))
        exposures, items = Records(home).exposures(), Records(home).current("items")
    days = seconds(exposures["timestamp"]) // DAY
    return Study(exposures, items, (days.min() + 4) * DAY, days.max() * DAY, max_age_days=21, graduation=GRADUATION)


def measure(study):
    """Each metric that the log has anything for, by its name and its unit."""
    sides = {"provider": corpus_metrics(study, K, DISCOVERED_POSITIVES, DISCOVERED_DAYS), "user": user_metrics(study)}
    return {(name, side): units for side, metrics in sides.items() for name, units in metrics.items() if units.total}


def plant(study):
    """The log under a treatment that loses some of the study's uploads, of its exposures and of its clicks."""
    rng, exposures, items = np.random.default_rng(0), study.exposures, study.items

    def spared(times):
        return (seconds(times) < study.start) | (rng.random(len(times)) >= PLANTED_LOSS)

    clicked = spared(exposures["timestamp"])
    for name in ("positive", "dwell_s"):
        column = exposures[name].to_numpy() * clicked
        exposures = exposures.drop_columns(name).append_column(name, pa.array(column))
    exposures = exposures.filter(spared(exposures["timestamp"]))
    return replace(study, exposures=exposures, items=items.filter(spared(items["published_at"])))


def halves(ids):
    """`SPLITS` rows of who is treated. Each of a bucket's leading bits is a split, which spares most of the hashing."""
    salts = (buckets(f"split {n}", ids) for n in range(SPLITS // 16))
    return np.array([bucket * 2**bit % 1 < 0.5 for bucket in salts for bit in range(16)])


def small_arms(units, splits):
    """False alarms where each arm has an eighth of the units: those that two other splits both treat, halved."""
    included = np.roll(splits, 1, axis=0) & np.roll(splits, 2, axis=0)
    pairs = zip(included[:SMALL_SPLITS], splits, strict=False)
    changes = (relative_change(units.where(among & ~treated), units.where(among & treated)) for among, treated in pairs)
    return rate([change.significant for change in changes if change.interval])


def split_log(study):
    """Each metric's false alarms and coverage, over the splits that gave an interval, and the sample-ratio alarms."""
    plain, planted = measure(study), measure(plant(study))
    ids = {side: units.ids for (_, side), units in plain.items()}
    splits = {side: halves(ids[side]) for side in ids}
    figures = {}
    for (name, side), units in plain.items():
        changed = planted[name, side]
        rows = pc.index_in(changed.ids, units.ids).to_numpy()
        truth, alarms, covered = changed.mean / units.mean - 1, [], []
        for treated in splits[side]:
            if (change := relative_change(units.where(~treated), units.where(treated))).interval:
                alarms.append(change.significant)
        for treated in splits[side][:PLANTED_SPLITS]:
            if interval := relative_change(units.where(~treated), changed.where(treated.take(rows))).interval:
                covered.append(interval[0] <= truth <= interval[1])
        figures[name] = {"false_alarm": rate(alarms), "intervals": len(alarms), "planted": round(truth, 3)}
        figures[name] |= {"coverage": rate(covered), "small_arms": small_arms(units, splits[side])}
    counts = {side: [[row.sum(), (~row).sum()] for row in splits[side]] for side in ids}
    return figures, {side: rate([sample_ratio(pair, [1, 1]).mismatch for pair in counts[side]]) for side in ids}


def aa_analyses(seed, scope, share, days, models):
    """A/A experiments that really are co-diverted, which splitting a finished log cannot imitate."""
    warm = Loop.warm_up(WorldConfig(seed=seed, steps_per_day=2, users=4_000), 7)
    design = {"name": "aa", "arms": [{"name": name, "slot": bool(models)} for name in "ab"], "scope": scope, "k": K}
    design |= {"share": share, "low": 0, "high": 2 * share, "start": warm.world.now, "max_age_days": 7}
    design |= {
        "graduation": GRADUATION,
        "discovered_positives": DISCOVERED_POSITIVES,
        "discovered_days": DISCOVERED_DAYS,
    }
    with tempfile.TemporaryDirectory() as folder:
        trained = {kind: warm.train(kind, Path(folder) / kind) for kind in models}
        for n in range(CLOSED_LOOPS // len(LOOP_SEEDS)):
            experiment = Experiment(**design, traffic_salt=f"traffic {seed} {n}", arm_salt=f"loop {seed} {n}")
            loop = warm.run(days, Slot(trained, experiment=experiment))
            yield Analysis(experiment, loop.study(), loop.decisions)


def closed_loops(*design):
    """Each metric's false alarms as `analyze` gives them, and those it would have with users as the only unit."""
    alarms, naive = {}, {}
    for analysis in (found for seed in LOOP_SEEDS for found in aa_analyses(seed, *design)):
        for row in analysis.result()["results"]:
            if row["interval"]:
                alarms.setdefault(row["metric"], []).append(row["significant"])
        control, treatment = analysis.user_arms
        for name in control:
            if (change := relative_change(control[name], treatment[name])).interval:
                naive.setdefault(name, []).append(change.significant)
    return [{name: rate(found) for name, found in kind.items()} for kind in (alarms, naive)]


def rate(outcomes):
    return round(float(np.mean(outcomes)), 4) if outcomes else None


def splits():
    studies = {"simulated_0": simulated_study(0), "simulated_1": simulated_study(1), "kuairand": kuairand_study()}
    logs, mismatches = {}, {}
    for log, study in studies.items():
        logs[log], mismatches[log] = split_log(study)
        for name, figures in logs[log].items():
            print(f"{log:12} {name:24}", *(f"{key} {value}" for key, value in figures.items()), sep="  ", flush=True)
    rows = [figures for metrics in logs.values() for figures in metrics.values() if figures["intervals"]]
    return {
        "splits": SPLITS,
        "planted_splits": PLANTED_SPLITS,
        "aa_false_alarm_max": max(row["false_alarm"] for row in rows),
        "small_arms_false_alarm_max": max(row["small_arms"] or 0 for row in rows),
        "interval_coverage": min(row["coverage"] for row in rows if row["coverage"] is not None),
        "sample_ratio_false_alarms": mismatches,
        "logs": logs,
    }


def co_diverted():
    # With no models the slot is off, which leaves fresh items to the main feed's luck.
    loops = {"page": closed_loops("page", 0.5, 7, ()), "slot": closed_loops("slot", 0.25, 3, ("two_tower", "ranker"))}
    return {
        "closed_loops": CLOSED_LOOPS,
        "co_diverted_false_alarms": {scope: found[0] for scope, found in loops.items()},
        "co_diverted_false_alarms_by_users_only": {scope: found[1] for scope, found in loops.items()},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--closed-loops", action="store_true", help="Run co-diverted A/A experiments instead.")
    print(json.dumps(co_diverted() if parser.parse_args().closed_loops else splits()))


if __name__ == "__main__":
    main()
