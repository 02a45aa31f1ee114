"""Measures each lesson on one product, beside cuBLAS."""

from gemmladder import catalog
from gemmladder.bench.report import Row, plan_fields
from gemmladder.harness import check, console, precompile, timing, trial
from gemmladder.harness.cases import plain
from gemmladder.harness.resources import DEFAULT_CASE
from gemmladder.planning.device import Device


def compile_ahead(gpu: Device) -> None:
    products = [(DEFAULT_CASE, name) for name in catalog.NAMES]
    precompile.precompile(precompile.variants_for(products, gpu))


def measure(name: str, gpu: Device, method: timing.Method) -> Row:
    """The figures of one lesson, or why it was "skipped", or its "error"."""
    row: Row = {"lesson": name}
    try:
        source = catalog.source(name)
        row["idea"] = source.lesson.idea
        if not source.lesson.targets.includes(gpu.arch):
            return row | {"skipped": f"needs {source.lesson.targets}"}
        row["plan"] = plan_fields(plain(DEFAULT_CASE, "meta").plan(gpu, source))
        check.verify(DEFAULT_CASE, source)
        return row | trial.time_lesson(source, DEFAULT_CASE, method).figures()
    except Exception as error:
        return row | {"error": console.one_line(error)}
