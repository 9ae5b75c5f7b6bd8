"""The slot's off switch and gradual launch. They travel by the log, so they need neither Airflow nor MLflow."""

from typing import NamedTuple

from firstlight.data.log import EventLog
from firstlight.runtime.assignment import bucket

TOPIC = "slot"


class Switch(NamedTuple):
    paused: bool = False
    percent: float = 100.0

    def withholds(self, user_id: str) -> str | None:
        """Why this user gets no slot, if they do not. Raising the ramp only ever adds users."""
        if self.paused:
            return "paused"
        return "outside_ramp" if self.percent < 100 and bucket("ramp", user_id) * 100 >= self.percent else None


def current(log: EventLog) -> Switch:
    return Switch(**log.controls(TOPIC))
