"""Lesson 15: choose the tiles' height at run time, so that the last wave is as full as the others.

A grid works through its tiles in waves, one tile for each SM, and the last wave takes as long as
any other even if it is nearly empty. That loss is called wave quantisation. Smaller tiles would
lose less, but load more. So this kernel makes its tiles just small enough to fill every wave:

- WGMMA's N can be any multiple of 16 up to 256, so the operands trade places as in lesson 14. The
  height of a tile is the N of its WGMMAs, and the main loop holds one for each height;
- cut.py works out the heights, and boxes.py loads a tile of any height with TMA;
- short tiles leave room for more stages, so the count of stages is a run-time value too;
- a tile may end on any row, and leaves during the next tile's main loop: see blocks/any_height.py.

The operand whose rows are cut is called X, and the other W, as in `x @ W.T`. It takes fp16 and bf16
in all four layouts, at any shape, on sm_90a, and writes a result of any strides. Unless K is cut
into slices, each element is summed in the order of lesson 13, so the two give the same bits.
"""

from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup
from cutlass.experimental import primitives
from cutlass.experimental.cuda.tensor_map import TensorMap

from gemmladder.blocks import any_height
from gemmladder.blocks.any_height import Output, Share, Shared, Stages, Tile, issue_wgmmas
from gemmladder.blocks.budget import HALF_BYTES, LINE, LINE_BYTES, UNIT
from gemmladder.blocks.hopper import (
    Ring,
    add_slices,
    advance,
    announce_barriers,
    consumer_start,
    drain,
    init_stages,
    let_next_kernel_start,
    make_wgmma,
    prefetch_descriptors,
    producer_start,
    release,
    transposed,
    unless_sliced,
    wait_for_barriers,
    wait_for_previous_kernel,
)
from gemmladder.blocks.scheduler import Schedule, count_workers, make_schedule, step_back, tile_at
from gemmladder.epilogue import Epilogue, is_row_major
from gemmladder.lesson import (
    ANY_STRIDES,
    EITHER_MAJOR,
    HALF_TYPES,
    HOPPER,
    ROW_MAJOR,
    Access,
    Lesson,
    Roles,
    require,
)

from boxes import Box, describe, load_share
from cut import Cut, make_cut, rows_of

if __name__ == "__main__":  # loads the rest of this file, checks and times it, and exits
    from gemmladder.harness.script import main

    main(__file__)

TILE_M = 256  # the most rows of X in a tile: WGMMA's N
TILE_N = 128  # the rows of W: one consumer warpgroup for every 64
TILE_K = 64
MAX_STAGES = 16
BALANCE_N = False  # whether X is B and not A, so that TILE_M and CLUSTER_M run along N
PANEL = 64  # the rows of X that one copy moves, unless X is K-major
DEFER_STORES = True  # applies where a 16-bit result fits in registers beside the accumulator
DEPENDENT_LAUNCH = True
CLUSTER_M = 1  # blocks above one another, which share their tile of W
CLUSTER_N = 2  # blocks side by side, which share their tile of X
SLICES = 1  # parts of K, each with tiles of its own, for a result too small to fill one wave
HEIGHT_STEP = 1  # heights are multiples of this many units of 16 rows
EXTRA_WAVES = 0  # beyond the fewest that the tallest tiles need
PREFETCH = 0  # k-tiles of B that a block brings into L2 while the previous kernel ends
BAND = 8  # about this many tiles make a band of the scheduler
SMS = 132  # the library passes the GPU's own count

MMA_WARPS = TILE_N // 16
THREADS = 32 * MMA_WARPS + 128
TILE = (TILE_M, TILE_N, TILE_K)
W_BYTES = TILE_N * LINE_BYTES
DEFERS = DEFER_STORES and TILE_N <= 128
HEIGHTS = range(UNIT, TILE_M + 1, UNIT)
PRODUCER_REGISTERS, CONSUMER_REGISTERS = (40, 232) if TILE_N <= 128 else (32, 160)

