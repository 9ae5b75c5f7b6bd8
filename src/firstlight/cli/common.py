"""Options and output that the commands share."""

import json
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console, RenderableType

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
        out.print(render(result))
