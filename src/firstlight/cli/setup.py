"""Commands that set a home up and try it out."""

from contextlib import nullcontext
from typing import Annotated, Any

import typer
from rich.console import Group
from rich.table import Table

from firstlight.cli.common import HomeOption, JsonOption, out, report, table

app = typer.Typer()


@app.command()
def demo(
    seed: Annotated[int, typer.Option(min=0, help="Seeds the simulated platform.")] = 0,
    serve: Annotated[bool, typer.Option("--serve", help="Then serve, with traffic flowing, until Ctrl-C.")] = False,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run the whole loop on a simulated platform, in a new home: by default ./.firstlight-demo."""
    from firstlight.simulation import time_lapse
    from firstlight.simulation.demo import demo as run_demo
    from firstlight.simulation.demo import new_platform

    opened, world = new_platform(home, seed, time_lapse.DAYS if serve else 0)
    with time_lapse.listen(opened) if serve else nullcontext() as listener:
        report(run_demo(opened, world) | {"served": serve}, as_json, _render_demo)
        if listener:
            time_lapse.serve(opened, world, listener)


def _render_demo(result: dict[str, Any]) -> Group:
    rows = [(name, *(f"{value:,.0f}" for value in values)) for name, values in result["figures"].items()]
    serving = f"\nServe these models: firstlight serve --home {result['home']}"
    return Group(
        *("{model} version {version}: {verdict}".format(**verdict) for verdict in result["verdicts"]),
        "",
        table(["", "Main feed alone", "With the slot"], rows, f"{result['days']} simulated days, with the same visits"),
        "",
        f"All figures are simulated.\nReport: {result['report']}" + ("" if result["served"] else serving),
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
