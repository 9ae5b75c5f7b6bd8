"""Recall@50 and coverage on the public tasks, through the command line with default settings."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

TASKS = Path(__file__).parents[2] / "shared" / "data" / "tasks"
MODELS = {"kuairand": "two_tower", "movietweetings": "two_tower", "kuairand_day": "realtime"}
K = 50


def score(top, truth, candidates):
    hits = truth.merge(top, how="left", on=["user_id", "item_id"])
    recall = hits["rank"].notna().groupby(hits["user_id"]).mean().mean()
    return {"recall": round(recall, 4), "coverage": round(top["item_id"].nunique() / candidates, 3)}


def run(task, home):
    def firstlight(*arguments):
        command = [sys.executable, "-m", "firstlight", *map(str, arguments), "--home", home]
        subprocess.run(command, check=True, stdout=sys.stderr)

    folder, model = TASKS / task, MODELS[task]
    truth = pd.read_parquet(folder / "truth.parquet")
    (home / "users.txt").write_text("\n".join(truth["user_id"].unique()))
    for stream in ("items", "events"):
        firstlight("import", stream, folder / f"{stream}.parquet")
    started = time.perf_counter()
    firstlight("train", model)
    train_s = round(time.perf_counter() - started)
    lists = ("--users", home / "users.txt", "--candidates", folder / "candidates.txt")
    firstlight("nominate", model, *lists, "-k", K, "--out", home / "top.parquet")
    candidates = len((folder / "candidates.txt").read_text().split())
    return {"model": model, **score(pd.read_parquet(home / "top.parquet"), truth, candidates), "train_s": train_s}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", action="append", choices=MODELS)
    figures = {}
    for task in parser.parse_args().task or MODELS:
        with TemporaryDirectory() as home:
            figures[task] = run(task, Path(home))
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
