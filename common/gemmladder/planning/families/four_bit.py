"""Lesson 22: a tile for each cluster, whose blocks split K, and decode their own weights."""

from collections.abc import Iterator
from typing import NamedTuple

from gemmladder.blocks import budget
from gemmladder.catalog import Constants
from gemmladder.planning.device import Device
from gemmladder.planning.family import Choice, is_half_on_hopper
from gemmladder.planning.problem import Problem
from gemmladder.planning.slicing import LONGEST_SUM

LESSON, PRODUCT = "22-four-bit", "four_bit"
ROWS, TILE_K = 64, 128  # of a packed tile, as in the lesson's codes.py
SPLITS = (1, 2, 3, 4, 5, 6, 8)


def _tiles(*shapes: tuple[int, int, int]) -> tuple[Constants, ...]:
    return tuple(dict(zip(("TILE_M", "TILE_N", "STAGES"), it, strict=True)) for it in shapes)


TILES = _tiles(
    (8, 64, 6), (8, 128, 6), (8, 192, 5), (16, 64, 5), (16, 128, 4), (16, 192, 6),
    (32, 64, 6), (32, 128, 4), (32, 192, 5), (64, 64, 5), (64, 128, 4), (64, 192, 3), (64, 256, 3),
    (128, 64, 3), (128, 128, 5), (128, 192, 4),
    (160, 128, 4), (192, 128, 3), (224, 128, 3), (256, 128, 3),
)  # fmt: skip
# Two weights take twice the registers, so there is no tall tile for them.
GATED_TILES = _tiles((8, 64, 6), (16, 64, 4), (32, 64, 4), (64, 64, 4), (64, 128, 3))
TALLEST_GATED = max(tile["TILE_M"] for tile in GATED_TILES)


class Terms(NamedTuple):
    """The kinds of work, on the busiest SM. The first five overlap, and the others add to them."""

    decoded: float  # packed tiles
    multiplied: float  # the same, times the rows of x in a tile
    waited: float  # the k-tiles that a warpgroup takes in turn. A second weight adds a half
    waited_rows: float  # the same, times those rows
    memory_us: float  # every byte once, at the peak rate
    power: float  # what the mean SM multiplies, which lowers the clock
    rounds: float  # of blocks that start together
    stored: float  # millions of results
    exchanged: float  # millions of partial sums
    peers: float  # the other blocks of a cluster
    senders: float  # and their warpgroups


RATES = Terms(
    decoded=0.129, multiplied=0.0011, waited=0.194, waited_rows=0.00288, memory_us=0.473,
    power=0.000633, rounds=1.48, stored=102, exchanged=243, peers=0.11, senders=0.0206,
)  # fmt: skip


def serves(problem: Problem, device: Device, asked_for: bool) -> bool:
    return is_half_on_hopper(problem, device)


def choices(problem: Problem, device: Device) -> Iterator[Choice]:
    (m, n, k, _), weights = problem.mnkl, 1 + ("up_weight" in problem.operands)
    k_tiles, fewest = -(-k // TILE_K), -(-k // LONGEST_SUM)
    tile_bytes = 4 * problem.b.shape[1] // k_tiles
    memory_us = sum([x.distinct_bytes for x in problem.operands.values()]) / device.bytes_per_us
    result_bytes = problem.d.itemsize + sum([c.itemsize for c in problem.addends if c.strides[0]])

    for tile in GATED_TILES if weights == 2 else TILES:
        tile_m, tile_n = tile["TILE_M"], tile["TILE_N"]
        if tile_m >= 2 * max(m, 8) or tile_m < min(m, 64):
            continue  # a shorter tile holds every row too, or a taller one decodes less often
        tiles, packed = -(-m // tile_m) * -(-n // tile_n), weights * tile_n // ROWS
        smem_bytes = tile["STAGES"] * (2 * tile_m * TILE_K + packed * tile_bytes)
        warps = 4 * (512 // (36 + weights * (32 + tile_m // 2)))  # that an SM has registers for
        occupancy = max(min(budget.BLOCK_BYTES // smem_bytes, warps // (tile_n // 16 + 1)), 1)
        for split in SPLITS:
            room = device.resident_clusters(split)
            if not (room and fewest <= split <= k_tiles):
                continue
            blocks, steps = -(-tiles // room), -(-k_tiles // split)
            rounds, results = -(-blocks // occupancy), 1e-6 * blocks * tile_m * tile_n / split
            # A grid that overfills the room beside the last one piles up on the first SMs to end.
            overfill = min(max(2 * tiles * split / device.sms - occupancy + 0.5, 0), 1)
            decoded = (blocks + overfill * max(occupancy - blocks, 0)) * steps * packed
            waited = rounds * steps * (1 + weights) / 2
            work = Terms(
                decoded, decoded * tile_m, waited, waited * tile_m, memory_us,
                tiles * k_tiles * packed * tile_m / device.sms,
                rounds, results * result_bytes / 2,
                results * weights * (split - 1), split - 1, packed * (split - 1),
            )  # fmt: skip
            settings = {"SPLIT": split}
            yield Choice(LESSON, tile, settings, microseconds(work), work, False, split == 1)


def microseconds(work: Terms, rates: Terms = RATES) -> float:
    us = [amount * rate for amount, rate in zip(work, rates, strict=True)]
    slowest: float = sum([it**2 for it in us[:5]]) ** 0.5  # not hypot, for the fit gives tensors
    return slowest + sum(us[5:])
