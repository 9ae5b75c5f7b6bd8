"""Whether the data checks name planted incidents, and let clean hours through."""

import argparse
import functools
import json
import logging
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from feast.protos.feast.types.Value_pb2 import Value

from firstlight.data.importing import ImportOptions, import_files
from firstlight.data.records import Records, query
from firstlight.features.online import OnlineUsers
from firstlight.home import Home
from firstlight.jobs.check import run_checks
from firstlight.schema import DAY, MAX_DWELL_S, conform, moment, seconds
from firstlight.simulation.world import World, WorldConfig

KUAIRAND = Path(__file__).parents[2] / "shared" / "data" / "kuairand"
HOUR, SIMULATED_DAYS = 3_600, 14
MAY_2 = datetime(2022, 5, 2, tzinfo=UTC).timestamp()
# The thresholds were set on the first of each pair: simulated worlds' seeds, and the span of KuaiRand's run times.
SEEDS = {"development": (0, 1), "test": (701, 702, 703)}
SPANS = {"development": (MAY_2 - 4 * DAY, MAY_2), "test": (MAY_2 + DAY, MAY_2 + 6 * DAY + 16 * HOUR)}

# Each incident as the check that must name it, and SQL for the events that result. `hit` marks the run's last hour;
# `luck` is uniform for each row and `users_luck` for each user; `share` is drawn from a half to all.
_LATER = "timestamp + to_hours({})"
INCIDENTS = {
    "empty_hour": ("events.empty_hour", "FROM e WHERE ago != 1 + {hours}"),
    "half_missing_hour": ("events.low_volume", "FROM e WHERE NOT (hit AND {half})"),
    "stalled_feed": ("events.stalled", "FROM e WHERE ago >= {hours}"),
    "replayed_batch": (
        "events.replayed",
        f"""FROM e UNION ALL SELECT * REPLACE ({_LATER.format("{hours}")} AS timestamp, request_id || '+' AS request_id)
            FROM e WHERE ago = {{hours}}""",
    ),
    "dwell_in_ms": (
        "events.dwell_unit",
        f"""FROM (SELECT * REPLACE (dwell_s * if(hit AND users_luck < {{share}}, 1000, 1) AS dwell_s) FROM e)
            WHERE coalesce(dwell_s, 0) <= {MAX_DWELL_S}""",
    ),
    "shifted_time_zone": (
        "events.time_zone",
        f"SELECT * REPLACE ({_LATER.format('if(ago < {onset}, {shift}, 0)')} AS timestamp) FROM e",
    ),
    "clicks_stop": ("events.clicks_stopped", "FROM e WHERE NOT (hit AND kind = 'click')"),
    "impressions_stop": ("events.impressions_stopped", "FROM e WHERE NOT (hit AND kind = 'impression')"),
    "null_column": ("events.{column}.gone", "SELECT * REPLACE (if(hit, NULL, {column}) AS {column}) FROM e"),
    "unknown_items": (
        "events.unknown_flood",
        "SELECT * REPLACE (if(hit AND luck < {share}, 'x' || item_id, item_id) AS item_id) FROM e",
    ),
    "unmatched_feedback": (
        "events.unmatched_feedback",
        "SELECT * REPLACE (if(hit AND source = 'fresh', 'own-' || request_id, request_id) AS request_id) FROM e",
    ),
    "bot": (
        "events.bot",
        """FROM e UNION ALL (SELECT * REPLACE (timestamp + to_hours(ago) AS timestamp, 'bot' AS user_id,
               'bot-' || request_id AS request_id, NULL AS source) FROM e ORDER BY luck LIMIT {bot_events})""",
    ),
    "topic_drift": (
        "events.topic_drift",
        """SELECT * REPLACE (if(hit AND luck < {share} AND source IS DISTINCT FROM 'fresh',
               list[1 + (hash(request_id, item_id) % len(list))::INT], item_id) AS item_id)
           FROM e, (SELECT list(item_id ORDER BY item_id) AS list FROM items WHERE topics[1] = (
               SELECT topics[1] FROM items WHERE topics[1] IS NOT NULL GROUP BY 1 ORDER BY count(*) DESC, 1
               LIMIT 1 OFFSET {hours}))""",
    ),
    "feature_skew": ("features.skew", "FROM e"),
}


def simulated(seed):
    """The default world, with an upload of the last week drawn at random for every slot."""
    world, rng, events = World(WorldConfig(seed=seed)), np.random.default_rng(seed), []
    for _ in range(SIMULATED_DAYS * world.config.steps_per_day):
        items = world.items
        fresh = items["item_id"].filter(seconds(items["published_at"]) > world.now - 7 * DAY)
        events.append(world.step(fresh.take(rng.integers(len(fresh), size=len(world.requests())))).events)
    return {"items": world.items, "users": world.users, "events": pa.concat_tables(events)}


def kuairand():
    """The log has no slot, so a fifth of its exposures are marked as the slot's."""
    with tempfile.TemporaryDirectory() as folder:
        home = Home.create(folder)
        for stream, pattern in (("items", "video_*.csv"), ("events", "log_*.csv")):
            import_files(home, stream, KUAIRAND.glob(pattern), ImportOptions(preset="kuairand"))
        items, events = map(Records(home).log.read, ("items", "events"))
    sql = "SELECT * REPLACE (if(hash(request_id, item_id) % 5 = 0, 'fresh', 'main') AS source) FROM events"
    return {"items": items, "events": conform(query(sql, events=events), "events")}


@functools.cache
def log_of(source):
    log = kuairand() if source == "kuairand" else simulated(source)
    # This client reports its own impressions, so that they can stop.
    sql = """SELECT DISTINCT timestamp, user_id, item_id, request_id, false AS shadow, false AS impression
             FROM events WHERE source = 'fresh'"""
    return log | {"decisions": query(sql, events=log["events"])}


