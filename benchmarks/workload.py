"""A synthetic platform of any size, for the speed benchmarks; and the peers' environment."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from firstlight.schema import DAY, TIME

ROOT = Path(__file__).parents[1]
GENRES, TOPICS_EACH = 200, 12


def names(prefix, numbers):
    return pc.binary_join_element_wise(prefix, pa.array(np.asarray(numbers)).cast(pa.string()), "")


def times(epoch_s):
    return pa.array((epoch_s * 1e6).astype(np.int64), TIME)


class Workload:
    """Item `n` is of genre `n % GENRES`, and a user mostly sees, and mostly likes, three genres."""

    def __init__(self, items, users, now, seed=0):
        self.size, self.now, self.rng = items, now, np.random.default_rng(seed)
        genre = np.arange(items) % GENRES
        topics = genre[:, None] * TOPICS_EACH + self.rng.integers(TOPICS_EACH, size=(items, 3))
        self.items = pa.table(
            {
                "item_id": names("i", np.arange(items)),
                "published_at": times(now - self.rng.uniform(2, 3, items) * DAY),
                "provider_id": names("p", genre + GENRES * self.rng.integers(items // 2_000 + 1, size=items)),
                "topics": pa.ListArray.from_arrays(np.arange(items + 1) * 3, names("t", topics.ravel())),
                "category": names("c", genre // 10),
                "duration_s": self.rng.lognormal(4.5, 0.8, items),
            }
        )
        self.users = pa.table({"user_id": names("u", np.arange(users)), "country": names("k", np.arange(users) % 20)})
        self._tastes = self.rng.integers(GENRES, size=(users, 3))

    def events(self, lengths, start, end, good=0.7):
        """`lengths[n]` exposures for user `n`, between two times. `good` is the good click rate within their taste."""
        user, rng = np.repeat(np.arange(len(lengths)), lengths), self.rng
        likes = rng.random(len(user)) < 0.85
        genre = np.where(
            likes, self._tastes[user, rng.integers(3, size=len(user))], rng.integers(GENRES, size=len(user))
        )
        item = genre + GENRES * (rng.random(len(user)) ** 3 * (self.size // GENRES)).astype(int)
        clicked = rng.random(len(user)) < np.where(likes, good, good / 4)
        table = {
            "timestamp": times(rng.uniform(start, end, len(user))),
            "user_id": names("u", user),
            "item_id": names("i", item),
            "kind": pc.if_else(pa.array(clicked), "click", "impression"),
            "dwell_s": pa.array(10 + rng.exponential(40, len(user)), mask=~clicked),
        }
        return pa.table(table).sort_by("timestamp")


def peer_command(module, *arguments):
    """The command that runs a module of `benchmarks/peers` in the peers' environment, installed on first use."""
    python, wanted = ROOT / ".venv-peers" / "bin" / "python", ROOT / "benchmarks" / "peers" / "requirements.txt"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", python.parents[1]], check=True)
    uv = Path(sys.executable).with_name("uv")
    subprocess.run([uv, "pip", "install", "-q", "--compile-bytecode", "--python", python, "-r", wanted], check=True)
    return [python, "-m", f"benchmarks.peers.{module}", *map(str, arguments)]


PEER_ENVIRONMENT = {**os.environ, "TF_USE_LEGACY_KERAS": "1", "PYTHONPATH": str(ROOT)}
