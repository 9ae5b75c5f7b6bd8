"""Commands that bring data in and check it."""

import typer

app = typer.Typer()
