"""`gemmladder tune`: times the choices for a file of shapes, ahead of the program."""

from pathlib import Path
from typing import Annotated

import typer

import gemmladder
from gemmladder.course.bench import shapes, suite
from gemmladder.harness import console, trial
from gemmladder.harness.cases import Case, plain
from gemmladder.progress import track
from gemmladder.runtime import cache


def tune(
    shapes_path: Annotated[
        Path,
        typer.Option(
            "--shapes",
            metavar="CSV",
            help="As for bench: the columns m, n, k and optionally batch, dtype, layout.",
        ),
    ],
) -> None:
    """Time the best few kernels for each shape, and keep the winners for this kind of GPU."""
    chosen, gpu, failures = shapes.read(shapes_path), trial.current_gpu(), []
    suite.compile_ahead(chosen, gpu, tuned=True)
    trial.prepare_gpu(seconds=1)
    cases = list(dict.fromkeys(shape.case for shape in chosen))
    with gemmladder.tune():
        for case in track(cases, "Tuning"):
            try:
                _run(case)
            except Exception as error:  # one failure does not end the run
                failures.append(f"{case}: {console.one_line(error)}")
    tuned = len(cases) - len(failures)
    print(f"{tuned} of {len(cases)} products are tuned for the {gpu.name}, in {cache.folder()}")
    console.exit_if_any(failures)


def _run(case: Case) -> None:
    """As torch's call comes first, torch is a contender, and `gemm()` finds the same entry."""
    operands = plain(case)
    if case.precision != "ieee":  # which `enable()` has no way to ask for
        with gemmladder.enable():
            operands.baseline()
    operands.public()
