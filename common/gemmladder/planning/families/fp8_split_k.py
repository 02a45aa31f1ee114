"""Lesson 18's variation for a few rows: a tile for each cluster, whose blocks split K."""

from collections.abc import Iterator

from gemmladder.catalog import Constants
from gemmladder.planning.device import Device
from gemmladder.planning.families import fp8, split_k
from gemmladder.planning.family import Choice
from gemmladder.planning.problem import Problem

LESSON, PRODUCT = "fp8_split_k", "scaled"
TILES: tuple[Constants, ...] = (
    {"TILE_M": 16, "TILE_N": 64, "TILE_K": 256, "STAGES": 5},
    {"TILE_M": 16, "TILE_N": 64, "TILE_K": 256, "STAGES": 3},
    {"TILE_M": 32, "TILE_N": 64, "TILE_K": 256, "STAGES": 4},
    {"TILE_M": 64, "TILE_N": 64, "TILE_K": 128, "STAGES": 6},
    {"TILE_M": 64, "TILE_N": 128, "TILE_K": 128, "STAGES": 4},
    {"TILE_M": 96, "TILE_N": 128, "TILE_K": 128, "STAGES": 7},
    {"TILE_M": 128, "TILE_N": 64, "TILE_K": 128, "STAGES": 8},
    {"TILE_M": 128, "TILE_N": 64, "TILE_K": 256, "STAGES": 4},
    {"TILE_M": 128, "TILE_N": 128, "TILE_K": 128, "STAGES": 6},
)
_IN_16_BITS = [{**tile, "TILE_K": tile["TILE_K"] // 2} for tile in TILES]


def serves(problem: Problem, device: Device, asked_for: bool) -> bool:
    return split_k.serves(fp8.in_16_bits(problem), device, asked_for)


def choices(problem: Problem, device: Device) -> Iterator[Choice]:
    for it in split_k.priced(fp8.in_16_bits(problem), device, _IN_16_BITS, transposed=False):
        yield Choice(LESSON, TILES[_IN_16_BITS.index(it.tile)], it.settings, it.microseconds)
