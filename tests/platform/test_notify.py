import logging
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from tests.conftest import run_cli
from tests.platform.loopback import Webhook, listening

from firstlight.errors import FirstlightError, InputError
from firstlight.home import Home
from firstlight.orchestration.notify import failed, notify
from firstlight.settings import describe

CONTEXT = {"dag_run": SimpleNamespace(dag_id="d", run_id="r"), "task": SimpleNamespace(task_id="import_files")}
NOTIFIER = """
from airflow.sdk import BaseNotifier
from firstlight.home import Home
from firstlight.orchestration.notify import notify

class Printer(BaseNotifier):
    template_fields = ("text",)
    def __init__(self, text):
        super().__init__()
        self.text = text
    def notify(self, context):
        print("told", self.text)

notify(Home.open(), "alert", "{{ 6 * 7 }}", {"dag_run": {"dag_id": "d", "dag_run_id": "r"}})
"""


@pytest.fixture
def webhook(monkeypatch):
    webhook = Webhook()
    with listening(webhook) as address:
        monkeypatch.setenv("FIRSTLIGHT_PLATFORM__WEBHOOK_URL", f"{address}/hush")
        yield webhook


def test_a_failure_is_reported_without_users_rows(home, webhook):
    failed(Home.open(home.path), CONTEXT | {"exception": InputError("line 2: user_id 'ann@example.com' is too long")})
    text = "d: import_files failed. The cause is in the task's log."
    assert webhook == [{"event": "failed", "dag_id": "d", "run_id": "r", "text": text}]


def test_a_broken_channel_stops_no_other_and_the_webhooks_address_stays_secret(home, webhook, caplog):
    caplog.set_level(logging.INFO)
    (home.path / "firstlight.toml").write_text('[platform.notifiers."no.such.Notifier"]\n')
    opened, webhook.status = Home.open(home.path), 500
    with pytest.raises(FirstlightError, match=r"no\.such\.Notifier .* or the webhook") as raised:
        notify(opened, "alert", "Look.", CONTEXT)
    assert len(webhook) == 1
    assert "hush" not in f"{raised.value} {caplog.text} {describe(opened.settings)}"


@pytest.mark.slow
def test_an_airflow_notifier_gets_the_message_as_text(home):
    settings = '[platform.notifiers."__main__.Printer"]\ntext = "{{ firstlight.event }} {{ firstlight.text }}"'
    (home.path / "firstlight.toml").write_text(settings)
    env = os.environ | {"FIRSTLIGHT_HOME": str(home.path), "AIRFLOW_HOME": str(home.path / "airflow")}
    result = subprocess.run([sys.executable, "-c", NOTIFIER], env=env, capture_output=True, text=True, timeout=600)
    assert "told alert d: {{ 6 * 7 }}" in result.stdout, result.stderr


@pytest.mark.slow
def test_up_names_a_port_that_is_taken(home):
    with listening(Webhook()) as address:
        result = run_cli(home.path, "up", "--port", address.rpartition(":")[2], status=2)
    assert "Choose another with --port" in result.stderr
