"""Settings of the console."""

from pydantic import HttpUrl

from firstlight.settings.section import Section


class ConsoleSettings(Section):
    airflow_url: HttpUrl | None = None
    """Where a browser finds Airflow, for the console's link."""
    mlflow_url: HttpUrl | None = None
    """The same for MLflow. By default `registry.tracking_uri`, if that is a server."""
