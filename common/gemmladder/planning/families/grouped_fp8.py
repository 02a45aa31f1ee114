"""FP8 experts. Only the GPU knows the groups, so the choice goes by their mean size."""

from collections.abc import Iterator

from gemmladder.catalog import Constants
from gemmladder.planning.device import Device
from gemmladder.planning.family import Choice
from gemmladder.planning.problem import Problem

LESSON = PRODUCT = "grouped_fp8"

_FEW = 16  # rows in the mean group, up to which all the time goes into reading the weights
_SHORT: Constants = {"TILE_M": 32, "TILE_N": 64, "TILE_K": 256, "STEP": 16, "STAGES": 8}
_SHORT_GATED: Constants = {**_SHORT, "TILE_N": 128, "STAGES": 4, "GATED": True}
TILES: tuple[Constants, ...] = (_SHORT, _SHORT_GATED, {}, {"GATED": True})


def serves(problem: Problem, device: Device, asked_for: bool) -> bool:
    return device.is_hopper


def choices(problem: Problem, device: Device) -> Iterator[Choice]:
    few_rows = problem.a.shape[0] <= _FEW * problem.b.shape[2]
    plain, gated = TILES[:2] if few_rows else TILES[2:]
    tile = gated if problem.formula.activation else plain
    cluster = 1 if few_rows or not device.resident_clusters(2) else 2
    sms = cluster * device.resident_clusters(cluster)
    settings = {"CLUSTER": cluster, "DYNAMIC": int(not few_rows), "SMS": sms}
    yield Choice(LESSON, tile, settings, batch_invariant=True)
