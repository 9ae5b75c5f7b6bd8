"""Commands that set a home up and try it out."""

from typing import Any

import typer
from rich.table import Table

from firstlight.cli.common import HomeOption, JsonOption, out, report, table

app = typer.Typer()


@app.command()
def init(home: HomeOption = None) -> None:
    """Create the home: settings, an API key and the deployment folders. No existing file is changed."""
    from firstlight.home import Home

    path = Home.create(home).path
    out.print(f"The home is {path}.\nSettings: {path / 'firstlight.toml'}\nAPI key:  {path / 'keys' / 'admin'}")


@app.command()
def settings(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """List every setting, with its value and meaning."""
    from firstlight.home import Home
    from firstlight.settings import describe

    def render(rows: list[dict[str, Any]]) -> Table:
        return table(["Key", "Value", "Meaning"], [(row["key"], row["value"], row["meaning"]) for row in rows])

    report(describe(Home.open(home).settings), as_json, render)
