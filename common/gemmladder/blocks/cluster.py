"""Split-K within a cluster, as lesson 14 teaches it: who takes which k-tiles, and how sums meet.

The kernel computes D^T. Each warp ends with partial sums for a strip of it, and one block of the
cluster owns that strip. The others store their sums in its shared memory, in its inbox:

    registers --st.async--> the owner's inbox --added by rank--> epilogue --stmatrix, TMA--> D
"""

import math
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import cpasync
from cutlass.tensor_utils import LayoutEnum

from gemmladder.blocks import budget
from gemmladder.blocks.hopper import (
    init_stages,
    make_smem_layout,
    my_values,
    store_matrices,
    swizzled_view,
    tma_partition,
    wait_for_cluster,
)
from gemmladder.epilogue import Epilogue, gather
from gemmladder.lesson import require

MAX_SPLIT = 8  # the largest portable cluster


class Tile(NamedTuple):
    """A kernel's TILE_M, TILE_N, TILE_K and STAGES."""

    m: int
    n: int
    k: int
    stages: int
    input_bytes: int  # of an element of A or B

    @property
    def warps(self) -> int:
        """The consumers. Each holds a strip of D^T: 16 x TILE_M."""
        return self.n // 16

    @property
    def strip_bytes(self) -> int:
        return 4 * 16 * self.m

    @property
    def inbox_strips(self) -> int:
        return max(-(-self.warps // split) * split for split in range(1, MAX_SPLIT + 1))

    @property
    def buffer_bytes(self) -> int:
        stage = budget.stage_bytes(self.m, self.n, self.k, self.input_bytes)
        return max(self.stages * stage, self.inbox_strips * self.strip_bytes)

    @property
    def box(self) -> tuple[int, int]:
        """A few rows, as wide as the swizzle: see lesson 14's `load_boxes`."""
        return self.m // 4 if self.m % 32 == 0 else 8, math.gcd(self.k, 128 // self.input_bytes)


def require_constants(tile: Tile, split: int, slices: int, prefetch_mb: int, lead: int) -> None:
    require(tile.m in range(16, 257, 16), "TILE_M must be a multiple of 16, up to WGMMA's 256")
    require(tile.n in (64, 128), "TILE_N must be 64 or 128: one or two warpgroups of 64 columns")
    require(tile.k in range(16, 257, 16), "TILE_K must be a multiple of 16, up to TMA's 256")
    require(tile.stages >= 2, "STAGES must be at least 2: one to multiply and one to fill")
    require(tile.buffer_bytes <= budget.BLOCK_BYTES, "the stages overflow shared memory: use fewer")
    require(1 <= split <= MAX_SPLIT, f"SPLIT is the size of a cluster: 1 to {MAX_SPLIT} blocks")
    require(1 <= slices <= 256, "SLICES must be 1 to 256")
    require(0 <= prefetch_mb <= 64 and lead >= 1, "PREFETCH_MB must be 0 to 64, and LEAD 1 or more")


class Shared(NamedTuple):
    """The block's shared memory."""

    tile: Tile
    sA: cute.Tensor  # (TILE_M, TILE_K, STAGES)
    sB: cute.Tensor  # (TILE_N, TILE_K, STAGES)
    inbox: cute.Tensor  # (4, 32 lanes, TILE_M / 8, strips): others' sums, over the drained stages
    full: cute.Pointer  # a barrier for each stage: its tiles have arrived
    empty: cute.Pointer  # a barrier for each stage: its tiles have been read
    inbox_full: cute.Pointer  # a barrier for each warp: the other blocks' sums have arrived


class Work(NamedTuple):
    """One block's part of the product."""

    tile_m: Int32
    tile_n: Int32
    strips_back: Int32  # at the edge, the tile moves back by so many: see lesson 13
    batch: Int32
    out_batch: Int32  # each slice has a result of its own
    part: Int32  # it takes the k-tiles part, part + parts, and so on
    parts: Int32
    steps: Int32  # how many those are: with a short K, perhaps none


def count_tiles(tile: Tile, shape: cute.Shape) -> cute.Shape:
    """The tiles along M, along N and along the batch."""
    return cute.ceil_div(shape, (tile.m, tile.n, 1))


def find_work(tile: Tile, shape: cute.Shape, k: Int32, split: Int32, slices: Int32) -> Work:
    """A tile's blocks take its k-tiles in turn, so together they read long runs of each row."""
    tile_m, tile_n, out_batch = cute.idx2crd(cute.arch.cluster_idx()[0], count_tiles(tile, shape))
    part, parts = out_batch % slices * split + cute.arch.block_idx_in_cluster(), slices * split
    steps = (cute.ceil_div(k, tile.k) - part + parts - 1) // parts
    first = tile_n * tile.warps  # of its strips
    past_the_edge = first + tile.warps - cute.ceil_div(shape[1], 16)
    strips_back = cutlass.max(cutlass.min(past_the_edge, first), 0)
    return Work(tile_m, tile_n, strips_back, out_batch // slices, out_batch, part, parts, steps)


@cute.jit
def init_barriers(shared: Shared, lanes: cutlass.Constexpr[int] = 1) -> None:
    """So many `lanes` of each consumer warp say that a stage has been read."""
    if cute.arch.thread_idx()[0] == 0:
        init_stages(shared.full, shared.empty, shared.tile.stages, 1, lanes * shared.tile.warps)
        for warp_idx in cutlass.range_constexpr(shared.tile.warps):
            cute.arch.mbarrier_init(shared.inbox_full + warp_idx, 1)
        cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()  # nobody may use a barrier before it exists


def sync_cluster() -> None:
    """Every block has finished with its shared memory, so the others may write there.

    A plain release at cluster scope would wait for global memory too, and `sync_restrict` does not.
    """
    cute.arch.inline_ptx("fence.release.sync_restrict::shared::cta.cluster;")
    cute.arch.cluster_arrive_relaxed()
    cute.arch.cluster_wait()


def inbox_slot(shared: Shared, sender: Int32, lane: Int32, split: Int32) -> cute.Tensor:
    """Where the block of rank `sender` puts a lane's sums for this warp, as (4, TILE_M / 8)."""
    return shared.inbox[None, lane, None, cute.arch.warp_idx() // split * split + sender]


def send_sums(acc: cute.Tensor, shared: Shared, owner: Int32, split: Int32) -> None:
    """Store this warp's strip in the inbox of the block that owns it, which counts the bytes."""
    target = inbox_slot(shared, cute.arch.block_idx_in_cluster(), cute.arch.lane_idx(), split)
    arrived = shared.inbox_full + cute.arch.warp_idx()
    words = cute.recast_tensor(acc, Int32)
    for group in range(shared.tile.m // 8):
        four = tuple(words[4 * group + i] for i in range(4))
        cute.arch.store_async_dsmem(target[None, group].iterator, four, arrived, owner)


@cute.jit
def add_sums(acc: cute.Tensor, shared: Shared, split: Int32) -> None:
    """Add the other blocks' strips to this warp's, in the order of their ranks."""
    arrived = shared.inbox_full + cute.arch.warp_idx()
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive_and_expect_tx(arrived, (split - 1) * shared.tile.strip_bytes)
    wait_for_cluster(arrived, 0)

    for sender in cutlass.range(split, unroll=1):
        if sender != cute.arch.block_idx_in_cluster():
            theirs = cute.make_rmem_tensor((4, shared.tile.m // 8), Float32)
            cute.autovec_copy(inbox_slot(shared, sender, cute.arch.lane_idx(), split), theirs)
            acc.store(acc.load() + theirs.load().reshape(acc.shape))


def strip_of(mXt: cute.Tensor, tile: Tile, work: Work) -> cute.Tensor:
    """This warp's strip of an (N, M, L) tensor. A neighbour's wraps around, to past the edge."""
    strip = (cute.arch.warp_idx() + tile.warps - work.strips_back) % tile.warps
    row = work.tile_n * tile.warps + strip
    return cute.local_tile(mXt, (16, tile.m), (row, work.tile_m, work.out_batch))


def stage_result(result: cute.TensorSSA, sDt: cute.Tensor) -> None:
    """A strip, from registers to shared memory, where it lies as D's rows do."""
    lane, dtype = cute.arch.lane_idx(), sDt.element_type
    tCrD = cute.make_rmem_tensor((2, 2, cute.size(sDt, mode=[1]) // 8), dtype)
    tCrD.store(result.to(dtype).reshape(tCrD.shape))
    if dtype.width == 32:
        # A warp stores to four even rows of D, or four odd ones, and those share half of the banks.
        # So the odd lanes take their two rows in the opposite order.
        first, second = tCrD[0, None, None].load(), tCrD[1, None, None].load()
        odd = cute.full_like(first, lane % 2 == 1, cutlass.Boolean)
        my_values(sDt)[lane % 2, None, None].store(cute.where(odd, second, first))
        my_values(sDt)[1 - lane % 2, None, None].store(cute.where(odd, first, second))
    else:
        store_matrices(tCrD, sDt, transpose=True)


@cute.jit
def store_by_rows(sDt: cute.Tensor, mDt: cute.Tensor, corner: cute.Coord) -> None:
    """Write a strip that TMA cannot: each half-warp takes a row of D, so its stores coalesce."""
    first_n, first_m, batch = corner
    n, height = cute.arch.lane_idx() % 16, cute.size(sDt, mode=[1])
    if first_n + n < mDt.shape[0]:
        for m in range(cute.arch.lane_idx() // 16, cutlass.min(height, mDt.shape[1] - first_m), 2):
            mDt[first_n + n, first_m + m, batch] = sDt[n, m]


def write_strip(
    acc: cute.Tensor, mCt: cute.Tensor | None, mDt: cute.Tensor, d: cpasync.TmaInfo | None,
    shared: Shared, work: Work, split: Int32, epilogue: Epilogue,
) -> None:  # fmt: skip
    """The epilogue of a warp that owns its strip."""
    cDt = strip_of(cute.make_identity_tensor(mDt.shape), shared.tile, work)
    addend = gather(mCt, my_values(cDt))  # in flight while the sums arrive
    add_sums(acc, shared, split)

    # Nobody sends to a block's own slot, so the result can go there.
    layout = make_smem_layout(mDt.element_type, LayoutEnum.COL_MAJOR, (16, shared.tile.m))
    spare = inbox_slot(shared, cute.arch.block_idx_in_cluster(), 0, split).iterator
    sDt = swizzled_view(spare, mDt.element_type, layout)
    stage_result(epilogue(acc.load(), addend), sDt)
    cute.arch.fence_proxy("async.shared", space="cta")  # TMA must see this thread's writes
    cute.arch.sync_warp()  # and the other lanes'

    if d is not None:
        tDsD, tDgD = tma_partition(d, sDt, strip_of(d.tma_tensor, shared.tile, work))
        with cute.arch.elect_one():  # unlike a load, a store does not elect a thread by itself
            cute.copy(d.atom, tDsD, tDgD)  # drops whatever lies past the edge
            cute.arch.cp_async_bulk_commit_group()
            cute.arch.cp_async_bulk_wait_group(0, read=True)  # shared memory must outlive the read
    else:
        store_by_rows(sDt, mDt, cDt[0])
