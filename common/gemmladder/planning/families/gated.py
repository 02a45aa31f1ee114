"""Lesson 17: the gate and the up projection in one kernel."""

from collections.abc import Iterator

from gemmladder import catalog
from gemmladder.blocks import budget
from gemmladder.catalog import Constants
from gemmladder.planning import cost
from gemmladder.planning.device import Device
from gemmladder.planning.families import persistent
from gemmladder.planning.family import Choice, is_half_on_hopper
from gemmladder.planning.problem import Problem

LESSON = "17-epilogue-fusion"
PRODUCT = "gated"
TILES: tuple[Constants, ...] = tuple({"TILE_N": n} for n in (128, 96, 64))


def serves(problem: Problem, device: Device, asked_for: bool) -> bool:
    return is_half_on_hopper(problem, device)


def choices(problem: Problem, device: Device) -> Iterator[Choice]:
    """Priced as lesson 13, whose main loop it runs, with a tile as wide as both accumulators."""
    (m, n, k, _), results = problem.mnkl, len(problem.results)
    both = Problem({"a": problem.a, "b": problem.b._replace(shape=(2 * n, k, 1))})
    # Two sums make one element of each result, whose arithmetic the next main loop mostly hides.
    out_bytes = results * problem.d.itemsize // 2
    facts = cost.facts_of(problem, device)._replace(out_bytes=out_bytes, smooth=0)
    for tile in TILES:
        it = catalog.source(LESSON).constants | dict(tile)
        tile_m, tile_n, tile_k = shape = it["TILE_M"], it["TILE_N"], it["TILE_K"]
        fitting = budget.gated_stages(shape, it["PIECE_N"], results, facts.in_bytes)
        stages = min(fitting, it["MAX_STAGES"])
        rows, unparked = -(-m // tile_m), max(2 * tile_n - 192, 0) / tile_n
        pairs = rows > 1 and device.resident_clusters(2)
        for cluster in (1,) if not pairs else (1, 2) if rows % 2 else (2,):
            wide = tile_m, 2 * tile_n, tile_k
            work = persistent.count(both, device, facts, wide, cluster, stages, unparked)
            us = facts.copies_us + cost.microseconds(work)
            yield Choice(LESSON, tile, {"CLUSTER": cluster}, us, work)
