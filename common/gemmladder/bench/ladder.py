"""Measures each lesson on the product that it is shown on, beside cuBLAS."""

import contextlib
from dataclasses import asdict

from gemmladder import catalog
from gemmladder.bench.report import Row, plan_fields
from gemmladder.harness import check, console, precompile, timing, trial
from gemmladder.harness.cases import Case, plain
from gemmladder.planning.device import Device


def case_for(name: str) -> Case:
    return Case(*catalog.source(name).lesson.mnk)


def compile_ahead(gpu: Device) -> None:
    products = []
    for name in catalog.NAMES:
        with contextlib.suppress(Exception):  # `measure` reports it
            products.append((case_for(name), catalog.source(name)))
    precompile.precompile(precompile.variants_for(products, gpu))


def measure(name: str, gpu: Device, method: timing.Method) -> Row:
    """The figures of one lesson, or why it was "skipped", or its "error"."""
    row: Row = {"lesson": name}
    try:
        source, case = catalog.source(name), case_for(name)
        row |= {"idea": source.lesson.idea, "case": asdict(case)}
        if not source.lesson.targets.includes(gpu.arch):
            return row | {"skipped": f"needs {source.lesson.targets}"}
        row["plan"] = plan_fields(plain(case, "meta").plan(gpu, source))
        check.verify(case, source)
        return row | trial.time_lesson(source, case, method).figures()
    except Exception as error:
        return row | {"error": console.one_line(error)}
