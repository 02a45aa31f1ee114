"""Lesson 18: FP8 tiles, dealt to a persistent grid."""

from collections.abc import Iterator

from gemmladder.planning import cost, scaled_cost
from gemmladder.planning.device import Device
from gemmladder.planning.families import persistent
from gemmladder.planning.family import Choice
from gemmladder.planning.problem import Problem
from gemmladder.planning.quantization import count_blocks
from gemmladder.planning.scaled_cost import StepTimes

LESSON, PRODUCT = "18-fp8", "scaled"

_TILE_M = 128
_STEP_US: dict[int, StepTimes] = {  # by TILE_N
    256: (0.59, 0.64),
    224: (0.6, 0.7),
    192: (0.39, 0.45),
    160: (0.33, 0.4),
    128: (0.26, 0.34),
    96: (0.24, 0.29),
    64: (0.21, 0.29),
}
TILES = scaled_cost.menu([{"TILE_N": n, "PARTS": 2 if n > 192 else 1} for n in _STEP_US])


def serves(problem: Problem, device: Device, asked_for: bool) -> bool:
    return device.arch == "sm_90a"


def choices(problem: Problem, device: Device) -> Iterator[Choice]:
    dense, promotes = scaled_cost.in_16_bits(problem), scaled_cost.promotes(problem)
    (m, n, k, _), facts = problem.mnkl, cost.facts_of(dense, device)
    defers_stores = not (promotes or facts.addend_bytes or facts.out_bytes == 4)
    bare = 0.2 if defers_stores else 1
    for tile in (it for it in TILES if it["PROMOTE"] == promotes):
        tile_n = tile["TILE_N"]
        rows, columns = max(-(-m // _TILE_M), 1), max(-(-n // tile_n), 1)
        stages = persistent.count_stages((_TILE_M, tile_n, 64), facts.addend_bytes, facts.out_bytes)
        for cluster in (1, 2) if rows > 1 and device.resident_clusters(2) else (1,):
            clusters = -(-rows // cluster) * columns
            rounds = -(-clusters // device.resident_clusters(cluster))
            a, b = cost.side(dense.a, _TILE_M), cost.side(dense.b, tile_n, cluster)
            work = cost.count(
                facts, *((b, a) if rows > 1 else (a, b)), _TILE_M * tile_n, 64, stages,
                clusters * cluster, rounds, bare, 2 * facts.smooth + 2 * facts.unaligned,
            )  # fmt: skip
            us = cost.microseconds(work, persistent.RATES)
            us = scaled_cost.with_promotion(us, rounds * count_blocks(k), _STEP_US[tile_n], problem)
            yield Choice(LESSON, tile, {"CLUSTER": cluster}, us)
