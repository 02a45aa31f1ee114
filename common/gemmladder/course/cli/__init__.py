"""The `gemmladder` command. Each module here is one of its commands."""

import typer

from gemmladder.course.cli import bench, exercise, inspect, ladder, precompile, show, tune
from gemmladder.harness import console

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.callback(invoke_without_command=True)(ladder.ladder)
app.command()(bench.bench)
app.command()(inspect.inspect)
app.command()(precompile.precompile)
app.command()(show.show)
app.command()(tune.tune)
app.add_typer(exercise.app, name="exercise")


def main() -> None:
    with console.errors_as_lines():
        app(prog_name="gemmladder")
