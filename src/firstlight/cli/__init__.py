"""The command line. Commands import what they need when they run, so that `--help` stays instant."""

import logging
import os
import sys

import typer
from rich.status import Status
from rich.text import Text

from firstlight.cli import data, experiments, gate, models, operate, page, platform, setup, simulate
from firstlight.cli.common import HomeOption, err
from firstlight.errors import FirstlightError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for _module in (setup, data, models, gate, operate, page, experiments, simulate, platform):
    app.add_typer(_module.app)


@app.callback()
def _options(home: HomeOption = None) -> None:
    """Firstlight gives every new upload a fair first audience."""
    if home:
        os.environ["FIRSTLIGHT_HOME"] = str(home)


class _Progress(logging.Handler):
    """Prints what the jobs log on standard error. Debug messages only pass through a spinner, on a terminal."""

    def __init__(self) -> None:
        super().__init__()
        self.spinner = Status("", console=err)

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno > logging.DEBUG:
            self.spinner.stop()
            err.print(self.format(record), style="yellow" if record.levelno > logging.INFO else "dim")
        elif err.is_terminal:
            self.spinner.update(Text(record.getMessage()))
            self.spinner.start()


def main() -> None:
    # The matrices are small, and OpenBLAS's spinning threads make them many times slower on a busy machine.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    progress = _Progress()
    logger = logging.getLogger("firstlight")
    logger.addHandler(progress)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    try:
        app()
    except FirstlightError as error:
        progress.spinner.stop()
        err.print(str(error), style="red")
        sys.exit(error.exit_status)
    except ModuleNotFoundError as error:
        progress.spinner.stop()
        extras = "Install Firstlight with the extra `serving`, `training`, `airflow` or `all`"
        err.print(f"This command needs {error.name}, which is not installed. {extras}.", style="red")
        sys.exit(1)
    finally:
        progress.spinner.stop()
