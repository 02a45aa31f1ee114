"""Lesson 15: tiles whose height is chosen at run time."""

import functools
import math
from collections.abc import Iterator
from types import ModuleType

from gemmladder import catalog
from gemmladder.blocks import budget
from gemmladder.catalog import Constants
from gemmladder.planning import cost
from gemmladder.planning.cost import Terms
from gemmladder.planning.device import Device
from gemmladder.planning.family import Choice, serves_all_but_decoding
from gemmladder.planning.problem import Problem

LESSON = "15-balanced-tiles"


def _tile(most: int, width: int, balance_n: bool = False) -> Constants:
    return {"TILE_M": most, "TILE_N": width, "TILE_K": 64, "BALANCE_N": balance_n}


_USUAL, _USUAL_N = _tile(256, 128), _tile(256, 128, balance_n=True)
_WIDE, _WIDE_N = _tile(192, 192), _tile(192, 192, balance_n=True)
_NARROW, _NARROW_N = _tile(256, 64), _tile(256, 64, balance_n=True)
# So small a tile needs long k-tiles to pay for their barriers, and leaves TMA no time to prefetch.
_DEEP: Constants = {**_tile(192, 64), "TILE_K": 128, "PREFETCH": 0}
TILES = (_USUAL, _USUAL_N, _WIDE, _WIDE_N, _NARROW, _NARROW_N, _DEEP)

# What is worth pricing, by the elements of the result for each SM: up to so many, these tiles in
# these (CLUSTER_M, CLUSTER_N). Small tiles load the most from L2, and so take the largest clusters.
_Candidates = tuple[tuple[Constants, int, int], ...]
_BY_ELEMENTS: dict[float, _Candidates] = {
    6_000: (
        *((_DEEP, m, n) for m, n in ((2, 1), (4, 1), (1, 4), (2, 4))),
        *((_NARROW, m, n) for m, n in ((2, 1), (4, 1), (1, 4))),
        *((_NARROW_N, m, n) for m, n in ((2, 2), (1, 4))),
        (_USUAL_N, 1, 4),
    ),
    12_000: (
        *((_NARROW, m, n) for m, n in ((2, 1), (4, 1), (1, 4), (2, 4))),
        *((_NARROW_N, m, n) for m, n in ((2, 2), (1, 4), (2, 4))),
        *((_USUAL, m, n) for m, n in ((2, 1), (2, 2))),
        (_USUAL_N, 4, 1),
    ),
    40_000: (
        (_NARROW, 1, 4),
        *((_USUAL, m, n) for m, n in ((1, 2), (2, 1), (2, 2), (1, 4))),
        *((_USUAL_N, m, n) for m, n in ((1, 2), (2, 1), (1, 4))),
        *((_WIDE, m, n) for m, n in ((1, 2), (2, 1))),
        (_WIDE_N, 2, 1),
    ),
    math.inf: tuple((tile, m, 3 - m) for tile in (_USUAL, _USUAL_N, _WIDE) for m in (1, 2)),
}
# For matrices too small to share much, and for a GPU that runs no clusters
_ALONE: _Candidates = tuple((tile, 1, 1) for tile in (_USUAL, _WIDE, _WIDE_N))
_SLICED: _Candidates = tuple((_USUAL, m, n) for m, n in ((1, 2), (2, 1), (2, 2)))
_SHORTEST_SLICE = 1024
_PER_PANEL = 0.3  # each panel of a tile that is not K-major is a copy, and a prefetch, of its own
_FUSED = 1.2  # a fused product's further whole matrices move an element at a time

RATES = Terms(
    macs=0.277, tiles=0.597, exposed_mb=12.3, epilogue_work=42.6, steps=0.103, loaded_mb=0.244,
    absent_mb=10.1, stored_mb=27.4, plain_mb=7.22, multicast_mb=9.67, straddling_mb=7.01,
    ring_laps=0.872, memory_us=0.822, twice_mb=0.116, underfilled_us=0.164, uneven_us=0.216,
    launch=1.65, mean_l2_mb=3.27, cluster=0.0135, crowding=0.174, unused_sms=0.0564, last_mb=1.61,
    last_epilogue=24.4, second_kernel=3.15, workspace_mb=0.306,
)  # fmt: skip

serves = serves_all_but_decoding


