"""Airflow, the MLflow server and Firstlight's server, together on loopback."""

import json
import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
from filelock import FileLock, Timeout

from firstlight.errors import FirstlightError, InputError
from firstlight.home import Home
from firstlight.orchestration.processes import stop
from firstlight.registry.versions import Registry

log = logging.getLogger(__name__)

_HOST = "127.0.0.1"


@dataclass(frozen=True)
class Service:
    name: str
    address: str
    login: str
    health: str


class Stack:
    def __init__(self, home: Home) -> None:
        self._home, self._environment = home, {"FIRSTLIGHT_HOME": str(home.path)}
        self.logs, self.services = home.folder("logs"), list[Service]()
        self.processes: dict[str, psutil.Popen] = {}

    def start_mlflow(self, port: int) -> None:
        """It serves the home's own registry, so commands in another terminal see the same versions."""
        Registry(self._home)
        settings, password = self._home.path / "mlflow", self._secret("mlflow")
        private = {
            "MLFLOW_AUTH_ADMIN_PASSWORD": password,
            "MLFLOW_FLASK_SERVER_SECRET_KEY": self._secret("mlflow-session"),
            "MLFLOW_AUTH_CONFIG_PATH": str(settings / "basic_auth.ini"),
        }
        command = ["mlflow", "--env-file", str(settings / "server.env"), "server", "--app-name", "basic-auth"]
        self._start("mlflow", [*command, f"--host={_HOST}", f"--port={port}"], private, self._home.folder("mlflow"))
        self.services.append(Service("MLflow", _address(port), f"admin / {password}", "/health"))
        self._environment |= {
            "FIRSTLIGHT_REGISTRY__TRACKING_URI": _address(port),
            "MLFLOW_TRACKING_USERNAME": "admin",
            "MLFLOW_TRACKING_PASSWORD": password,
        }

    def start_server(self, port: int, at: str | None, airflow_port: int) -> None:
        command = ["firstlight", "serve", f"--port={port}", *([f"--at={at}"] if at else [])]
        private = {"FIRSTLIGHT_SERVING__HOST": _HOST, "FIRSTLIGHT_CONSOLE__AIRFLOW_URL": _address(airflow_port)}
        self._start("server", command, private)
        login = f"the key in {self._home.path / 'keys' / 'admin'}"
        self.services.append(Service("Firstlight", _address(port), login, "/readyz"))

    def start_airflow(self, port: int, paused: bool) -> None:
        """`airflow standalone` would open its log servers on every interface."""
        folder, password = self._home.folder("airflow"), self._secret("airflow")
        (folder / "passwords.json").touch(0o600)
        (folder / "passwords.json").write_text(json.dumps({"admin": password}))
        # These may be overridden from the environment. The rest may not: it could name someone's real Airflow.
        tuning = {"CORE__PARALLELISM": "4", "CORE__DAGS_ARE_PAUSED_AT_CREATION": str(paused), "API__WORKERS": "1"}
        fixed = {
            "CORE__DAGS_FOLDER": str(self._home.path / "dags"),
            "CORE__LOAD_EXAMPLES": "false",
            "CORE__EXECUTOR": "LocalExecutor",
            "CORE__EXECUTION_API_SERVER_URL": f"{_address(port)}/execution/",
            "CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(folder / "passwords.json"),
            "API__BASE_URL": _address(port),
            "DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{folder / 'airflow.db'}",
        }
        config = {key: os.environ.get(f"AIRFLOW__{key}", value) for key, value in tuning.items()} | fixed
        private = {"AIRFLOW_HOME": str(folder)} | {f"AIRFLOW__{key}": value for key, value in config.items()}
        log.debug("Preparing Airflow's database")
        if self._start("airflow-migrate", ["airflow", "db", "migrate"], private).wait():
            self.check()
        del self.processes["airflow-migrate"]
        self._start("airflow-api", ["airflow", "api-server", f"--host={_HOST}", f"--port={port}"], private)
        self._start("airflow-dags", ["airflow", "dag-processor"], private)
        self.services.append(Service("Airflow", _address(port), f"admin / {password}", "/api/v2/monitor/health"))
        # A task that starts before the others answer would fail.
        self._wait_until_ready()
        self._start("airflow-scheduler", ["airflow", "scheduler", "--skip-serve-logs"], private)

    def check(self) -> None:
        for name, process in self.processes.items():
            if process.poll() is not None:
                raise FirstlightError(f"{name} exited, so the rest were stopped. Read {self.logs / name}.log.")

    def _wait_until_ready(self) -> None:
        for service in self.services:
            log.debug("Waiting for %s", service.name)
            while not _answers(service.address + service.health):
                self.check()
                time.sleep(0.5)

    def _start(self, name: str, command: list[str], private: dict[str, str], cwd: Path | None = None) -> psutil.Popen:
        with (self.logs / f"{name}.log").open("w") as output:
            self.processes[name] = psutil.Popen(
                [sys.executable, "-m", *command],
                env=os.environ | self._environment | private,
                cwd=cwd or self.logs,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                # Ctrl-C must reach only this process, which can then still tell whose descendants are whose.
                start_new_session=True,
            )
        return self.processes[name]

    def _secret(self, name: str) -> str:
        file = self._home.folder("logins") / name
        if not file.exists():
            file.touch(0o600)
            file.write_text(secrets.token_hex(16))
        return file.read_text()


@contextmanager
def up(home: Home, port: int, airflow_port: int, mlflow_port: int, at: str | None) -> Iterator[Stack]:
    """Start everything, and stop it when the block ends. An MLflow server in the settings is used in place of ours."""
    own_mlflow, stack = not home.settings.registry.tracking_uri, Stack(home)
    _require_free(
        {"--port": port, "--airflow-port": airflow_port} | ({"--mlflow-port": mlflow_port} if own_mlflow else {})
    )
    try:
        lock = FileLock(home.folder("locks") / "up.lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"`firstlight up` is already running for {home.path}. Stop that one first.") from None
    endings = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    for ending in endings:
        signal.signal(ending, signal.default_int_handler)
    with lock:
        try:
            if own_mlflow:
                stack.start_mlflow(mlflow_port)
            stack.start_server(port, at, airflow_port)
            # Schedules follow the real clock, which a server that replays an old log does not.
            stack.start_airflow(airflow_port, paused=at is not None)
            yield stack
        finally:
            for ending in endings:
                signal.signal(ending, signal.SIG_IGN)
            log.info("Stopping.")
            stop(stack.processes.values())


def _address(port: int) -> str:
    return f"http://{_HOST}:{port}"


def _answers(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success
    return False


def _require_free(ports: dict[str, int]) -> None:
    for option, port in ports.items():
        try:
            socket.create_server((_HOST, port)).close()
        except OSError as error:
            raise InputError(
                f"Port {port} cannot be used ({os.strerror(error.errno or 0)}). Choose another with {option}."
            ) from error
