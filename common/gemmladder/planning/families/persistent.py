"""Lesson 13: fixed tiles, on a persistent grid."""

import functools
import math
from collections.abc import Iterator

from gemmladder import catalog
from gemmladder.blocks import budget
from gemmladder.catalog import Constants
from gemmladder.planning import cost
from gemmladder.planning.device import Device
from gemmladder.planning.family import Choice, serves_all_but_decoding
from gemmladder.planning.problem import Problem

LESSON = "13-persistent"

_SHARED: Constants = {"TILE_M": 128, "TILE_N": 256, "TILE_K": 64, "PING_PONG": False}
_SMALL: Constants = {"TILE_M": 64, "TILE_N": 64, "TILE_K": 128, "PING_PONG": True}
_DEEP: tuple[Constants, ...] = (
    *({**_SHARED, "TILE_N": n} for n in (256, 224, 192, 160, 96)),
    {**_SHARED, "TILE_N": 128, "PING_PONG": True},
    _SMALL,
    # With only four stages, waiting for a second block costs more than multicast saves.
    {**_SMALL, "TILE_N": 128, "CLUSTER_LAUNCH": False, "CLUSTER": 1},
)


def _shallow(tile_k: int, *shapes: tuple[int, int]) -> tuple[Constants, ...]:
    return tuple({**_SMALL, "TILE_M": m, "TILE_N": n, "TILE_K": tile_k} for m, n in shapes)


# By the longest K that each serves. TMA is slow to fill the rest of a k-tile with zeros.
_TILES_BY_K: dict[float, tuple[Constants, ...]] = {
    16: _shallow(16, (64, 64), (64, 128), (128, 128)),
    32: _shallow(32, (64, 64), (64, 128), (128, 128)),
    320: _DEEP + _shallow(64, (64, 64), (64, 128)),
    math.inf: _DEEP,
}
TILES = _TILES_BY_K[320] + _TILES_BY_K[32] + _TILES_BY_K[16]

# For an epilogue that is smooth, or fused with further whole matrices, by the least K at which each
# pays. They load less than the narrower ping-pong, but leave few registers for the epilogue.
WIDE_TILES: dict[int, Constants] = {
    768: {**_SHARED, "TILE_N": 160, "PING_PONG": True},
    2048: {**_SHARED, "TILE_N": 192, "PING_PONG": True},
}
_HIDING_K = 600  # the other team's main loop of this K is as long as a smooth activation
_MOST_HIDDEN = 0.8  # the two still compete for the SM, and for power

serves = serves_all_but_decoding


def choices(problem: Problem, device: Device) -> Iterator[Choice]:
    (m, n, k, batch), facts = problem.mnkl, cost.facts_of(problem, device)
    # Where the epilogue is a large part of the work, small tiles and plain blocks may win too.
    ends_matter = facts.smooth or facts.unaligned or facts.addend_bytes or k < 1024 or batch > 1
    # The share of the epilogue's work that ping-pong hides.
    hidden = min(k / (_HIDING_K * facts.smooth), _MOST_HIDDEN) if facts.smooth else 0.5
    tiles = next(it for longest, it in _TILES_BY_K.items() if k <= longest)
    for tile in (*tiles, *_wide_tiles(problem, facts)):
        tile_m, tile_n, _ = shape = tile["TILE_M"], tile["TILE_N"], tile["TILE_K"]
        rows, columns, lone = -(-m // tile_m), -(-n // tile_n) * batch, bool(tile["PING_PONG"])
        waves = rows * columns / device.sms
        # A narrow tile loads the most, and with one tile for each SM ping-pong idles a team.
        wasteful = tile_n < 160 and (waves > 1 or (lone and tile_m > 64))
        if (waves < 0.55 and tile_n > 64) or (wasteful and not ends_matter):
            continue
        staged = min(facts.read_bytes, budget.STAGED_BYTES)
        stages = count_stages(shape, facts.in_bytes, staged, facts.out_bytes)
        exposed = not lone and (facts.addend_bytes > 0 or facts.out_bytes == 4)  # none is deferred
        pairs = "CLUSTER" not in tile and rows > 1 and device.resident_clusters(2)
        for cluster in (1,) if not pairs else (1, 2) if rows % 2 or ends_matter else (2,):
            work = count(problem, device, facts, shape, cluster, stages, exposed, hidden * lone)
            us = facts.copies_us + cost.microseconds(work)
            yield Choice(LESSON, tile, {"CLUSTER": cluster}, us, work, batch_invariant=True)


def count(
    problem: Problem, device: Device, facts: cost.Facts,
    tile: tuple[int, int, int], cluster: int, stages: int, exposed: float, hidden: float = 0,
) -> cost.Amounts:  # fmt: skip
    """`cost.count` for a persistent grid whose clusters share B, as in lessons 17 and 18 too."""
    (tile_m, tile_n, tile_k), m, n = tile, problem.a.shape[0], problem.b.shape[0]
    rows, columns = max(-(-m // tile_m), 1), max(-(-n // tile_n) * facts.batch, 1)
    clusters = -(-rows // cluster) * columns
    waves = -(-clusters // device.resident_clusters(cluster))
    a = cost.side(problem.a, tile_m)
    b = cost.side(problem.b, tile_n, cluster, box=32 if tile_n % 64 else 64)
    return cost.count(
        facts, a, b, tile_m * tile_n, tile_k, stages, clusters * cluster, waves,
        exposed=exposed, hidden=hidden, by_elements=facts.unaligned * (1 - hidden),
    )  # fmt: skip


def _wide_tiles(problem: Problem, facts: cost.Facts) -> list[Constants]:
    """Those that leave the epilogue its registers, if it needs hiding and moves all by TMA."""
    needed = problem.is_fused and not facts.calls if facts.addend_bytes else facts.smooth
    small = len(problem.addends) <= 2 and facts.addend_bytes <= 6
    by_rows = all(x.strides[1] == 1 and x.aligned for x in problem.addends)
    if not (needed and small and by_rows) or facts.out_bytes != facts.in_bytes or facts.unaligned:
        return []
    tiles = [tile for least, tile in WIDE_TILES.items() if facts.k >= least]
    return tiles[:1] if facts.calls else tiles


@functools.cache
def count_stages(tile: tuple[int, int, int], in_bytes: int, c_bytes: int, d_bytes: int) -> int:
    it = catalog.source(LESSON).constants
    limits = it["MMA_WARPS"], it["ADDEND_SLOTS"], it["MAX_STAGES"]
    return budget.persistent_buffers(tile, c_bytes, d_bytes, *limits, in_bytes).stages
