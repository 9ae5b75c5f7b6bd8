"""Remove old versions, with their indexes."""

import logging

from firstlight.data.records import Records
from firstlight.registry.versions import Registry, is_checkpoint
from firstlight.runtime import experiments, releases

log = logging.getLogger(__name__)


def prune(records: Records, registry: Registry, model: str) -> list[str]:
    """Delete the versions past `gate.keep_versions` that nothing uses. The caller holds the promotion lock."""
    versions, release = list(registry.versions(model)), releases.champions(records).get(model, {})
    used = {*registry.aliases(model).values(), *map(release.get, ("version", "previous", "reference"))}
    # A rollback restores an earlier release with its reference, and the watch may go back past several promotions.
    rules, earlier = records.home.settings.gate, releases.history(records, model)
    watched_from = (records.log.newest("events", "decisions") or 0) - rules.watch_hours * 3600
    used |= {each.get("reference") for each in earlier[-rules.keep_versions - 1 :]}
    used |= {each.get("previous") for each in earlier if (each.get("since") or 0) > watched_from}
    arms = (arm for experiment in experiments.running(records.log) for arm in experiment.arms)
    used |= {version for arm in arms for name, version in arm.models.items() if name == model}
    # A long run of rejections must not take away the checkpoint that the next warm start needs.
    used |= {next((str(v.version) for v in versions if is_checkpoint(v)), None)}
    old = [str(version.version) for version in versions[rules.keep_versions :]]
    pruned = [version for version in old if version not in used]
    for version in pruned:
        registry.delete(model, version)
        log.debug("Pruned %s version %s", model, version)
    return pruned
