"""Lesson 16: a few rows or columns, dot products, and batches of small matrices.

Rules pick a few tiles and a team for each. The estimate then takes the slowest of four limits:
instructions, L1, the latency of a worker's loads, and memory.
"""

from collections.abc import Iterator
from typing import NamedTuple

from gemmladder.catalog import Constants
from gemmladder.lesson import VECTOR_BYTES
from gemmladder.planning import cost, slicing
from gemmladder.planning.device import Device
from gemmladder.planning.family import Choice, is_half_on_hopper
from gemmladder.planning.placement import next_power_of_two
from gemmladder.planning.problem import Matrix, Problem

LESSON = "16-skinny"


class Tile(NamedTuple):
    """One worker's tile, as the lesson's constants."""

    tile_m: int
    tile_n: int
    tile_k: int
    blocks_per_sm: int
    tensor_cores: bool = False
    alignment: int = VECTOR_BYTES

    @property
    def constants(self) -> Constants:
        return dict(zip(_NAMES, self, strict=True))


class Team(NamedTuple):
    across: int
    split: int
    slices: int


_DOT, _ROW = Tile(1, 1, 16, 4), Tile(1, 4, 8, 3)
_FOUR_ROWS, _EIGHT_ROWS = Tile(4, 4, 4, 3), Tile(8, 4, 4, 2)
_SMALL_MMA = Tile(16, 16, 16, 6, tensor_cores=True)
_WIDE_MMA = Tile(16, 32, 32, 2, tensor_cores=True)
_SQUARE_MMA = Tile(32, 32, 32, 2, tensor_cores=True)
_NAMES = tuple(map(str.upper, Tile._fields))
TILES = tuple(
    tile.constants
    for tile in (_DOT, _ROW, _FOUR_ROWS, _EIGHT_ROWS, _SMALL_MMA, _WIDE_MMA, _SQUARE_MMA)
)

_THREADS, _MAX_SLICES = 256, 256

# Microseconds on an H100
_LAUNCH, _SECOND_KERNEL, _PER_PARTIAL_SUM = 0.85, 1.6, 1.5e-5
_PER_WARP, _PER_LOAD, _PER_MULTIPLY, _PER_SHUFFLE = 0.05, 1.4e-3, 2e-4, 6.4e-4  # of an SM's issue
_PER_LOADED_LINE, _PER_STORED_SECTOR = 2.9e-4, 9e-4  # of its L1
_STEP_LATENCY, _LOAD_LATENCY, _SHUFFLE_LATENCY = 0.45, 0.017, 0.011  # that a worker waits


def serves(problem: Problem, device: Device, asked_for: bool) -> bool:
    m, n, k, batch = problem.mnkl
    few, many = (m, n) if m < n else (n, m)
    if few * k * batch == 0:
        return False
    if asked_for or k <= 4:
        return True
    if problem.a.itemsize == 4:
        # A tiled kernel would cut a small result's K into slices, and need a second launch.
        is_small = m * n * batch <= 2**16 and 128 < k <= 2**11
        return few <= 16 or many <= 32 or k <= 8 or is_small
    in_place = _is_aligned(problem.a if m > n else problem.b)  # or a tiled kernel copies it first
    if is_half_on_hopper(problem, device):  # its tiled kernels have prices to compare with
        if (not in_place and few <= 128) or (cost.is_thin(few, k) and few <= 64):
            return True
        if k <= 32 and not _is_aligned(problem.d):
            return True
    if few > 32 and many > 128:
        return False
    if not in_place:
        return few <= 16 or many <= 128 or batch > 1
    if batch > 1:
        return few <= 32 or many <= 64
    # TMA reads an aligned matrix at the memory's speed, however few rows it is multiplied by.
    decoding = is_half_on_hopper(problem, device) and min(many, k) >= 64
    return not decoding and (few <= 16 or many <= 64)


def choices(problem: Problem, device: Device) -> Iterator[Choice]:
    m, n, k, _ = problem.mnkl
    a, b, d = problem.a, problem.b, problem.d
    memory_us, alignments = slicing.memory_us(problem, device), _alignments(a, b, d)
    overlap = device.launch_constants

    for turned in _turns(m, n, k):
        operands = (b, a, d.transposed()) if turned else (a, b, d)
        shapes = _tiles(*operands[2].shape[:2], k, half=a.itemsize == 2)
        for tile in [it._replace(alignment=size) for it in shapes for size in alignments]:
            for team in _teams(tile, *operands[:2], device):
                settings = {"ACROSS": team.across, "SPLIT": team.split, "SLICES": team.slices}
                us = _estimate(tile, team, *operands, device, memory_us)
                yield Choice(LESSON, {**tile.constants, **overlap}, settings, us, None, turned)


