"""Lesson 17's kernel for a few rows. It has lesson 14's tiles, and a block for each weight."""

from collections.abc import Iterator

from gemmladder.blocks import budget
from gemmladder.planning.device import Device
from gemmladder.planning.families import split_k
from gemmladder.planning.family import Choice, is_half_on_hopper
from gemmladder.planning.problem import Problem

LESSON = "gated_split_k"
PRODUCT = "gated"
TILES = split_k.TILES


def serves(problem: Problem, device: Device, asked_for: bool) -> bool:
    m, n, _, _ = problem.mnkl
    few_tiles = m <= 128 or 2 * m * n <= 64 * 64 * device.sms
    return is_half_on_hopper(problem, device) and (asked_for or few_tiles)


def choices(problem: Problem, device: Device) -> Iterator[Choice]:
    """Priced as lesson 14 on one weight of twice the rows."""
    m, n, k, _ = problem.mnkl
    b, d = problem.b._replace(shape=(2 * n, k, 1)), problem.d._replace(shape=(m, 2 * n, 1))
    both = Problem({"a": problem.a, "b": b, "d": d._replace(strides=(2 * n, 1, 0))})
    for choice in split_k.priced(both, device, TILES, transposed=False):
        (tile_m, tile_n, tile_k, stages), (split, slices) = (
            choice.tile.values(),
            choice.settings.values(),
        )
        beside = budget.BLOCK_BYTES // (stages * budget.stage_bytes(tile_m, tile_n, tile_k))
        room, tiles = (
            beside * device.resident_clusters(2 * split),
            -(-m // tile_m) * -(-n // tile_n),
        )
        if slices == 1 and room and (split == 1 or tiles <= room):
            yield choice._replace(lesson=LESSON, settings={"SPLIT": split})
