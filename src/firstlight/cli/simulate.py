"""The command that compares settings in the simulated world."""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Group

from firstlight.cli.common import HomeOption, JsonOption, report, table
from firstlight.errors import InputError

app = typer.Typer()

_DEFAULT_SWEEP = "funnel.two_tower_share=1,0.5,0"
_SWEEP_HELP = f"A setting and its values. Repeat it for more settings, each varied alone. By default {_DEFAULT_SWEEP}."


@app.command()
def simulate(
    sweep: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE,...", help=_SWEEP_HELP)] = None,
    days: Annotated[int, typer.Option(min=1, help="Days with the slot, after two weeks without.")] = 3,
    seeds: Annotated[int, typer.Option(min=1, help="Worlds to run. Two or more give intervals.")] = 1,
    pages_per_day: Annotated[int | None, typer.Option(min=100, help="Traffic. By default 900.")] = None,
    uploads_per_day: Annotated[int | None, typer.Option(min=5, help="By default 80.")] = None,
    realtime_hours: Annotated[int, typer.Option(min=1, help="Hours between real-time trainings.")] = 12,
    k: Annotated[int | None, typer.Option("--k", "-k", min=1, help="K of DUIC@K. By default from the world.")] = None,
    out: Annotated[Path, typer.Option(help="The plot: a .png, .svg or .pdf file.")] = Path("sweep.png"),
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Plot coverage against dwell, for your settings and others, on a simulated platform."""
    from dataclasses import replace

    from firstlight.home import Home, locate
    from firstlight.settings import load_settings
    from firstlight.simulation import sweep as sweeps
    from firstlight.simulation.world import WorldConfig

    if out.suffix not in (".png", ".svg", ".pdf") or out.is_dir() or not out.parent.is_dir():
        raise InputError(f"--out must be a .png, .svg or .pdf file in a folder that exists, and is {out}.")
    settings = Home.open(home).settings if home else load_settings(locate(None) / "firstlight.toml")
    variants = {"no slot": None, **sweeps.SIMPLE, sweeps.OWN: sweeps.Variant()}
    for text in sweep or [_DEFAULT_SWEEP]:
        key, _, values = map(str.strip, text.partition("="))
        if not values:
            raise InputError(f"--sweep needs a setting and its values, as in {_DEFAULT_SWEEP}, and got {text!r}.")
        for value in map(str.strip, values.split(",")):
            variants[f"{key}={value}"] = sweeps.Variant({key: None if value == "none" else value})
    world = WorldConfig().scaled(pages_per_day, uploads_per_day)
    worlds = [replace(world, seed=settings.seed + n) for n in range(seeds)]
    result = sweeps.sweep(worlds, settings, variants, days, realtime_hours, k)

    from firstlight.simulation.plot import plot_sweep

    plot_sweep(result, out)
    report(result | {"plot": str(out)}, as_json, _render)


def _render(result: dict[str, Any]) -> Group:
    def cell(change: dict[str, Any], form: str) -> str:
        moved = "\n{:+.0%} to {:+.0%}".format(*change["interval"]) if change["interval"] else ""
        return f"{change['treatment']:{form}}{moved}"

    columns = {
        f"DUIC@{result['k']}": ("duic", ",.0f"),
        "Fresh dwell": ("fresh_dwell_s", ",.0f"),
        "Slot CTR": ("slot_good_ctr", ".1%"),
        "All dwell": ("dwell_s", ",.0f"),
    }
    rows = [
        [
            name.removeprefix("funnel.").replace("=", " = "),
            *(cell(found[metric], form) for metric, form in columns.values()),
        ]
        for name, found in result["policies"].items()
    ]
    intervals = " Intervals are of the change on your settings, at 95%." if len(result["seeds"]) > 1 else ""
    note = f"All simulated. Dwell is in seconds, and CTR counts good clicks.{intervals} The plot is {result['plot']}."
    return Group(table(["Policy", *columns], rows), note)
