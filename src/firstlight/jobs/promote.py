"""Move a model's champion."""

import getpass
import json
import logging
import time

from filelock import BaseFileLock, FileLock

from firstlight.data.records import Records
from firstlight.errors import Stopped
from firstlight.home import Home
from firstlight.registry.versions import Registry
from firstlight.runtime import releases

log = logging.getLogger(__name__)


def promotion_lock(home: Home) -> BaseFileLock:
    """MLflow's aliases have no compare-and-set."""
    return FileLock(home.folder("locks") / "promotion.lock")


def promote(home: Home, model: str, version: str) -> str:
    """Make a version that passed the gate against the present champion the new one."""
    records, registry = Records(home), Registry(home)
    with promotion_lock(home):
        found = registry.get(model, version)
        version, label = str(found.version), f"{model} version {found.version}"
        current = releases.champions(records).get(model, {})
        if current.get("version") != version:
            at = json.loads(found.tags["cursor"])["at"]
            if found.tags.get("verdict") != "pass":
                raise Stopped(f"{label} has not passed the gate. Run `firstlight gate {model} --version {version}`.")
            if json.loads(found.tags["gate"])["champion"] != current.get("version"):
                raise Stopped(f"{label} was judged against an earlier champion. Run `firstlight gate` again.")
            if at < current.get("data_at", at):
                raise Stopped(f"{label} was trained on older data than the champion, version {current['version']}.")
            now = time.time()
            release = {"version": version, "previous": current.get("version"), "by": getpass.getuser()}
            release |= {"data_at": at, "index_at": at, "promoted": now, "indexed": now}
            with registry.download(model, version) as folder:
                releases.publish(records, model, folder, release)
            log.info("Promoted %s.", label)
        # The log is the truth and the aliases follow it, so promoting again mends a crash at this point.
        release = releases.champions(records)[model]
        if release["previous"]:
            registry.alias(model, "previous", release["previous"])
        registry.alias(model, "champion", version)
    return version
