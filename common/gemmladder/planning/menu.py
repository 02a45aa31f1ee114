"""The configurations that `gemm()` chooses from.

Every tile below is a kernel to compile, so there are few of them. Cluster sizes and the cutting of
K are run-time values, and cost no compile.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil

from gemmladder import catalog
from gemmladder.catalog import Constants, Source
from gemmladder.planning.device import Device
from gemmladder.planning.problem import Problem

FP32, PORTABLE = "04-vectorized-copy", "09-pipelining"
PERSISTENT, SPLIT_K = "13-persistent", "14-split-k"

# Small blocks waste less of the last wave.
FP32_TILE: Constants = {"TILE_M": 64, "TILE_K": 16, "THREAD_N": 8, "BLOCKS_PER_SM": 3}
# Four warps with large tiles read less shared memory than eight, and have room for a deep tile.
PORTABLE_TILE: Constants = {"WARPS_M": 2, "WARPS_N": 2, "TILE_K": 64, "STAGES": 3}
_SHARED_TILE: Constants = {"TILE_M": 128, "TILE_N": 256, "TILE_K": 64, "PING_PONG": False}
_SMALL_TILE: Constants = {"TILE_M": 64, "TILE_N": 64, "TILE_K": 128, "PING_PONG": True}
PERSISTENT_TILES: tuple[Constants, ...] = (
    *({**_SHARED_TILE, "TILE_N": n} for n in (256, 224, 192, 160, 96)),
    {**_SHARED_TILE, "TILE_N": 128, "PING_PONG": True},
    _SMALL_TILE,
    # With only four stages, waiting for a second block costs more than multicast saves.
    {**_SMALL_TILE, "TILE_N": 128, "CLUSTER_LAUNCH": False, "CLUSTER": 1},
)
SPLIT_K_TILES: tuple[Constants, ...] = (
    # The first three leave half of an SM's shared memory to the next kernel.
    {"TILE_M": 16, "TILE_N": 64, "TILE_K": 128, "STAGES": 5},
    {"TILE_M": 32, "TILE_N": 64, "TILE_K": 128, "STAGES": 4},
    {"TILE_M": 64, "TILE_N": 64, "TILE_K": 64, "STAGES": 7},
    {"TILE_M": 128, "TILE_N": 128, "TILE_K": 64, "STAGES": 5},
)
SPLITS = (1, 2, 3, 4, 8)
MAX_SLICES = 64


@dataclass(frozen=True)
class Choice:
    lesson: str
    constants: Constants

    @property
    def source(self) -> Source:
        return catalog.source(self.lesson).with_constants(self.constants)


def choices(problem: Problem, device: Device, lesson: str | None = None) -> list[Choice]:
    """What is worth considering for `problem`, among one lesson's configurations or among all."""
    if problem.a.dtype == "float32":
        found = [Choice(FP32, FP32_TILE)]
    elif device.arch != "sm_90a" or lesson == PORTABLE:
        found = [Choice(PORTABLE, PORTABLE_TILE)]
    else:
        found = [*_persistent(problem), *_split_k(problem, device)]
    return [choice for choice in found if lesson in (None, choice.lesson)]


def count_tiles(problem: Problem, tile_m: int, tile_n: int) -> int:
    m, n, _, batch = problem.mnkl
    return ceil(m / tile_m) * ceil(n / tile_n) * batch


def resident_clusters(device: Device, size: int) -> int:
    """How many clusters of `size` blocks surely get an SM for each block.

    A cluster must lie within one group of SMs. The groups differ from chip to chip, but have an
    even size, and there is a group of at least 16 for every 18 SMs.
    """
    return device.sms // size if size <= 2 else max(device.sms // 18 * (16 // size), 1)


def _persistent(problem: Problem) -> Iterator[Choice]:
    for tile in PERSISTENT_TILES:
        yield Choice(PERSISTENT, {**tile, "CLUSTER": 1})
        if "CLUSTER" not in tile and problem.mnkl[0] > tile["TILE_M"]:
            yield Choice(PERSISTENT, {**tile, "CLUSTER": 2})


def _split_k(problem: Problem, device: Device) -> Iterator[Choice]:
    m, n, k, _ = problem.mnkl
    for tile in SPLIT_K_TILES:
        if tile["TILE_M"] >= 2 * max(m, 16):
            continue  # a narrower tile holds every row too
        tiles = max(count_tiles(problem, tile["TILE_M"], tile["TILE_N"]), 1)
        k_tiles = ceil(k / tile["TILE_K"])
        # A workspace costs another compile, so it is for an N that leaves half of the SMs idle.
        may_slice = 2 * ceil(n / tile["TILE_N"]) * max(SPLITS) <= device.sms
        for split in SPLITS:
            room = resident_clusters(device, split)
            worth_it = tiles <= room or (split == 2 and tiles <= 4 * device.sms)
            if split == 1 or (split <= k_tiles and worth_it):
                yield Choice(SPLIT_K, {**tile, "SPLIT": split, "SLICES": 1})
            slices = min(room // tiles, k_tiles // (4 * split), MAX_SLICES)
            if may_slice and slices > 1:
                yield Choice(SPLIT_K, {**tile, "SPLIT": split, "SLICES": slices})
