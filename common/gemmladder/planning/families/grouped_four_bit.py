"""4-bit experts. Only the GPU knows the groups, so the choice goes by their mean size."""

import math
from collections.abc import Iterator

from gemmladder.catalog import Constants
from gemmladder.planning.device import Device
from gemmladder.planning.families.four_bit import TILE_K
from gemmladder.planning.family import Choice, is_half_on_hopper
from gemmladder.planning.problem import Problem

LESSON = PRODUCT = "grouped_four_bit"


def _tile(*values: int) -> Constants:
    return dict(zip(("TILE_M", "TILE_N", "STRIPS", "STEP", "STAGES"), values, strict=True))


# For a few rows, with the microseconds of a k-tile. Each has so many stages that an SM holds one
# block: two could both be dealt a job while other SMs idle.
_SHORT = (
    (_tile(16, 64, 2, 8, 10), 0.4),
    (_tile(16, 192, 1, 8, 8), 0.53),
    (_tile(16, 128, 2, 8, 8), 0.7),
)
_TALL = _tile(128, 128, 2, 16, 4)
_TALLEST = _tile(256, 128, 1, 32, 3)  # decodes half as often, but has no room for a gate
TILES = (*(tile for tile, _ in _SHORT), _TALL, _TALLEST)

_FEW, _MANY = 12, 384  # rows in the mean group


def serves(problem: Problem, device: Device, asked_for: bool) -> bool:
    return is_half_on_hopper(problem, device)


def choices(problem: Problem, device: Device) -> Iterator[Choice]:
    (m, n, k, _), groups = problem.mnkl, problem.b.shape[2]
    gated = bool(problem.formula.activation)
    if m > _FEW * groups:
        tile = _TALLEST if m > _MANY * groups and not gated else _TALL
        yield Choice(LESSON, tile, {"DYNAMIC": 1}, batch_invariant=True)
        return
    # A token chooses no expert twice, but several tokens will.
    busy = groups * (1 - (1 - 1 / groups) ** m) if 2 * m > groups else m
    for tile, step_us in _SHORT:
        if tile["STRIPS"] == 2 or not gated:
            columns = math.ceil(n * (1 + gated) / (tile["STRIPS"] * tile["TILE_N"]))
            us = math.ceil(busy * columns / device.sms) * k / TILE_K * step_us
            yield Choice(LESSON, tile, {"DYNAMIC": 0}, us, batch_invariant=True)
