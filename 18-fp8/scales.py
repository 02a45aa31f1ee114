"""How the scales reach the consumers: through a small ring of their own, which one warp fills.

Scales may have any strides, so TMA cannot describe them. And a consumer has neither the registers
for their addresses nor the time to wait for global memory. So a spare warp copies them to shared
memory with `cp.async`, 4 bytes at a time, and each lane's copies report to an mbarrier.

An entry of the ring holds a scale for each row of a tile, and one for each group of its columns.
Block scales take an entry for every 128 of K. Row scales take one for the whole tile.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from gemmladder.blocks.hopper import Ring, advance, init_stages, transposed
from gemmladder.lesson import require

BLOCK = 128  # a block of B is 128 of K by 128 columns, and a block of A is 128 of K in one row


class Tables(NamedTuple):
    """The scales in global memory. A single scale is a table whose strides are 0."""

    mScaleA: cute.Tensor  # (M, blocks along K, 1), or (M, 1, 1)
    mScaleB: cute.Tensor  # (blocks along N, blocks along K, 1), or (N, 1, 1)

    @property
    def by_block(self) -> bool:
        """Row scales are the same all along K, and their type says so with a static stride."""
        return not cute.is_static(self.mScaleA.stride[1])


class Scales(NamedTuple):
    """The ring, in shared memory."""

    sRows: cute.Tensor  # (rows, entries)
    sGroups: cute.Tensor  # (groups, entries)
    group_n: cutlass.Constexpr[int]  # a group's columns, which share a scale: 1 with row scales
    full: cute.Pointer  # a barrier for each entry: every lane's copies have arrived
    empty: cute.Pointer  # a barrier for each entry: every consumer thread has read it

    @property
    def by_block(self) -> bool:
        return bool(self.group_n > 1)


def make_tables(mScaleA: cute.Tensor, mScaleB: cute.Tensor, promotes: bool) -> Tables:
    tables = Tables(mScaleA, mScaleB)
    require(promotes or not tables.by_block, "block scales need PROMOTE, which applies them")
    return tables


def allocate_scales(tile: tuple[int, int], group_n: int, entries: int, warps: int) -> Scales:
    """The ring, for `warps` consumers. Its barriers are ready when the stages' are."""
    allocator = cutlass.memory.SmemAllocator()
    sRows, sGroups = (
        allocator.allocate_tensor(Float32, cute.make_layout((count, entries)), 16)
        for count in (tile[0], tile[1] // group_n)
    )
    full, empty = allocator.allocate_array(Int64, entries), allocator.allocate_array(Int64, entries)
    init_entries(full, empty, entries, 32 * warps)
    return Scales(sRows, sGroups, group_n, full, empty)


@cute.jit
def init_entries(
    full: cute.Pointer, empty: cute.Pointer,
    entries: cutlass.Constexpr[int], readers: cutlass.Constexpr[int],
) -> None:  # fmt: skip
    if cute.arch.thread_idx()[0] == 64:  # another warp's thread sets up the stages meanwhile
        init_stages(full, empty, entries, 32, readers)


def count_entries(scales: Scales) -> int:
    return int(cute.size(scales.sRows, mode=[1]))


@cute.jit
def copy_scales(
    gScale: cute.Tensor, sScale: cute.Tensor, first: Int32,
    step: cutlass.Constexpr[int] = 1, span: cutlass.Constexpr[int] = 1,
) -> None:  # fmt: skip
    """The scales of every `step`-th row or column from `first`, where `span` of them share one.

    Past the edge this reads the last scale instead, which reaches no result that is stored.
    """
    atom = cute.make_copy_atom(cpasync.CopyG2SOp(), Float32, num_bits_per_copy=32)
    for start in cutlass.range_constexpr(0, cute.size(sScale), 32):
        i = start + cute.arch.lane_idx()
        index = cutlass.min((first + i * step) // span, cute.size(gScale) - 1)
        source, target = (
            cute.local_tile(gScale, (1,), (index,)),
            cute.local_tile(sScale, (1,), (i,)),
        )
        if start + 32 <= cute.size(sScale) or i < cute.size(sScale):
            cute.copy(atom, source, target)


def load_scales(
    tables: Tables, scales: Scales, at: Ring, corner: tuple[Int32, Int32], k_block: Int32
) -> Ring:
    """Start filling the next entry, for the tile whose first row and column are `corner`."""
    k_block = cutlass.min(k_block, tables.mScaleA.shape[1] - 1)  # past K there are only zeros
    gScaleA, gScaleB = (mScale[None, k_block, 0] for mScale in tables)
    span = BLOCK if scales.by_block else 1
    cute.arch.mbarrier_wait(scales.empty + at.stage, at.phase)
    copy_scales(gScaleA, scales.sRows[None, at.stage], corner[0])
    copy_scales(gScaleB, scales.sGroups[None, at.stage], corner[1], scales.group_n, span)
    cute.arch.cp_async_mbarrier_arrive_noinc(scales.full + at.stage)
    return advance(at, count_entries(scales))


def finish_loads() -> None:
    """A warp must outlive its copies."""
    cute.arch.cp_async_commit_group()
    cute.arch.cp_async_wait_group(0)


def my_scales(
    scales: Scales, entry: Int32, tiled_mma: cute.TiledMma, swapped: bool
) -> list[cute.Tensor]:
    """The row's scale and the column's, for each value of this thread's accumulator.

    Strides of 0 spread each kind over a whole tile, which is then partitioned as the result is.
    """
    sRows, sGroups = scales.sRows[None, entry], scales.sGroups[None, entry]
    shape = cute.size(sRows), (scales.group_n, cute.size(sGroups))
    tiles = (
        cute.make_tensor(sRows.iterator, cute.make_layout(shape, stride=(1, (0, 0)))),
        cute.make_tensor(sGroups.iterator, cute.make_layout(shape, stride=(0, (0, 1)))),
    )
    thr_mma = tiled_mma.get_slice(cute.arch.thread_idx()[0])
    return [thr_mma.partition_C(transposed(tile) if swapped else tile) for tile in tiles]


def take_scales(
    scales: Scales, at: Ring, tiled_mma: cute.TiledMma, swapped: bool
) -> tuple[cute.Tensor, Ring]:
    """The next entry, which has arrived, as a factor for each value of the accumulator."""
    tCsRows, tCsGroups = my_scales(scales, at.stage, tiled_mma, swapped)
    factors = cute.make_rmem_tensor(cute.product_each(tCsRows.shape), Float32)
    for i in range(cute.size(factors)):  # the compiler reads a scale once, and merges equal factors
        factors[i] = tCsRows[i] * tCsGroups[i]
    cute.arch.mbarrier_arrive(scales.empty + at.stage)
    return factors, advance(at, count_entries(scales))


def wait_for_block_scales(scales: Scales, at: Ring) -> None:
    if scales.by_block:
        cute.arch.mbarrier_wait(scales.full + at.stage, at.phase)


def have_block_scales(scales: Scales, at: Ring) -> Boolean:
    """Whether that wait would return at once."""
    if scales.by_block:
        return cute.arch.mbarrier_test_wait(scales.full + at.stage, at.phase)
    return Boolean(True)


def take_block_scales(
    scales: Scales, at: Ring, tiled_mma: cute.TiledMma, swapped: bool = False
) -> tuple[cute.Tensor, Ring]:
    """The factors of the next partial sum. With row scales they are all 1."""
    if scales.by_block:
        return take_scales(scales, at, tiled_mma, swapped)
    tCsRows, _ = my_scales(scales, at.stage, tiled_mma, swapped)
    ones = cute.make_rmem_tensor(cute.product_each(tCsRows.shape), Float32)
    ones.fill(1.0)
    return ones, at


def apply_row_scales(
    acc: cute.Tensor, scales: Scales, at: Ring, tiled_mma: cute.TiledMma, swapped: bool = False
) -> Ring:
    """Those are the same all along K, so they wait until the sum is complete."""
    if not scales.by_block:
        cute.arch.mbarrier_wait(scales.full + at.stage, at.phase)
        factors, at = take_scales(scales, at, tiled_mma, swapped)
        for i in range(cute.size(acc)):
            acc[i] *= factors[i]
    return at
