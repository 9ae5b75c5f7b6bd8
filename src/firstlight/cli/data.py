"""Commands that bring data in and check it."""

import getpass
import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from firstlight.cli.common import AtOption, HomeOption, JsonOption, out, parse_time, report

app, checks = typer.Typer(), typer.Typer()
app.add_typer(checks, name="check")

_WINDOW_HELP = "START/END, as a failed check prints it; or one hour, 2026-02-13T09; or one day. In UTC."
_MAP_HELP = (
    "Repeatable. A column: user_id=uid. With its unit: dwell_s=watch_time:ms. Words for an event kind: click=play,tap."
)


@app.command("import")
def import_(
    stream: Annotated[Literal["items", "events", "users"], typer.Argument(help="What the files hold.")],
    files: Annotated[list[Path], typer.Argument(help="CSV, TSV, JSON Lines or Parquet files, or folders of them.")],
    preset: Annotated[str | None, typer.Option(help="A public data set's columns: kuairand or movielens.")] = None,
    maps: Annotated[list[str] | None, typer.Option("--map", metavar="OURS=THEIRS", help=_MAP_HELP)] = None,
    kind: Annotated[str | None, typer.Option(help="Give every event this kind.")] = None,
    time_format: Annotated[str | None, typer.Option(help="For times such as 03/04/2026: '%d/%m/%Y'.")] = None,
    timezone: Annotated[str | None, typer.Option(help="The zone of times that name none. By default UTC.")] = None,
    decimal: Annotated[str | None, typer.Option(help="The decimal mark, where numbers are ambiguous.")] = None,
    encoding: Annotated[str | None, typer.Option(help="For text that is not UTF-8: cp1252, utf-16.")] = None,
    skip_bad_rows: Annotated[bool, typer.Option("--skip-bad-rows", help="Set bad rows aside in a file.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what was understood, and store nothing.")] = False,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Add items, events or users to the log. Importing a file again changes nothing."""
    from firstlight.data.importing import ImportOptions, import_files
    from firstlight.home import Home

    options = ImportOptions(
        preset=preset,
        mapping=_mapping(maps or []),
        kind=kind,
        time_format=time_format,
        timezone=timezone,
        decimal=decimal,
        encoding=encoding,
        skip_bad_rows=skip_bad_rows,
        dry_run=dry_run,
    )
    report(asdict(import_files(Home.create(home), stream, files, options)), as_json, _render_import)


@checks.callback(invoke_without_command=True)
def check(context: typer.Context, at: AtOption = None, home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Run the data checks, or answer one. The exit status is 3 if a check would stop training."""
    if context.invoked_subcommand:
        if home:
            os.environ["FIRSTLIGHT_HOME"] = str(home)
        return
    from firstlight.home import Home
    from firstlight.jobs.check import run_checks

    result = run_checks(Home.open(home), at)
    outcomes = [asdict(each) | {"runbook": each.runbook, "window": each.window} for each in result.outcomes]
    report({**result.summary(), "checks": outcomes}, as_json, _render_checks)
    result.stop_if_failed()


@checks.command("accept", help="Let a window pass the checks and be trained on. This lifts an exclusion of it.")
@checks.command("exclude", help="Leave a window out of training, counts and metrics. Names the versions trained on it.")
def answer_(
    context: typer.Context,
    window: Annotated[str, typer.Argument(help=_WINDOW_HELP)],
    reason: Annotated[str, typer.Option(help="Why, for the record.")],
    user: Annotated[str | None, typer.Option(metavar="ID", help="Only this user's events, as for a bot.")] = None,
    by: Annotated[str | None, typer.Option(help="Who decided. By default your login name.")] = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    from firstlight.data.answers import Answer
    from firstlight.home import Home
    from firstlight.jobs.answer import answer

    first, slash, last = window.partition("/")
    start = parse_time(first)
    end = parse_time(last) if slash else start + (3_600 if len(first) > len("2026-02-13") else 86_400)
    action: Literal["accept", "exclude"] = "accept" if context.info_name == "accept" else "exclude"
    given = Answer(action, start, end, reason, by or getpass.getuser(), user)
    report(answer(Home.open(home), given), as_json, _render_answer)


@checks.command()
def rebuild(home: HomeOption = None) -> None:
    """Write the online features again from the log. Servers go on answering meanwhile."""
    from firstlight.data.records import Records
    from firstlight.features.online import OnlineUsers
    from firstlight.home import Home

    OnlineUsers(Records(Home.open(home))).rebuild()
    out.print("The online features are rebuilt.")


def _render_answer(result: dict[str, Any]) -> str:
    verb = "Accepted" if result["action"] == "accept" else "Excluded"
    lines = [f"{verb} {result['window']}: {result['events']:,} events and {result['decisions']:,} decisions."]
    if result["ungraduated"]:
        lines.append(f"No longer graduated: {len(result['ungraduated']):,} items, such as {result['ungraduated'][0]}.")
    for version in result["trained_on"]:
        lines.append("Trained on it: {model} version {version}".format(**version))
        lines[-1] += ", the champion. Train it again, or roll it back." if version["champion"] else "."
    if result["action"] == "exclude" and not result["trained_on"]:
        lines.append("No version was trained on it.")
    return "\n".join(lines)


def _render_checks(result: dict[str, Any]) -> str:
    passed = sum(outcome["passed"] for outcome in result["checks"])
    return f"Data checks: {passed} passed, {len(result['warned'])} warned, {len(result['failed'])} failed."


def _mapping(pairs: list[str]) -> dict[str, str]:
    mapping: dict[str, str] = {}
    for pair in pairs:
        ours, _, theirs = map(str.strip, pair.partition("="))
        if not ours or not theirs:
            raise typer.BadParameter(f"{pair!r} is not OURS=THEIRS, as in user_id=uid.", param_hint="--map")
        mapping[ours] = f"{mapping[ours]},{theirs}" if ours in mapping else theirs
    return mapping


def _render_import(summary: dict[str, Any]) -> str:
    lines = [
        "{stream}: {read:,} rows read, {added:,} records {verb}, {merged:,} repeats merged, "
        "{already_stored:,} already stored, {set_aside:,} set aside.".format(
            **summary, verb="to add" if summary["dry_run"] else "added"
        )
    ]
    if summary["conflicts"]:
        lines.append(
            f"{summary['conflicts']:,} differed from a record with the same ID and date, and the fuller one was kept. "
            "To choose, give the right one a later updated_at."
        )
    if summary["set_aside_file"]:
        lines.append(f"The rows set aside, with reasons: {summary['set_aside_file']}")
    if summary["ignored_columns"]:
        lines.append(f"Ignored columns: {', '.join(summary['ignored_columns'])}.")
    lines += summary["hints"]
    if summary["dry_run"]:
        lines += ["Columns:", *(f"  {ours} <- {theirs}" for ours, theirs in summary["columns"].items())]
        lines += ["First records:"]
        lines += ["  " + ", ".join(f"{name}={value!s:.60}" for name, value in row.items()) for row in summary["sample"]]
        lines.append("This was a dry run: nothing was stored.")
    return "\n".join(lines)
