"""Estimates how long a configuration of a Hopper kernel takes.

    time = the slowest of (tensor cores, loads, L2, latency, memory) + what nothing hides

A family describes its grid, `count` works out how much of each resource that needs, and the
family's `RATES` price each unit. benchmarks/fit_planner.py fits them to timings of random shapes.
"""

import functools
from operator import mul
from typing import NamedTuple

from gemmladder.activations import ACTIVATIONS
from gemmladder.blocks.budget import LINE_BYTES
from gemmladder.lesson import EITHER_MAJOR
from gemmladder.planning import slicing
from gemmladder.planning.device import Device
from gemmladder.planning.problem import Matrix, Problem, is_further_result

_ELEMENT_STORES = 1.7e6  # bytes of an unaligned result that cost a microsecond more
_SUM_BYTES = 4  # partial sums are fp32


class Terms(NamedTuple):
    """The kinds of work. A family's rates are the microseconds that one unit of each takes."""

    # The tensor cores of the busiest SM
    macs: float  # in millions
    tiles: float
    exposed_mb: float  # the results whose stores no main loop hides
    epilogue_work: float  # in millions: weighted for a smooth activation, an addend or odd rows
    # The busiest SM's loads and stores
    steps: float
    loaded_mb: float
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
    underfilled_us: float  # too few SMs keep too few loads in flight
    uneven_us: float  # the SMs that have one tile more read on alone
    # On top of the slowest of those
    launch: float
    mean_l2_mb: float  # which costs power, and so lowers the clock
    cluster: float  # the other blocks that each must keep in step with
    crowding: float  # the share of the SMs on which the next kernel cannot start early
    unused_sms: float  # the share that has no block
    last_mb: float  # the last tile's result
    last_epilogue: float
    # Only for a kernel that splits K
    exchanged_mb: float = 0  # partial sums that the busiest block receives
    second_kernel: float = 0  # 1 with a workspace
    workspace_mb: float = 0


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
    in_bytes: int  # for each element of A and B
    out_bytes: int  # the same, of the result
    addend_bytes: int  # the same, of all the epilogue's other matrices; a bias counts as nothing
    smooth: float  # the epilogue's arithmetic: 1 for a smooth activation
    unaligned: bool  # whether the result must be stored element by element
    read_bytes: int  # the part of `addend_bytes` that is read
    calls: bool  # whether the epilogue calls a subroutine, which takes a few more registers


def is_thin(few: int, k: int) -> bool:
    """Whether most of what TMA writes to shared memory would be the zeros past an edge."""
    return k <= 32 or (few <= 16 and k < 512)


def facts_of(problem: Problem, device: Device) -> Facts:
    activation, expression = problem.formula.activation, problem.expression
    smooth = float(activation is not None and ACTIVATIONS[activation].smooth)
    if expression:  # alpha, beta and ReLU count as nothing, and a smooth activation is about 12
        smooth = max(expression.instructions - 4, 0) / 12
    calls = bool(expression and expression.is_long)
    return _facts_of(tuple(problem.operands.items()), smooth, calls, device)


@functools.lru_cache(maxsize=1)  # each family asks in turn
def _facts_of(
    operands: tuple[tuple[str, Matrix], ...], smooth: float, calls: bool, device: Device
) -> Facts:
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
        a.itemsize, d.itemsize, read + written, smooth, unaligned, read, calls,
    )  # fmt: skip


Side = tuple[int, float, float, int, int]
"""An operand's rows in a tile: all, the absent, the straddling; the blocks per load; its extent."""