def plant(log, incident, at, rng):
    """The events as the incident would leave them, and the check that must name it."""
    shift = int(rng.choice([-8, -5, -4, 3, 8]))
    draws = {
        "hours": rng.integers(1, 5),
        "share": rng.uniform(0.5, 1),
        "half": rng.choice(["luck < 0.5", "users_luck < 0.5", "minute(timestamp) >= 30"]),
        "column": rng.choice(["dwell_s", "request_id", "source"]),
        "bot_events": rng.integers(500, 3_000),
        "shift": shift,
        # Events stamped in the future are refused, so a clock that runs ahead shows only once those hours have come.
        "onset": rng.integers(1, 13) if shift < 0 else rng.integers(12, 25),
    }
    salt = rng.integers(1 << 30)
    events = query(
        f"""SELECT *, floor(({at} - epoch(timestamp) - 1e-6) / {HOUR})::INT AS ago, ago = 0 AS hit,
                   hash(user_id, item_id, kind, timestamp, {salt}) % 1000 / 1000 AS luck,
                   hash(user_id, {salt}) % 1000 / 1000 AS users_luck FROM events WHERE epoch(timestamp) < {at}""",
        events=log["events"],
    )
    name, sql = (text.format(**draws) for text in INCIDENTS[incident])
    return conform(query(sql, e=events, items=log["items"]), "events"), name


def home_with(folder, log, start, at):
    home = Home.create(folder)
    (home.path / "firstlight.toml").write_text("[checks]\nruns_kept = 0")
    records = Records(Home.open(folder))
    during = (pc.field("timestamp") >= moment(start)) & (pc.field("timestamp") <= moment(at))
    for stream, table in log.items():
        records.log.append(stream, table.filter(during) if "timestamp" in table.column_names else table)
    return records


def planted(source, incident, at, seed):
    """The name that the incident should get, and those that it got, as on-call reads them."""
    log, rng = log_of(source), np.random.default_rng(seed)
    events, name = plant(log, incident, at, rng)
    with tempfile.TemporaryDirectory() as folder:
        records = home_with(folder, log | {"events": events}, at - 9 * DAY, at)
        if incident == "feature_skew":
            # The store loses some users' writes.
            online, users = OnlineUsers(records), events["user_id"].unique()
            online.catch_up()
            lost = users.filter(rng.random(len(users)) < rng.uniform(0.15, 0.5)).to_pylist()
            online._write([(user_id, {"entries": Value(bytes_val=b"")}) for user_id in lost])
        result = run_checks(records.home, at)
    return name, [outcome.name for outcome in result.failed + result.warned]


def clean(source, times):
    """Each run's blocking and warning checks. Latest first, so that each judges its own day and no more."""
    with tempfile.TemporaryDirectory() as folder:
        records = home_with(folder, log_of(source), 0, max(times))
        OnlineUsers(records).catch_up()
        return [run_checks(records.home, at).summary() for at in sorted(times, reverse=True)]


def work(task):
    logging.disable(logging.WARNING)
    return task[0](*task[1:])


def tasks_of(part, plants, windows):
    """`plants` of each incident and `windows` clean runs in KuaiRand, and as many across the simulated worlds."""
    rng, seeds = np.random.default_rng(SEEDS[part]), SEEDS[part]
    start = WorldConfig().start.timestamp()
    real = np.arange(*SPANS[part], HOUR)
    made = np.arange(start + 4 * DAY, start + SIMULATED_DAYS * DAY, HOUR)
    tasks = [(clean, "kuairand", times) for times in np.array_split(rng.choice(real, windows, replace=False), 2)]
    tasks += [(clean, seed, rng.choice(made, -(-windows // len(seeds)), replace=False)) for seed in seeds]
    for incident in INCIDENTS:
        for n in range(plants):
            for source, times in (("kuairand", real), (seeds[n % len(seeds)], made)):
                tasks.append((planted, source, incident, float(rng.choice(times)), int(rng.integers(1 << 30))))
    return tasks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=list(SEEDS), default="test")
    parser.add_argument("--plants", type=int, default=5, help="of each incident, in each kind of log")
    parser.add_argument("--windows", type=int, default=75, help="clean runs, in each kind of log")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    tasks, runs, caught = tasks_of(options.part, options.plants, options.windows), [], {}
    with ProcessPoolExecutor(options.workers, get_context("spawn")) as pool:
        for task, result in zip(tasks, pool.map(work, tasks), strict=True):
            if task[0] is clean:
                runs += result
                continue
            (name, found), kind = result, "kuairand" if task[1] == "kuairand" else "simulated"
            caught.setdefault(task[2], []).append((kind, found[:1] == [name]))
            if found[:1] != [name]:
                print(f"Missed: {task[2]} in {kind} at {moment(task[3]):%m-%d %H:%M}. Found: {found or 'nothing'}.")
    trials = [trial for each in caught.values() for trial in each]
    figures = {
        "incidents_caught": np.mean([right for _, right in trials]),
        "false_blocks": np.mean([not run["passed"] for run in runs]),
        "incidents": len(trials),
        "clean_windows": len(runs),
        "caught_by_log": {log: np.mean([r for kind, r in trials if kind == log]) for log in ("kuairand", "simulated")},
        "caught_by_incident": {incident: np.mean([right for _, right in each]) for incident, each in caught.items()},
        "false_warnings": np.mean([bool(run["warned"]) for run in runs]),
        "false_alarms_by_check": Counter(name for run in runs for name in run["failed"] + run["warned"]),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
