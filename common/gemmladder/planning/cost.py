"""Estimates how long a Hopper configuration takes, from waves, bytes and the count of SMs.

    time = start + the slowest of (tensor cores, an SM's loads, L2, memory) + finish

`count` works out how much of each resource a configuration needs, and `RATES` prices each unit.
benchmarks/fit_planner.py fits the rates to timings of randomly drawn shapes.
"""

from math import ceil
from typing import NamedTuple

from gemmladder.planning.device import Device
from gemmladder.planning.menu import PERSISTENT, Choice, count_tiles, resident_clusters
from gemmladder.planning.problem import Problem


class Terms(NamedTuple):
    """Amounts of work, or the microseconds that one unit of each takes."""

    # The tensor cores
    busiest_macs: float  # in millions, on the SM that has the most tiles
    mean_macs: float  # on the mean SM: at the power limit, idle SMs raise the others' clock
    mean_l2_mb: float  # and so does moving fewer bytes
    lone_k_tiles: float  # k-tiles of a lone warpgroup, whose gaps no other warpgroup fills
    bare_epilogue_mb: float  # epilogues that no main loop hides, but for the last
    # The other limits
    busiest_mb: float  # what the busiest SM loads and stores
    l2_mb: float  # what all SMs load and store, for each SM
    memory_us: float  # every byte once, at the memory's peak rate
    # Start and finish
    launch: float
    late_start: float  # 1 if a block leaves no room for the next kernel's
    cluster: float  # 1 if blocks must find each other
    last_epilogue_mb: float
    exchanged_mb: float  # partial sums that the busiest block receives
    second_kernel: float  # 1 with a workspace


RATES = Terms(
    busiest_macs=0.13,
    mean_macs=0.04,
    mean_l2_mb=1.0,
    lone_k_tiles=0.03,
    bare_epilogue_mb=15.0,
    busiest_mb=9.5,
    l2_mb=11.0,
    memory_us=1.08,
    launch=1.2,
    late_start=0.5,
    cluster=0.4,
    last_epilogue_mb=20.0,
    exchanged_mb=30.0,
    second_kernel=2.5,
)

_SHARPNESS = 4  # limits that come close to each other overlap badly, so "slowest" is a 4-norm
_HALF_AN_SM = 112 * 1024  # of shared memory


def estimate(problem: Problem, device: Device, choice: Choice) -> float:
    return microseconds(count(problem, device, choice), RATES)


def microseconds(amounts: Terms, rates: Terms) -> float:
    """Plain arithmetic, so that the fit can run it on tensors."""
    us = Terms(*(amount * rate for amount, rate in zip(amounts, rates, strict=True)))
    tensor_cores = (
        us.busiest_macs + us.mean_macs + us.mean_l2_mb + us.lone_k_tiles + us.bare_epilogue_mb
    )
    limits = (tensor_cores, us.busiest_mb, us.l2_mb, us.memory_us)
    slowest: float = sum(limit**_SHARPNESS for limit in limits) ** (1 / _SHARPNESS)
    start = us.launch + us.late_start + us.cluster
    return start + slowest + us.last_epilogue_mb + us.exchanged_mb + us.second_kernel


def count(problem: Problem, device: Device, choice: Choice) -> Terms:
    """What `choice` needs of each resource."""
    constants, persistent = choice.constants, choice.lesson == PERSISTENT
    tile_m, tile_n, tile_k = (constants[name] for name in ("TILE_M", "TILE_N", "TILE_K"))
    sharing, split, slices = (constants.get(name, 1) for name in ("CLUSTER", "SPLIT", "SLICES"))
    ping_pong = constants.get("PING_PONG", False)

    clusters = count_tiles(problem, sharing * tile_m, tile_n) * slices
    waves = ceil(clusters / resident_clusters(device, sharing * split))
    blocks_per_sm = count_tiles(problem, tile_m, tile_n) * split * slices / device.sms
    k_tiles = ceil(ceil(problem.mnkl[2] / tile_k) / (split * slices))

    # For one block and one tile, in millions
    macs = tile_m * tile_n * k_tiles * tile_k / 1e6
    loads = 2 * (tile_m + tile_n) * k_tiles * tile_k / 1e6
    l2_loads = 2 * (tile_m + tile_n / sharing) * k_tiles * tile_k / 1e6
    epilogue = tile_m * tile_n * _epilogue_weight(problem) / split / 1e6
    hidden = ping_pong or (persistent and _epilogue_weight(problem) == 2)

    roomy = not persistent and 2 * (tile_m + tile_n) * tile_k * constants["STAGES"] <= _HALF_AN_SM
    matrices = (problem.a, problem.b, problem.c, problem.d)
    return Terms(
        busiest_macs=waves * macs,
        mean_macs=blocks_per_sm * macs,
        mean_l2_mb=blocks_per_sm * l2_loads,
        lone_k_tiles=waves * k_tiles * (ping_pong or (not persistent and tile_n == 64)),
        bare_epilogue_mb=0 if hidden else (waves - 1) * epilogue,
        busiest_mb=waves * (loads + epilogue),
        l2_mb=blocks_per_sm * (l2_loads + epilogue),
        memory_us=sum(x.distinct_bytes for x in matrices if x) / device.bytes_per_us,
        launch=1,
        late_start=0 if roomy else 1 if persistent else waves,
        cluster=sharing * split > 1,
        last_epilogue_mb=epilogue,
        exchanged_mb=waves * 4 * tile_m * tile_n * (split - 1) / split / 1e6,
        second_kernel=slices > 1,
    )


def _epilogue_weight(problem: Problem) -> int:
    """The bytes that the epilogue moves for each element, with its other work counted as more."""
    c, d = problem.c, problem.d
    addend = c.itemsize if c and all(c.strides[:2]) else 0
    smooth_activation = problem.activation not in (None, "relu")
    unaligned = not d.aligned or d.shape[1] % d.vector != 0 or d.strides[0] % d.vector != 0
    return d.itemsize + addend + 2 * smooth_activation + 4 * unaligned
