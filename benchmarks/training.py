"""Examples a second in training, from the events table to a fitted model, beside the same model in TFRS."""

import argparse
import json
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import pyarrow.compute as pc
import pyarrow.parquet as pq
from benchmarks.recall import K, score
from benchmarks.workload import PEER_ENVIRONMENT, Workload, peer_command

from firstlight.data.importing import import_table
from firstlight.features.dataset import build_dataset, join_unversioned
from firstlight.home import Home
from firstlight.jobs.nominate import top_k
from firstlight.jobs.snapshot import Snapshot
from firstlight.models.training import train
from firstlight.runtime.model import Model
from firstlight.schema import DAY

# The same passes and examples on both sides, so the two-tower's early stopping and its trials are off.
EPOCHS = {"realtime": 2, "two_tower": 1}
SETTINGS = "[two_tower]\nepochs = 1\nidf_power = 0.7\n"


def ours(home, model, users, candidates):
    started, snapshot = time.perf_counter(), Snapshot(home)
    join = join_unversioned(snapshot.catalogue, snapshot.records.current("users"))
    dataset = build_dataset(snapshot.exposures, snapshot.catalogue, join, snapshot.at)
    metrics = train(model, dataset, home.settings, home.path / model)
    speed = {"examples": metrics["examples"] * metrics["epochs"], "seconds": time.perf_counter() - started}
    return speed, top_k(snapshot, Model.load(home.path / model, "0"), users, K, candidates).to_pandas()


def stock(folder, model):
    command = peer_command("training", folder, model, EPOCHS[model])
    printed = subprocess.run(command, env=PEER_ENVIRONMENT, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(printed.splitlines()[-1]), pd.read_parquet(folder / "top.parquet")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=20_000)
    parser.add_argument("--users", type=int, default=400)
    arguments, now, figures = parser.parse_args(), time.time(), {}
    workload = Workload(arguments.items, arguments.users, now)
    events = workload.events(workload.rng.integers(1, 801, arguments.users), now - 2 * DAY, now)
    later = workload.events([40] * arguments.users, now, now + 3_600)
    truth = later.filter(pc.equal(later["kind"], "click")).select(["user_id", "item_id"]).to_pandas().drop_duplicates()
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "firstlight.toml").write_text(SETTINGS)
        home = Home.create(folder)
        for stream, table in (("items", workload.items), ("users", workload.users), ("events", events)):
            import_table(home, stream, table)
            pq.write_table(table, folder / f"{stream}.parquet")
        lists = workload.users["user_id"].to_pylist(), workload.items["item_id"].to_pylist()
        for model in EPOCHS:
            sides = {"firstlight": ours(home, model, *lists), "tfrs": stock(folder, model)}
            figures[model] = {
                side: {"examples_per_s": round(speed["examples"] / speed["seconds"])}
                | score(top, truth, arguments.items)
                for side, (speed, top) in sides.items()
            }
            rates = [figures[model][side]["examples_per_s"] for side in sides]
            figures[model]["examples_ratio"] = round(rates[0] / rates[1], 2)
    print(json.dumps({"examples_ratio": figures["realtime"]["examples_ratio"], **figures}))


if __name__ == "__main__":
    main()
