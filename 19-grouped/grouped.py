"""Lesson 19: many products of different sizes in one launch, scheduled on the GPU.

A mixture of experts sorts its tokens by expert, and multiplies each group of rows by that expert's
weight. The sizes of the groups are decided on the GPU, a moment before they are needed. So this
kernel is lesson 15 with every decision that depends on them moved from the host to the GPU:

- job_queue.py is a warp that reads the groups' offsets, and queues each block's jobs;
- groups.py cuts a group into tiles, of lesson 15's run-time heights;
- counter.py gives each tile to whichever cluster is ready first;
- ragged.py keeps a tile from writing, or adding in, the next group's rows;
- the size of a stage, and so their count, follows the largest group.

With ALONG_K the offsets cut K and not the rows, and each group has a whole result of its own. That
is the gradient of the weights. A group's last k-tile then gets only the WGMMAs that it needs. With
GATED, gating.py applies lesson 17's gate. It takes fp16 and bf16 at any shape, on sm_90a. As in
lesson 15, A is called X and B is called W.
"""

from typing import TypeAlias

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup
from cutlass.experimental import primitives
from cutlass.experimental.cuda.tensor_map import TensorMap

from gemmladder.blocks import any_height
from gemmladder.blocks.any_height import Output, Shared, Stages, Tile, allocate, make_descriptor
from gemmladder.blocks.budget import HALF_BYTES, LINE, LINE_BYTES, UNIT
from gemmladder.blocks.hopper import (
    Ring,
    advance,
    consumer_start,
    drain,
    init_stages,
    let_next_kernel_start,
    make_wgmma,
    no_epilogue,
    prefetch_descriptors,
    producer_start,
    publish_barriers,
    release,
    transposed,
    wait_for_previous_kernel,
)
from gemmladder.blocks.scheduler import step_back
from gemmladder.epilogue import Epilogue, is_row_major
from gemmladder.lesson import (
    ANY_STRIDES,
    EITHER_MAJOR,
    HALF_TYPES,
    HOPPER,
    ROW_MAJOR,
    Access,
    Layout,
    Lesson,
    Roles,
    require,
)

import counter
import gating
import job_queue
import ragged
from groups import Tiling
from job_queue import Groups, Job, Queue, pop
from ragged import Box, in_window, padded, round_up, windows

if __name__ == "__main__":  # loads the rest of this file, checks and times it, and exits
    from gemmladder.harness.script import main

    main(__file__)

TILE_M = 256  # the most rows of X in a tile: WGMMA's N
TILE_N = 128  # the rows of W: one consumer warpgroup for every 64
TILE_K = 64
MAX_STAGES = 16
ALONG_K = False  # whether the offsets cut K, and not the rows of X
GATED = False  # whether W is two weights, and the result is lesson 17's gate of their products
BOX = 64  # the rows of X that one copy moves, if it is K-major
DEFER_STORES = True  # applies to a 16-bit result
DEPENDENT_LAUNCH = True
CLUSTER = 2  # blocks side by side, which share their tile of X
HEIGHT_STEP = 1  # heights are multiples of this many units of 16 rows
BAND = 4  # about this many tiles make a band of the scheduler
DYNAMIC = 1  # 1: the clusters take their tiles from a counter. 0: they take them in turn
SMS = 132  # the library passes the GPU's own count

TILE = (TILE_M, TILE_N, TILE_K)
MMA_WARPS = TILE_N // 16
THREADS = 32 * MMA_WARPS + 128
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 40, 232
W_WARP, X_WARP, SCHEDULER_WARP = range(MMA_WARPS, MMA_WARPS + 3)
STEP = LINE if ALONG_K else UNIT  # between heights: an X that is not K-major comes in panels
HEIGHTS = range(STEP, TILE_M + 1, STEP)
WIDTH = TILE_N // 2 if GATED else TILE_N  # the columns of D in a tile

