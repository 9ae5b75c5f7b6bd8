"""Commands that serve the slot, switch it, and report on it."""

from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Group

from firstlight.cli.common import AtOption, HomeOption, JsonOption, open_snapshot, out, parse_time, report, table

app = typer.Typer()
slot = typer.Typer(no_args_is_help=True, help="The slot's off switch, and a gradual launch. Servers follow in seconds.")
app.add_typer(slot, name="slot")


@app.command()
def serve(
    port: Annotated[int | None, typer.Option(min=1, max=65_535, help="By default serving.port.")] = None,
    workers: Annotated[int, typer.Option(min=1, help="Processes. Each holds the item state in memory.")] = 1,
    at: Annotated[
        float | None, typer.Option(parser=parse_time, metavar="TIME", help="Start the clock here, for an old log.")
    ] = None,
    home: HomeOption = None,
) -> None:
    """Serve the API. $FIRSTLIGHT_API_KEY, when set, is a further admin key."""
    from firstlight.home import Home
    from firstlight.serving.server import serve as run_server

    run_server(Home.create(home), port, workers, at)


@slot.command()
def pause(home: HomeOption = None) -> None:
    """Answer every request with an empty slot."""
    _switch(home, paused=True)


@slot.command()
def resume(home: HomeOption = None) -> None:
    """Fill the slot again, at the ramp that it had."""
    _switch(home, paused=False)


@slot.command()
def ramp(percent: Annotated[float, typer.Argument(min=0, max=100)], home: HomeOption = None) -> None:
    """Fill the slot for this percentage of users. Raising it only ever adds users."""
    if not percent >= 0:
        raise typer.BadParameter("give a number from 0 to 100.")
    _switch(home, percent=percent)


def _switch(home: Path | None, **changes: object) -> None:
    from firstlight.data.log import EventLog
    from firstlight.home import Home
    from firstlight.runtime import switch

    log = EventLog(Home.open(home))
    log.control(switch.TOPIC, changes)
    out.print(_render_switch(switch.current(log)._asdict()))


@app.command()
def status(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """The champions and their ages, the last verdicts and checks, and the log's lag."""
    from firstlight.data.records import Records
    from firstlight.home import Home
    from firstlight.runtime.status import status as read_status

    report(read_status(Records(Home.open(home))), as_json, _render_status)


@app.command()
def metrics(
    k: Annotated[int, typer.Option("--k", "-k", min=1, help="DUIC counts items with K impressions in a day.")] = 10,
    at: AtOption = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Coverage and dwell over all exposures, by UTC day, and the bandit's prior."""
    from firstlight.jobs.status import metrics as metrics_job

    report(metrics_job(open_snapshot(home, at), k), as_json, _render_metrics)


@app.command("report")
def report_(
    file: Annotated[Path, typer.Option("--out", dir_okay=False, help="The file to write.")] = Path("report.html"),
    item: Annotated[str | None, typer.Option(metavar="ID", help="Add this item's page.")] = None,
    user: Annotated[str | None, typer.Option(metavar="ID", help="Add this user's recommendation, explained.")] = None,
    at: AtOption = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write the console's views as one HTML file, which loads nothing and needs no server."""
    from firstlight.home import Home
    from firstlight.jobs.report import write_report

    written = write_report(Home.open(home), file, at, item, user)
    report({"report": str(written)}, as_json, "Wrote {report}".format_map)


def _render_switch(switch: dict[str, Any]) -> str:
    return f"The slot is {'paused, and will resume' if switch['paused'] else 'on'} for {switch['percent']:g}% of users."


def _ago(seconds: float | None) -> str | None:
    return None if seconds is None else f"{timedelta(seconds=max(0, round(seconds)))} ago"


def _render_status(state: dict[str, Any]) -> Group:
    rows = []
    for name in sorted({*state["champions"], *state["verdicts"]}):
        ages, verdict = state["ages_s"].get(name, {}), state["verdicts"].get(name)
        judged = verdict and f"version {verdict['version']}: {verdict['verdict']}"
        rows.append((name, state["champions"].get(name), _ago(ages.get("model")), _ago(ages.get("index")), judged))
    log, checks, limits = state["log"], state["checks"], state["thresholds"]
    drift = (
        f" The log now suggests {limits['suggested_graduation']:,}: set funnel.graduation." if limits["drifted"] else ""
    )
    return Group(
        table(["Model", "Champion", "Promoted", "Indexed", "Last verdict"], rows)
        if rows
        else "No champion yet, so servers use the bandit alone. Run `firstlight run daily`.",
        _render_switch(state["slot"]),
        "The middle funnel starts at {low_cap:,} positives, and graduation at {graduation:,}.".format(**limits) + drift,
        "Log: {items:,} item, {users:,} user, {events:,} event and {decisions:,} decision records.".format(**log),
        f"Newest event: {log['newest_event']}, {_ago(log['lag_s'])}." if log["newest_event"] else "No events yet.",
        f"Data checks: {', '.join(checks['failed']) + ' failed' if checks['failed'] else 'passed'}."
        if checks
        else "Data checks: not run yet.",
        *(f"Alert: {alert['message']}" for alert in state["alerts"].values()),
        f"MLflow: {state['tracking_uri']}",
    )


def _render_metrics(result: dict[str, Any]) -> Group:
    dwell = "Dwell (s)" if result["dwell_counts"] == "seconds" else "Clicks (no dwell)"
    headings = ["Day", f"DUIC@{result['k']}", "Items", "Exposures", "Positives", "Good CTR", dwell]
    cells = ("{day}", "{duic:,}", "{items:,}", "{exposures:,}", "{positives:,}", "{good_ctr:.1%}", "{dwell_s:,.0f}")
    totals = "{exposures:,} exposures, {positives:,} positives, {dwell_s:,.0f} {dwell_counts} in all.".format(**result)
    return Group(
        table(headings, [[cell.format(**day) for cell in cells] for day in result["days"]]),
        f"{totals} The bandit's prior is Beta({result['prior']['alpha']:.4f}, {result['prior']['beta']:.4f}).",
    )
