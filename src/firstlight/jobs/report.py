"""The console's views as one HTML file."""

from pathlib import Path

from firstlight.console import lookups, pages, views
from firstlight.console.scene import Scene
from firstlight.errors import InputError
from firstlight.home import Home
from firstlight.jobs.snapshot import Snapshot
from firstlight.runtime import releases, switch
from firstlight.runtime.engine import NOMINATORS, Engine


def write_report(
    home: Home, file: Path, at: float | None = None, item_id: str | None = None, user_id: str | None = None
) -> Path:
    """Write the log's state at `at`, by default the newest event's time. It names no user but `user_id`."""
    snapshot = Snapshot(home, at)
    records, engine = snapshot.records, Engine(snapshot.state, {}, snapshot.policy)
    for name, release in releases.champions(records).items():
        if user_id and name in (*NOMINATORS, "ranker"):
            engine.models[name] = releases.load(records, release)
            engine.models[name].add(snapshot.state, snapshot.catalogue)
    engine.refresh(snapshot.at)
    scene = Scene.of(records, engine, snapshot.at)
    shown = {
        "overview": views.overview(scene),
        "funnel": views.funnel(scene),
        "trends": views.trends(records, scene.now),
        "models": views.models(scene),
        "checks": views.checks(scene),
        "experiments": views.experiments(scene),
        "items": {"asked": item_id, "item": lookups.item(scene, item_id)} if item_id else views.items(scene),
    }
    shown["items"].setdefault("asked", "")
    if user_id:
        told = lookups.recommendation(engine, snapshot.users([user_id])[user_id], scene.now)
        told |= {"asked": user_id, "withheld": switch.current(records.log).withholds(user_id), "arm": None}
        shown["users"] = lookups.with_titles(records, told) | {"own_ranker": bool(home.settings.serving.ranker_url)}
    text = pages.render(shown | {"runbook": pages.runbook()}, views.links(records), scene.now, live=False)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, "utf-8")
    except OSError as error:
        raise InputError(f"{file} cannot be written: {error.strerror}. Name another with --out.") from error
    return file.resolve()
