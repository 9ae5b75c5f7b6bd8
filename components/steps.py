"""One component for each job. Kubeflow ships only a function's own source, so each imports what it needs."""

from kfp import dsl
from kfp.dsl import HTML, Artifact, Dataset, Input, Metrics, Model, Output

# The steps run in Firstlight's own image, which pipelines.py names, and install nothing.
component = dsl.component(base_image="firstlight-training", install_kfp_package=False)


@component
def validate(run: str, at: str, snapshot: Output[Artifact]) -> bool:
    """Fix the log as this run sees it, and check it. Bad data is an answer, so it is neither a crash nor retried."""
    from pathlib import Path

    from firstlight.jobs.prepare import refusal
    from firstlight.jobs.runs import epoch, step
    from firstlight.jobs.snapshot import Snapshot

    with step(run) as this:
        this.begin()
        fixed = Snapshot(this.home, epoch(at))
        fixed.save(Path(snapshot.path))
        stopped = refusal(fixed)
        this.note(at=fixed.at, stopped=stopped)
        return stopped is None


@component
def build_features(run: str, name: str, snapshot: Input[Artifact], features: Output[Dataset]) -> None:
    """Join each exposure to its item and user as they were at its time."""
    from pathlib import Path

    from firstlight.jobs.runs import step
    from firstlight.jobs.snapshot import Snapshot

    with step(run) as this:
        fixed = Snapshot.load(this.home, Path(snapshot.path))
        features.metadata["exposures"] = len(fixed.dataset(name).exposures)
        fixed.save(Path(features.path))


@component
def train(run: str, name: str, features: Input[Dataset], model: Output[Model], metrics: Output[Metrics]) -> None:
    """Train the towers. The real-time nominator starts from its last checkpoint."""
    from pathlib import Path

    from firstlight.jobs.runs import step
    from firstlight.jobs.snapshot import Snapshot
    from firstlight.jobs.train import fit

    with step(run) as this:
        metrics.metadata |= fit(Snapshot.load(this.home, Path(features.path)), name, Path(model.path))


@component
def index(
    run: str, snapshot: Input[Artifact], model: Input[Model], indexed: Output[Model], metrics: Output[Metrics]
) -> None:
    """Give a nominator the index that it is judged and served with."""
    import shutil
    from pathlib import Path

    from firstlight.jobs.candidate import add_index
    from firstlight.jobs.runs import step
    from firstlight.jobs.snapshot import Snapshot

    with step(run) as this:
        shutil.copytree(model.path, indexed.path, dirs_exist_ok=True)
        metrics.metadata |= add_index(Snapshot.load(this.home, Path(snapshot.path)), Path(indexed.path))


@component
def register(run: str, model: Input[Model]) -> str:
    """Register the model in MLflow. Returns the version to judge, or `none`."""
    from pathlib import Path

    from firstlight.jobs import train
    from firstlight.jobs.runs import step

    with step(run) as this:
        return train.register(this.home, Path(model.path)) or train.unjudged_checkpoint(this.home) or "none"


@component
def evaluate(
    run: str, name: str, version: str, features: Input[Dataset], verdict: Output[Artifact], report: Output[HTML]
) -> None:
    """Replay held-out requests through the version and the champion, and store the verdict in MLflow."""
    import json
    from pathlib import Path

    from firstlight.evaluation.verdict_page import verdict_page
    from firstlight.jobs.gate import gate
    from firstlight.jobs.runs import step
    from firstlight.jobs.snapshot import Snapshot

    with step(run) as this:
        judged = gate(Snapshot.load(this.home, Path(features.path)), name, version)
        Path(verdict.path).write_text(json.dumps(judged))
        Path(report.path).write_text(verdict_page(judged))


@component
def gate(run: str, verdict: Input[Artifact], metrics: Output[Metrics]) -> str:
    """Publish the verdict: `pass`, `reject` or `inconclusive`."""
    import json
    from pathlib import Path

    from firstlight.jobs.runs import step

    with step(run) as this:
        judged = json.loads(Path(verdict.path).read_text())
        for check in judged["checks"]:
            if not check["users"]:
                metrics.log_metric(check["metric"], check["value"])
        this.note_model(judged["model"], **{key: judged[key] for key in ("version", "champion", "verdict", "reasons")})
        return str(judged["verdict"])


@component
def promote(run: str, verdict: Input[Artifact]) -> bool:
    """Make the version the champion, unless it must first be a canary, promotions are held, or it is outdated."""
    import json
    from pathlib import Path

    from firstlight.jobs.promote import advance
    from firstlight.jobs.runs import step

    with step(run) as this:
        judged = json.loads(Path(verdict.path).read_text())
        result = advance(this.home, judged)
        this.note_model(judged["model"], **result)
        return bool(result["promoted"])


@component
def refresh_indexes(run: str, at: str, metrics: Output[Metrics]) -> None:
    """Index the items that are eligible now, for each champion nominator."""
    from firstlight.jobs.index import refresh_indexes
    from firstlight.jobs.runs import epoch, step
    from firstlight.jobs.snapshot import Snapshot

    with step(run) as this:
        fixed = Snapshot(this.home, epoch(at))
        indexes = refresh_indexes(fixed)
        for name, built in indexes.items():
            metrics.metadata |= {f"{name}_items": built["items"], f"{name}_recall": built["recall"]}
        this.note(at=fixed.at, indexes=indexes)