def side(x: Matrix, rows: int, sharers: int = 1, box: int | None = None) -> Side:
    """If `x` is not K-major, TMA takes a whole line's time for each `box` of its rows."""
    (extent, _, _), (down, across, _), line = x.shape, x.strides, LINE_BYTES // x.itemsize
    absent = rows - extent if rows > extent else 0
    if across != 1:
        absent += -(-rows // (box or line)) * line - rows
    pitch = down + across - 1  # as one of them is 1. Any that is not whole vectors is repacked.
    straddles = pitch > line and pitch % line != 0 and pitch % x.vector == 0
    return rows, absent, rows * straddles, sharers, extent


def count(
    facts: Facts, shared: Side, other: Side, area: float, tile_k: int, stages: int,
    tiles: int, waves: int, exposed: float, epilogue: float,
    occupancy: int = 1, split: int = 1, slices: int = 1, issuing: float = 1, hidden: float = 0,
) -> Amounts:  # fmt: skip
    """What a grid needs of each resource.

    Args:
        shared, other: the operand that neighbouring blocks are likeliest to share, and the other.
        area, tiles, waves: the elements of a tile; the tiles in all, and on the busiest SM.
        exposed, epilogue: how far a tile's stores, and its other work, stop the tensor cores.
        occupancy: the blocks that fit an SM.
        issuing: the time to start a k-tile's loads, where one copy for each operand takes 1.
        hidden: the share of that other work which the next tile's main loop hides.
    """
    sms, k, batch, elements, memory_us, _, in_bytes, out_bytes, addend_bytes, *_ = facts
    rows, absent, straddling, sharers, extent = shared
    rows_2, absent_2, straddling_2, sharers_2, extent_2 = other
    parts, both, blocks = split * slices, rows + rows_2, sharers * sharers_2 * split
    steps = -(-k // (tile_k * parts))
    row_mb = 1e-6 * in_bytes * steps * tile_k  # one row of one tile
    mean, busiest = row_mb * tiles / sms, row_mb * waves
    fetched, fetched_2 = rows / sharers, rows_2 / sharers_2
    plain = (fetched if sharers == 1 else 0) + (fetched_2 if sharers_2 == 1 else 0)
    # Each further cluster that reads a row halves the chance that all are on one side of L2.
    further, further_2 = (extent_2 - 1) // (rows_2 * sharers), (extent - 1) // (rows * sharers_2)
    rows_twice = extent * (1 - 0.5**further) + extent_2 * (1 - 0.5**further_2)
    results = 1e-6 * area / split
    tile_mb = results * (_SUM_BYTES if slices > 1 else out_bytes + addend_bytes)
    unused = 1 - tiles / sms if tiles < sms else 0
    crowding = ((tiles - 1) % (occupancy * sms) + 1) / sms + 1 - occupancy
    # In the order of `Terms`. Keywords would double the time of this, the planner's inner loop.
    return (
        busiest * area / in_bytes, waves, (waves - 1) * tile_mb * exposed,
        (waves - 1) * results * epilogue * (1 - hidden),

        waves * steps * issuing, busiest * both,
        busiest * (absent + absent_2 + both * (1 - k / (steps * tile_k * parts))), waves * tile_mb,

        mean * plain, mean * (fetched + fetched_2 - plain),
        mean * (straddling / sharers + straddling_2 / sharers_2),

        -(-waves // occupancy) * steps / (stages - 1),

        memory_us, 1e-6 * in_bytes * k * batch * rows_twice, memory_us * unused,
        memory_us * (waves * sms / tiles - 1) * (waves > occupancy),

        1, mean * (fetched + fetched_2), blocks - 1, crowding * (crowding > 0), unused, tile_mb,
        results * epilogue,

        waves * _SUM_BYTES * results * (split - 1), slices > 1,
        1e-6 * _SUM_BYTES * elements * slices * (slices > 1),
    )  # fmt: skip


def microseconds(amounts: Amounts, rates: Terms) -> float:
    """Plain arithmetic, so that the fit can run it on tensors."""
    us = tuple(map(mul, amounts, rates))
    cores, loads, l2, memory = sum(us[:4]), sum(us[4:8]), sum(us[8:11]), sum(us[12:16])
    # Limits that come close to each other overlap badly, so "slowest" is a 4-norm.
    slowest: float = (cores**4 + loads**4 + l2**4 + us[11] ** 4 + memory**4) ** 0.25
    return slowest + sum(us[16:])
