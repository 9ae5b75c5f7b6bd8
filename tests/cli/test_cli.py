import json
import subprocess
import sys

import pytest
from tests.conftest import run_cli

from firstlight.errors import InputError
from firstlight.home import Home


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "firstlight", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "typer" in imported
    assert not imported & {"tensorflow", "mlflow", "feast", "numpy", "duckdb", "great_expectations", "onnxruntime"}


def test_init_keeps_edits_and_a_private_key(tmp_path):
    run_cli(tmp_path, "init")
    key = tmp_path / "keys" / "admin"
    first = key.read_text()
    (tmp_path / "firstlight.toml").write_text("seed = 7\n")
    run_cli(tmp_path, "init")
    assert (key.read_text(), key.stat().st_mode & 0o777, Home.open(tmp_path).settings.seed) == (first, 0o600, 7)
    assert json.loads(run_cli(tmp_path, "status", "--json").stdout)["champions"] == {}


def test_a_missing_home_is_bad_usage(tmp_path):
    assert "firstlight init" in run_cli(tmp_path / "typo", "status", status=2).stderr


def test_the_environment_wins_key_by_key(home, monkeypatch):
    (home.path / "firstlight.toml").write_text("\ufeff[funnel]\nmax_age_days = 0.5\ngraduation = 30\n")
    monkeypatch.setenv("FIRSTLIGHT_FUNNEL__GRADUATION", "40")
    funnel = Home.open(home.path).settings.funnel
    assert (funnel.max_age_days, funnel.graduation) == (0.5, 40)


@pytest.mark.parametrize(
    ("text", "variable", "named"),
    [
        ("[funnel]\nmax_age = 3", None, "funnel.max_age = 3: no such setting"),
        ("[funnel]\ntwo_tower_share = 80", None, "funnel.two_tower_share = 80"),
        ("[funnel", None, "not valid TOML"),
        ("", "FIRSTLIGHT_FUNEL__LOW_CAP", "no section 'funel'"),
        ("", "FIRSTLIGHT_FUNNEL__LOWCAP", "funnel.lowcap"),
    ],
)
def test_a_bad_setting_is_named(home, monkeypatch, text, variable, named):
    (home.path / "firstlight.toml").write_text(text)
    if variable:
        monkeypatch.setenv(variable, "3")
    with pytest.raises(InputError, match=named):
        Home.open(home.path)


@pytest.mark.slow
def test_the_demo_promotes_every_model_and_the_slot_finds_new_uploads_an_audience(tmp_path):
    result = json.loads(run_cli(tmp_path / "demo", "demo", "--json").stdout)
    assert [verdict["verdict"] for verdict in result["verdicts"]] == ["pass"] * 3
    without, with_slot = result["figures"]["  shown at least once"]
    assert with_slot > without
    assert "DUIC" in (tmp_path / "demo" / "report.html").read_text()
