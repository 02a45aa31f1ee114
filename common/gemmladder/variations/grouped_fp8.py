"""Lesson 18 for a mixture of experts: its scales and its promotion, on lesson 19's tiles.

As there, A is called X and B is called W, and a tile's height is the N of its WGMMAs. A tall tile
is summed in two parts, so that a partial sum fits in the registers. That leaves none for a result
to wait in, so a tile is stored before the next one starts. With an activation, the first warpgroup
multiplies the gate's rows and the second up's.

A thread has two rows of W, so it reads their scales itself as it promotes. But it has a quarter of
X's rows, and reading all their scales for each k-tile would take a fifth of the time. So X has one
scale for each row, even where W has one for each block.
"""

from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.experimental import primitives
from cutlass.experimental.cuda.tensor_map import TensorMap
from cutlass.tensor_utils import LayoutEnum

from gemmladder.blocks import any_height, hopper
from gemmladder.blocks.any_height import Output, Tile
from gemmladder.blocks.budget import LINE_BYTES, SLOT_BYTES, UNIT
from gemmladder.blocks.hopper import Ring, advance, consumer_start, producer_start
from gemmladder.blocks.scheduler import step_back
from gemmladder.epilogue import Epilogue, is_row_major
from gemmladder.lesson import ANY_STRIDES, HOPPER, ROW_MAJOR, Access, Lesson, Roles, require

if __name__ == "__main__":  # loads the rest of this file, checks and times it, and exits
    from gemmladder.harness.script import main

    main(__file__)

# These import their siblings, which only the loader finds.
from gemmladder.kernels import counter, gating, job_queue, ragged  # type: ignore[attr-defined]
from gemmladder.kernels.groups import Tiling
from gemmladder.kernels.job_queue import Groups, Job, Queue, pop
from gemmladder.kernels.promotion import promote, start_partial_sum
from gemmladder.kernels.scales import BLOCK, Tables

TILE_M = 256  # the most rows of X in a tile
TILE_N = 128  # the rows of W: one consumer warpgroup for every 64
TILE_K = 128
STEP = 32  # between heights, and the rows of X that one copy moves
STAGES = 4
GATED = False
DEPENDENT_LAUNCH = True
CLUSTER = 2  # blocks side by side, which share their tile of X
BAND = 4
DYNAMIC = 1
SMS = 132

require(TILE_M in (16, 32, 64, 128, 192, 256), "TILE_M must be 16, 32 or up to four times 64")
require(TILE_N == 128 or (TILE_N == 64 and not GATED), "TILE_N must be 128, or 64 unless GATED")
require(TILE_K in (128, 256), "TILE_K must be 128 or 256: whole blocks of scales")
require(STEP in (16, 32) and STEP <= TILE_M, "STEP must be 16 or 32, and at most TILE_M")
require(STAGES >= 2, "STAGES must be at least 2: one to multiply and one to fill")
require(CLUSTER in (1, 2) and DYNAMIC in (0, 1), "CLUSTER must be 1 or 2, and DYNAMIC 0 or 1")
require(1 <= BAND < 2**12 and CLUSTER <= SMS < 2**12, "BAND and SMS must be 1 to 4,095")

MMA_WARPS = TILE_N // 16
W_WARP, X_WARP, SCHEDULER_WARP = range(MMA_WARPS, MMA_WARPS + 3)
LAYERS = TILE_K // BLOCK  # of a stage. Each is one partial sum deep
WIDTH = TILE_N // 2 if GATED else TILE_N  # the columns of D in a tile
PIECE = min(TILE_M, 64)  # the rows of X that are stored at a time
TALL = TILE_M > 64  # then the consumers need the other warps' registers


class Shared(NamedTuple):
    sW: cute.Tensor  # (TILE_N, 128, LAYERS * STAGES)
    sX: cute.Tensor  # (TILE_M, 128, LAYERS * STAGES)
    slots: cute.Pointer  # two for each warpgroup's results
    full: cute.Pointer
    empty: cute.Pointer


