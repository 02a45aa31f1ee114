"""What `tune()` has measured, kept in the cache with an entry for each kind of product and GPU.

An entry holds timings, and no plan. They only reorder the planner's candidates for the very problem
at hand, so no entry can bring in a kernel that is wrong for it.
"""

import functools
import hashlib
import json
import warnings
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch

from gemmladder.kernels import FOLDERS
from gemmladder.planning import planner
from gemmladder.planning.device import Device
from gemmladder.planning.family import Choice
from gemmladder.planning.placement import next_power_of_two, round_up
from gemmladder.planning.problem import Matrix, Problem
from gemmladder.runtime import cache

_NEARBY = (1.0, 0.97, 1.03)  # so that two close counts share an entry across the end of a range

_unsaved: dict[str, bytes] = {}  # for a cache that cannot be written


class Entry(NamedTuple):
    """The outcome of a race."""

    corrections: dict[str, float]  # measured time over estimated, by label. The planner's is first
    torch_wins: bool | None = None  # None if it took no part

    def winner(self, problem: Problem, device: Device) -> Choice:
        """The fastest choice, at the sizes that were timed.

        At others nearby, the estimates still count, so a choice that would need one more wave of
        tiles there gives way. One that was not timed is corrected as the planner's own was.
        """
        choices = planner.candidates(problem, device)
        choices += [it for choice in choices for it in planner.variations(choice)]
        usual = next(iter(self.corrections.values()))
        return min(choices, key=lambda it: estimate(it) * self.corrections.get(it.label, usual))


def estimate(choice: Choice) -> float:
    """Its microseconds, as a number to divide by. A family with no model says 0 or infinity."""
    return min(max(choice.microseconds, 1e-3), 1e9)


def exist() -> bool:
    """A quick no for the user who has never tuned."""
    return bool(_unsaved) or cache.has_timings()


def choice_for(problem: Problem, device: Device) -> Choice | None:
    entry = find(problem, device)
    return entry and entry.winner(problem, device)


def find(problem: Problem, device: Device) -> Entry | None:
    """The entry for this product, unless there is none, or it is damaged or outdated."""
    if not exist():
        return None
    for name in dict.fromkeys(name_of(problem, device, scale) for scale in _NEARBY):
        if content := _unsaved.get(name) or cache.read_timings(name):
            software, _, fields = content.partition(b"\n")
            if software == _software():
                return Entry(*json.loads(fields))
    return None


def keep(problem: Problem, device: Device, entry: Entry) -> None:
    name, content = name_of(problem, device), _software() + b"\n" + json.dumps(entry).encode()
    try:
        cache.write_timings(name, content)
        _unsaved.pop(name, None)
    except OSError as error:
        _unsaved[name] = content
        warnings.warn(
            f"gemmladder keeps its timings in memory only ({error.strerror or error}): "
            "set GEMMLADDER_CACHE_DIR to a folder of your own",
            stacklevel=1,
        )


def name_of(problem: Problem, device: Device, scale: float = 1.0) -> str:
    """All that a race's outcome depends on, with a range for each size that may count tokens.

    That is M. In a weight's gradient, whose A is column-major, it is K. In a batch, as of
    attention, it may be any.
    """
    problem = problem.folded()
    m, n, k, batch = problem.mnkl
    ranged = True, batch > 1, batch > 1 or problem.a.runs_down, True
    sizes = [
        _range_of(size * scale) if in_range else size
        for size, in_range in zip((m, n, k, batch), ranged, strict=True)
    ]
    facts = (
        device.name, device.arch, device.sms, problem.product, sizes,
        sorted((name, _layout_of(x)) for name, x in problem.operands.items()),
        problem.formula.activation, problem.expression and problem.expression.without_constants(),
        problem.precision, problem.batch_invariant, problem.constants,
    )  # fmt: skip
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _range_of(size: float) -> int:
    """Its end: 1, 2, 4, 8, then every 16 up to 256, and from there eight to each doubling."""
    power = next_power_of_two(max(round(size), 1))
    return min(power, round_up(round(size), max(power // 16, 16)))


def _layout_of(x: Matrix) -> tuple[object, ...]:
    """Whether each mode is broadcast or contiguous, or else steps by whole vectors."""
    is_table = "/" in x.modes or "1" in x.modes  # whose pitch may count tokens, and matters little
    steps = [
        step if step < 2 else 2 if is_table else 2 + bool(step % x.vector) for step in x.strides
    ]
    return x.dtype, x.modes, x.aligned, steps


@functools.cache
def _software() -> bytes:
    """Changes with the library, any lesson, the compiler or torch, which outdates every entry."""
    versions = f"{torch.__version__} {metadata.version('nvidia-cutlass-dsl')}"
    digest = hashlib.sha256(versions.encode())
    for folder in (Path(__file__).parents[1], *FOLDERS):
        for path in sorted(folder.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest().encode()
