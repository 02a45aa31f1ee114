"""Measures `gemm()` against its peers, a shape at a time."""

import contextlib
import statistics
from collections.abc import Sequence
from dataclasses import asdict

import torch

import gemmladder
from gemmladder.catalog import Source
from gemmladder.course.bench import contenders, host
from gemmladder.course.bench.contenders import Contender
from gemmladder.course.bench.report import Row, plan_fields
from gemmladder.course.bench.shapes import Shape
from gemmladder.harness import console, precompile, timing, trial
from gemmladder.harness.cases import Case, Operands, plain
from gemmladder.planning import planner
from gemmladder.planning.device import Device
from gemmladder.planning.planner import Kernel
from gemmladder.runtime import tuning, winners

CONTENDERS = {
    "gemm": "gemmladder.gemm(), or the function for the group's product",
    "tuned": "gemm() after tune(). Beside it, gemm is held to the planner's own choice",
    "cublas": "torch's own call for the product, such as torch.mm, with TF32 as ours",
    "no_pdl": "the same kernel as gemm(), with dependent launch off",
    "padded": "cuBLAS on operands padded to 16 bytes, ending in a contiguous result",
    "quack": "quack's default configuration, not autotuned",
}


def compile_ahead(shapes: Sequence[Shape], gpu: Device, tuned: bool = False) -> None:
    products: list[tuple[Case, Kernel]] = [(shape.case, None) for shape in shapes]
    for shape in shapes:
        with contextlib.suppress(Exception):  # `measure` reports it
            problem = plain(shape.case, "meta").problem
            choices = tuning.shortlist(problem, gpu) if tuned and _can_be_tuned(shape) else []
            others = winners.choice_for(problem, gpu), _waiting_kernel(shape, gpu)
            products += [(shape.case, it) for it in (*choices, *others) if it]
    precompile.precompile(products, gpu)


def measure(
    shape: Shape, gpu: Device, method: timing.Method, with_quack: bool, tuned: bool = False
) -> Row:
    """The figures of one shape, or its "error": one failure does not end the run."""
    case = shape.case
    row: Row = {"group": shape.group, "name": str(case), "case": asdict(case)}
    try:
        tuned, blank = tuned and _can_be_tuned(shape), plain(case, "meta")
        winner = None if tuned else winners.choice_for(blank.problem, gpu)
        row["plan"] = plan_fields(blank.plan(gpu, winner))
        if shape.on_host:
            row["us"] = _time_on_host(case, method)
        else:
            row |= _time_on_gpu(shape, gpu, method, with_quack, tuned)
            row["tflops"] = trial.tflops(case, row["us"]["gemm"])
            row["tb_per_s"] = trial.terabytes_per_s(case, row["us"]["gemm"])
    except Exception as error:
        return row | {"error": console.one_line(error)}
    row["ratio"] = {
        name: row["us"]["cublas"] / us for name, us in row["us"].items() if name != "cublas"
    }
    return row


def means(rows: Sequence[Row]) -> dict[str, dict[str, float]]:
    """Each group's geometric mean ratio, for the contenders that were timed on all its shapes."""
    groups: dict[str, list[dict[str, float]]] = {}
    for row in rows:
        groups.setdefault(row["group"], []).append(row.get("ratio", {}))
    return {
        group: {
            name: statistics.geometric_mean(ratio[name] for ratio in ratios)
            for name in CONTENDERS
            if all(name in ratio for ratio in ratios)
        }
        for group, ratios in groups.items()
    }


def _can_be_tuned(shape: Shape) -> bool:
    return shape.case.product == "dense" and not shape.on_host


def _waiting_kernel(shape: Shape, gpu: Device) -> Source | None:
    """Dependent launch matters where kernels are short, so decode is also timed without it."""
    if shape.group != "decode":
        return None
    return contenders.without_dependent_launch(plain(shape.case, "meta").plan(gpu))


def _time_on_host(case: Case, method: timing.Method) -> dict[str, float]:
    operands = plain(case)
    trial.check_result(contenders.gemm(operands), operands)
    return host.race(
        {"gemm": gemmladder.gemm, "cublas": torch.mm}, operands.a, operands.b, method.rounds
    )


def _time_on_gpu(
    shape: Shape, gpu: Device, method: timing.Method, with_quack: bool, tuned: bool
) -> Row:
    case, sets = shape.case, timing.input_sets(shape.case)
    fields: Row = {}

    entrants: dict[str, Contender] = {"gemm": contenders.gemm}
    if tuned:
        with gemmladder.tune():
            contenders.gemm(sets[0])
        planned = planner.candidates(sets[0].problem, gpu)[0]
        winner = winners.choice_for(sets[0].problem, gpu) or planned
        fields["tuned_plan"] = plan_fields(sets[0].plan(gpu, winner))
        if winner != planned:  # or else one kernel would be timed twice
            entrants = {"gemm": lambda operands: operands.run(planned), "tuned": contenders.gemm}
    if waiting := _waiting_kernel(shape, gpu):
        entrants["no_pdl"] = lambda operands: operands.run(waiting)
        fields["no_pdl_plan"] = plan_fields(sets[0].plan(gpu, waiting))
    for contender in entrants.values():
        trial.check_result(contender(sets[0]), sets[0], sets[0].plan(gpu).precision)

    # cuBLAS is not held to our bound: it may round the partial sums of a split K to 16 bits.
    entrants["cublas"] = trial.cublas
    if case.product == "dense" and not contenders.is_aligned(case) and not case.precision:
        entrants["padded"] = contenders.padded_cublas
    entrants |= sets[0].rivals()

    quack = entrants.pop("quack", contenders.quack if contenders.quack_takes(case) else None)
    us = None
    if with_quack and quack:
        try:
            us = _race_with_quack(entrants, quack, sets, method)
        except Exception as error:
            fields["quack_error"] = console.one_line(error)
    us = us or timing.race(entrants, sets, method)
    return fields | {"us": {"tuned": us["gemm"]} | us if tuned else us}


def _race_with_quack(
    entrants: dict[str, Contender],
    quack: Contender,
    sets: Sequence[Operands],
    method: timing.Method,
) -> dict[str, float]:
    trial.check_result(quack(sets[0]), sets[0])
    return timing.race(entrants | {"quack": quack}, sets, method)
