"""Run the server's processes."""

import logging
import os
import time
from tempfile import TemporaryDirectory

import uvicorn

from firstlight.home import Home
from firstlight.serving import logs

log = logging.getLogger(__name__)


def serve(home: Home, port: int | None = None, workers: int = 1, at: float | None = None) -> None:
    """Serve until interrupted. With `at`, the clock starts at that time."""
    settings = home.settings.serving
    key = "$FIRSTLIGHT_API_KEY" if os.environ.get("FIRSTLIGHT_API_KEY") else home.path / "keys" / "admin"
    address = f"http://{settings.host}:{port or settings.port}"
    log.info(
        "Starting on %s. The key is in %s. The console, at %s/console, takes it as the password.", address, key, address
    )
    with TemporaryDirectory(prefix="firstlight-") as metrics:
        # Workers are fresh processes, and get what they share through the environment.
        os.environ["FIRSTLIGHT_HOME"] = str(home.path)
        os.environ["FIRSTLIGHT_CLOCK_OFFSET"] = str(0.0 if at is None else at - time.time())
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = os.environ["FIRSTLIGHT_METRICS_DIR"] = metrics
        uvicorn.run(
            "firstlight.serving.app:from_environment",
            factory=True,
            host=settings.host,
            port=port or settings.port,
            workers=workers,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_worker_healthcheck=120,
            log_config=logs.config(),
        )
