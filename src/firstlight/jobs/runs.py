"""What became of one pipeline run, kept in the log: Kubeflow's API gives a run's state, but not its outputs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

from firstlight.data.log import EventLog
from firstlight.errors import FirstlightError
from firstlight.home import Home


class Run:
    def __init__(self, home: Home, name: str) -> None:
        self.home, self.name = home, name
        self._log, self._topic = EventLog(home), f"run:{name}"

    def begin(self) -> None:
        """Forget what an earlier try noted."""
        self.note(**dict.fromkeys(self.facts()))

    def note(self, **facts: Any) -> None:
        """These are kept for good and sent in notifications, so they must hold no user's rows."""
        self._log.control(self._topic, facts)

    def note_model(self, model: str, **facts: Any) -> None:
        models = self.facts().get("models", {})
        self.note(models=models | {model: models.get(model, {}) | facts})

    def facts(self) -> dict[str, Any]:
        """Any of `at`, `stopped` (by the data), `models`, `indexes`, `error` and `finished`."""
        return self._log.controls(self._topic)


@contextmanager
def step(name: str) -> Iterator[Run]:
    """One step of a run, in a process of its own, on the home that the environment names."""
    logging.basicConfig(format="%(levelname)s %(message)s")
    logging.getLogger("firstlight").setLevel(logging.DEBUG)
    run = Run(Home.open(), name)
    try:
        yield run
    except Exception as error:
        run.note(error=str(error) if isinstance(error, FirstlightError) else type(error).__name__)
        raise
    if "error" in run.facts():
        run.note(error=None)


def epoch(at: str) -> float | None:
    """A pipeline's `at`: an ISO time, in UTC unless it says otherwise, or empty for the newest event's."""
    if not at:
        return None
    time = datetime.fromisoformat(at)
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
