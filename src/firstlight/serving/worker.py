"""One server process: its view of the log, and the background work that keeps it current."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from firstlight.data.records import Records
from firstlight.features.online import OnlineUsers
from firstlight.home import Home
from firstlight.runtime.follower import Follower
from firstlight.serving.decisions import DecisionBuffer, JustSeen
from firstlight.serving.keys import Keys

log = logging.getLogger(__name__)


class Worker:
    def __init__(self, home: Home, clock: Callable[[], float] = time.time) -> None:
        self.settings, self.records, self.keys = home.settings, Records(home), Keys(home)
        self.clock = clock
        self.follower = Follower(self.records, self.clock)
        self.decisions, self.just_seen = DecisionBuffer(self.records.log), JustSeen()
        self.users = OnlineUsers(self.records)
        self._user_writer = OnlineUsers(self.records)
        self._seen_until = 0

    def catch_up(self) -> None:
        """Do all of the background work once."""
        self.decisions.flush()
        self._user_writer.catch_up()
        self.follower.catch_up()
        self.follower.load_champions()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Catch up, follow the log until the block ends, and then write the last decisions."""
        self.catch_up()
        stop = threading.Event()
        chores: list[tuple[float, Callable[[], None]]] = [
            (0.05, self.decisions.flush),
            (0.2, self.follower.catch_up),
            (0.2, self._write_users),
            (0.25, self.follower.load_champions),
            (2.0, self.keys.reload),
        ]
        threads = [threading.Thread(target=_repeat, args=(*chore, stop), daemon=True) for chore in chores]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            stop.set()
            self.decisions.flush()
            for thread in threads:
                thread.join()

    def _write_users(self) -> None:
        self._user_writer.catch_up(wait=False)
        if self._user_writer.arrival() >= self._seen_until:
            with self.follower.lock:
                self.just_seen.age()
            self.decisions.flush()
            self._seen_until = self.records.log.head()


def _repeat(every_s: float, chore: Callable[[], None], stop: threading.Event) -> None:
    while not stop.wait(every_s):
        try:
            chore()
        except Exception:
            log.exception("%s failed, and will be tried again.", chore.__qualname__)
            stop.wait(1)
