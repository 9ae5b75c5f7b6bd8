from contextlib import ExitStack

import pytest
from fastapi.testclient import TestClient
from tests.records import T0

from firstlight.home import Home
from firstlight.serving.app import create_app
from firstlight.serving.worker import Worker


@pytest.fixture
def start(home, monkeypatch):
    """Starts the app in this process, with its clock stopped an hour after `T0`, under settings given as keywords."""
    with ExitStack() as stack:

        def started(**settings):
            for key, value in settings.items():
                monkeypatch.setenv(f"FIRSTLIGHT_{key.upper()}", str(value))
            worker = Worker(Home.open(home.path), lambda: T0 + 3_600)
            headers = {"Authorization": f"Bearer {(home.path / 'keys' / 'admin').read_text().strip()}"}
            client = stack.enter_context(TestClient(create_app(worker), headers=headers))
            client.worker = worker
            return client

        yield started


@pytest.fixture
def client(start):
    return start()
