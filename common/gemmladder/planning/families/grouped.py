"""Lesson 19. Only the GPU knows the groups, so the choice goes by their mean size."""

from collections.abc import Iterator

from gemmladder.catalog import Constants
from gemmladder.errors import DeviceError
from gemmladder.planning.device import Device
from gemmladder.planning.family import Choice
from gemmladder.planning.problem import Problem

PRODUCT = "grouped"
LESSON = "19-grouped"
# With a few rows in each group, all the time goes into reading the weights. Narrow tiles share that
# out more evenly, and deep ones read longer runs of memory.
_FEW_ROWS = {"TILE_M": 64, "TILE_N": 64, "TILE_K": 128, "BOX": 16}
_FEW_GATED_ROWS = {**_FEW_ROWS, "TILE_N": 128, "GATED": True}
_SHORT_SUMS = {"ALONG_K": True, "BOX": 16}
TILES: tuple[Constants, ...] = (
    {}, {"GATED": True}, {"ALONG_K": True}, _FEW_ROWS, _FEW_GATED_ROWS, _SHORT_SUMS,
)  # fmt: skip
_SHORT = 16  # the mean size of a group, up to which the last three are faster


def form_of(problem: Problem) -> Constants:
    """The constants without which the lesson cannot compute `problem` at all."""
    if "k_ends" in problem.operands:
        return {"ALONG_K": True}
    return {"GATED": True} if problem.formula.activation else {}


def serves(problem: Problem, device: Device, asked_for: bool) -> bool:
    """No other kernel could take its place, so it refuses a GPU here."""
    if device.arch != "sm_90a":
        raise DeviceError(
            f"grouped_gemm needs a Hopper GPU (sm_90), and this one is "
            f"{device.arch.removesuffix('a')}: use torch.nn.functional.grouped_mm"
        )
    return True


def choices(problem: Problem, device: Device) -> Iterator[Choice]:
    (m, _, k, _), tile = problem.mnkl, form_of(problem)
    along_k = "ALONG_K" in tile
    groups = problem.operands["k_ends" if along_k else "row_ends"].shape[2]
    short = (k if along_k else m) <= _SHORT * groups
    if short:
        tile = _SHORT_SUMS if along_k else _FEW_GATED_ROWS if tile else _FEW_ROWS
    cluster = 2 if device.resident_clusters(2) and (along_k or not short) else 1
    settings = {"CLUSTER": cluster, "SMS": cluster * device.resident_clusters(cluster)}
    yield Choice(LESSON, tile, settings, batch_invariant=True)
