"""Commands for experiments."""

from enum import StrEnum
from typing import Annotated, Any

import typer
from rich.console import Group, RenderableType

from firstlight.cli.common import AtOption, HomeOption, JsonOption, out, parse_time, report, table
from firstlight.errors import InputError

app = typer.Typer()
experiment = typer.Typer(no_args_is_help=True, help="Measure what a change to the slot does to users and the corpus.")
app.add_typer(experiment, name="experiment")

Split = StrEnum("Split", ["user", "provider", "item"])
Scope = StrEnum("Scope", ["slot", "page"])
ClockOption = Annotated[
    float | None,
    typer.Option("--at", parser=parse_time, metavar="TIME", help="The servers' time, if they run with --at."),
]
_ARM_HELP = (
    "An arm and its changes, such as wide:funnel.nominated=100,two_tower=7 or control:slot=off. Repeat it for more "
    "arms. Unless you give it, the control changes nothing."
)


@experiment.command()
def create(
    name: str,
    arm: Annotated[list[str], typer.Option(metavar="NAME[:KEY=VALUE,...]", help=_ARM_HELP)],
    split: Annotated[
        Split | None, typer.Option(help="Divert users alone, or the corpus too. By default provider.")
    ] = None,
    scope: Annotated[Scope | None, typer.Option(help="Where the corpus is split. By default the slot.")] = None,
    share: Annotated[float | None, typer.Option(help="Of users and corpus, for each arm. By default 0.25.")] = None,
    k: Annotated[int | None, typer.Option("--k", "-k", help="K of DUIC@K. By default from the last week.")] = None,
    discovered_positives: Annotated[int | None, typer.Option(help="X of the discoverable corpus.")] = None,
    discovered_days: Annotated[float | None, typer.Option(help="Y of the discoverable corpus. By default 7.")] = None,
    effect: Annotated[float, typer.Option(help="The relative change that you want to detect.")] = 0.05,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check and plan it, but start nothing.")] = False,
    at: ClockOption = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Start an experiment, and print what it can detect. Servers follow in seconds."""
    from pydantic import ValidationError

    from firstlight.home import Home
    from firstlight.jobs import experiments
    from firstlight.runtime.experiments import Design
    from firstlight.settings import explain

    if not 0 < effect < 1:
        raise InputError(f"--effect must be between 0 and 1, and is {effect:g}. For 5%, give 0.05.")
    arms = sorted(map(parse_arm, arm), key=lambda found: found["name"] != "control")
    arms = arms if arms[0]["name"] == "control" else [{"name": "control"}, *arms]
    given = {"split": split, "scope": scope, "share": share, "k": k, "name": name, "arms": arms}
    given |= {"discovered_positives": discovered_positives, "discovered_days": discovered_days}
    try:
        design = Design.model_validate({key: value for key, value in given.items() if value is not None})
    except ValidationError as error:
        raise InputError(f"The experiment is not valid:\n{explain(error)}") from error
    opened = Home.open(home)
    created = experiments.create(opened, design, at, dry_run)
    result = {"experiment": created.model_dump(mode="json"), "started": not dry_run}
    report(result | {"plan": experiments.plan(opened, created, effect)}, as_json, _render_created)


@experiment.command()
def analyze(
    name: Annotated[str | None, typer.Argument(help="By default every running one, whose results are stored.")] = None,
    slices: Annotated[bool, typer.Option("--slices", help="Also print each group of users.")] = False,
    at: AtOption = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Each arm's change on the control, with 95% intervals."""
    from firstlight.home import Home
    from firstlight.jobs import experiments

    if name is not None:
        report(experiments.analyze(Home.open(home), name, at), as_json, lambda result: _render(result, slices))
        return
    results = experiments.analyze_running(Home.open(home), at)
    shown = Group(*(_render(result, slices) for result in results))
    report(results, as_json, lambda _: shown if results else "No experiment is running.")


@experiment.command()
def stop(name: str, at: ClockOption = None, home: HomeOption = None) -> None:
    """End an experiment. It can still be analysed."""
    from firstlight.home import Home
    from firstlight.jobs import experiments

    experiments.stop(Home.open(home), name, at)
    out.print(f"Stopped {name}. For its results, run `firstlight experiment analyze {name}`.")


def parse_arm(text: str) -> dict[str, Any]:
    name, _, changes = text.partition(":")
    arm: dict[str, Any] = {"name": name, "funnel": {}, "models": {}}
    for change in filter(None, changes.split(",")):
        key, _, value = map(str.strip, change.partition("="))
        if value and key == "slot":
            arm["slot"] = value
        elif value and key.startswith("funnel."):
            arm["funnel"][key.removeprefix("funnel.")] = None if value == "none" else value
        elif value and key in ("two_tower", "realtime", "ranker"):
            arm["models"][key] = value
        else:
            raise InputError(
                f"The arm {name} cannot take {change!r}. Give slot=off, funnel.KEY=VALUE, "
                "or a version as two_tower=N, realtime=N or ranker=N."
            )
    return arm


def _heading(experiment: dict[str, Any]) -> str:
    corpus = "" if experiment["split"] == "user" else " and of {split}s, within the {scope}. K is {k}"
    return ("{name}: each arm has {share:.1%} of users" + corpus + ".").format(**experiment)


def _render_created(result: dict[str, Any]) -> Group:
    experiment, plan = result["experiment"], result["plan"]
    rows = [
        (row["metric"], row["detectable"] and f"{row['detectable']:.1%}", row["days_needed"]) for row in plan["metrics"]
    ]
    headings = ["Metric", f"Detectable in {plan['days']} days", f"Days to detect {plan['effect'] * 100:g}%"]
    parts: list[RenderableType] = [_heading(experiment)]
    if rows:
        parts += [table(headings, rows), "At 80% power. A dash: too little history, or these arms are too small."]
    else:
        parts.append("The log holds no whole day yet, so there is no telling what it can detect.")
    if experiment["scope"] == "page" and experiment["split"] != "user":
        parts.append("Your main recommender must keep users to their corpus too: ask POST /v1/assignment.")
    return Group(*parts, "Started." if result["started"] else "Nothing was started.")


def _render(result: dict[str, Any], slices: bool) -> Group:
    from firstlight.schema import moment

    parts: list[RenderableType] = [_heading(result["experiment"])]
    if not result["arms"]:
        start, at = (f"{moment(time):%Y-%m-%d %H:%M:%S}" for time in (result["experiment"]["start"], result["at"]))
        return Group(*parts, f"There is nothing to measure: it starts at {start} UTC, and the log is read to {at}.")
    split = result["experiment"]["split"]
    size = "{name} has {users:,} users" + ("" if split == "user" else f" and {{corpus:,}} {split}s")
    parts.append(f"After {result['days']:.1f} days, {'; '.join(size.format(**arm) for arm in result['arms'])}.")
    for where, counts in result["crossed"].items():
        parts.append(f"Exposures that crossed arms ({where}): {counts['crossed']:,} of {counts['exposures']:,}.")
    dated = [row | {"from": f"{moment(row['start']):%Y-%m-%d}"} for row in result["uploads_over_time"]]
    tables = [(result["results"], []), (dated, ["from"]), (result["slices"] if slices else [], ["dimension", "group"])]
    parts += [_changes(rows, [*keys, "arm", "metric"]) for rows, keys in tables if rows]
    for why in dict.fromkeys(result["withheld"].values()):
        names = [name for name, reason in result["withheld"].items() if reason == why]
        parts.append(f"Withheld, because {why}: {', '.join(names)}.")
    if result["dwell_counts"] == "clicks":
        parts.append("The log has no dwell, so the dwell metrics count clicks.")
    return Group(*parts)


def _changes(rows: list[dict[str, Any]], keys: list[str]) -> RenderableType:
    def cells(row: dict[str, Any]) -> list[object]:
        means = [None if row[side] is None else f"{row[side]:.4g}" for side in ("control", "treatment")]
        change = None if row["relative"] is None else f"{row['relative']:+.1%}{' *' * row['significant']}"
        return [
            *(row[key] for key in keys),
            *means,
            change,
            row["interval"] and "{:+.1%}, {:+.1%}".format(*row["interval"]),
        ]

    return table([*map(str.capitalize, keys), "Control", "Value", "Change", "95% interval"], map(cells, rows))
