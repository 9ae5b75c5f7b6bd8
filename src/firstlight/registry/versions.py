"""Model versions in MLflow, with their runs, aliases and verdicts."""

import json
import logging
import subprocess
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version as installed
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import mlflow
from filelock import FileLock
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from firstlight.errors import FirstlightError, InputError
from firstlight.home import Home
from firstlight.registry.signature import SIGNATURE, tower_signatures

logging.getLogger("mlflow").setLevel(logging.ERROR)


class MissingFiles(FirstlightError):
    """The registry has the version, but not its files."""


class Registry:
    def __init__(self, home: Home) -> None:
        self._holdout_share = home.settings.gate.holdout_share
        self._instance, self.uri = home.settings.instance, home.tracking_uri
        folder = home.folder("mlflow")
        # Logging and downloading a model go by MLflow's global addresses.
        mlflow.set_tracking_uri(self.uri)
        mlflow.set_registry_uri(self.uri)
        with FileLock(folder / "open.lock"):
            self.client = mlflow.MlflowClient()
            experiment = self.client.get_experiment_by_name(self._instance)
            artifacts = (folder / "artifacts").as_uri() if self.uri.startswith("sqlite") else None
            self._experiment = (
                experiment.experiment_id if experiment else self.client.create_experiment(self._instance, artifacts)
            )

    def name(self, model: str) -> str:
        return f"{self._instance}.{model}"

    def register(
        self, model: str, folder: Path, params: Mapping[str, Any], metrics: Mapping[str, float], tags: Mapping[str, Any]
    ) -> str:
        """Log a run and its model, and return the new version."""
        # A warm start has also learned from whichever users its parent did.
        inherited = holdout_share(self.get(model, tags["parent"])) if "parent" in tags else 1
        tags = {**tags, "code_version": code_version(), "holdout_share": str(min(self._holdout_share, inherited))}
        # MLflow warns of a missing example, from which it would infer the signature that it is given.
        with (
            warnings.catch_warnings(action="ignore", category=UserWarning),
            mlflow.start_run(experiment_id=self._experiment, run_name=model, tags=tags) as run,
        ):
            mlflow.log_params(dict(params))
            mlflow.log_metrics(dict(metrics))
            logged = mlflow.pyfunc.log_model(
                name=model,
                python_model=str(Path(__file__).with_name("pyfunc.py")),
                artifacts={"model": str(folder)},
                signature=SIGNATURE,
                metadata=tower_signatures(folder),
                # Firstlight is not on PyPI, so naming it here would fetch a stranger's package.
                pip_requirements=[f"{name}=={installed(name)}" for name in ("mlflow", "onnxruntime", "pyarrow")],
            )
        if not self.client.search_registered_models(f"name = '{self.name(model)}'"):
            self.client.create_registered_model(self.name(model))
        created = self.client.create_model_version(
            self.name(model), logged.model_uri, run.info.run_id, tags=tags, model_id=logged.model_id
        )
        return str(created.version)

    def versions(self, model: str) -> Iterator[ModelVersion]:
        """Every version, newest first."""
        token, where = None, f"name = '{self.name(model)}'"
        while True:
            page = self.client.search_model_versions(where, 100, ["version_number DESC"], token)
            yield from page
            if not (token := page.token):
                return

    def get(self, model: str, version: str) -> ModelVersion:
        """A version by its number, or the `latest`."""
        if version == "latest":
            if found := next(self.versions(model), None):
                return found
            raise InputError(f"There is no {model} model yet. Run `firstlight train {model}`.")
        try:
            return self.client.get_model_version(self.name(model), version)
        except MlflowException as error:
            if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                raise
            raise InputError(f"{self.name(model)} has no version {version!r}. Give a number, or `latest`.") from error

    @contextmanager
    def download(self, model: str, version: str) -> Iterator[Path]:
        """A temporary copy of a version's files."""
        with TemporaryDirectory() as folder:
            try:
                root = Path(
                    mlflow.artifacts.download_artifacts(f"models:/{self.name(model)}/{version}", dst_path=folder)
                )
                files = mlflow.models.Model.load(root).flavors["python_function"]["artifacts"]["model"]["path"]
            except (MlflowException, FileNotFoundError, KeyError) as error:
                # An outage says nothing about the version, so it must not count against it.
                if isinstance(error, MlflowException) and error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
                raise MissingFiles(
                    f"The registry has no files for {model} version {version}. Train it again."
                ) from error
            yield root / files

    def record(self, model: str, version: str, verdict: Mapping[str, Any], page: str) -> None:
        """Store a verdict and its report on a version. A crash leaves the version with no outcome."""
        found = self.get(model, version)
        if found.tags.get("verdict") == "pass":
            self.client.delete_model_version_tag(self.name(model), version, "verdict")
        if found.run_id:
            self.client.log_dict(found.run_id, dict(verdict), "gate/verdict.json")
            self.client.log_text(found.run_id, page, "gate/report.html")
        self.tag(model, version, "gate", json.dumps(verdict))
        self.tag(model, version, "verdict", verdict["verdict"])

    def delete(self, model: str, version: str) -> None:
        """Remove a version and its files. Its run stays, with its metrics and its verdict."""
        found = self.get(model, version)
        self.client.delete_model_version(self.name(model), version)
        if found.source and found.source.startswith("models:/m-"):
            logged = self.client.get_logged_model(found.source.removeprefix("models:/"))
            get_artifact_repository(logged.artifact_location).delete_artifacts()
            self.client.delete_logged_model(logged.model_id)

    def tag(self, model: str, version: str, key: str, value: str) -> None:
        self.client.set_model_version_tag(self.name(model), version, key, value)

    def aliases(self, model: str) -> dict[str, str]:
        found = self.client.search_registered_models(f"name = '{self.name(model)}'")
        aliases = self.client.get_registered_model(self.name(model)).aliases if found else {}
        return {alias: str(version) for alias, version in aliases.items()}

    def alias(self, model: str, alias: str, version: str | None) -> None:
        if version:
            self.client.set_registered_model_alias(self.name(model), alias, version)
        else:
            self.client.delete_registered_model_alias(self.name(model), alias)


def holdout_share(version: ModelVersion) -> float:
    """The share of users that a version never learned from. One that does not say has held out nobody."""
    return float(version.tags.get("holdout_share", 0))


def verdict_of(version: ModelVersion) -> dict[str, Any]:
    """The gate's last verdict on a version, if any."""
    verdict: dict[str, Any] = json.loads(version.tags.get("gate", "{}"))
    return verdict


def code_version() -> str:
    """The release and, in a checkout, its commit."""
    root = Path(__file__).parents[3]
    if not (root / ".git").exists():
        return installed("firstlight")
    commit = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=root, capture_output=True, text=True)
    return f"{installed('firstlight')}+{commit.stdout.strip()}"


def is_checkpoint(version: ModelVersion) -> bool:
    """Whether a warm start may go on from a version: it has a place in the log, and was not rejected."""
    return version.tags.get("verdict") != "reject" and "cursor" in version.tags
