"""Whether the online store gives a request the same user that training sees."""

import pyarrow as pa
import pyarrow.compute as pc

from firstlight.data.checking import Check
from firstlight.data.records import Records
from firstlight.data.suites import Snapshot, holds
from firstlight.features.history import by_user
from firstlight.features.online import OnlineUsers
from firstlight.features.user_state import ACTIVITY_DAYS, UserState
from firstlight.schema import DAY, Array

SAMPLED_USERS = 200
_PROFILE = ("country", "language", "segment")


def skew(records: Records, log: Snapshot) -> list[Check]:
    """Compares the users of the newest events, as of the arrival that the store has reached."""
    recent = log.events["user_id"][-50 * SAMPLED_USERS :].drop_null().unique()[-SAMPLED_USERS:]
    arrival, online = OnlineUsers(records).sample(recent.to_pylist())
    if not online:
        return []
    exposures, users = records.exposures(until=arrival, user_ids=recent), records.current("users", until=arrival)
    entries = dict(by_user(exposures))
    profiles = {user["user_id"]: user for user in users.filter(pc.is_in(users["user_id"], recent)).to_pylist()}
    offline = {user: UserState(profiles.get(user, {}), entries.get(user, UserState().entries)) for user in online}
    differs = [_difference(offline[user], online[user]) for user in online]
    rows = pa.table({"user_id": list(online), "differs": differs, "agree": [not each for each in differs]})
    fault = "sampled users have other features online than in training"
    # A writer may have stored a few users past the arrival before it was stopped.
    return [Check("features.skew", rows, holds("agree", 0.95), fault, "Run `firstlight check rebuild`", blocks=False)]


def _difference(offline: UserState, online: UserState) -> str | None:
    if field := next((name for name in _PROFILE if offline.profile.get(name) != online.profile.get(name)), None):
        return field
    times = offline.entries["time"]
    # The store may drop older entries.
    kept = offline.entries[times > times.max(initial=0) - (ACTIVITY_DAYS - 1) * DAY]
    return None if _acts(kept) <= _acts(online.entries) <= _acts(offline.entries) else "history"


def _acts(entries: Array) -> set[tuple[int, int, int]]:
    return set(entries[["exposure", "item", "flags"]].tolist())
