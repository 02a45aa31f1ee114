"""Estimates how long a configuration of a 16-bit Hopper kernel takes.

    time = the slowest of (tensor cores, loads, L2, latency, memory) + what nothing hides

A family describes its grid, `count` works out how much of each resource that needs, and the
family's `RATES` price each unit. benchmarks/fit_planner.py fits them to timings of random shapes.
"""

import functools
from operator import mul
from typing import NamedTuple

from gemmladder.activations import ACTIVATIONS
from gemmladder.lesson import EITHER_MAJOR
from gemmladder.planning import slicing
from gemmladder.planning.device import Device
from gemmladder.planning.problem import Matrix, Problem, is_further_result

_ELEMENT_STORES = 1.7e6  # bytes of an unaligned result that cost a microsecond more


class Terms(NamedTuple):
    """The kinds of work. A family's rates are the microseconds that one unit of each takes."""

    # The tensor cores of the busiest SM
    macs: float  # in millions
    tiles: float
    bare_mb: float  # the results whose stores no main loop hides
    dear_results: float  # in millions: weighted for a smooth activation, an addend or odd rows
    # The busiest SM's loads and stores. SMs come in pairs, which share one path from L2.
    steps: float
    loaded_mb: float
    pair_mb: float  # the distinct bytes of the pair
    absent_mb: float  # TMA is slow to fill what lies past an edge
    stored_mb: float
    # L2, for the mean SM
    plain_mb: float
    multicast_mb: float  # counted once for all who receive it
    straddling_mb: float  # rows that do not start on one of its lines
    # Latency
    ring_laps: float  # each pass over the stages takes at least one trip to L2 or memory
    # Memory
    memory_us: float  # every byte once, at the peak rate
    twice_mb: float  # L2 has two halves, and holds in both what the SMs of both read
    idle_us: float  # too few SMs keep too few loads in flight
    uneven_us: float  # the SMs that have one tile more read on alone
    # On top of the slowest of those
    launch: float
    mean_macs: float  # these two cost power, and so lower the clock
    mean_l2_mb: float
    cluster: float  # the other blocks that each must keep in step with
    crowding: float  # the share of the SMs on which the next kernel cannot start early
    idle: float  # the share that has no block
    last_mb: float  # the last tile's result
    last_dear: float
    exchanged_mb: float  # partial sums that the busiest block receives
    second_kernel: float  # 1 with a workspace
    workspace_mb: float


Amounts = tuple[float, ...]
"""One for each of the `Terms`."""


class Facts(NamedTuple):
    """What all the configurations of a problem have in common."""

    sms: int
    k: int
    batch: int
    elements: int  # of the result
    memory_us: float
    copies_us: float  # repacking the inputs, and what else every tile loses on an awkward shape
    out_bytes: int  # for each element
    addend_bytes: int  # the same, of all the epilogue's other matrices; a bias counts as nothing
    smooth: float  # how dear the epilogue's arithmetic is: 1 for a smooth activation
    unaligned: bool  # whether the result must be stored element by element
    input_bytes: int  # the part of `addend_bytes` that is read


def is_thin(few: int, k: int) -> bool:
    """Whether most of what TMA writes to shared memory would be the zeros past an edge."""
    return k <= 32 or (few <= 16 and k < 512)


def facts_of(problem: Problem, device: Device) -> Facts:
    activation, expression = problem.formula.activation, problem.expression
    smooth = float(activation is not None and ACTIVATIONS[activation].smooth)
    if expression:  # alpha, beta and ReLU count as nothing, and a smooth activation is about 12
        smooth = max(expression.instructions - 4, 0) / 12
    return _facts_of(tuple(problem.operands.items()), smooth, device)


@functools.lru_cache(maxsize=1)  # each family asks in turn
def _facts_of(operands: tuple[tuple[str, Matrix], ...], smooth: float, device: Device) -> Facts:
    problem = Problem(dict(operands))
    a, d = problem.a, problem.d
    (m, n, batch), vector = d.shape, d.vector
    copies_us = slicing.copying_us(a, EITHER_MAJOR, device)
    copies_us += slicing.copying_us(problem.b, EITHER_MAJOR, device)
    k, memory_us = a.shape[1], slicing.memory_us(problem, device)
    unaligned = not d.aligned or n % vector != 0 or d.strides[0] % vector != 0
    if unaligned:  # a long main loop hides these stores
        copies_us += d.distinct_bytes / _ELEMENT_STORES * min(128 / k, 1)
    if is_thin(min(m, n), k):
        copies_us += 1 + 0.35 * memory_us
    read = sum([c.itemsize for c in problem.addends if c.strides[0] and c.strides[1]])
    written = sum([x.itemsize for name, x in operands if is_further_result(name)])
    return Facts(
        device.sms, k, batch, m * n * batch, memory_us, copies_us,
        d.itemsize, read + written, smooth, unaligned, read,
    )  # fmt: skip


