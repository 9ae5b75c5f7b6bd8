"""From an hour's new events in a file to the new real-time model answering, beside the stock stack."""

import argparse
import json
import subprocess
import sys
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow.parquet as pq
from benchmarks.workload import PEER_ENVIRONMENT, Workload, peer_command
from tests.conftest import run_cli
from tests.server import eventually, recommend, serving

from firstlight.home import Home

GOOD_CLICK_RATE = 0.25
SETTINGS = "[funnel]\ngraduation = 2000\nlow_cap = 2\n"
# The command line, with each progress message and its time on standard output. These messages start a step.
TIMED = """import logging, sys, firstlight.cli
handler = logging.StreamHandler(sys.stdout)
handler.setFormatter(logging.Formatter("%(created)f %(message)s"))
logging.getLogger("firstlight").addHandler(handler)
firstlight.cli.main()"""
STEPS = {
    "Checking": "check",
    "Updating the online": "online store",
    "Joining": "features",
    "Training": "train",
    "Indexing": "index",
    "Registering": "register",
    "Judging": "gate and promote",
}


def write_tables(folder, items, events):
    """A day's history and then one hour, each of about `events` exposures, from users of very unequal activity."""
    now, users = time.time(), events // 30
    workload = Workload(items, users, now)
    activity = workload.rng.lognormal(0, 1.2, users)
    tables = {"items": workload.items, "users": workload.users}
    for name, start, end in (("events", now - 90_000, now - 3_600), ("hour", now - 3_600, now)):
        lengths = workload.rng.multinomial(events, activity / np.sum(activity))
        tables[name] = workload.events(lengths, start, end, GOOD_CLICK_RATE)
    for name, table in tables.items():
        pq.write_table(table, folder / f"{name}.parquet")


def ours(folder):
    (folder / "firstlight.toml").write_text(SETTINGS)
    home, steps = Home.create(folder), Counter()
    for stream in ("items", "users", "events"):
        run_cli(folder, "import", stream, folder / f"{stream}.parquet")
    run_cli(folder, "run", "hourly")
    with serving(home) as client:
        marks = [(time.time(), "import")]
        run_cli(folder, "import", "events", folder / "hour.parquet")
        marks.append((time.time(), "start-up"))
        command = [sys.executable, "-c", TIMED, "run", "hourly", "--home", folder]
        for line in subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines():
            at, _, message = line.partition(" ")
            marks += [(float(at), step) for start, step in STEPS.items() if message.startswith(start)]
        marks.append((time.time(), "swap"))
        eventually(lambda: recommend(client, "u1", shadow=True)["versions"]["realtime"] == "2")
        for (start, step), (end, _) in pairwise([*marks, (time.time(), "")]):
            steps[step] += end - start
    return {name: round(seconds, 1) for name, seconds in steps.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=100_000)
    parser.add_argument("--events", type=int, default=1_000_000)
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        write_tables(Path(scratch), arguments.items, arguments.events)
        steps = {"firstlight": ours(Path(scratch))}
        peer = subprocess.run(peer_command("hourly", scratch), env=PEER_ENVIRONMENT, stdout=subprocess.PIPE, check=True)
        steps["stock"] = json.loads(peer.stdout.splitlines()[-1])
    totals = {side: round(sum(seconds.values()), 1) for side, seconds in steps.items()}
    print(
        json.dumps({"loop_ratio": round(totals["stock"] / totals["firstlight"], 2), "seconds": totals, "steps": steps})
    )


if __name__ == "__main__":
    main()