any_height.require_tile(TILE, MAX_STAGES)
require(TILE_N <= 128, "TILE_N must be 64 or 128: a result waits beside the accumulator")
require(TILE_K == 64 or not ALONG_K, "ALONG_K needs a TILE_K of 64")
require(BOX in (16, 32, 64), "BOX must be 16, 32 or 64")
require(not GATED or (TILE_N == 128 and not ALONG_K), "GATED needs a TILE_N of 128, and no ALONG_K")
require(CLUSTER in (1, 2, 4), "CLUSTER must be 1, 2 or 4")
require(1 <= HEIGHT_STEP <= TILE_M // STEP, "HEIGHT_STEP must be 1 or more, and fit the tile")
require(DYNAMIC in (0, 1), "DYNAMIC must be 0 or 1")
require(BAND >= 1 and SMS >= CLUSTER, "BAND must be at least 1, and SMS at least CLUSTER")
require(max(BAND, SMS) < 2**12, "BAND and SMS must be under 4,096")

Results: TypeAlias = Output | gating.Gated


def divide_shared_memory(groups: Groups) -> Stages:
    """Short groups leave room for more stages. Every warp comes to the same answer."""
    rows = groups.rows if ALONG_K else job_queue.largest_group(groups)
    box = LINE if ALONG_K else BOX
    lines = round_up(cutlass.min(rows, groups.tiling.most), box)
    return any_height.divide_into_stages(TILE, MAX_STAGES, TILE_N + lines)


def my_tile(job: Job, output: Results) -> Tile:
    """This block's part of a job. The rows that it stores are in a window that ends with them."""
    column = job.column * cute.arch.grid_dim()[0] + cute.arch.block_idx()[0]
    back = 0 if GATED else 64 * step_back(column, WIDTH, output.mD.shape[0], 64)
    first_x, batch = job.first_x, job.group
    if not ALONG_K:
        first_x, batch = in_window(job.first_x, job.rows, TILE_M)
    return Tile(column * WIDTH - back, column * WIDTH, first_x, job.rows, batch)


@cute.jit
def produce(
    descriptor: TensorMap, rest: TensorMap | None, box: Box, is_x: cutlass.Constexpr[bool],
    output: Results, shared: Shared, queue: Queue, groups: Groups,
) -> None:  # fmt: skip
    """Keep one operand's part of every stage loading. One warp runs this for W, and one for X."""
    stages, parts = divide_shared_memory(groups), 1 + (GATED and not is_x)
    job, head = pop(queue, consumer_start())
    ring = producer_start()

    while job.rows > 0:
        readers = groups.tiling.columns if is_x else job.tile_rows
        share = any_height.my_share(is_x, readers + 1)  # only what is read once leaves L2 first
        row, rows = (job.first_x, job.rows) if is_x else (my_tile(job, output).first_w, WIDTH)
        batch = 0 if is_x or ALONG_K else job.group
        size = parts * round_up(rows, box.rows) * HALF_BYTES  # for 1 of K, from all the blocks
        for k in cutlass.range(0, cutlass.max(job.depth, 1), TILE_K, unroll=1):
            full = shared.full + ring.stage
            depth = cutlass.min(job.depth - k, TILE_K) if ALONG_K else TILE_K
            cute.arch.mbarrier_wait(shared.empty + ring.stage, ring.phase)
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive_and_expect_tx(full, size * padded(depth))
                for part in cutlass.range_constexpr(parts):  # the gate's rows, then up's
                    line = TILE_N if is_x else part * WIDTH
                    layers = any_height.layers_of(shared, stages, ring.stage, line * LINE_BYTES)
                    corner = row + part * output.mD.shape[0], job.first_k + k, batch
                    if depth == TILE_K:
                        ragged.load_boxes(descriptor, box, share, corner, rows, layers, full)
                    elif cutlass.const_expr(ALONG_K):
                        ragged.load_rest(rest, box, share, corner, rows, layers[0], full, depth)
            ring = advance(ring, stages.number)
        job, head = pop(queue, head)
    drain(shared.empty, ring, stages.number)


def can_defer(tCrD: cute.Tensor) -> bool:
    return DEFER_STORES and tCrD.element_type.width == 16


def store_piece(
    output: Results, tCrD: cute.Tensor, memory: cute.Pointer, tile: Tile, piece: Int32
) -> None:
    if GATED:
        gating.store_piece(output, tCrD, memory, tile, piece)
    else:
        slots = any_height.make_slots(memory, output.mD, False)
        any_height.store_piece(output, tCrD, slots, tile, piece, False)


@cute.jit
def multiply(
    wgmma: cute.TiledMma, acc: cute.Tensor, shared: Shared, stages: Stages, ring: Ring,
    begin: Int32, end: Int32, height: Int32, heights: cutlass.Constexpr[range] = HEIGHTS,
) -> Ring:  # fmt: skip
    """Steps `begin` to `end` of lesson 15's main loop, which has a copy for each of `heights`."""
    half = len(heights) // 2
    if cutlass.const_expr(half > 0):
        if height < heights[half]:
            ring = multiply(wgmma, acc, shared, stages, ring, begin, end, height, heights[:half])
        else:
            ring = multiply(wgmma, acc, shared, stages, ring, begin, end, height, heights[half:])
    else:
        for step in cutlass.range(begin, end, unroll=1):
            cute.arch.mbarrier_wait(shared.full + ring.stage, ring.phase)
            any_height.issue_wgmmas(wgmma, acc, shared, stages, ring.stage, step > 0, heights[0])
            warpgroup.wait_group(1)  # this k-tile keeps running; the one before it is done
            if step > 0:
                release(shared.empty, ring.previous)
            ring = advance(ring, stages.number)
    return ring


@cute.jit
def multiply_rows(
    wgmma: cute.TiledMma, acc: cute.Tensor, shared: Shared, stages: Stages, ring: Ring, job: Job,
    output: Results, tCrD: cute.Tensor, waiting: Tile,
) -> Ring:  # fmt: skip
    """A whole main loop. The pieces of the tile that is `waiting` leave at even intervals."""
    k_tiles, height = cute.ceil_div(job.depth, TILE_K), round_up(job.rows, STEP)
    if cutlass.const_expr(can_defer(tCrD)):
        step, pieces = Int32(0), tCrD.shape[2]
        for piece in cutlass.range(pieces + 1, unroll=1):
            end = cutlass.min(1 + piece * k_tiles // pieces, k_tiles)
            ring, step = multiply(wgmma, acc, shared, stages, ring, step, end, height), end
            store_piece(output, tCrD, shared.slots, waiting, piece)
    else:
        ring = multiply(wgmma, acc, shared, stages, ring, Int32(0), k_tiles, height)
    return ring


@cute.jit
def multiply_along_k(
    wgmma: cute.TiledMma, acc: cute.Tensor, shared: Shared, stages: Stages, ring: Ring, job: Job,
    output: Results, tCrD: cute.Tensor, waiting: Tile,
) -> Ring:  # fmt: skip
    """A few k-tiles cannot hide the control of nested loops, so a piece simply follows each."""
    height, depth = round_up(job.rows, STEP), padded(job.depth)
    k_tiles, pieces = round_up(depth, TILE_K) // TILE_K, tCrD.shape[2] * can_defer(tCrD)
    for step in cutlass.range(cutlass.max(k_tiles, pieces), unroll=1):
        if step < k_tiles:
            cute.arch.mbarrier_wait(shared.full + ring.stage, ring.phase)
            k_tile = wgmma, acc, shared, stages, ring.stage, step > 0
            any_height.issue_shallow_wgmmas(k_tile, height, HEIGHTS, depth - step * TILE_K)
            warpgroup.wait_group(1)
            if step > 0:
                release(shared.empty, ring.previous)
            ring = advance(ring, stages.number)
        if step < pieces:
            store_piece(output, tCrD, shared.slots, waiting, step)
    return ring


@cute.jit
def consume(
    wgmma: cute.TiledMma, output: Results, shared: Shared, queue: Queue, groups: Groups
) -> None:
    """Multiply and write the block's tiles."""
    acc, stages = cute.make_rmem_tensor(TILE_M // 2, Float32), divide_shared_memory(groups)
    tCrD = any_height.make_result(acc, any_height.make_slots(shared.slots, output.mD, False))
    main_loop = multiply_along_k if cutlass.const_expr(ALONG_K) else multiply_rows
    plain = Output(None, output.mD, None, no_epilogue())  # a gate comes later, in `store_piece`
    job, head = pop(queue, consumer_start())
    ring, waiting = consumer_start(), my_tile(job, output)
    waiting = waiting._replace(height=Int32(0))  # no result is waiting yet

    while job.rows > 0:
        ring = main_loop(wgmma, acc, shared, stages, ring, job, output, tCrD, waiting)
        waiting = my_tile(job, output)
        job, head = pop(queue, head)  # while the WGMMAs end
        warpgroup.wait_group(0)
        release(shared.empty, ring.previous)

        any_height.apply_epilogue(plain, acc, tCrD, None, waiting)
        if not can_defer(tCrD) or job.rows == 0:
            for piece in cutlass.range(tCrD.shape[2], unroll=1):
                store_piece(output, tCrD, shared.slots, waiting, piece)
    cute.arch.cp_async_bulk_wait_group(0, read=True)  # shared memory must outlive TMA's reads


@cute.kernel
def kernel(
    w: cutlass.GridConstant[TensorMap], w_rest: cutlass.GridConstant[TensorMap], w_box: Box,
    x: cutlass.GridConstant[TensorMap], x_rest: cutlass.GridConstant[TensorMap], x_box: Box,
    output: Results, wgmma: cute.TiledMma, groups: Groups,
) -> None:  # fmt: skip
    warp_idx, shared = cute.arch.warp_idx(), allocate(TILE, MAX_STAGES)
    queue = job_queue.allocate_queue()
    if warp_idx == 0:
        primitives.prefetch_tensormap(w.get_ptr())
        primitives.prefetch_tensormap(x.get_ptr())
        prefetch_descriptors(getattr(output, "d", None))
    if cute.arch.thread_idx()[0] == 32 * W_WARP:
        init_stages(shared.full, shared.empty, MAX_STAGES, 2, MMA_WARPS * cute.arch.cluster_size())
        job_queue.init_queue(queue, MMA_WARPS + 2)
    publish_barriers()
    wait_for_previous_kernel(DEPENDENT_LAUNCH)  # it may be the one that writes the offsets
    let_next_kernel_start(DEPENDENT_LAUNCH)

    if warp_idx >= MMA_WARPS:
        cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
        if warp_idx == W_WARP:
            produce(w, w_rest, w_box, False, output, shared, queue, groups)
        elif warp_idx == X_WARP:
            produce(x, x_rest, x_box, True, output, shared, queue, groups)
        elif warp_idx == SCHEDULER_WARP:
            job_queue.schedule(groups, queue, ALONG_K)
    else:
        cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
        consume(wgmma, output, shared, queue, groups)


def describe(mX: cute.Tensor, is_x: bool) -> tuple[TensorMap, TensorMap | None, Box]:
    """X comes in as many boxes as a tile needs, and W in one. Or either comes in panels.

    The second descriptor is for the k-tile in which a group ends, if ALONG_K.
    """
    k_major = is_row_major(mX)
    rows = (BOX if is_x else WIDTH) if k_major else LINE
    rest = make_descriptor(ragged.windows_along_k(mX), any_height.WGMMA_K) if ALONG_K else None
    return make_descriptor(mX, rows), rest, Box(rows, k_major)


def make_output(mD: cute.Tensor, mProducts: cute.Tensor | None, epilogue: Epilogue) -> Results:
    """The results as WGMMA sees them, and in windows if the offsets cut their rows."""
    aligned, mD = is_row_major(mD), transposed(mD) if ALONG_K else windows(transposed(mD), TILE_M)
    if GATED:
        kept = None if mProducts is None else windows(transposed(mProducts), TILE_M)
        return gating.Gated(mD, kept, epilogue)
    return any_height.make_output(None, mD, aligned, epilogue)


@cute.jit
def launch(
    mA: cute.Tensor, mB: cute.Tensor, mC: None, mD: cute.Tensor, epilogue: Epilogue,
    stream: CUstream, cluster: Int32, height_step: Int32, band: Int32, dynamic: Int32, sms: Int32,
    mCounter: cute.Tensor,  # one integer of scratch memory
    mRowEnds: cute.Tensor | None = None,  # the offsets, as (1, 1, groups)
    mKEnds: cute.Tensor | None = None,  # the same, if ALONG_K
    mProducts: cute.Tensor | None = None,  # if GATED, and the backward pass will need them
) -> None:  # fmt: skip
    require((mKEnds is not None) == ALONG_K, "ALONG_K goes with its product: use --with form=k")
    require(bool(epilogue.activation) == GATED, "GATED goes with a gate: use --with form=gated")
    mOffsets: cute.Tensor = mKEnds if cutlass.const_expr(ALONG_K) else mRowEnds
    (rows, depth, _), columns = mA.shape, cute.ceil_div(mD.shape[1], cluster * WIDTH)
    step = height_step * STEP
    tiling = Tiling(columns, step, TILE_M // step * step, band)
    groups = Groups(mOffsets[0, 0, None], tiling, rows, depth, mCounter, dynamic)
    w, x = describe(mB, is_x=False), describe(mA, is_x=True)
    output = make_output(mD, mProducts, epilogue)
    wgmma = make_wgmma(mB, mA, TILE_M, warpgroups=TILE_N // 64)

    workers = sms // cluster  # how many tiles there are, the host does not know
    if dynamic > 0:  # each cluster's first position is its own index
        counter.reset(mCounter, workers, stream, DEPENDENT_LAUNCH)
    kernel(*w, *x, output, wgmma, groups).launch(
        grid=[cluster, 1, workers],
        block=[THREADS],
        cluster=[cluster, 1, 1],
        min_blocks_per_mp=1,  # without a register limit to start from, setmaxnreg is ignored
        use_pdl=DEPENDENT_LAUNCH,
        stream=stream,
    )


# A copy must start on 16 bytes, and a group starts anywhere: its mode cannot be the contiguous one.
INPUTS = [(Layout.COLUMN_MAJOR,)] * 2 if ALONG_K else [ROW_MAJOR, EITHER_MAJOR]
RESULT = ROW_MAJOR if GATED else ROW_MAJOR + ANY_STRIDES

LESSON = Lesson(
    idea="many ragged products in one launch, scheduled on the GPU",
    builds_on="15-balanced-tiles",
    targets=HOPPER,
    dtypes=HALF_TYPES,
    access=Access(a=INPUTS[0], b=INPUTS[1], d=RESULT),
    teaches=("UTMALDG", "HGMMA", "SHFL", "REDUX", "ATOMG", "UTMASTG"),
    run_time=("CLUSTER", "HEIGHT_STEP", "BAND", "DYNAMIC", "SMS"),
    product="grouped",
    mnk=(32768, 1536, 2048),
    roles=Roles(
        load=[W_WARP, X_WARP],
        multiply=range(MMA_WARPS),
        persistent=True,
        defers_stores=DEFER_STORES,
    ),
)
