"""Compile the home's pipelines, and run them on Kubeflow's local runner."""

import hashlib
import importlib
import os
import shutil
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout
from kfp import compiler, components, local

from firstlight.errors import FirstlightError
from firstlight.home import Home
from firstlight.jobs.runs import Run
from firstlight.schema import moment


def compile_pipeline(home: Home, pipeline: str, out: Path) -> Path:
    """Write `daily`, `hourly` or `index` as YAML, from the home's components/ and settings."""
    sys.path.insert(0, str(home.path))
    try:
        build = getattr(importlib.import_module("components.pipelines"), pipeline)
    finally:
        sys.path.remove(str(home.path))
    out.parent.mkdir(parents=True, exist_ok=True)
    compiler.Compiler().compile(build(home.settings), str(out))
    return out


def arguments(run: Run, at: float | None) -> dict[str, str]:
    return {"run": run.name, "at": "" if at is None else moment(at).isoformat()}


def failure(run: Run, what: str) -> FirstlightError:
    return FirstlightError(f"{what} {run.facts().get('error', 'The cause is in the log of its step.')}")


def run_locally(run: Run, pipeline: str, at: float | None) -> None:
    """Run the compiled YAML, each step in a process. A run of this name that is going or done counts instead."""
    # Names share locks, so that their number stays bounded.
    home, slot = run.home, f"{pipeline}-{hashlib.sha256(run.name.encode()).hexdigest()[:2]}"
    sweep(home)
    with _lock(home, slot):
        if run.facts().get("finished"):
            return
        os.environ["FIRSTLIGHT_HOME"] = str(home.path)
        # The artifacts hold users' rows, and what should last is in MLflow, so they go when the run ends.
        with TemporaryDirectory(prefix=f"{slot}.", dir=home.folder("runs")) as root, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(no effect in the current local runner|non-Python base image)")
            local.init(local.SubprocessRunner(use_venv=False), root, workspace_root=f"{root}/workspace")
            compiled = compile_pipeline(home, pipeline, Path(root, "pipeline.yaml"))
            try:
                components.load_component_from_file(str(compiled))(**arguments(run, at))
            except RuntimeError as error:
                raise failure(run, f"The {pipeline} pipeline failed.") from error
        run.note(finished=True)


def sweep(home: Home) -> None:
    """Delete the artifacts of runs that were killed before they could."""
    for folder in home.folder("runs").iterdir():
        with suppress(Timeout), _lock(home, folder.name.partition(".")[0]).acquire(blocking=False):
            shutil.rmtree(folder, ignore_errors=True)


def _lock(home: Home, slot: str) -> FileLock:
    return FileLock(home.folder("locks") / f"run-{slot}.lock")
