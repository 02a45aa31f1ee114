"""Chooses a lesson and its constants: a pure function of the problem and the device."""

import functools
import operator

from gemmladder import catalog
from gemmladder.catalog import Source
from gemmladder.errors import ArgumentError, DeviceError
from gemmladder.planning import families, slicing
from gemmladder.planning.device import Device
from gemmladder.planning.families import balanced
from gemmladder.planning.family import Choice
from gemmladder.planning.placement import COUNTER, place, workspace
from gemmladder.planning.plan import Plan
from gemmladder.planning.problem import Problem

Kernel = str | Source | Choice | None
"""A name forces that lesson, a `Source` its constants too, and a `Choice` one of its candidates."""

_ESTIMATE = operator.attrgetter("microseconds")


def plan(problem: Problem, device: Device, kernel: Kernel = None) -> Plan:
    asked, (problem, swapped) = problem, _arranged(problem, device, kernel)
    choice = _choose(problem, device, kernel)
    if problem.mnkl[2] == 0:  # nothing to multiply, and no tile to load: only the epilogue is left
        choice = catalog.source("01-naive")
    if isinstance(choice, Source):
        source, constants = choice, dict(choice.changes)
    else:
        source, constants = catalog.source(choice.lesson), {**choice.tile, **choice.settings}
        if choice.transposed:
            problem, swapped = problem.transposed(), not swapped
    constants.update(problem.constants)
    if "SMS" in source.constants:
        constants.setdefault("SMS", device.sms)

    run_time = source.lesson.run_time
    compiled = source.with_constants(constants | dict.fromkeys(run_time, 1))
    constants = source.constants | constants
    placed = place(problem, compiled.lesson.access)
    if constants.get("SLICES", 1) > 1:
        placed["workspace"] = workspace(problem, constants["SLICES"], placed["d"].layout)
    if "DYNAMIC" in constants:
        placed["counter"] = COUNTER
    fallback = None
    if compiled.lesson.access.planes and not isinstance(kernel, str | Source):
        fallback = functools.partial(plan, asked._replace(precision="ieee"), device)
    settings = {name: constants[name] for name in run_time}
    return Plan(compiled, settings, device, problem, swapped, placed, fallback)


def candidates(problem: Problem, device: Device) -> list[Choice]:
    """Every choice that is right for `problem`, from the one that `plan` takes to the slowest."""
    arranged, _ = _arranged(problem, device, None)
    return sorted(families.choices(arranged, device), key=_ESTIMATE)


def variations(choice: Choice) -> list[Choice]:
    """The same kernel and the same sums, with run-time settings that no estimate can tell apart."""
    source = catalog.source(choice.lesson)
    usual, changes = source.constants, []
    if "BAND" in source.lesson.run_time:
        changes += [{"BAND": usual["BAND"] // 2}, {"BAND": usual["BAND"] * 2}]
    if "PREFETCH" in source.lesson.run_time:
        changes += [{"PREFETCH": 0 if "PREFETCH" in choice.settings else balanced.PREFETCH}]
    return [choice._replace(settings={**choice.settings, **it}) for it in changes]


def runnable(device: Device, dtype: str) -> list[str]:
    """The lessons of `gemm()` that run on this device with this input type."""
    lessons = {name: catalog.source(name).lesson for name in catalog.dense()}
    fitting = (name for name, it in lessons.items() if it.targets.includes(device.arch))
    return [name for name in fitting if dtype in lessons[name].dtypes]


def _arranged(problem: Problem, device: Device, kernel: Kernel) -> tuple[Problem, bool]:
    """The problem as the families are to see it, and whether that is its transpose."""
    problem = problem.folded()
    if problem.product == "dense" and kernel is None and device.is_hopper:
        problem = problem._replace(fewest_slices=slicing.fewest_slices(problem))
    # The kernels write rows, so a column-major result is computed as its transpose.
    swapped = min(problem.d.shape[:2]) > 1 and problem.d.strides[0] < problem.d.strides[1]
    return problem.transposed() if swapped else problem, swapped


def _choose(problem: Problem, device: Device, kernel: Kernel) -> Choice | Source:
    if kernel is None:
        if candidates := families.choices(problem, device):
            return min(candidates, key=_ESTIMATE)
        arch = device.arch.removesuffix("a")
        raise DeviceError(f"gemmladder has no kernel for the {problem.product} product on {arch}")
    if isinstance(kernel, Choice):
        return kernel
    if not isinstance(kernel, str | Source):
        raise ArgumentError(f"kernel must be a lesson's folder name, not {kernel!r}")
    source = catalog.source(kernel) if isinstance(kernel, str) else kernel
    _check_fit(source, device, problem)
    if isinstance(kernel, Source):
        return source
    if candidates := families.choices(problem, device, source.name):
        return min(candidates, key=_ESTIMATE)
    if families.choices(problem._replace(batch_invariant=False), device, source.name):
        raise ArgumentError(f"{source.name} is not batch invariant: leave kernel= off")
    return source  # a lesson with no family is one fixed kernel, which treats every row alike


def _check_fit(source: Source, device: Device, problem: Problem) -> None:
    is_packed = problem.a.dtype == "int32"  # then the lesson names the type that it decodes to
    targets, dtype = source.lesson.targets, (problem.d if is_packed else problem.a).dtype
    if source.lesson.product != problem.product:
        raise ArgumentError(
            f"{source.name} computes the {source.lesson.product} product, not the "
            f"{problem.product} one.{_instead('These lessons fit', problem, device)}"
        )
    if not targets.includes(device.arch):
        raise DeviceError(
            f"{source.name} needs {targets}: this GPU is {device.arch.removesuffix('a')}, "
            f"which has no {targets.needs}.{_instead('These lessons fit', problem, device)}"
        )
    if dtype not in source.lesson.dtypes:
        raise ArgumentError(
            f"{source.name} does not take {dtype}.{_instead('These lessons do', problem, device)}"
        )
    if problem.precision == "ieee" and (source.lesson.precision or source.lesson.access.planes):
        raise ArgumentError(
            f'{source.name} uses the tensor cores, which precision="ieee" forbids: leave one off'
        )


def _instead(words: str, problem: Problem, device: Device) -> str:
    lessons = runnable(device, problem.a.dtype) if problem.product == "dense" else ()
    return f" {words}: {', '.join(lessons)}" if lessons else ""
