"""Commands that judge a version, and move the champion."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from firstlight.cli.common import AtOption, HomeOption, JsonOption, open_snapshot, out, report, table
from firstlight.errors import InputError, Stopped

app = typer.Typer()

Model = Literal["two_tower", "realtime", "ranker", "content", "wals", "sgd_mf", "softmax"]
ModelArgument = Annotated[Model, typer.Argument(help="The model.")]
VersionOption = Annotated[str, typer.Option("--version", metavar="N|latest", help="A registered version.")]
ReasonOption = Annotated[str | None, typer.Option(help="Why, for the audit trail.")]


@app.command()
def gate(
    model: ModelArgument,
    version: VersionOption = "latest",
    page: Annotated[Path | None, typer.Option("--report", dir_okay=False, help="Write the report here.")] = None,
    at: AtOption = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Judge a version against the champion, and say why. The exit status is 3 unless it passes."""
    if page and not page.parent.is_dir():
        raise InputError(f"--report needs a folder that exists, and {page.parent} does not. Create it.")
    snapshot = open_snapshot(home, at)
    from firstlight.evaluation.verdict_page import verdict_page
    from firstlight.jobs.gate import gate as gate_job

    verdict = gate_job(snapshot, model, version)
    if page:
        page.write_text(verdict_page(verdict), "utf-8")
    report_verdicts([verdict], as_json)


@app.command()
def promote(
    model: ModelArgument,
    version: VersionOption = "latest",
    force: Annotated[bool, typer.Option("--force", help="Override the verdict and a hold. Needs --reason.")] = False,
    reason: ReasonOption = None,
    home: HomeOption = None,
) -> None:
    """Make a version that passed the gate the champion. Running servers swap to it."""
    from firstlight.home import Home
    from firstlight.jobs.promote import promote as promote_job

    version = promote_job(Home.open(home), model, version, reason=reason, force=force)
    out.print(f"The {model} champion is version {version}.")


@app.command()
def rollback(
    model: ModelArgument,
    to: Annotated[str | None, typer.Option(metavar="N", help="An earlier champion. By default the previous.")] = None,
    release: Annotated[bool, typer.Option("--release", help="End the hold, and change no champion.")] = False,
    reason: ReasonOption = None,
    home: HomeOption = None,
) -> None:
    """Go back to an earlier champion, reset the warm start, and hold promotions until --release."""
    if release and to:
        raise InputError("--release changes no champion, so it takes no --to. Give one of them.")
    from firstlight.home import Home
    from firstlight.jobs import rollback as job

    if release:
        job.release_hold(Home.open(home), model, reason=reason)
        out.print(f"Promotions of {model} go on.")
    else:
        version = job.rollback(Home.open(home), model, to=to, reason=reason)
        out.print(f"The {model} champion is version {version}.")
        out.print(f"Nothing is promoted until `firstlight rollback {model} --release`.")


@app.command()
def watch(at: AtOption = None, home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Decide canaries, roll back on a clear drop, and put back aliases that were moved by hand."""
    from firstlight.home import Home
    from firstlight.jobs.watch import watch as watch_job

    def render(result: dict[str, Any]) -> str:
        return "\n".join("{model}: {reason}".format(**done) for done in result["actions"]) or "Nothing to do."

    report({"actions": watch_job(Home.open(home), at)}, as_json, render)


@app.command()
def audit(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Who promoted, rolled back or released what, when and why."""
    from firstlight.home import Home
    from firstlight.jobs.audit import audit as audit_job

    headings = ("When", "Model", "Action", "Version", "By", "Reason")
    result = {"audit": audit_job(Home.open(home))}
    report(result, as_json, lambda result: table(headings, (list(entry.values()) for entry in result["audit"])))


def report_verdicts(verdicts: list[dict[str, Any]], as_json: bool) -> None:
    report({"verdicts": verdicts}, as_json, _render_verdicts)
    if stopped := [verdict["model"] for verdict in verdicts if verdict["verdict"] != "pass"]:
        raise Stopped(f"The gate did not pass {' or '.join(stopped)}. Servers keep what they had.")


def _render_verdicts(result: dict[str, Any]) -> str:
    lines = []
    for verdict in result["verdicts"]:
        lines += ["{model} version {version}: {verdict}".format(**verdict), *(f"  {why}" for why in verdict["reasons"])]
    return "\n".join(lines) or "Nothing to judge."
