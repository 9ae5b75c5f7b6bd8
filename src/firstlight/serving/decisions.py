"""The decision log's buffer, and what users were just shown."""

import threading
from collections import deque
from typing import Any

import pyarrow as pa

from firstlight.data.log import EventLog
from firstlight.schema import DECISIONS

# With this many decisions unwritten, the log is failing, and the slot stops rather than serve what it cannot record.
MAX_WAITING = 200_000


class DecisionBuffer:
    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._rows: deque[tuple[Any, ...]] = deque()
        self._flushing = threading.Lock()

    def add(self, row: tuple[Any, ...]) -> None:
        """`row` is in the order of `schema.DECISIONS`, with its time in microseconds."""
        self._rows.append(row)

    @property
    def full(self) -> bool:
        return len(self._rows) >= MAX_WAITING

    def flush(self) -> None:
        with self._flushing:
            rows = [self._rows.popleft() for _ in range(len(self._rows))]
            try:
                if rows:
                    self._log.append("decisions", pa.table(list(map(list, zip(*rows, strict=True))), schema=DECISIONS))
            except BaseException:
                self._rows.extendleft(reversed(rows))
                raise


class JustSeen:
    """Items that this worker has served or heard of, until the online store shows them too."""

    def __init__(self) -> None:
        self._generations: tuple[dict[str, list[int]], dict[str, list[int]]] = ({}, {})

    def add(self, user_id: str, key: int) -> None:
        self._generations[0].setdefault(user_id, []).append(key)

    def of(self, user_id: str) -> list[int]:
        newer, older = self._generations
        return newer.get(user_id, []) + older.get(user_id, [])

    def age(self) -> None:
        """Forget what was added before the last call."""
        self._generations = ({}, self._generations[0])
