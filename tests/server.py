"""A real `firstlight serve` on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx

KEY = "a-key-for-tests"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition, timeout_s=120):
    """Wait for something that must happen. The limit only stops a hang."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


def recommend(client, user_id, **body):
    return client.post("/v1/recommend", json={"user_id": user_id, **body}).raise_for_status().json()


def served(client, user_id, **body):
    return [item["item_id"] for item in recommend(client, user_id, **body)["items"]]


@contextmanager
def serving(home, *arguments, env=None):
    """Yields a client that holds the key. `client.process` leads the server's process group."""
    port = free_port()
    command = [sys.executable, "-m", "firstlight", "serve", "--port", str(port), *map(str, arguments)]
    environment = {**os.environ, "FIRSTLIGHT_HOME": str(home.path), "FIRSTLIGHT_API_KEY": KEY, **(env or {})}
    process = subprocess.Popen(command, env=environment, start_new_session=True)
    headers = {"Authorization": f"Bearer {KEY}"}
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=60, trust_env=False) as client:

            def ready():
                assert process.poll() is None, "the server exited"
                with suppress(httpx.TransportError):
                    return client.get("/readyz").is_success

            eventually(ready)
            client.process = process
            yield client
    finally:
        process.terminate()
        try:
            process.wait(60)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
