"""The paper's claims, tested in the simulated world, and the slot against what platforms do today."""

import argparse
import json
import os
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from firstlight.evaluation.metrics import discoverable_corpus, duic, usual_k
from firstlight.evaluation.slices import user_slices
from firstlight.evaluation.statistics import paired_change
from firstlight.simulation.loop import Loop
from firstlight.simulation.sweep import SIMPLE, WARM_UP_DAYS, Trial, Variant, figures
from firstlight.simulation.world import WorldConfig


class Size(NamedTuple):
    seeds: int
    first_seed: int
    world: WorldConfig
    days: int
    short_days: int
    """For the comparisons of settings, which need no time for an item to leave the slot."""
    discovered_days: int
    realtime_every_hours: int


FULL = Size(6, 100, WorldConfig(), 10, 4, 3, 12)
QUICK = Size(2, 0, WorldConfig(steps_per_day=4).scaled(300, 30), 2, 1, 1, 24)
OURS, TWO_TOWER, REALTIME, WITH_ID = "multi-funnel", "two-tower alone", "real-time alone", "with ID and popularity"
PAPER_GRADUATION, PAPER_LOWEST_X = 2_000, 100

# The paper's figure for each comparison: a percentage; "up" or "down" where it gives none; or "neutral".
CLAIMS = {
    ("Figures 4, 5", OURS, "no slot"): {
        "duic": "+7.2%",
        "discoverable_corpus": "up",
        "uploads": "up",
        "fresh_7_day_positives": "+2.52%",
        "dwell_s": "-0.12%",
        "small_provider_dwell_s": "+5.5%",
    },
    ("Section 3.1", TWO_TOWER, WITH_ID): {"duic": "+3.3%", "fresh_dwell_s": "+2.6%"},
    ("Figures 8, 9, Table 1", REALTIME, TWO_TOWER): {
        "duic": "-1.79%",
        "discoverable_corpus": "-1.68%",
        "dwell_s": "neutral",
        "small_provider_dwell_s": "-1.41%",
        "fresh_7_day_positives": "up",
    },
    ("Figures 8, 9, Table 1", OURS, TWO_TOWER): {
        "duic": "+0.65%",
        "discoverable_corpus": "+0.75%",
        "dwell_s": "neutral",
        "small_provider_dwell_s": "+0.45%",
    },
    ("Table 2", "cap 400", TWO_TOWER): {"duic": "+0.28%"},
    ("Table 2", "cap 200", TWO_TOWER): {"duic": "+0.40%"},
    ("Table 2", "cap 100", TWO_TOWER): {"duic": "+0.39%"},
    ("Section 4.2", "cap 100", "cap 400"): {"impressed_items": "-2.9%"},
    ("Figure 10", "p 80%", "p 100%"): {"duic": "up", "fresh_dwell_s": "up"},
    ("Figure 10", "p 70%", "p 100%"): {"duic": "neutral", "fresh_dwell_s": "up"},
    ("Figure 11", "core users, realtime", "core users, two_tower"): {"slot_good_ctr": "up"},
    ("Figure 11", "casual users, realtime", "casual users, two_tower"): {"slot_good_ctr": "neutral"},
    ("Table 3", "q 20%", OURS): {"duic": "neutral", "fresh_dwell_s": "-1.97%", "slot_good_ctr": "-1.17%"},
    ("Table 3", "q 30%", OURS): {"duic": "neutral", "fresh_dwell_s": "+3.42%", "slot_good_ctr": "+2.06%"},
    ("Table 3", "q 40%", OURS): {"duic": "neutral", "fresh_dwell_s": "+8.17%", "slot_good_ctr": "+4.47%"},
    ("Table 3", "q 50%", OURS): {"duic": "-0.37%", "fresh_dwell_s": "+12.77%", "slot_good_ctr": "+7.75%"},
}
SAME_RUN = {"p 80%": OURS, "p 100%": "cap 200"}


def variants(graduation):
    """Those that run long, and those that run short. The paper's caps are scaled as its graduation is."""
    alone = Variant({"funnel.nominators": "two_tower"}, ("two_tower", "ranker"))
    long = {"no slot": None, OURS: Variant(), TWO_TOWER: alone, REALTIME: Variant({"funnel.nominators": "realtime"})}
    short = {
        WITH_ID: replace(alone, changes={**alone.changes, "two_tower.item_id_and_popularity": True}),
        "p 70%": Variant({"funnel.two_tower_share": 0.7}),
    }
    for cap in (400, 200, 100):
        scaled = max(1, round(cap * graduation / PAPER_GRADUATION))
        short[f"cap {cap}"] = Variant({"funnel.two_tower_share": 1, "funnel.low_cap": scaled})
    short |= {f"q {q}%": Variant({"funnel.core_realtime_share": q / 100}) for q in (20, 30, 40, 50)}
    return long | SIMPLE, short


def by_activity(loop):
    """Each nominator's good CTR for each level of activity. Routing is random, so the two see like requests."""
    truth, groups, found = loop.truth(), user_slices(loop.study(), loop.world.users, loop.settings.funnel), {}
    for level in ("core", "casual"):
        for nominator in ("two_tower", "realtime"):
            own = truth.filter(
                pc.field("user_id").isin(groups["activity", level]) & (pc.field("nominator") == nominator)
            )
            found[f"{level} users, {nominator}"] = {"slot_good_ctr": pc.mean(own["good_click"]).as_py()}
    return found


