"""`gemmladder bench`: `gemm()` against its peers."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from gemmladder.course.bench import contenders, models, shapes, suite
from gemmladder.course.bench.report import Report, Row
from gemmladder.errors import ArgumentError
from gemmladder.harness import console, options, timing, trial
from gemmladder.progress import track

_FIGURES = ("us", "TFLOP/s", "TB/s", "peer us")


def bench(
    shapes_path: Annotated[
        Path | None,
        typer.Option(
            "--shapes",
            metavar="CSV",
            help="Your own shapes, up to 4 MiB: the columns m, n, k and optionally group, batch, "
            "dtype, layout.",
        ),
    ] = None,
    groups: Annotated[
        list[str] | None,
        typer.Option("--group", metavar="NAME", help="Only this group. May be repeated."),
    ] = None,
    json_path: options.JsonOption = None,
    rounds: options.RoundsOption = timing.Method.rounds,
    quack: Annotated[bool, typer.Option(help="Time quack too, if it is installed.")] = True,
    drawn: Annotated[
        int | None,
        typer.Option(
            "--models",
            metavar="N",
            min=1,
            help="Draw N products of each group from the sizes of published models. "
            f"These groups are drawn only if named: {', '.join(models.OTHER_GROUPS)}.",
        ),
    ] = None,
    seed: Annotated[int, typer.Option(help="Another seed draws other products.")] = 0,
    burst_ms: Annotated[int, typer.Option(min=1, help="The length of a burst.")] = 50,
    tune: Annotated[
        bool, typer.Option("--tune", help="Tune gemm()'s products, and time them both ways.")
    ] = False,
) -> None:
    """Check and time gemm() against cuBLAS and its other peers."""
    chosen = shapes.select(_shapes(shapes_path, drawn, seed, bool(groups)), groups)
    if shapes_path and json_path and json_path.exists() and json_path.samefile(shapes_path):
        raise ArgumentError(f"--json would overwrite the shapes in {shapes_path}")
    method = timing.Method(rounds, float(burst_ms))
    origin = {"seed": seed} if drawn else {}
    report = Report(json_path, method=asdict(method), contenders=suite.CONTENDERS, **origin)
    gpu = trial.current_gpu()
    with_quack = quack and contenders.quack_is_installed()

    suite.compile_ahead(chosen, gpu, tune)
    trial.prepare_gpu()
    for shape in track(chosen, "Checking and timing"):
        report.add(suite.measure(shape, gpu, method, with_quack, tune))
    report.update(means=suite.means(report.rows))

    print(f"{report.machine['gpu']}: the median of {rounds} rounds of {method.burst_ms:g} ms")
    _print(report.rows)
    console.exit_if_any([f"{row['name']}: {row['error']}" for row in report.failures])


def _shapes(path: Path | None, drawn: int | None, seed: int, named: bool) -> list[shapes.Shape]:
    if path and drawn:
        raise ArgumentError("--shapes and --models each choose the products: give one of them")
    if drawn:
        return models.draw(drawn, seed, models.GROUPS + (models.OTHER_GROUPS if named else ()))
    return shapes.read(path) if path else shapes.packaged()


def _print(rows: Sequence[Row]) -> None:
    names = [name for name in suite.CONTENDERS if any(name in row.get("ratio", ()) for row in rows)]
    columns = ("group", "product", "lesson", *_FIGURES, *names)
    console.table(columns, _lines(rows, names), numbers=(*_FIGURES, *names))
    print("The peer is cuBLAS for gemm(), and torch's own way for the other products.")
    print("A ratio is the peer's time over the contender's: above 1 is faster than the peer.")
    for name in names:
        print(f"  {name}: {suite.CONTENDERS[name]}")
    if any("ratio" in row and "tflops" not in row for row in rows):
        print("The host row is the CPU time of a warm eager call, against torch.mm's.")
    for row in rows:
        if "quack_error" in row:
            print(f"quack is left out of {row['name']}: {row['quack_error']}")


def _lines(rows: Sequence[Row], names: Sequence[str]) -> Iterator[list[str]]:
    def ratios(found: dict[str, float]) -> list[str]:
        return [f"{found[name]:.3f}" if name in found else "" for name in names]

    for group, mean in suite.means(rows).items():
        members = [row for row in rows if row["group"] == group]
        for row in members:
            yield [group, row["name"], *_figures(row), *ratios(row.get("ratio", {}))]
        if mean and len(members) > 1:
            yield [group, "geometric mean", "", *[""] * len(_FIGURES), *ratios(mean)]


def _figures(row: Row) -> list[str]:
    if "error" in row:
        return ["FAILED", *[""] * len(_FIGURES)]
    rates = [f"{row['tflops']:.1f}", f"{row['tb_per_s']:.2f}"] if "tflops" in row else ["", ""]
    us = row["us"]
    return [
        row["plan"]["kernel"].split("-")[0],
        f"{us['gemm']:,.1f}",
        *rates,
        f"{us['cublas']:,.1f}",
    ]
