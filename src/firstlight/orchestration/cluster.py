"""Run a pipeline on a Kubeflow Pipelines cluster."""

import json
import logging
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import kfp
from kfp.client.set_volume_credentials import ServiceAccountTokenVolumeCredentials

from firstlight.jobs.runs import Run
from firstlight.orchestration.pipelines import arguments, compile_pipeline, failure

log = logging.getLogger(__name__)

POLL_S = 10
_LOST = ("FAILED", "SKIPPED", "CANCELING", "CANCELED")


class ClusterRun:
    def __init__(self, client: kfp.Client, run: Run, service_account: str) -> None:
        self._client, self._run, self._service_account = client, run, service_account
        self._experiment = client.create_experiment(run.home.settings.instance).experiment_id

    def execute(self, pipeline: str, at: float) -> None:
        """Wait for the run of this name, first submitting one unless it is going or has succeeded."""
        remote = self._find() or self._submit(pipeline, at)
        log.info("Waiting for the Kubeflow run %s.", remote.run_id)
        # The client's own wait never returns for a run that someone cancelled.
        while remote.state != "SUCCEEDED":
            if remote.state in _LOST:
                raise failure(self._run, f"The Kubeflow run {remote.run_id} is {remote.state}.")
            time.sleep(POLL_S)
            remote = self._client.get_run(remote.run_id)

    def stop(self) -> None:
        """Goes by name, as the task may be killed before the answer to its submission arrives."""
        if (remote := self._find()) and remote.state != "SUCCEEDED":
            self._client.terminate_run(remote.run_id)

    def _find(self) -> Any:
        named = {"predicates": [{"key": "display_name", "operation": "EQUALS", "stringValue": self._run.name}]}
        found = self._client.list_runs(
            experiment_id=self._experiment, filter=json.dumps(named), sort_by="created_at desc", page_size=1
        )
        return next((remote for remote in found.runs or [] if remote.state not in _LOST), None)

    def _submit(self, pipeline: str, at: float) -> Any:
        with TemporaryDirectory() as scratch:
            compiled = compile_pipeline(self._run.home, pipeline, Path(scratch, "pipeline.yaml"))
            return self._client.run_pipeline(
                self._experiment,
                self._run.name,
                str(compiled),
                arguments(self._run, at),
                service_account=self._service_account,
            )


def connect(run: Run, host: str, token: str | None, extra: dict[str, Any]) -> ClusterRun:
    """`extra` may give `namespace`, `service_account`, `token_file` (a projected token) and `ca_file`."""
    client = kfp.Client(
        host,
        namespace=extra.get("namespace", "firstlight"),
        existing_token=token,
        credentials=ServiceAccountTokenVolumeCredentials(extra["token_file"]) if "token_file" in extra else None,
        ssl_ca_cert=extra.get("ca_file"),
    )
    return ClusterRun(client, run, extra.get("service_account", "firstlight-pipeline"))
