"""MLflow follows the log: its aliases, and the marks that a rollback leaves on versions."""

import logging
import time

from firstlight.data.records import Records
from firstlight.registry.versions import Registry
from firstlight.runtime import releases

log = logging.getLogger(__name__)

ALERTS = "alerts"
CANARIES = "canaries"
# The aliases as Firstlight last set them, which tells a move by hand from a crash half-way through a promotion.
_WRITTEN = "aliases"


def alert(records: Records, key: str, message: str) -> None:
    log.warning(message)
    records.log.control(ALERTS, {key: {"message": message, "at": time.time()}})


def reconcile(records: Records, registry: Registry, model: str) -> str | None:
    """Bring the registry in line with the log, and say if someone moved `champion`. The caller holds the lock."""
    release, found = releases.champions(records).get(model, {}), registry.aliases(model)
    wanted = {
        "champion": release.get("version"),
        "previous": release.get("previous"),
        "reference": release.get("reference"),
        "challenger": records.log.controls(CANARIES).get(model, {}).get("version"),
    }
    alive = {str(version.version) for version in registry.versions(model)}
    wanted |= {alias: None for alias in ("previous", "reference") if wanted[alias] not in alive}
    written, message = records.log.controls(_WRITTEN).get(model), None
    if found.get("champion") not in (wanted["champion"], written):
        serving = f"version {release['version']}" if release else "no version"
        message = (
            f"The champion alias of {registry.name(model)} was moved by hand to version {found.get('champion', 'none')}"
            f", and has been put back. Servers kept {serving}. Use `firstlight promote` or `firstlight rollback`."
        )
        alert(records, f"alias:{model}", message)
    if release.get("action") == "rollback":
        _discard(registry, model, release["version"], release["promoted"])
    for alias, version in wanted.items():
        if found.get(alias) != version:
            registry.alias(model, alias, version)
    if written != wanted["champion"]:
        records.log.control(_WRITTEN, {model: wanted["champion"]})
    return message


def _discard(registry: Registry, model: str, restored: str, when: float) -> None:
    """Reject what came between a restored version and its rollback, so that no warm start goes on from there."""
    for version in registry.versions(model):
        if int(version.version) <= int(restored):
            return
        if version.creation_timestamp <= when * 1e3 and "rolled_back" not in version.tags:
            registry.tag(model, str(version.version), "verdict", "reject")
            registry.tag(model, str(version.version), "rolled_back", f"to version {restored}")
