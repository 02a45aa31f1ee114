"""4-bit experts. Only the GPU knows the groups, so the choice goes by their mean size."""

from collections.abc import Iterator

from gemmladder.catalog import Constants
from gemmladder.planning.device import Device
from gemmladder.planning.family import Choice, is_half_on_hopper
from gemmladder.planning.problem import Problem

LESSON = PRODUCT = "grouped_four_bit"


def _tile(*values: int) -> Constants:
    names = "TILE_M", "TILE_N", "STRIPS", "STEP", "STAGES", "BLOCKS_PER_SM"
    return dict(zip(names, values, strict=True))


# Up to so many rows in the mean group: the plain tile, and the gated one.
_BY_ROWS = {
    12: (_tile(16, 64, 1, 8, 5, 4), _tile(16, 64, 2, 8, 4, 3)),
    float("inf"): (_tile(128, 128, 2, 16, 4, 1),) * 2,
}
TILES = tuple({str(tile): tile for tiles in _BY_ROWS.values() for tile in tiles}.values())


def serves(problem: Problem, device: Device, asked_for: bool) -> bool:
    return is_half_on_hopper(problem, device)


def choices(problem: Problem, device: Device) -> Iterator[Choice]:
    mean_rows = problem.a.shape[0] / problem.b.shape[2]
    tiles = next(tiles for most, tiles in _BY_ROWS.items() if mean_rows <= most)
    settings = {"DYNAMIC": int(mean_rows > 32)}
    yield Choice(LESSON, tiles[bool(problem.formula.activation)], settings, batch_invariant=True)
