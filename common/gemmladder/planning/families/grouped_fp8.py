"""FP8 experts. Only the GPU knows the groups, so the choice goes by their mean size."""

from collections.abc import Iterator

from gemmladder.catalog import Constants
from gemmladder.planning.device import Device
from gemmladder.planning.family import Choice
from gemmladder.planning.problem import Problem

LESSON = PRODUCT = "grouped_fp8"

_FEW_ROWS: Constants = {"TILE_M": 32, "TILE_K": 256, "STEP": 16, "STAGES": 4}
_TALL: Constants = {"TILE_M": 192}
TILES = tuple({**tile, "GATED": gated} for tile in (_FEW_ROWS, _TALL) for gated in (False, True))


def serves(problem: Problem, device: Device, asked_for: bool) -> bool:
    return device.is_hopper


def choices(problem: Problem, device: Device) -> Iterator[Choice]:
    few_rows = problem.a.shape[0] <= 16 * problem.b.shape[2]
    tile = {**(_FEW_ROWS if few_rows else _TALL), "GATED": bool(problem.formula.activation)}
    cluster = 1 if few_rows or not device.resident_clusters(2) else 2
    sms = cluster * device.resident_clusters(cluster)
    settings = {"CLUSTER": cluster, "DYNAMIC": int(not few_rows), "SMS": sms}
    yield Choice(LESSON, tile, settings, batch_invariant=True)