def _turns(m: int, n: int, k: int) -> tuple[bool, ...]:
    """Whether to compute the transposed product, which puts few columns down the tile.

    With a short K many of the bytes are the result's, which is best written along its rows.
    """
    if m <= n or n > 32:
        return (False,)
    return (True, False) if n >= 4 and k <= 16 * n else (True,)


def _tiles(m: int, n: int, k: int, half: bool) -> Iterator[Tile]:
    """The tiles that pad the product least."""
    if half and max(m, n) > 4 and min(m, k) > 1:
        yield _SMALL_MMA if min(n, k) <= 16 else _WIDE_MMA if m <= 16 else _SQUARE_MMA
    if m <= 2 and k > 4:
        yield _DOT if n <= 2 and k > 8 else _ROW
    elif m <= 4:
        yield _FOUR_ROWS if m > 1 else _ROW
    elif not half or k <= 4:
        yield from (_FOUR_ROWS, _EIGHT_ROWS)
    elif k <= 8:
        yield _FOUR_ROWS


def _teams(tile: Tile, a: Matrix, b: Matrix, device: Device) -> Iterator[Team]:
    """A team whose loads coalesce, grown along K until the SMs are full, and then in slices."""
    (m, k, batch), n = a.shape, b.shape[0]
    columns, steps = -(-n // tile.tile_n), -(-k // tile.tile_k)
    workers = _THREADS // 32 if tile.tensor_cores else _THREADS  # of a block
    if tile.tensor_cores:
        across, split = 1, 1
    elif b.strides[1] <= b.strides[0] and k > max(2 * tile.tile_k, min(m, n, 128)):
        most = min(32 // tile.tile_m, 8) if _is_aligned(b, tile.alignment) else 32
        across, split = 1, min(next_power_of_two(steps), most)
    else:
        across, split = min(next_power_of_two(columns), 32), 1

    room = device.sms * tile.blocks_per_sm * workers
    tiles = -(-m // tile.tile_m) * columns * batch
    # Adding the parts costs as much as a few steps for each of a thread's sums.
    longest = max(2 * tile.tile_m * tile.tile_n * workers // _THREADS, 8)
    while split < steps and ((idle := 2 * tiles * split <= room) or steps > longest * split):
        if across * split == workers:
            if across * b.itemsize <= 32 or not idle:
                break
            across //= 2
        split *= 2
    steps = -(-steps // split)
    slices = max(min(room // (tiles * split), steps, _MAX_SLICES), 1)
    if slices <= 4 or steps <= 8:
        yield Team(across, split, 1)
    if slices > 1 and steps > 2:
        yield Team(across, split, slices)


def _estimate(
    tile: Tile, team: Team, a: Matrix, b: Matrix, d: Matrix, device: Device, memory_us: float
) -> float:
    (tile_m, tile_n, tile_k, resident, tensor_cores, _), (across, split, slices) = tile, team
    (m, n, batch), k, worker = d.shape, a.shape[1], 32 if tensor_cores else 1
    threads = -(-m // tile_m) * -(-n // (tile_n * across)) * batch * across * split * worker
    blocks = -(-threads // _THREADS) * slices
    blocks_per_sm, steps = -(-blocks // device.sms), -(-k // (tile_k * split * slices))
    warps, waves = blocks_per_sm * _THREADS // 32, -(-blocks_per_sm // resident)

    loads, lines, sectors = _accesses(tile, team, a, b, d)
    sums = tile_m * tile_n // worker
    multiplies = sums * tile_k / (16 if tensor_cores else 1)
    shuffles = sums * (2 * (split > 1) if tensor_cores else split.bit_length() - 1)

    step_us = loads * _PER_LOAD + multiplies * _PER_MULTIPLY
    issue_us = warps * (_PER_WARP + steps * step_us + shuffles * _PER_SHUFFLE)
    l1_us = warps * (steps * lines * _PER_LOADED_LINE + sectors * _PER_STORED_SECTOR)
    wait_us = steps * (_STEP_LATENCY + loads * _LOAD_LATENCY) + shuffles * _SHUFFLE_LATENCY
    # Limits that come close to each other overlap badly, so the slowest is a 3-norm.
    cubes = issue_us**3 + l1_us**3 + (waves * wait_us) ** 3 + memory_us**3
    adding_us = _SECOND_KERNEL + slices * m * n * batch * _PER_PARTIAL_SUM if slices > 1 else 0
    return float(_LAUNCH + cubes ** (1 / 3) + adding_us)


def _accesses(tile: Tile, team: Team, a: Matrix, b: Matrix, d: Matrix) -> tuple[int, float, float]:
    """A warp's loads in one step, the cache lines that they touch, and the sectors it stores."""
    (tile_m, tile_n, tile_k, _, tensor_cores, alignment), (across, split, _) = tile, team
    m, n, batch = d.shape
    # How its lanes spread over M, N and K. Those left over go on to the next matrix.
    if tensor_cores:
        patch_m, patch_n, patch_k = tile_m // 8, tile_n // 8, tile_k // 4
        down, lanes_n, lanes_k, matrices = (min(m, 8), 1), 8, 4, 1
    else:
        patch_m, patch_n, patch_k = tile_m, tile_n, tile_k
        lanes_k = min(split, 32 // across)
        lanes_m = min(32 // (across * lanes_k), -(-m // tile_m))
        lanes_n = across * min(32 // (across * lanes_k * lanes_m), -(-n // (tile_n * across)))
        down, matrices = (lanes_m, tile_m), min(32 // (lanes_m * lanes_n * lanes_k), batch)

    a_runs, b_runs = _runs(a, patch_m, patch_k, alignment), _runs(b, patch_n, patch_k, alignment)
    run_d = _runs(d, 1, patch_n, alignment)[1]
    run_n, along = max(run_d, b_runs[0]), (lanes_k, b_runs[1])
    a_loads = patch_m * patch_k // (a_runs[0] * (a_runs[1] if b_runs != (1, 1) else 1))
    b_loads = patch_n * patch_k // (b_runs[0] * b_runs[1])
    lines = a_loads * _touched(a, 128, down, along, matrices)
    lines += b_loads * _touched(b, 128, (lanes_n, run_n), along, matrices)

    if tensor_cores:  # which store whole rows of their tile
        sectors = min(m, tile_m) * (1 + min(n, tile_n) * d.itemsize / 32) / split
        if run_d == 1 or not _is_aligned(d):  # each is written in parts
            sectors *= 2.5 if run_d == 2 else 1.5
    else:
        stores = min(m, tile_m) * (min(-(-n // across), tile_n) if run_d == 1 else 1)
        sectors = stores * _touched(d, 32, down, (min(lanes_n, n), run_n), matrices)
        sectors *= lanes_k / split * (2 if run_d * d.itemsize == 2 else 1)  # half-words are slower
    return a_loads + b_loads, lines, sectors


def _runs(x: Matrix, rows: int, columns: int, alignment: int) -> tuple[int, int]:
    """The rows and columns that one access moves, of a patch that has so many."""
    (height, width, _), (down, across, _), vector = x.shape, x.strides, alignment // x.itemsize
    if x.aligned and across == 1 and width % vector == down % vector == 0:
        return 1, min(columns, vector)
    if x.aligned and down == 1 and height % vector == across % vector == 0:
        return min(rows, vector), 1
    return 1, 1


def _is_aligned(x: Matrix, alignment: int = VECTOR_BYTES) -> bool:
    return _runs(x, 2, 2, alignment) != (1, 1)


def _alignments(*operands: Matrix) -> set[int]:
    """The widest vector for each matrix that is large enough to matter."""
    most = max(x.distinct_bytes for x in operands)
    return {
        next((size for size in (16, 8, 4) if _is_aligned(x, size)), VECTOR_BYTES)
        for x in operands
        if 2 * x.distinct_bytes >= most
    }


def _touched(
    x: Matrix, size: int, down: tuple[int, int], across: tuple[int, int], matrices: int
) -> float:
    """The pieces of `size` bytes that one access of a warp touches.

    `down` and `across` are its lanes along each mode, and how many elements they are apart.
    """
    modes = (down[1] * x.strides[0], down[0]), (across[1] * x.strides[1], across[0])
    pieces, per_element = 1.0, x.itemsize / size
    for gap, lanes in (*sorted(modes), (x.strides[2], matrices)):
        pieces = min(pieces * lanes, pieces + (lanes - 1) * gap * per_element)
    return pieces
