"""Recall@50 of each generator and of the whole main list, beside the peers, on two real logs split by time."""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from benchmarks.main_peers import lightfm_command, peers, split
from benchmarks.recall import TASKS, K, score

from firstlight.home import Home
from firstlight.jobs.nominate import nominate
from firstlight.jobs.snapshot import Snapshot
from firstlight.jobs.train import train
from firstlight.settings.page import GENERATORS

# A week of films holds about as many positives as a day of videos.
TEST_DAYS = {"kuairand_day": 1, "movietweetings": 7}


def kuairand_day():
    return [pd.read_parquet(TASKS / "kuairand_day" / f"{name}.parquet") for name in ("items", "events", "truth")]


def movietweetings():
    """Every rating is a positive. The candidates are the films rated before the cut."""
    file = TASKS.parent / "movietweetings" / "ratings.dat"
    ratings = pd.read_csv(file, sep="::", engine="python", names=["user_id", "item_id", "rating", "at"], dtype=str)
    ratings["timestamp"] = pd.to_datetime(ratings["at"].astype(int), unit="s", utc=True)
    events, truth = split(
        ratings[["timestamp", "user_id", "item_id"]].assign(kind="click"), TEST_DAYS["movietweetings"]
    )
    items = pd.read_parquet(TASKS / "movietweetings" / "items.parquet")
    return items[items["item_id"].isin(events["item_id"])], events, truth


def ours(items, events, truth):
    """Default settings, with every generator chosen, through the jobs that `train` and `nominate` run."""
    with TemporaryDirectory() as scratch:
        folder = Home.create(scratch).path
        (folder / "firstlight.toml").write_text(f"[page]\ngenerators = {list(GENERATORS)}\n")
        for stream, table in {"items": items, "events": events}.items():
            table.to_parquet(file := Path(scratch) / f"{stream}.parquet", index=False)
            command = [sys.executable, "-m", "firstlight", "import", stream, file, "--home", folder]
            subprocess.run(command, check=True, stdout=sys.stderr)
        snapshot, users, figures = Snapshot(Home.open(folder)), truth["user_id"].unique().tolist(), {}
        for model in (*GENERATORS, "realtime", "ranker"):
            train(snapshot, model)
        for model in (*GENERATORS, "realtime", "page"):
            top = nominate(snapshot, model, users, K, items["item_id"].tolist(), "latest")
            figures[model] = score(top.to_pandas(), truth, len(items))
    return figures


def run(task, one_in):
    items, events, truth = {"kuairand_day": kuairand_day, "movietweetings": movietweetings}[task]()
    users = events["user_id"].unique()[::one_in]
    events, truth = (table if one_in == 1 else table[table["user_id"].isin(users)] for table in (events, truth))
    own, others = ours(items, events, truth), peers(items, events, truth, TEST_DAYS[task])
    best = max(others, key=lambda name: others[name]["recall"])
    ratio = round(own["page"]["recall"] / others[best]["recall"], 3)
    return {"users": truth["user_id"].nunique(), "ours": own, "peers": others, "best_peer": best, "ratio": ratio}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one-in", type=int, default=1, help="Keep one user in this many, for a quick run.")
    run_task = partial(run, one_in=parser.parse_args().one_in)
    lightfm_command()  # installs it, before two processes would
    with ProcessPoolExecutor(len(TEST_DAYS), get_context("spawn")) as processes:
        figures = dict(zip(TEST_DAYS, processes.map(run_task, TEST_DAYS), strict=True))
    print(json.dumps(figures | {"page_vs_best_peer": min(task["ratio"] for task in figures.values())}))


if __name__ == "__main__":
    main()
