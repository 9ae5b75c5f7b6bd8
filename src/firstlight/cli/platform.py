"""Commands for Airflow and Kubeflow Pipelines."""

import signal
import sys
import time
import uuid
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from firstlight.cli.common import AtOption, HomeOption, JsonOption, out, parse_time, report
from firstlight.errors import Stopped

app = typer.Typer()
pipeline = typer.Typer(no_args_is_help=True, help="The Kubeflow pipelines in the home's components/.")
app.add_typer(pipeline, name="pipeline")

PipelineArgument = Annotated[Literal["daily", "hourly", "index"], typer.Argument(help="The pipeline.")]


@app.command()
def up(
    port: Annotated[int | None, typer.Option(min=1, max=65_535, help="By default serving.port.")] = None,
    airflow_port: Annotated[int, typer.Option(min=1, max=65_535, help="Airflow's port.")] = 8080,
    mlflow_port: Annotated[int, typer.Option(min=1, max=65_535, help="MLflow's port.")] = 5050,
    at: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="For an old log: the server's clock starts here, and DAGs paused."),
    ] = None,
    home: HomeOption = None,
) -> None:
    """Run Airflow, the MLflow server and Firstlight's server on loopback, until Ctrl-C."""
    from firstlight.home import Home
    from firstlight.orchestration.up import up as start

    if at:
        parse_time(at)
    opened = Home.create(home)
    port = port or opened.settings.serving.port
    with suppress(KeyboardInterrupt), start(opened, port, airflow_port, mlflow_port, at) as stack:
        for service in stack.services:
            out.print(f"{service.name:<11} {service.address:<23} {service.login}")
        out.print(f"Logs are in {stack.logs}. Ctrl-C stops everything.")
        while True:
            stack.check()
            time.sleep(1)


@pipeline.command("compile")
def compile_(
    name: PipelineArgument,
    out_file: Annotated[Path, typer.Option("--out", help="A .yaml file to write.")],
    home: HomeOption = None,
) -> None:
    """Write a pipeline as YAML, to upload to Kubeflow."""
    from firstlight.home import Home
    from firstlight.orchestration.pipelines import compile_pipeline

    if out_file.suffix not in (".yaml", ".yml"):
        raise typer.BadParameter(f"{out_file} must end in .yaml.", param_hint="--out")
    out.print(f"Wrote {compile_pipeline(Home.open(home), name, out_file)}.")


@pipeline.command("run")
def run_(
    name: PipelineArgument,
    at: AtOption = None,
    run_name: Annotated[str | None, typer.Option("--name", help="A finished run of this name is not repeated.")] = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a pipeline's YAML on Kubeflow's local runner. The exit status is 3 if a check or the gate stops it."""
    from firstlight.home import Home
    from firstlight.jobs.runs import Run
    from firstlight.orchestration.pipelines import run_locally

    # Unwinding deletes the artifacts, which hold users' rows.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    run = Run(Home.open(home), run_name or uuid.uuid4().hex)
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        run_locally(run, name, at)
    facts = run.facts()
    report(facts, as_json, _render)
    if "stopped" in facts or any(model["verdict"] != "pass" for model in facts.get("models", {}).values()):
        raise Stopped(f"{facts.get('stopped', 'The gate did not pass every model.')} Servers keep what they had.")


def _render(facts: dict[str, Any]) -> str:
    lines = [f"{name} version {each['version']}: {each['verdict']}" for name, each in facts.get("models", {}).items()]
    lines += [f"{name}: {each['items']:,} items indexed." for name, each in facts.get("indexes", {}).items()]
    return "\n".join(lines) or "Nothing changed."
