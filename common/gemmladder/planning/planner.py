"""Chooses a lesson and its constants: a pure function of the problem and the device."""

from gemmladder import catalog
from gemmladder.catalog import Source
from gemmladder.errors import ArgumentError, DeviceError
from gemmladder.lesson import Form
from gemmladder.planning import cost, menu
from gemmladder.planning.device import Device
from gemmladder.planning.placement import Placement, place, round_up
from gemmladder.planning.plan import Plan
from gemmladder.planning.problem import Matrix, Problem


def plan(problem: Problem, device: Device, kernel: str | Source | None = None) -> Plan:
    """Plan `problem`. A `kernel` name forces that lesson; a `Source` forces its constants too."""
    problem = problem.folded()
    m, n, k, _ = problem.mnkl
    swapped = min(m, n) > 1 and problem.d.strides[0] < problem.d.strides[1]
    if swapped:  # the kernels write rows, so a column-major result is computed as its transpose
        problem = problem.transposed()

    source = _choose(problem, device, kernel)
    if k == 0:  # nothing to multiply, and no tile to load: only the epilogue is left
        source = catalog.source("01-naive")
    if "SMS" in source.constants and "SMS" not in dict(source.changes):
        source = source.with_constants({"SMS": device.sms})
    placements = place(problem, source.lesson.access)
    return Plan(source, device, problem, swapped, *placements, _workspace(problem, source))


def runnable(device: Device, dtype: str) -> list[str]:
    """The lessons that run on this device with this input type."""
    lessons = {name: catalog.source(name).lesson for name in catalog.NAMES}
    return [
        name
        for name, it in lessons.items()
        if it.targets.includes(device.arch) and dtype in it.dtypes
    ]


def _choose(problem: Problem, device: Device, kernel: str | Source | None) -> Source:
    if not isinstance(kernel, str | Source | None):
        raise ArgumentError(f"kernel must be a lesson's folder name, not {kernel!r}")
    if kernel is None:
        choices = menu.choices(problem, device)
    else:
        source = catalog.source(kernel) if isinstance(kernel, str) else kernel
        _check_fit(source, device, problem.a.dtype)
        choices = menu.choices(problem, device, source.name) if isinstance(kernel, str) else []
        if not choices:
            return source
    if len(choices) == 1 or 0 in problem.mnkl:  # an empty product has no cost to compare
        return choices[0].source
    return min(choices, key=lambda choice: cost.estimate(problem, device, choice)).source


def _check_fit(source: Source, device: Device, dtype: str) -> None:
    targets = source.lesson.targets
    if not targets.includes(device.arch):
        raise DeviceError(
            f"{source.name} needs {targets}: this GPU is {device.arch.removesuffix('a')}, "
            f"which has no {targets.needs}. These lessons fit: {', '.join(runnable(device, dtype))}"
        )
    if dtype not in source.lesson.dtypes:
        raise ArgumentError(
            f"{source.name} does not take {dtype}. "
            f"These lessons do: {', '.join(runnable(device, dtype))}"
        )


def _workspace(problem: Problem, source: Source) -> Placement | None:
    """Room for one fp32 result from each slice of K, for a kernel that cuts K into SLICES."""
    slices = source.constants.get("SLICES", 1)
    if slices == 1:
        return None
    m, n, _, batch = problem.mnkl
    pitch = round_up(n, 4)
    partials = Matrix("float32", (m, n, batch * slices), (pitch, 1, m * pitch))
    return Placement(partials, Form.ROW_MAJOR, copied=True)
