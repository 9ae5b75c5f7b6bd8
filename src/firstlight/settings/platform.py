"""Settings of the DAGs and the Kubeflow pipelines."""

from importlib.metadata import version
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, SecretStr, model_validator

from firstlight.settings.section import Section


class PlatformSettings(Section):
    hourly_schedule: str = "0 * * * *"
    """When the real-time nominator retrains. Schedules are cron strings, in UTC."""
    daily_schedule: str = "0 0 * * *"
    """When the two-tower and the ranker retrain."""
    index_schedule: str = "30 * * * *"
    """When the champions' indexes are refreshed, beside after each promotion."""
    experiments_schedule: str = "45 * * * *"
    """When experiments are analysed, canaries decided and new champions watched."""
    hourly_deadline_minutes: PositiveFloat = 55
    """A run of any DAG but the daily one is reported as late this long after it was queued."""
    daily_deadline_minutes: PositiveFloat = 240
    """The same, for the daily DAG."""
    timeout_minutes: PositiveFloat = 360
    """A task is stopped after this long, and so is the wait for a marker."""
    retries: NonNegativeInt = 1
    """Further tries of a pipeline's step that crashes, and of an Airflow task that does."""
    queue: str = "default"
    """The Airflow queue whose workers can open the home."""

    inbox: str | None = None
    """A folder or an s3:// prefix. New files under its items/, users/ and events/ are imported before training."""
    marker: str | None = None
    """The file in the inbox that says an hour is complete, as a strftime pattern: events/%Y-%m-%d/%H/_SUCCESS."""
    import_options: dict[Literal["items", "users", "events"], dict[str, Any]] = Field(default_factory=dict)
    """For each stream, the options of `import`: preset, mapping, time_format, timezone, skip_bad_rows and so on."""

    approval_hours: PositiveFloat | None = None
    """When set, an inconclusive version waits this long for someone to approve it in Airflow."""
    webhook_url: SecretStr | None = None
    """Failures, rejections, alerts and missed deadlines are posted here as JSON."""
    notifiers: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Airflow notifiers that get the same: each class's import path, with its arguments."""

    kubeflow_connection: str | None = None
    """The Airflow connection of a Kubeflow Pipelines cluster. Without one, pipelines run on the local runner."""
    image: str = f"firstlight-training:{version('firstlight')}"
    """The image of the pipelines' steps."""
    cpu: str = "2"
    """The cores that each step asks for."""
    memory: str = "8Gi"
    """The memory of each step."""
    gpu: str | None = None
    """A resource such as nvidia.com/gpu. When set, training asks for one."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.marker and not self.inbox:
            raise ValueError("marker is a path within the inbox, so set inbox too")
        if self.webhook_url and not self.webhook_url.get_secret_value().startswith(("https://", "http://")):
            raise ValueError("webhook_url must start with https:// or http://")
        return self
