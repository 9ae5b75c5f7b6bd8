"""The folder that holds one deployment's settings, keys and data."""

import os
import secrets
import shutil
from dataclasses import dataclass
from pathlib import Path

from firstlight.errors import InputError
from firstlight.settings import Settings, load_settings

FORMAT = 1
DEPLOYMENT_FOLDERS = ("components", "dags", "feature_repo", "kubernetes", "mlflow")

_STARTER = """\
# Firstlight's settings. `firstlight settings` lists every key, with its value and meaning.
# Each key can also be set as FIRSTLIGHT_SECTION__KEY, which wins over this file.
"""


@dataclass(frozen=True)
class Home:
    path: Path
    settings: Settings

    @classmethod
    def open(cls, path: Path | str | None = None) -> "Home":
        folder = locate(path)
        marker = folder / "FORMAT"
        if not marker.is_file():
            raise InputError(f"{folder} is not a Firstlight home. Run `firstlight init`, or name one with --home.")
        if (found := marker.read_text().strip()) != str(FORMAT):
            raise InputError(
                f"{folder} has format {found}, and this release reads format {FORMAT}. Upgrade Firstlight."
            )
        return cls(folder, load_settings(folder / "firstlight.toml"))

    @classmethod
    def create(cls, path: Path | str | None = None) -> "Home":
        """Open a home, first adding whatever it lacks. No existing file is changed."""
        folder = locate(path)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _add(folder / "FORMAT", f"{FORMAT}\n")
        home = cls.open(folder)
        _add(folder / "firstlight.toml", _STARTER)
        (folder / "keys").mkdir(mode=0o700, exist_ok=True)
        _add(folder / "keys" / "admin", f"{secrets.token_urlsafe(32)}\n", mode=0o600)
        for name in DEPLOYMENT_FOLDERS:
            if not (folder / name).exists():
                shutil.copytree(_shipped() / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        return home

    @property
    def tracking_uri(self) -> str:
        return self.settings.registry.tracking_uri or f"sqlite:///{self.folder('mlflow') / 'mlflow.db'}"

    def folder(self, name: str) -> Path:
        """A folder for data, made on first use."""
        path = self.path / "data" / name
        path.mkdir(parents=True, exist_ok=True)
        return path


def locate(path: Path | str | None) -> Path:
    return Path(path or os.environ.get("FIRSTLIGHT_HOME") or ".firstlight").expanduser().resolve()


def _shipped() -> Path:
    """Where the deployment folders are: inside the wheel, or at the root of a checkout."""
    package = Path(__file__).parent
    return package / "deployment" if (package / "deployment").is_dir() else package.parents[1]


def _add(file: Path, text: str, mode: int = 0o644) -> None:
    if not file.exists():
        file.touch(mode=mode)
        file.write_text(text)
