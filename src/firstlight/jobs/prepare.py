"""What comes before any training: the data checks, and bringing the stores up to date."""

import logging

from firstlight.errors import InputError
from firstlight.features.online import OnlineUsers
from firstlight.jobs.check import ChecksFailed, check
from firstlight.jobs.snapshot import Snapshot
from firstlight.schema import DAY, moment

log = logging.getLogger(__name__)


def prepare(snapshot: Snapshot) -> None:
    check(snapshot.home, snapshot.at)
    _require_fresh_items(snapshot)
    log.debug("Updating the online store")
    OnlineUsers(snapshot.records).catch_up()
    snapshot.records.log.compact()


def refusal(snapshot: Snapshot) -> str | None:
    """Prepare, and say why the data stops the run, if it does. Rows go to the log of the step, and no further."""
    try:
        prepare(snapshot)
    except ChecksFailed as error:
        log.error("%s", error)
        return f"The data checks failed: {', '.join(error.names)}."
    except InputError as error:
        return str(error)
    return None


def _require_fresh_items(snapshot: Snapshot) -> None:
    published, days = snapshot.state.table["published"], snapshot.settings.funnel.max_age_days
    published = published[published <= snapshot.at]
    when = f"{moment(snapshot.at):%Y-%m-%d %H:%M} UTC"
    if not len(published):
        raise InputError(f"No item was published by {when}. Add some with `firstlight import items FILE`.")
    if (age := (snapshot.at - published.max()) / DAY) > days:
        raise InputError(
            f"Nothing is fresh at {when}: the newest item is {age:.1f} days old, and funnel.max_age_days is {days:g}. "
            "Import newer items, or raise that setting."
        )
