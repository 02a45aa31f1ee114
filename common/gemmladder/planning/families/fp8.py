"""Lesson 18: FP8 tiles, dealt to a persistent grid."""

from collections.abc import Iterator

from gemmladder.catalog import Constants
from gemmladder.lesson import FAST_ACCUM
from gemmladder.planning import cost
from gemmladder.planning.device import Device
from gemmladder.planning.families import persistent
from gemmladder.planning.family import Choice
from gemmladder.planning.problem import Problem

LESSON, PRODUCT = "18-fp8", "scaled"

_WIDTHS = {256: 2, 192: 1, 160: 1, 128: 1, 96: 1, 64: 1}  # and their PARTS
TILES: tuple[Constants, ...] = tuple(
    {"TILE_N": width, "PARTS": parts, "PROMOTE": promote}
    for promote in (True, False)
    for width, parts in _WIDTHS.items()
)


def serves(problem: Problem, device: Device, asked_for: bool) -> bool:
    return device.arch == "sm_90a"


def in_16_bits(problem: Problem) -> Problem:
    """The dense product with half the K, which has the same bytes and tensor-core time."""
    operands = {name: x for name, x in problem.operands.items() if name in "cd"}
    k = max(-(-problem.mnkl[2] // 2), 1)
    for name in "ab":
        (rows, _, _), pitch = problem.operands[name].shape, problem.operands[name].strides[0] // 2
        operands[name] = problem.operands[name]._replace(
            dtype="bfloat16", shape=(rows, k, 1), strides=(pitch, 1, 0)
        )
    return Problem(operands, problem.formula)


def choices(problem: Problem, device: Device) -> Iterator[Choice]:
    promote, problem = problem.precision != FAST_ACCUM, in_16_bits(problem)
    (m, n, _, _), facts = problem.mnkl, cost.facts_of(problem, device)
    for tile in TILES:
        if tile["PROMOTE"] != promote:
            continue
        tile_n = tile["TILE_N"]
        rows, columns = max(-(-m // 128), 1), max(-(-n // tile_n), 1)
        stages = persistent.count_stages((128, tile_n, 64), facts.addend_bytes, facts.out_bytes)
        for cluster in (1, 2) if rows > 1 and device.resident_clusters(2) else (1,):
            clusters = -(-rows // cluster) * columns
            a, b = cost.side(problem.a, 128), cost.side(problem.b, tile_n, cluster)
            work = cost.count(
                facts, *((b, a) if rows > 1 else (a, b)), 128 * tile_n, 64, stages,
                clusters * cluster, -(-clusters // device.resident_clusters(cluster)), 1, 0,
            )  # fmt: skip
            yield Choice(
                LESSON, tile, {"CLUSTER": cluster}, cost.microseconds(work, persistent.RATES)
            )