def allocate() -> Shared:
    dtype, allocator = cutlass.Float8E4M3FN, cutlass.memory.SmemAllocator()
    shapes = ((rows, BLOCK, LAYERS * STAGES) for rows in (TILE_N, TILE_M))
    layouts = (hopper.make_smem_layout(dtype, LayoutEnum.ROW_MAJOR, shape) for shape in shapes)
    sW, sX = (hopper.allocate_swizzled(dtype, layout) for layout in layouts)
    slots = allocator.allocate(TILE_N // 64 * 2 * SLOT_BYTES, byte_alignment=1024)
    full = allocator.allocate_array(Int64, 2 * STAGES)
    return Shared(sW, sX, slots, full, full + STAGES)


def my_tile(job: Job, mD: cute.Tensor) -> Tile:
    """This block's part of a job, as in lesson 19."""
    column = job.column * cute.arch.grid_dim()[0] + cute.arch.block_idx()[0]
    first_w = column * WIDTH - (0 if GATED else 64 * step_back(column, WIDTH, mD.shape[0], 64))
    first_x, window = ragged.in_window(job.first_x, job.rows, TILE_M)
    return Tile(first_w, column * WIDTH, first_x, job.rows, window)


@cute.jit
def produce(
    descriptor: TensorMap, is_x: cutlass.Constexpr[bool], mD: cute.Tensor, shared: Shared,
    queue: Queue, columns: Int32,
) -> None:  # fmt: skip
    """Keep one operand's part of every stage loading. One warp runs this for W, and one for X."""
    most, box = (TILE_M, STEP) if is_x else (TILE_N, WIDTH)
    lines = cute.recast_ptr((shared.sW, shared.sX)[is_x].iterator, dtype=cutlass.Int8)
    job, head = pop(queue, consumer_start())
    ring, parts = producer_start(), 1 + (GATED and not is_x)

    while job.rows > 0:
        share = any_height.my_share(is_x, (job.tile_rows, columns)[is_x] + 1)
        row, rows = (job.first_x, job.rows) if is_x else (my_tile(job, mD).first_w, WIDTH)
        size = parts * ragged.round_up(rows, box) * TILE_K
        for step in cutlass.range(job.k_tiles(TILE_K), unroll=1):
            full = shared.full + ring.stage
            cute.arch.mbarrier_wait(shared.empty + ring.stage, ring.phase)
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive_and_expect_tx(full, size)
                for part, i in [(part, i) for part in range(parts) for i in range(LAYERS)]:
                    layer = lines + ((ring.stage * LAYERS + i) * most + part * WIDTH) * LINE_BYTES
                    first = row + part * mD.shape[0], step * TILE_K + i * BLOCK
                    corner, boxes = (*first, 0 if is_x else job.group), ragged.Box(box, True)
                    ragged.load_boxes(descriptor, boxes, share, corner, rows, (layer,), full)
            ring = advance(ring, STAGES)
        job, head = pop(queue, head)
    hopper.drain(shared.empty, ring, STAGES)


def scales_of_w(mScale: cute.Tensor, job: Job, mD: cute.Tensor) -> tuple[cute.Tensor, ...]:
    """Those of this thread's two rows, along K. A row's own scale has a stride of 0 there."""
    warp_idx, span = cute.arch.warp_idx(), 1 if cute.is_static(mScale.stride[1]) else BLOCK
    first = my_tile(job, mD).first_w + warp_idx // 4 * (mD.shape[0] if GATED else 64)
    rows = (first + warp_idx % 4 * 16 + cute.arch.lane_idx() // 4 + 8 * i for i in range(2))
    last = mScale.shape[0] - 1
    return tuple(mScale[cutlass.min(row // span, last), None, job.group] for row in rows)


def read_factors(gScales: tuple[cute.Tensor, ...], k_block: Int32, height: int) -> cute.Tensor:
    """One for each value of a partial sum. Past K there are only zeros, so any will do."""
    scales = cute.make_rmem_tensor(2, Float32)
    for i, gScale in enumerate(gScales):
        scales[i] = gScale[cutlass.min(k_block, cute.size(gScale) - 1)]
    return cute.make_tensor(
        scales.iterator, cute.make_layout((2, 2, height // 8), stride=(0, 1, 0))
    )


def read_scales_of_x(mScale: cute.Tensor, job: Job) -> list[Float32]:
    """The warp holds them all, a row in each lane, so the main loop hides their loads."""
    rows = (job.first_x + first + cute.arch.lane_idx() for first in range(0, TILE_M, 32))
    return [mScale[cutlass.min(row, mScale.shape[0] - 1), 0, 0] for row in rows]


def apply_scales_of_x(acc: cute.Tensor, scales: list[Float32]) -> None:
    sums = cute.make_tensor(acc.iterator, (2, 2, TILE_M // 8))  # (X's row, W's row, X's row)
    for i in range(TILE_M // 4):
        row, pair = 8 * (i // 2) + i % 2, sums[i % 2, None, i // 2]  # of the first lane
        holder = row % 32 + 2 * (cute.arch.lane_idx() % 4)
        pair.store(pair.load() * cute.arch.shuffle_sync(scales[row // 32], holder))


def make_wgmma(height: int) -> cute.TiledMma:
    dtype, majors = cutlass.Float8E4M3FN, (OperandMajorMode.K, OperandMajorMode.K)
    source = warpgroup.OperandSource.SMEM
    op = warpgroup.MmaF8Op(dtype, dtype, Float32, (64, height, 32), source, *majors)
    return cute.make_tiled_mma(op, (TILE_N // 64, 1, 1))


@cute.jit
def multiply(
    acc: cute.Tensor, shared: Shared, gScales: tuple[cute.Tensor, ...], ring: Ring, k_tiles: Int32,
    height: cutlass.Constexpr[int],
) -> Ring:  # fmt: skip
    """Lesson 18's main loop, on the first `height` rows of the tile."""
    parts = 1 + (height > TILE_M // 2 > 64)
    rows = height // parts
    wgmma, by_part = make_wgmma(rows), cute.make_layout(((2, 2, rows // 8), 1, 1, parts))
    sX = cute.composition(shared.sX, (height, None, None))
    tCrW, tCrX = hopper.make_fragments(wgmma, shared.sW, sX, cute.arch.warp_idx())
    tCrX = cute.logical_divide(tCrX, (None, 1))  # (MMA, (1, parts), 4, layers)
    partial = cute.make_rmem_tensor(by_part.shape[:3], Float32)

    for step in cutlass.range(k_tiles, unroll=1):
        factors = [read_factors(gScales, step * LAYERS + i, rows) for i in range(LAYERS)]
        cute.arch.mbarrier_wait(shared.full + ring.stage, ring.phase)
        for i in cutlass.range_constexpr(LAYERS):
            layer = ring.stage * LAYERS + i
            for part in cutlass.range_constexpr(parts):
                w, x = tCrW[None, None, None, layer], tCrX[None, (None, part), None, layer]
                start_partial_sum(wgmma, partial, w, x)
                warpgroup.wait_group(0)
                if cutlass.const_expr(i == LAYERS - 1 and part == parts - 1):
                    hopper.release(shared.empty, ring.stage)
                sums = cute.make_tensor(acc.iterator, by_part)[None, 0, 0, part]
                promote(sums, partial, factors[i])
        ring = advance(ring, STAGES)
    return ring


@cute.jit
def write_tile(acc: cute.Tensor, output: Output | gating.Gated, shared: Shared, job: Job) -> None:
    tCrD = cute.make_rmem_tensor((8, PIECE // UNIT, TILE_M // PIECE), output.mD.element_type)
    tCrD.store(acc.load().to(tCrD.element_type).reshape(tCrD.shape))
    tile, slots = my_tile(job, output.mD), any_height.make_slots(shared.slots, output.mD, False)
    for piece in cutlass.range(TILE_M // PIECE, unroll=1):
        if cutlass.const_expr(GATED):
            gating.store_piece(output, tCrD, shared.slots, tile, piece)
        else:
            any_height.store_piece(output, tCrD, slots, tile, piece, False)


@cute.jit
def consume(output: Output | gating.Gated, tables: Tables, shared: Shared, queue: Queue) -> None:
    job, head = pop(queue, consumer_start())
    ring = consumer_start()
    while job.rows > 0:
        acc = cute.make_rmem_tensor(TILE_M // 2, Float32)
        acc.fill(0.0)
        if job.has_group:
            gScales = scales_of_w(tables.mScaleB, job, output.mD)
            scales_of_x = read_scales_of_x(tables.mScaleA, job)
            for height in cutlass.range_constexpr(STEP, TILE_M + 1, STEP):
                if ragged.round_up(job.rows, STEP) == height:
                    ring = multiply(acc, shared, gScales, ring, job.k_tiles(TILE_K), height)
            apply_scales_of_x(acc, scales_of_x)
        write_tile(acc, output, shared, job)
        job, head = pop(queue, head)
    cute.arch.cp_async_bulk_wait_group(0, read=True)  # shared memory must outlive TMA's reads


@cute.kernel
def kernel(
    w: cutlass.GridConstant[TensorMap], x: cutlass.GridConstant[TensorMap], tables: Tables,
    output: Output | gating.Gated, groups: Groups,
) -> None:  # fmt: skip
    warp_idx, shared, queue = cute.arch.warp_idx(), allocate(), job_queue.allocate_queue()
    if cute.arch.thread_idx()[0] == 0:
        primitives.prefetch_tensormap(w.get_ptr())
        primitives.prefetch_tensormap(x.get_ptr())
        readers = MMA_WARPS * cute.arch.cluster_size()
        hopper.init_stages(shared.full, shared.empty, STAGES, 2, readers)
        job_queue.init_queue(queue, MMA_WARPS + 2)
    hopper.publish_barriers()
    hopper.wait_for_previous_kernel(DEPENDENT_LAUNCH)  # it may be the one that writes the offsets
    hopper.let_next_kernel_start(DEPENDENT_LAUNCH)

    if warp_idx >= MMA_WARPS:
        if cutlass.const_expr(TALL):
            cute.arch.setmaxregister_decrease(40)
        if warp_idx == W_WARP:
            produce(w, False, output.mD, shared, queue, groups.tiling.columns)
        elif warp_idx == X_WARP:
            produce(x, True, output.mD, shared, queue, groups.tiling.columns)
        elif warp_idx == SCHEDULER_WARP:
            job_queue.schedule(groups, queue, False)
    else:
        if cutlass.const_expr(TALL):
            cute.arch.setmaxregister_increase(232)
        hopper.prefetch_elements(groups.mOffsets)  # or the scheduler would wait for each 32
        consume(output, tables, shared, queue)


@cute.jit
def launch(
    mA: cute.Tensor, mB: cute.Tensor, mC: None, mD: cute.Tensor, epilogue: Epilogue,
    stream: CUstream, cluster: Int32, band: Int32, dynamic: Int32, sms: Int32,
    mScaleA: cute.Tensor, mScaleB: cute.Tensor, mCounter: cute.Tensor, mRowEnds: cute.Tensor,
) -> None:  # fmt: skip
    require(bool(epilogue.activation) == GATED, "GATED goes with an activation")
    tiling = Tiling(cute.ceil_div(mD.shape[1], cluster * WIDTH), STEP, TILE_M, band)
    groups = Groups(mRowEnds[0, 0, None], tiling, *mA.shape[:2], mCounter, dynamic)
    w, x = any_height.make_descriptor(mB, WIDTH), any_height.make_descriptor(mA, STEP)
    windows = ragged.windows(hopper.transposed(mD), TILE_M)
    if cutlass.const_expr(GATED):
        output = gating.Gated(windows, None, epilogue)
    else:
        output = any_height.make_output(None, windows, is_row_major(mD), epilogue)

    if dynamic > 0:
        counter.reset(mCounter, sms // cluster, stream, DEPENDENT_LAUNCH)
    kernel(w, x, Tables(mScaleA, mScaleB), output, groups).launch(
        grid=[cluster, 1, sms // cluster],
        block=[32 * MMA_WARPS + 128],
        cluster=[cluster, 1, 1],
        min_blocks_per_mp=1,  # which setmaxnreg needs
        preferred_smem_carveout=100,
        use_pdl=DEPENDENT_LAUNCH,
        stream=stream,
    )


LESSON = Lesson(
    idea="FP8 weights for a mixture of experts",
    builds_on="19-grouped",
    targets=HOPPER,
    dtypes=("float8_e4m3fn",),
    access=Access(a=ROW_MAJOR, b=ROW_MAJOR, d=ROW_MAJOR if GATED else ROW_MAJOR + ANY_STRIDES),
    teaches=("UTMALDG", "QGMMA", "FFMA", "SHFL"),
    run_time=("CLUSTER", "BAND", "DYNAMIC", "SMS"),
    mnk=(32768, 1536, 2048),
    product="grouped_fp8",
    roles=Roles(load=[W_WARP, X_WARP], multiply=range(MMA_WARPS), persistent=True),
)