Side = tuple[int, float, float, int, int]
"""An operand's rows in a tile: all, the absent, the straddling; the blocks per load; its extent."""


def side(x: Matrix, rows: int, sharers: int = 1, box: int = 64) -> Side:
    """If `x` is not K-major, TMA takes a whole line's time for each `box` of its rows."""
    (extent, _, _), (down, across, _) = x.shape, x.strides
    absent = rows - extent if rows > extent else 0
    if across != 1:
        absent += -(-rows // box) * 64 - rows
    pitch = down + across - 1  # as one of them is 1. Any that is no multiple of 8 is repacked.
    straddles = pitch > 64 and pitch % 64 != 0 and pitch % 8 == 0
    return rows, absent, rows * straddles, sharers, extent


def count(
    facts: Facts, shared: Side, other: Side, area: float, tile_k: int, stages: int,
    tiles: int, rounds: int, bare: float, dear: float,
    beside: int = 1, split: int = 1, slices: int = 1, issuing: float = 1,
) -> Amounts:  # fmt: skip
    """What a grid needs of each resource.

    Args:
        shared, other: the operand that neighbouring blocks are likeliest to share, and the other.
        area, tiles, rounds: the elements of a tile; the tiles in all, and on the busiest SM.
        bare, dear: how far a tile's stores, and its epilogue's other work, stop the tensor cores.
        beside: the blocks that fit an SM.
        issuing: the time to start a k-tile's loads, where one copy for each operand takes 1.
    """
    sms, k, batch, elements, memory_us, _, out_bytes, addend_bytes, *_ = facts
    rows, absent, straddling, sharers, extent = shared
    rows_2, absent_2, straddling_2, sharers_2, extent_2 = other
    parts, both, blocks = split * slices, rows + rows_2, sharers * sharers_2 * split
    steps = -(-k // (tile_k * parts))
    row_mb = 2e-6 * steps * tile_k  # one row of one tile
    mean, busiest = row_mb * tiles / sms, row_mb * rounds
    fetched, fetched_2 = rows / sharers, rows_2 / sharers_2
    plain = (fetched if sharers == 1 else 0) + (fetched_2 if sharers_2 == 1 else 0)
    # Plain blocks take one SM of every pair first.
    paired = row_mb * (rounds - (blocks == 1 and tiles <= (rounds - 0.5) * sms))
    # Each further cluster that reads a row halves the chance that all are on one side of L2.
    further, further_2 = (extent_2 - 1) // (rows_2 * sharers), (extent - 1) // (rows * sharers_2)
    twice = 2e-6 * k * batch * (extent * (1 - 0.5**further) + extent_2 * (1 - 0.5**further_2))
    results = 1e-6 * area / split
    tile_mb = results * (4 if slices > 1 else out_bytes + addend_bytes)
    idle = 1 - tiles / sms if tiles < sms else 0
    crowding = ((tiles - 1) % (beside * sms) + 1) / sms + 1 - beside
    # In the order of `Terms`. Keywords would double the time of this, the planner's inner loop.
    return (
        busiest * area / 2, rounds, (rounds - 1) * tile_mb * bare, (rounds - 1) * results * dear,

        rounds * steps * issuing, busiest * both,
        busiest * both + paired * (both if split > 1 else rows_2),
        busiest * (absent + absent_2 + both * (1 - k / (steps * tile_k * parts))), rounds * tile_mb,

        mean * plain, mean * (fetched + fetched_2 - plain),
        mean * (straddling / sharers + straddling_2 / sharers_2),

        -(-rounds // beside) * steps / (stages - 1),

        memory_us, twice, memory_us * idle,
        memory_us * (rounds * sms / tiles - 1) * (rounds > beside),

        1, mean * area / 2, mean * (fetched + fetched_2), blocks - 1, crowding * (crowding > 0),
        idle, tile_mb, results * dear, rounds * 4 * results * (split - 1),
        slices > 1, 4e-6 * elements * slices * (slices > 1),
    )  # fmt: skip


def microseconds(amounts: Amounts, rates: Terms) -> float:
    """Plain arithmetic, so that the fit can run it on tensors."""
    us = tuple(map(mul, amounts, rates))
    cores, loads, l2, memory = sum(us[:4]), sum(us[4:9]), sum(us[9:12]), sum(us[13:17])
    # Limits that come close to each other overlap badly, so "slowest" is a 4-norm.
    slowest: float = (cores**4 + loads**4 + l2**4 + us[12] ** 4 + memory**4) ** 0.25
    return slowest + sum(us[17:])
