"""Options and output that the commands share."""

import json
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from firstlight.jobs.snapshot import Snapshot

# Users' text is never read as Rich markup.
out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def parse_time(text: str) -> float:
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a time. Write it as 2026-02-13T09:30:00Z.") from None
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


HomeOption = Annotated[
    Path | None, typer.Option("--home", help="The home folder. By default $FIRSTLIGHT_HOME, or else ./.firstlight.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
AtOption = Annotated[
    float | None,
    typer.Option(
        "--at", parser=parse_time, metavar="TIME", help="Work as of this time. By default the newest event's."
    ),
]


def report(result: Any, as_json: bool, render: Callable[[Any], RenderableType]) -> None:
    if as_json:
        print(json.dumps(result, indent=2, default=str, allow_nan=False))
    else:
        shown = render(result)
        out.print(shown, soft_wrap=isinstance(shown, str))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> Table:
    result = Table(*headings, title=title and Text(title), title_justify="left", box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        result.add_row(*(Text("-" if cell is None else str(cell)) for cell in row))
    return result


def open_snapshot(home: Path | None, at: float | None) -> "Snapshot":
    from firstlight.home import Home
    from firstlight.jobs.snapshot import Snapshot

    return Snapshot(Home.open(home), at)