def measure(size, seed):
    """One world's figures, over the `long` and the `short` period."""
    started, warm = time.process_time(), Loop.warm_up(replace(size.world, seed=seed), WARM_UP_DAYS)
    k, graduation = usual_k(warm.exposures), warm.policy().graduation
    positives = max(1, round(PAPER_LOWEST_X * graduation / PAPER_GRADUATION))
    found, (long, short) = {"long": {}, "short": {}}, variants(graduation)
    with TemporaryDirectory() as folder:
        trial = Trial(warm, Path(folder), size.realtime_every_hours)
        for name, variant in long.items():
            loop = trial.run(variant, size.days)
            discovered = discoverable_corpus(loop.study(), positives, size.discovered_days).total
            shown_once = duic(loop.study(), 1).total
            found["long"][name] = figures(loop, k) | {"discoverable_corpus": discovered, "duic_1": shown_once}
            if name in (OURS, TWO_TOWER):
                found["short"][name] = figures(loop, k, size.short_days)
            if name == OURS:
                found["long"] |= by_activity(loop)
        for name, variant in short.items():
            found["short"][name] = figures(trial.run(variant, size.short_days), k)
    found["short"] |= {name: found["short"][same] for name, same in SAME_RUN.items()}
    return found | {"k": k, "graduation": graduation, "cpu_s": round(time.process_time() - started)}


def series(worlds, name, metric, period="long"):
    return [world[period][name][metric] for world in worlds]


def sign(change, paper):
    """No finite sample can show that a change is nil, so a neutral claim can only be refuted."""
    if not change.significant:
        return "undecided"
    claimed = 0 if paper == "neutral" else -1 if paper == "down" or paper.startswith("-") else 1
    return "agrees" if np.sign(change.relative) == claimed else "disagrees"


def check_claims(worlds):
    for (source, treatment, control), claims in CLAIMS.items():
        period = "long" if {treatment, control} <= worlds[0]["long"].keys() else "short"
        for metric, paper in claims.items():
            change = paired_change(*(series(worlds, name, metric, period) for name in (control, treatment)))
            row = {"source": source, "comparison": f"{treatment} / {control}", "metric": metric, "paper": paper}
            yield row | asdict(change) | {"sign": sign(change, paper)}


def against_best_simple(worlds, coverage):
    """Our good CTR over that of the best simple policy that covers as much, or of random if none does."""

    def mean(name, metric):
        return np.mean(series(worlds, name, metric))

    rivals = [name for name in SIMPLE if coverage is None or mean(name, coverage) >= mean(OURS, coverage)]
    best = max(rivals or ["random"], key=lambda name: mean(name, "slot_good_ctr"))
    change = paired_change(*(series(worlds, name, "slot_good_ctr") for name in (best, OURS)))
    interval = change.interval and [round(1 + end, 3) for end in change.interval]
    return {"policy": best, "ratio": round(1 + change.relative, 3), "interval": interval}


def percent(change):
    relative, interval = change["relative"], change["interval"]
    if relative is None:
        return "none"
    return f"{relative:+.1%}" + (" ({:+.1%} to {:+.1%})".format(*interval) if interval else "")


def markdown(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + "\n"


def policy_rows(worlds):
    """Each policy's mean, and its change on random."""
    columns = {"duic": ",.0f", "duic_1": ",.0f", "slot_good_ctr": ".1%", "dwell_s": ",.0f"}
    for name in (*SIMPLE, OURS):
        cells = []
        for metric, form in columns.items():
            change = paired_change(series(worlds, "random", metric), series(worlds, name, metric))
            moved = "" if name == "random" else f", {percent(asdict(change))}"
            cells.append(f"{change.treatment:{form}}{moved}")
        yield [name, *cells]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small worlds, to check that it runs")
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--first-seed", type=int)
    parser.add_argument("--processes", type=int, default=2)
    options = parser.parse_args()
    size = QUICK if options.quick else FULL
    first = size.first_seed if options.first_seed is None else options.first_seed
    seeds = list(range(first, first + (options.seeds or size.seeds)))
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    with ProcessPoolExecutor(options.processes, get_context("spawn")) as pool:
        worlds = list(pool.map(partial(measure, size), seeds))

    claims = list(check_claims(worlds))
    rows = [
        [row["source"], row["comparison"], f"`{row['metric']}`", percent(row), row["paper"], row["sign"]]
        for row in claims
    ]
    print(markdown(["Source", "Comparison", "Metric", "Simulated (95% interval)", "Paper", "Sign"], rows))
    print(
        markdown(["Policy (change on random)", "DUIC@K", "DUIC@1", "Slot's good CTR", "Dwell (s)"], policy_rows(worlds))
    )
    headline = against_best_simple(worlds, "duic")
    result = {
        "simulated": True,
        "seeds": seeds,
        **{name: [world[name] for world in worlds] for name in ("k", "graduation", "cpu_s")},
        "good_ctr_vs_best_simple": headline["ratio"],
        "best_simple": headline,
        "best_simple_at_any_coverage": against_best_simple(worlds, None),
        "signs": {name: sum(row["sign"] == name for row in claims) for name in ("agrees", "disagrees", "undecided")},
        "claims": claims,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
