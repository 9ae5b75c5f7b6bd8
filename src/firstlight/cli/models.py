"""Commands that train and run models."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from firstlight.cli.common import AtOption, HomeOption, JsonOption, open_snapshot, out, report
from firstlight.cli.gate import Model, ModelArgument, report_verdicts
from firstlight.errors import InputError

app = typer.Typer()


@app.command()
def train(
    model: ModelArgument,
    from_scratch: Annotated[bool, typer.Option("--from-scratch", help="Do not warm-start `realtime`.")] = False,
    at: AtOption = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check the data, then train and register a version. Nothing is promoted."""
    snapshot = open_snapshot(home, at)
    from firstlight.jobs.check import check
    from firstlight.jobs.train import train as train_job

    def render(result: dict[str, Any]) -> str:
        if result["version"] is None:
            return "No positives have arrived since the last checkpoint."
        figures = ", ".join(f"{name} {value:,.6g}" for name, value in result["metrics"].items())
        return f"{model} version {result['version']}: {figures}."

    check(snapshot.home, snapshot.at)
    report(train_job(snapshot, model, from_scratch) or {"model": model, "version": None}, as_json, render)


@app.command()
def run(
    pipeline: Annotated[Literal["daily", "hourly", "index"], typer.Argument(help="The pipeline.")],
    at: AtOption = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a whole pipeline, through the gate. The exit status is 3 if a check or the gate stops it."""
    snapshot = open_snapshot(home, at)
    if pipeline == "index":
        from firstlight.jobs.index import refresh_indexes

        report({"indexes": refresh_indexes(snapshot)}, as_json, _render_indexes)
    else:
        from firstlight.jobs import pipelines

        report_verdicts({"daily": pipelines.daily, "hourly": pipelines.hourly}[pipeline](snapshot), as_json)


@app.command()
def nominate(
    model: Annotated[Literal[Model, "page"], typer.Argument(help="The model, or `page` for the whole main list.")],
    users: Annotated[Path, typer.Option(exists=True, dir_okay=False, help="User IDs, one a line.")],
    out_file: Annotated[Path, typer.Option("--out", help="A .csv, .parquet or .jsonl file to write.")],
    k: Annotated[int, typer.Option("-k", min=1, help="Items for each user.")] = 50,
    candidates: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="Item IDs to choose from, in place of the rules.")
    ] = None,
    version: Annotated[
        str | None, typer.Option(metavar="N|latest", help="By default the champion, or before one the latest.")
    ] = None,
    at: AtOption = None,
    home: HomeOption = None,
) -> None:
    """Write one model's top k for each user, without what they have seen."""
    from firstlight.data.writing import write_table
    from firstlight.jobs.nominate import nominate as nominate_job

    user_ids, item_ids = _read_ids(users), _read_ids(candidates) if candidates else None
    nominations = nominate_job(open_snapshot(home, at), model, user_ids, k, item_ids, version)
    write_table(nominations, out_file)
    out.print(f"Wrote {len(nominations):,} rows to {out_file}.")


def _read_ids(file: Path) -> list[str]:
    try:
        lines = [line.strip() for line in file.read_text("utf-8-sig").splitlines()]
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8, with one ID a line.") from None
    ids = [line for line in lines if line and line not in ("user_id", "item_id")]
    if not ids:
        raise InputError(f"{file} has no IDs. Write one a line.")
    return ids


def _render_indexes(result: dict[str, Any]) -> str:
    line = "{name} version {version}: {items:,} items indexed, recall {recall:.3f}."
    return (
        "\n".join(line.format(name=name, **index) for name, index in result["indexes"].items()) or "No index changed."
    )
