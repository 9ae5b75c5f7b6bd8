import signal
import subprocess
import sys

import httpx
import pytest
from tests.platform.live import until
from tests.server import free_port

from firstlight.data.records import Records

# What `demo --serve` does once it has trained. With no champion the bandit serves.
SERVE = """
import signal, sys
from firstlight.simulation import time_lapse
from firstlight.simulation.demo import import_world, new_platform

signal.signal(signal.SIGINT, signal.default_int_handler)
home, world = new_platform(sys.argv[1], 0, time_lapse.DAYS)
with time_lapse.listen(home) as listener:
    import_world(home, world, 1)
    time_lapse.serve(home, world, listener)
"""


@pytest.mark.slow
def test_traffic_flows_through_the_server_until_ctrl_c(home, monkeypatch):
    def slot_clicks():
        assert process.poll() is None
        rows = Records(home).exposures().to_pylist() if (home.path / "data" / "log").exists() else []
        return [row for row in rows if row["nominator"] and row["clicked"]]

    monkeypatch.setenv("FIRSTLIGHT_SERVING__PORT", str(port := free_port()))
    with subprocess.Popen([sys.executable, "-c", SERVE, home.path]) as process:
        try:
            item_id = until(slot_clicks)[0]["item_id"]
            headers = {"Authorization": f"Bearer {(home.path / 'keys' / 'admin').read_text().strip()}"}
            item = httpx.get(
                f"http://127.0.0.1:{port}/v1/items/{item_id}", headers=headers, timeout=60, trust_env=False
            )
            assert item.json()["stage"] in ("low", "middle"), "on the world's clock, it is still fresh"
            process.send_signal(signal.SIGINT)
            assert process.wait(300) == 0
        finally:
            process.kill()
