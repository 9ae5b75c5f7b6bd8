import os
import subprocess
import sys
from pathlib import Path

import pytest

from firstlight.home import Home

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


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
