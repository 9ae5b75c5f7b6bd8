import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from firstlight.home import Home

# Read when NumPy is imported. Spinning threads make small matrices many times slower on a busy machine.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


def pytest_collection_modifyitems(items):
    """The Airflow test takes as long as all the others together, so it starts first."""
    items.sort(key=lambda item: item.path.name != "test_airflow.py")


def require(present, reason):
    """Skip a test whose service or data is absent; in CI, fail it."""
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def run_cli(home, *arguments, status=0, env=None):
    """Run the command line in a fresh process, and check its exit status."""
    command = [sys.executable, "-m", "firstlight", *map(str, arguments)]
    environment = {**os.environ, "FIRSTLIGHT_HOME": str(home), **(env or {})}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == status, result.stdout + result.stderr
    return result


@pytest.fixture(scope="session", autouse=True)
def _clean_environment():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("FIRSTLIGHT_")]:
            patch.delenv(name)
        yield


@pytest.fixture(scope="session")
def shared_data():
    require(SHARED_DATA.is_dir(), "the real logs are not in ../shared/data")
    return SHARED_DATA


@pytest.fixture
def home(tmp_path):
    return Home.create(tmp_path / "home")


@pytest.fixture(scope="session")
def _trained(tmp_path_factory, worker_id):
    from firstlight.jobs import pipelines
    from firstlight.jobs.snapshot import Snapshot
    from firstlight.simulation.demo import import_world
    from firstlight.simulation.world import World, WorldConfig

    root = tmp_path_factory.getbasetemp()
    folder = (root if worker_id == "master" else root.parent) / "trained"
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "done").exists():
            home = Home.create(folder)
            import_world(home, World(WorldConfig()), days=14)
            assert [verdict["verdict"] for verdict in pipelines.daily(Snapshot(home))] == ["pass", "pass"]
            (folder / "done").touch()
    return folder


@pytest.fixture
def trained_home(_trained, tmp_path):
    """The default world's first 14 days, to 2026-01-19T00:00Z, with version 1 of both daily models as champions."""
    return Home.open(shutil.copytree(_trained, tmp_path / "trained"))
