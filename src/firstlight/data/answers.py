"""On-call's answers to the data checks: a window of time that is accepted as it is, or excluded for good."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from firstlight.data.log import EventLog
from firstlight.schema import moment

TOPIC = "answers"


class Answer(NamedTuple):
    action: Literal["accept", "exclude"]
    start: float
    end: float
    """The first moment after the window."""
    reason: str
    by: str
    user_id: str | None = None
    """Narrows the answer to one user's records."""

    @property
    def key(self) -> str:
        """A later answer with the same key replaces this one."""
        return f"{self.start!r}/{self.end!r}/{self.user_id or ''}"


def window_text(start: float, end: float) -> str:
    """A window as the command line takes it."""
    return "/".join(moment(time).isoformat().replace("+00:00", "Z") for time in (start, end))


def answers(log: EventLog) -> list[Answer]:
    return [Answer(**value) for value in log.controls(TOPIC).values()]


def exclusions(log: EventLog) -> list[Answer]:
    return [answer for answer in answers(log) if answer.action == "exclude"]


def outside(records: pa.Table, windows: Iterable[Answer]) -> pa.Table:
    """The events or decisions that none of these answers covers."""
    for window in windows:
        covered = (pc.field("timestamp") >= moment(window.start)) & (pc.field("timestamp") < moment(window.end))
        if window.user_id is not None:
            covered &= pc.field("user_id") == window.user_id
        records = records.filter(~covered | covered.is_null())
    return records
