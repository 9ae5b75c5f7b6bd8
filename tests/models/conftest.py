"""A small made-up log with planted tastes, and one trained model of each kind."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from firstlight.data.records import merge_exposures
from firstlight.features.dataset import build_dataset, join_unversioned
from firstlight.features.history import history
from firstlight.runtime.towers import load_towers
from firstlight.schema import DAY, SCHEMAS, conform, key_of, moment
from firstlight.settings import Settings
from firstlight.settings.page import GENERATORS

START = 1_750_000_000.0
TOPICS = 4


class World:
    """User `u{n}` likes the items `i{m}` of topic `n % 4 == m % 4`. The last 40 of 200 items have no events."""

    start, end = START, START + 4 * DAY
    settings = Settings(
        features={"item_categorical": ["mood"], "item_numeric": ["price"], "user_numeric": ["age"]},
        **{kind: {"dim": 16, "epochs": 3} for kind in ("two_tower", "realtime", "ranker", "softmax")},
        **{kind: {"dim": 6} for kind in ("wals", "sgd_mf")},
    )

    def __init__(self):
        self.items = self.make_items(range(200))
        users = [
            {"user_id": f"u{n}", "country": f"c{n % TOPICS}" if n % 3 else None, "extras": [("age", str(n))]}
            for n in range(120)
        ]
        self.users = self.table(users, "users")
        random, self.events = np.random.default_rng(0), []
        for user in range(120):
            for item in random.choice(160, 40, replace=False):
                liked = random.random() < (0.85 if item % TOPICS == user % TOPICS else 0.05)
                # Whole hours, so that some exposures share their time.
                self.events.append(self.event(user, item, START + 3_600 * random.integers(96), 40 if liked else None))

    @staticmethod
    def event(user, item, time, dwell=40):
        kind = "impression" if dwell is None else "click"
        return {"user_id": f"u{user}", "item_id": f"i{item}", "timestamp": moment(time), "kind": kind, "dwell_s": dwell}

    @staticmethod
    def table(rows, stream):
        table = pa.Table.from_pylist([row | {"valid_from": moment(0)} for row in rows], SCHEMAS[stream])
        keys = [key_of(identifier) for identifier in table.column(0).to_pylist()]
        return table.append_column("key", pa.array(keys, pa.uint64()))

    def make_items(self, numbers, **fields):
        rows = [
            {
                "item_id": f"i{n}",
                "published_at": moment(START - DAY),
                "provider_id": f"p{n % 13}",
                "language": f"l{n % TOPICS}",
                "topics": [f"t{n % TOPICS}"],
                "title": f"Clip {n % 7} 猫の動画",
                "duration_s": 10.0 + n % 11,
                "embedding": [1.0, n % 3, 0.5] if n % 5 else None,
                "extras": [("mood", f"m{n % 3}"), ("price", str(n % 9))],
            }
            for n in numbers
        ]
        return self.table([row | fields for row in rows], "items")

    def dataset(self, events=None, items=None, at=end, has_dwell=True, labels=None):
        items = self.items if items is None else items
        events = pa.Table.from_pylist(self.events if events is None else events, SCHEMAS["events"])
        decisions = conform(pa.table({}), "decisions")
        exposures = merge_exposures(events, decisions, has_dwell=has_dwell, good_click_s=10)
        dataset = build_dataset(exposures, items, join_unversioned(items, self.users), at)
        return replace(dataset, labelled=dataset.labelled & labels(dataset)) if labels else dataset

    def request(self, towers, dataset, user):
        """The arguments of `embed_user` for a user at the end of the log."""
        own = dataset.exposures["user_id"].to_numpy() == f"u{user}"
        entries, positions = history(dataset.timelines.entries[own])
        row = {key: number for number, key in enumerate(self.items["key"].to_pylist())}
        vectors = towers.embed_items(self.items)[[row[key] for key in entries["item"].tolist()]]
        return {}, entries, positions, vectors, dataset.at


@pytest.fixture(scope="session")
def world():
    return World()


@pytest.fixture(scope="session")
def fit(world, tmp_path_factory):
    def fit(kind, dataset=None, settings=world.settings, warm=None):
        from firstlight.models.training import train

        folder = tmp_path_factory.mktemp(kind)
        train(kind, dataset or world.dataset(), settings, folder, warm)
        return folder, load_towers(folder)

    return fit


@pytest.fixture(scope="session", params=["two_tower", "realtime", "ranker", *GENERATORS])
def kind(request):
    return request.param


@pytest.fixture(scope="session")
def trained(kind, fit):
    return fit(kind)
