"""Commands that report on the whole page."""

from typing import Annotated, Any

import typer
from rich.console import RenderableType

from firstlight.cli.common import AtOption, HomeOption, JsonOption, open_snapshot, report, table

app = typer.Typer()


@app.command()
def fairness(
    days: Annotated[int, typer.Option(min=1, max=3_650, help="How far back to look.")] = 7,
    at: AtOption = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Good click rate and dwell for each group of users, and the groups that are served clearly worse."""
    from firstlight.evaluation.fairness import group_quality
    from firstlight.evaluation.study import Study
    from firstlight.schema import DAY

    snapshot = open_snapshot(home, at)
    # A study ends just before its end, and the newest event is at the snapshot's time.
    period, policy = (snapshot.at - days * DAY, snapshot.at + 1e-3), snapshot.policy
    study = Study(snapshot.exposures, snapshot.catalogue, *period, policy.max_age_days, policy.graduation)
    report({"groups": group_quality(study, snapshot.records.current("users"), snapshot.settings)}, as_json, _render)


def _render(result: dict[str, Any]) -> RenderableType:
    def cells(row: dict[str, Any]) -> list[object]:
        gap = None if row["gap"] is None else f"{row['gap']:+.0%}"
        interval = row["interval"] and "{:+.0%} to {:+.0%}".format(*row["interval"])
        group = f"{row['dimension']} {row['group']}"
        return [group, row["users"], row["metric"], f"{row['value']:.3g}", gap, interval, "gap" * row["flagged"]]

    if not result["groups"]:
        return "The period's users are all of one group. Import users, or raise --days."
    return table(["Group", "Users", "Metric", "Value", "Against others", "95%", ""], map(cells, result["groups"]))
