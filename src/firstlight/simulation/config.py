"""The size and clock of a simulated world, and its random streams."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime
from enum import IntEnum, auto
from typing import Self

import numpy as np

from firstlight.errors import InputError
from firstlight.schema import DAY


class Luck(IntEnum):
    USERS = auto()
    PROVIDERS = auto()
    DRAFTS = auto()
    HISTORY = auto()
    VISITS = auto()
    MAIN_FEED = auto()
    RESPONSES = auto()


@dataclass(frozen=True)
class WorldConfig:
    seed: int = 0
    start: datetime = datetime(2026, 1, 5, tzinfo=UTC)
    users: int = 2_000
    providers: int = 400
    back_catalogue: int = 1_500
    """Items published before `start`."""
    uploads_per_day: float = 80
    """With no traction. Traction raises it."""
    pages_per_day: float = 900
    page_size: int = 5
    slot_position: int = 2
    """Counted from 0. A filled slot pushes the rest of the main list down, and its last item off the page."""
    steps_per_day: int = 24
    """A user asks for at most one page a step."""

    def __post_init__(self) -> None:
        if self.start.tzinfo is None:
            raise InputError(f"A world's start needs a time zone, and {self.start} has none. Add one, such as UTC.")
        for name in ("users", "providers", "back_catalogue", "uploads_per_day", "pages_per_day", "steps_per_day"):
            if not getattr(self, name) > 0:
                raise InputError(f"A world's {name} must be above 0, and is {getattr(self, name)}.")
        if not 0 <= self.slot_position < self.page_size:
            raise InputError(f"slot_position must be from 0 to {self.page_size - 1}, and is {self.slot_position}.")

    def scaled(self, pages_per_day: float | None = None, uploads_per_day: float | None = None) -> Self:
        """A world with this traffic and supply, and with its users, providers and catalogue in proportion."""
        pages, uploads = pages_per_day or self.pages_per_day, uploads_per_day or self.uploads_per_day
        demand, supply = pages / self.pages_per_day, uploads / self.uploads_per_day
        return replace(
            self,
            pages_per_day=pages,
            users=round(self.users * demand),
            uploads_per_day=uploads,
            providers=round(self.providers * supply),
            back_catalogue=round(self.back_catalogue * supply),
        )

    @property
    def step_s(self) -> float:
        return DAY / self.steps_per_day

    def rng(self, luck: Luck, tick: int = 0) -> np.random.Generator:
        """A stream for one purpose at one time, so that nothing drawn before can shift it."""
        return np.random.default_rng([self.seed, luck, tick])
