"""Lesson 18: FP8 tiles, on a persistent grid."""

from collections.abc import Iterator

from gemmladder.planning import cost, scaled_cost
from gemmladder.planning.device import Device
from gemmladder.planning.families import persistent
from gemmladder.planning.family import Choice
from gemmladder.planning.problem import Problem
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
TILES = scaled_cost.both_ways([{"TILE_N": n, "PARTS": 2 if n > 192 else 1} for n in _STEP_US])


def serves(problem: Problem, device: Device, asked_for: bool) -> bool:
    return device.is_hopper


def choices(problem: Problem, device: Device) -> Iterator[Choice]:
    dense = scaled_cost.in_16_bits(problem)
    m, facts = problem.mnkl[0], cost.facts_of(dense, device)
    for tile in scaled_cost.suited(TILES, problem):
        exposed = tile["PROMOTE"] or facts.addend_bytes > 0 or facts.out_bytes == 4
        _, tile_n, _ = shape = _TILE_M, tile["TILE_N"], 64
        stages = persistent.count_stages(shape, facts.in_bytes, facts.addend_bytes, facts.out_bytes)
        for cluster in (1, 2) if m > _TILE_M and device.resident_clusters(2) else (1,):
            work = persistent.count(dense, device, facts, shape, cluster, stages, exposed)
            us, steps = cost.microseconds(work), cost.Terms(*work).steps
            us = scaled_cost.with_promotion(us, steps, _STEP_US[tile_n], problem)
            yield Choice(LESSON, tile, {"CLUSTER": cluster}, us)
