"""Stop a process and all that it started."""

from collections.abc import Iterable
from contextlib import suppress

import psutil

_GRACE_S = 20


def stop(processes: Iterable[psutil.Popen]) -> None:
    """Descendants are listed first: they may lead groups of their own, and are orphans once their parent has gone."""
    family: list[psutil.Process] = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            family += [process, *process.children(recursive=True)]
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.terminate()
    for member in psutil.wait_procs(family, _GRACE_S)[1]:
        with suppress(psutil.NoSuchProcess):
            member.kill()