def choices(problem: Problem, device: Device) -> Iterator[Choice]:
    (m, n, k, batch), facts = problem.mnkl, cost.facts_of(problem, device)
    if problem.fewest_slices > 1:
        for entry in (_ALONE[0], *(it for it in _SLICED if _fits(*it, m, n, device))):
            yield _priced(*entry, problem.fewest_slices, problem, device, facts)
    listed = next(it for most, it in _BY_ELEMENTS.items() if facts.elements <= most * device.sms)
    fitting = [entry for entry in listed if _fits(*entry, m, n, device)]
    if batch > 1 or not fitting:
        fitting += _ALONE
    for entry in fitting:
        if not _spills(entry[0], facts):
            yield _priced(*entry, 1, problem, device, facts)

    # A small result over a long K: tall tiles after all, made many by slicing K.
    for entry in _SLICED if k >= 8 * _SHORTEST_SLICE else ():
        tile, cluster_m, cluster_n = entry
        if _fits(*entry, m, n, device):
            clusters = -(-m // (cluster_m * tile["TILE_M"])) * -(-n // (cluster_n * tile["TILE_N"]))
            most = device.resident_clusters(cluster_m * cluster_n) // (clusters * batch)
            for slices in {min(most // part, k // _SHORTEST_SLICE) for part in (1, 2)} - {0, 1}:
                yield _priced(*entry, slices, problem, device, facts)


def _spills(tile: Constants, facts: cost.Facts) -> bool:
    """Three warpgroups have registers for a smooth activation and a prefetched bias, at most."""
    reads = facts.addend_bytes or tile["BALANCE_N"]
    return tile["TILE_N"] > 128 and bool(facts.calls or (facts.smooth and reads))


def _fits(tile: Constants, cluster_m: int, cluster_n: int, m: int, n: int, device: Device) -> bool:
    """Whether the GPU runs this cluster, and few of its blocks lie past an edge."""
    height, width = (n, m) if tile["BALANCE_N"] else (m, n)
    panels = -(-width // tile["TILE_N"])
    busy = -panels % cluster_n <= panels // 5 and height > budget.UNIT * (cluster_m - 1)
    return busy and device.resident_clusters(cluster_m * cluster_n) > 0


def _priced(
    tile: Constants, cluster_m: int, cluster_n: int, slices: int,
    problem: Problem, device: Device, facts: cost.Facts,
) -> Choice:  # fmt: skip
    most, tile_n, tile_k, balance_n, *_ = tile.values()
    x, w = (problem.b, problem.a) if balance_n else (problem.a, problem.b)
    (height, _, batch), blocks = x.shape, cluster_m * cluster_n
    room, columns = device.resident_clusters(blocks), -(-w.shape[0] // (cluster_n * tile_n))
    cluster_rows, _, short, tall_tiles = _cut().make_cut(
        height, columns * batch * slices, room, cluster_m, budget.UNIT, most
    )
    clusters = cluster_rows * columns * batch * slices
    waves, tallest = -(-clusters // room), short + budget.UNIT * (tall_tiles > 0)
    # The busiest SM draws more than its share of the tall tiles, but less so in many waves.
    mean = short + budget.UNIT * tall_tiles / (cluster_rows * cluster_m)
    area = (mean + (tallest - mean) / waves**0.5) * tile_n

    lines = budget.count_lines(tallest, x.strides[1] == 1)
    stages = _count_stages(lines, tile_n, tile_k, facts.in_bytes)
    xs, ws = cost.side(x, lines, cluster_n), cost.side(w, tile_n, cluster_m)
    if x.strides[1] != 1 and cluster_rows * cluster_m > 1 and (short % 64 or tall_tiles):
        xs = lines, xs[1], lines, cluster_n, height  # its panels start inside a line
    panels = (lines * (x.strides[1] != 1) + tile_n * (w.strides[1] != 1)) // budget.LINE
    issuing = 1 + _PER_PANEL * panels * (tile is not _DEEP)  # which prefetches none, and keeps up
    exposed = 1 if tile_n > 128 or facts.out_bytes == 4 or slices > 1 else 0.2
    epilogue = 2 * facts.smooth + 2 * facts.addend_bytes + 3 * facts.unaligned + 0.1 * balance_n
    if facts.k < 1024 and waves > 2 and problem.d.strides[0] % 64:
        epilogue += 1 + balance_n  # its stores straddle lines, and short main loops hide little
    work = cost.count(
        facts, *((xs, ws) if cluster_n > 1 else (ws, xs)), area, tile_k, stages, clusters * blocks,
        waves, exposed, epilogue, 1, 1, slices, issuing,
    )  # fmt: skip
    settings = {
        "CLUSTER_M": cluster_m,
        "CLUSTER_N": cluster_n,
        "SLICES": slices,
        "SMS": room * blocks,
    }
    us = facts.copies_us + cost.microseconds(work, RATES)
    if problem.is_fused and facts.addend_bytes:
        us *= _FUSED
    return Choice(LESSON, tile, settings, us, work, batch_invariant=slices == problem.fewest_slices)


@functools.cache
def _count_stages(lines: int, tile_n: int, tile_k: int, in_bytes: int) -> int:
    fitting = budget.balanced_room(tile_n) // budget.stage_bytes(lines, tile_n, tile_k, in_bytes)
    return min(fitting, catalog.source(LESSON).constants["MAX_STAGES"])


@functools.cache
def _cut() -> ModuleType:
    """The lesson's own arithmetic."""
    return catalog.source_at(catalog.source(LESSON).path.with_name("cut.py")).module
