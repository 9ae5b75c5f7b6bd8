"""`/v1/recommend` on one core, beside the stock stack doing the same funnel."""

import argparse
import json
import os
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import numpy as np
import pandas as pd
import psutil
from benchmarks.load import KEY, measure
from benchmarks.workload import PEER_ENVIRONMENT, Workload, peer_command
from tests.server import eventually, free_port

from firstlight.data.importing import import_table
from firstlight.home import Home
from firstlight.jobs.promote import promote
from firstlight.jobs.snapshot import Snapshot
from firstlight.jobs.train import train
from firstlight.runtime import releases
from firstlight.schema import DAY

USERS, TRAINED_USERS = 3_000, 200
SETTINGS = '[funnel]\nnominators = "two_tower"\ngraduation = 2000\n'


def prepare(folder, size):
    """A home with both daily champions and histories of 1 to 500 items; and the same data for the peer."""
    (folder / "firstlight.toml").write_text(SETTINGS)
    home, now = Home.create(folder), time.time()
    workload = Workload(size, USERS, now)
    events = workload.events(workload.rng.integers(1, 501, USERS), now - 2 * DAY, now, good=1).to_pandas()
    early = events["user_id"].str[1:].astype(int) < TRAINED_USERS
    for stream, table in (("items", workload.items), ("users", workload.users), ("events", events[early])):
        import_table(home, stream, table.reset_index(drop=True) if stream == "events" else table)
    # Speed does not depend on how much the models have seen, so they train on a few of the users.
    snapshot, vectors = Snapshot(home), {}
    trained = {model: train(snapshot, model) for model in ("two_tower", "ranker")}
    for model, result in trained.items():
        promote(home, model, result["version"], reason="to measure its speed", force=True)
        towers = releases.load(snapshot.records, releases.champions(snapshot.records)[model]).towers
        vectors[model] = towers.embed_items(snapshot.catalogue)
    import_table(home, "events", events[~early].reset_index(drop=True))

    peer = folder / "peer"
    peer.mkdir()
    order = np.argsort(snapshot.catalogue["item_id"].to_pandas().str[1:].astype(int).to_numpy())
    for model, embedded in vectors.items():
        np.save(peer / f"{model}.npy", embedded[order])
    events = events.assign(items=events["item_id"].str[1:].astype(int), dwell=events["dwell_s"].fillna(0))
    events["time"] = events["timestamp"].map(pd.Timestamp.timestamp)
    users = events.groupby("user_id")[["items", "dwell", "time"]].agg(list).reset_index()
    users.assign(country=users.index % 20).to_parquet(peer / "users.parquet")
    counts = {"impressions": None, "positives": events["kind"] == "click"}
    counts = {name: np.bincount(events["items"], weights, size).astype(int) for name, weights in counts.items()}
    pd.DataFrame({"item": np.arange(size), **counts}).to_parquet(peer / "counters.parquet")
    return trained["two_tower"]["metrics"]["index_recall"]


@contextmanager
def on_one_core(command, port, environment):
    """Start a server, and once it is ready move all of its threads to one core, and this process to the others."""
    process, cores = psutil.Popen(command, env=environment, stdout=sys.stderr), sorted(os.sched_getaffinity(0))

    def ready():
        assert process.poll() is None, "the server exited"
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/readyz", trust_env=False).json()

    try:
        answer = eventually(ready, timeout_s=1_800)
        for thread in process.threads():
            os.sched_setaffinity(thread.id, cores[:1])
        os.sched_setaffinity(0, cores[1:])
        measure(port, USERS, seconds=2)
        yield process, answer
    finally:
        os.sched_setaffinity(0, cores)
        process.terminate()
        process.wait()


def compare(folder, size, seconds):
    recall, port, figures = prepare(folder, size), free_port(), {}

    def record(name, process, recall, **options):
        figures[name] = measure(port, USERS, seconds, **options)
        figures[name] |= {"memory_mb": process.memory_info().rss >> 20, "recall": round(recall, 3)}
        print(size, name, figures[name], flush=True)

    command = [sys.executable, "-m", "firstlight", "serve", "--home", folder, "--port", str(port)]
    with on_one_core(command, port, {**os.environ, "FIRSTLIGHT_API_KEY": KEY}) as (process, _):
        record("firstlight", process, recall)
        record("firstlight_with_writes", process, recall, writes=True)
    with on_one_core(peer_command("server", folder / "peer", port, KEY), port, PEER_ENVIRONMENT) as (process, answer):
        record("stock", process, answer["recall"])
        httpx.get(f"http://127.0.0.1:{port}/readyz?counters_in_memory=true", trust_env=False)
        record("stock_counters_in_memory", process, answer["recall"])
    ours, stock = figures["firstlight"], figures["stock"]
    figures["requests_ratio"] = round(ours["requests_per_s"] / stock["requests_per_s"], 2)
    return figures | {"p99_below_peer_median": bool(ours["p99_ms"] < stock["median_ms"])}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--seconds", type=float, default=10)
    arguments, sizes = parser.parse_args(), {}
    for size in arguments.items:
        with TemporaryDirectory() as folder:
            sizes[size] = compare(Path(folder), size, arguments.seconds)
    print(json.dumps({"requests_ratio": min(figures["requests_ratio"] for figures in sizes.values()), "items": sizes}))


if __name__ == "__main__":
    main()
