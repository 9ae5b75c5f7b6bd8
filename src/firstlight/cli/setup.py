"""Commands that set a home up and try it out."""

from typing import Annotated, Any

import typer
from rich.console import Group
from rich.table import Table

from firstlight.cli.common import HomeOption, JsonOption, out, report, table

app = typer.Typer()


@app.command()
def demo(
    seed: Annotated[int, typer.Option(min=0, help="Seeds the simulated platform.")] = 0,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run the whole loop on a simulated platform, in a new home: by default ./.firstlight-demo."""
    from firstlight.simulation.demo import demo as run_demo

    report(run_demo(home, seed), as_json, _render_demo)


def _render_demo(result: dict[str, Any]) -> Group:
    rows = [(name, *(f"{value:,.0f}" for value in values)) for name, values in result["figures"].items()]
    return Group(
        *("{model} version {version}: {verdict}".format(**verdict) for verdict in result["verdicts"]),
        "",
        table(["", "Main feed alone", "With the slot"], rows, f"{result['days']} simulated days, with the same visits"),
        "",
        f"All figures are simulated. Serve these models with:\n  firstlight serve --home {result['home']}",
    )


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