any_height.require_tile(TILE, MAX_STAGES)
require(TILE_M // 2 + 64 <= CONSUMER_REGISTERS, "three warpgroups have room for a TILE_M of 192")
require(PANEL in (32, 64), "PANEL must be 32 or 64: the width of a swizzle")
require({CLUSTER_M, CLUSTER_N} <= {1, 2, 4, 8}, "CLUSTER_M and CLUSTER_N must be 1, 2, 4 or 8")
require(min(8, SMS) >= CLUSTER_M * CLUSTER_N, "a cluster has at most 8 blocks, and at most SMS")
require(1 <= HEIGHT_STEP <= TILE_M // UNIT, "HEIGHT_STEP must be 1 or more, and fit the tile")
require(min(BAND, SLICES) >= 1, "BAND and SLICES must be at least 1")
require(min(PREFETCH, EXTRA_WAVES) >= 0, "PREFETCH and EXTRA_WAVES must be at least 0")
require(
    max(PREFETCH, EXTRA_WAVES, BAND, SLICES, SMS) < 2**12,
    "SMS and the other counts must be under 4,096",
)


class Work(NamedTuple):
    """What the whole grid has to do."""

    schedule: Schedule
    cut: Cut
    slices: Int32
    k_tiles: Int32  # of each slice
    stages: Stages
    prefetch: Int32


def my_tile(work: Work, position: Int32, output: Output) -> Tile:
    """This block's part of the cluster's tiles at `position`. It may lie past the edge."""
    row, column, batch = tile_at(work.schedule, position)
    (rank_n, rank_m, _), (cluster_n, cluster_m, _) = cute.arch.block_idx(), cute.arch.grid_dim()
    column = column * cluster_n + rank_n
    back = 64 * step_back(column, TILE_N, output.mD.shape[0], 64)
    rows = rows_of(work.cut, row * cluster_m + rank_m)
    return Tile(column * TILE_N - back, column * TILE_N, *rows, batch)


@cute.jit
def load_tiles(
    descriptor: TensorMap, box: Box, share: Share, is_x: cutlass.Constexpr[bool],
    output: Output, shared: Shared, work: Work,
) -> None:  # fmt: skip
    """A small k-tile is multiplied in 256 cycles, so the inner loop does as little as it can."""
    first, stride = cute.arch.block_idx()[2], cute.arch.grid_dim()[2]
    ring, k_step = producer_start(), work.slices * TILE_K  # the slices take the k-tiles in turn

    for position in range(first, work.schedule.positions, stride):
        tile = my_tile(work, position, output)
        row, batch = (tile.first_w, tile.first_x)[is_x], tile.batch // work.slices
        k = (tile.batch - batch * work.slices) * TILE_K
        if position == first:  # as in lesson 14, L2 fills with B while the previous kernel ends
            for step in cutlass.range(work.prefetch * (is_x == BALANCE_N), unroll=1):
                layers = any_height.layers_of(shared, work.stages, ring.stage, is_x * W_BYTES)
                load_share(descriptor, box, share, (row, k + step * k_step, batch), layers)
            wait_for_previous_kernel(DEPENDENT_LAUNCH)

        for _ in cutlass.range(work.k_tiles, unroll=1):
            full = shared.full + ring.stage
            layers = any_height.layers_of(shared, work.stages, ring.stage, is_x * W_BYTES)
            cute.arch.mbarrier_wait(shared.empty + ring.stage, ring.phase)
            # These bytes include what the other blocks send.
            cute.arch.mbarrier_arrive_and_expect_tx(full, box.tile_rows * TILE_K * HALF_BYTES)
            load_share(descriptor, box, share, (row, k, batch), layers, full)
            k, ring = k + k_step, advance(ring, work.stages.number)
    drain(shared.empty, ring, work.stages.number)


@cute.jit
def produce(
    descriptor: TensorMap, box: Box, is_x: cutlass.Constexpr[bool],
    output: Output, shared: Shared, work: Work,
) -> None:  # fmt: skip
    """Keep one operand's part of every stage loading. One thread runs this for W, and one for X."""
    readers = (work.schedule.rows, work.schedule.columns)[is_x]  # the clusters that load a tile
    share = any_height.my_share(is_x, readers)
    if share.blocks == 1:  # plain loads and multicasts get a loop each, which need not choose
        load_tiles(descriptor, box, share._replace(blocks=1), is_x, output, shared, work)
    else:
        load_tiles(descriptor, box, share, is_x, output, shared, work)


@cute.jit
def multiply(
    wgmma: cute.TiledMma, acc: cute.Tensor, shared: Shared, work: Work, ring: Ring,
    begin: Int32, end: Int32, height: Int32, heights: cutlass.Constexpr[range] = HEIGHTS,
) -> Ring:  # fmt: skip
    """Steps `begin` to `end` of a tile's main loop. The last is still running when this returns.

    Each of `heights` gets a loop of its own, and a binary search finds the one for `height`.
    """
    half = len(heights) // 2
    if cutlass.const_expr(half > 0):
        if height < heights[half]:
            ring = multiply(wgmma, acc, shared, work, ring, begin, end, height, heights[:half])
        else:
            ring = multiply(wgmma, acc, shared, work, ring, begin, end, height, heights[half:])
    else:
        for step in cutlass.range(begin, end, unroll=1):
            cute.arch.mbarrier_wait(shared.full + ring.stage, ring.phase)
            issue_wgmmas(wgmma, acc, shared, work.stages, ring.stage, step > 0, heights[0], PANEL)
            warpgroup.wait_group(1)  # this k-tile keeps running; the one before it is done
            if step > 0:
                release(shared.empty, ring.previous)
            ring = advance(ring, work.stages.number)
    return ring


@cute.jit
def consume(wgmma: cute.TiledMma, output: Output, shared: Shared, work: Work) -> None:
    """Multiply and write the block's tiles."""
    first, stride = cute.arch.block_idx()[2], cute.arch.grid_dim()[2]
    acc = cute.make_rmem_tensor(TILE_M // 2, Float32)  # a shorter tile uses the first of these
    slots = any_height.make_slots(shared.slots, output.mD, BALANCE_N)
    tCrD = any_height.make_result(acc, slots)
    pieces, defers = tCrD.shape[2], DEFERS and tCrD.element_type.width == 16
    ring, tile = consumer_start(), my_tile(work, first, output)
    waiting = tile._replace(height=Int32(0))  # no result is waiting yet
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    let_next_kernel_start(DEPENDENT_LAUNCH)

    for position in range(first, work.schedule.positions, stride):
        bias = any_height.prefetch_bias(output, tile)
        if cutlass.const_expr(defers):  # the last tile's pieces leave at even intervals
            step = Int32(0)
            for piece in cutlass.range(pieces + 1, unroll=1):
                end = 1 + piece * (work.k_tiles - 1) // pieces
                ring, step = multiply(wgmma, acc, shared, work, ring, step, end, tile.height), end
                any_height.store_piece(output, tCrD, slots, waiting, piece, BALANCE_N)
        else:
            ring = multiply(wgmma, acc, shared, work, ring, Int32(0), work.k_tiles, tile.height)
        waiting, tile = tile, my_tile(work, position + stride, output)  # while the WGMMAs end
        warpgroup.wait_group(0)
        release(shared.empty, ring.previous)

        any_height.apply_epilogue(output, acc, tCrD, bias, waiting)
        if not defers or position + stride >= work.schedule.positions:
            for piece in cutlass.range(pieces, unroll=1):
                any_height.store_piece(output, tCrD, slots, waiting, piece, BALANCE_N)
    cute.arch.cp_async_bulk_wait_group(0, read=True)  # shared memory must outlive TMA's reads


@cute.kernel
def kernel(
    w: cutlass.GridConstant[TensorMap], x: cutlass.GridConstant[TensorMap], w_box: Box, x_box: Box,
    output: Output, wgmma: cute.TiledMma, work: Work,
) -> None:  # fmt: skip
    warp_idx, shared = cute.arch.warp_idx(), any_height.allocate(TILE, MAX_STAGES)
    if warp_idx == 0:
        primitives.prefetch_tensormap(w.get_ptr())
        primitives.prefetch_tensormap(x.get_ptr())
        prefetch_descriptors(output.d)
    if cute.arch.thread_idx()[0] == 32:
        init_stages(shared.full, shared.empty, MAX_STAGES, 2, MMA_WARPS * cute.arch.cluster_size())
    announce_barriers()

    if warp_idx >= MMA_WARPS:
        cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
        wait_for_barriers()
        with cute.arch.elect_one():
            if warp_idx == MMA_WARPS:
                produce(w, w_box, False, output, shared, work)
            elif warp_idx == MMA_WARPS + 1:
                produce(x, x_box, True, output, shared, work)
    else:
        cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
        wait_for_barriers()
        consume(wgmma, output, shared, work)


@cute.jit
def launch(
    mA: cute.Tensor, mB: cute.Tensor, mC: cute.Tensor | None, mD: cute.Tensor,
    epilogue: Epilogue, stream: CUstream, cluster_m: Int32, cluster_n: Int32,
    slices: Int32, height_step: Int32, extra_waves: Int32, prefetch: Int32, band: Int32, sms: Int32,
    mWorkspace: cute.Tensor | None = None,  # (M, N, L * SLICES) in fp32, if SLICES > 1
) -> None:  # fmt: skip
    mIn, mOut, formula = unless_sliced(mWorkspace, mC, mD, epilogue)
    mW, mX, aligned = mA, mB, is_row_major(mOut)
    if cutlass.const_expr(not BALANCE_N):
        mW, mX, mIn, mOut = mB, mA, transposed(mIn), transposed(mOut)
    output = any_height.make_output(mIn, mOut, aligned, formula)

    (width, height, batches), step = mOut.shape, height_step * UNIT
    columns, workers = cute.ceil_div(width, cluster_n * TILE_N), sms // (cluster_m * cluster_n)
    cut = make_cut(height, columns * batches, workers, cluster_m, step, TILE_M, extra_waves)
    bands = cutlass.max((cut.clusters * cluster_m + band // 2) // band, 1)
    schedule = make_schedule((cut.clusters, columns, batches), cute.ceil_div(cut.clusters, bands))
    w, w_box = describe(mW, TILE_N, cluster_m, LINE)
    x, x_box = describe(mX, cut.tallest, cluster_n, PANEL)  # a short tile loads a few spare rows
    stages = any_height.divide_into_stages(TILE, MAX_STAGES, TILE_N + x_box.tile_rows)
    k_tiles = cute.ceil_div(mW.shape[1], TILE_K * slices)
    work = Work(schedule, cut, slices, k_tiles, stages, prefetch)
    wgmma = make_wgmma(mW, mX, TILE_M, warpgroups=TILE_N // 64)

    kernel(w, x, w_box, x_box, output, wgmma, work).launch(
        grid=[cluster_n, cluster_m, count_workers(schedule.positions, workers)],
        block=[THREADS],
        cluster=[cluster_n, cluster_m, 1],
        min_blocks_per_mp=1,  # without a register limit to start from, setmaxnreg is ignored
        use_pdl=DEPENDENT_LAUNCH,
        stream=stream,
    )
    add_slices(mWorkspace, mC, mD, epilogue, stream, slices, DEPENDENT_LAUNCH)


LESSON = Lesson(
    idea="wave quantisation: tiles whose height is chosen at run time",
    builds_on="13-persistent",
    targets=HOPPER,
    dtypes=HALF_TYPES,
    access=Access(a=EITHER_MAJOR, b=EITHER_MAJOR, d=ROW_MAJOR + ANY_STRIDES),
    teaches=("UTMALDG", "HGMMA", "STSM", "UTMASTG"),
    run_time=(
        "CLUSTER_M",
        "CLUSTER_N",
        "SLICES",
        "HEIGHT_STEP",
        "EXTRA_WAVES",
        "PREFETCH",
        "BAND",
        "SMS",
    ),
    mnk=(3400, 2048, 4096),
    roles=Roles(
        load=[MMA_WARPS, MMA_WARPS + 1],
        multiply=range(MMA_WARPS),
        persistent=True,
        defers_stores=DEFERS,
    ),
)
