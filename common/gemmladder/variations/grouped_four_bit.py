"""Lesson 22 for a mixture of experts: its decoding and its stores, under lesson 19's scheduler.

The blocks are persistent, and each job is a few rows of one expert by a tile of its weight. A tile
is only as high as its job, so the main loop has a copy for each height. A warpgroup multiplies one
or two strips of 64 rows of the weight. With an activation those are the gate's and up's.
"""

from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import warpgroup
from cutlass.experimental import primitives
from cutlass.experimental.cuda.tensor_map import TensorMap
from cutlass.tensor_utils import LayoutEnum

from gemmladder.blocks import any_height, hopper
from gemmladder.blocks.budget import LINE_BYTES
from gemmladder.blocks.hopper import Ring, advance, consumer_start, producer_start
from gemmladder.epilogue import Epilogue
from gemmladder.lesson import (
    ANY_STRIDES,
    HALF_TYPES,
    HOPPER,
    ROW_MAJOR,
    Access,
    Lesson,
    Roles,
    require,
)

if __name__ == "__main__":  # loads the rest of this file, checks and times it, and exits
    from gemmladder.harness.script import main

    main(__file__)

# These import their siblings, which only the loader finds.
from gemmladder.kernels import codes, counter, job_queue, ragged  # type: ignore[attr-defined]
from gemmladder.kernels import four_bit as lesson_22  # type: ignore[attr-defined]
from gemmladder.kernels.codes import ROWS, STEPS, TILE_K
from gemmladder.kernels.groups import Tiling
from gemmladder.kernels.job_queue import Groups, Job, Queue, pop

TILE_M = 128  # the most rows of X in a tile: WGMMA's N
TILE_N = 128  # one consumer warpgroup for every 64
STRIPS = 2  # of each warpgroup
STEP = 16  # between heights, and the rows of X that one copy moves
STAGES = 4
GROUP = 128
MXFP4 = False
DEPENDENT_LAUNCH = True
BAND = 4
DYNAMIC = 1
SMS = 132

require(STEP in (8, 16, 32, 64), "STEP must be 8, 16, 32 or 64")
require(TILE_M in range(STEP, 257, STEP), "TILE_M must be a multiple of STEP, up to WGMMA's 256")
require(TILE_N in (64, 128, 192, 256), "TILE_N must be one to four warpgroups of 64 columns")
require(STRIPS in (1, 2) and STRIPS * TILE_M <= 256, "STRIPS must be 1, or 2 up to a TILE_M of 128")
require(STRIPS * TILE_M <= 64 or TILE_N <= 128, "only two warpgroups have registers for such sums")
require(GROUP in ((32,) if MXFP4 else (32, 64, 128)), "GROUP must be 32, or for int4 64 or 128")
require(STAGES >= 2, "STAGES must be at least 2: one to multiply and one to fill")
require(DYNAMIC in (0, 1), "DYNAMIC must be 0 or 1")
require(1 <= BAND < 2**12 and 1 <= SMS < 2**12, "BAND and SMS must be 1 to 4,095")

WARPGROUPS, MMA_WARPS = TILE_N // ROWS, TILE_N // 16
TALL = STRIPS * TILE_M > 64 and TILE_N > 64  # then the consumers need the producer's registers
THREADS = 32 * MMA_WARPS + (128 if TALL else 64)
TILE_WORDS = codes.tile_words(GROUP, MXFP4)


class Shared(NamedTuple):
    sX: cute.Tensor  # (TILE_M, TILE_K, STAGES)
    sW: cute.Tensor  # (words, WARPGROUPS, STRIPS, STAGES)
    full: cute.Pointer
    empty: cute.Pointer


def allocate(dtype: type[cutlass.Numeric]) -> Shared:
    layout = hopper.make_smem_layout(dtype, LayoutEnum.ROW_MAJOR, (TILE_M, TILE_K, STAGES))
    sX, allocator = hopper.allocate_swizzled(dtype, layout), cutlass.memory.SmemAllocator()
    tiles = cute.make_layout((TILE_WORDS, WARPGROUPS, STRIPS, STAGES))
    sW, full = allocator.allocate_tensor(Int32, tiles, 128), allocator.allocate_array(Int64, STAGES)
    return Shared(sX, sW, full, allocator.allocate_array(Int64, STAGES))


def width_of(epilogue: Epilogue) -> int:
    """The columns of D in a tile."""
    return TILE_N if epilogue.activation else STRIPS * TILE_N


def find_strips(mW: cute.Tensor, job: Job, epilogue: Epilogue) -> list[tuple[int, int, Int64]]:
    """Each strip's warpgroup, its number there, and its address. Past the edge lies the last."""
    apart = mW.shape[0] // 2 if epilogue.activation else WARPGROUPS
    first = job.column * (width_of(epilogue) // ROWS)
    places = [(i, j) for j in range(STRIPS) for i in range(WARPGROUPS)]
    strips = (cutlass.min(first + i + j * apart, mW.shape[0] - 1) for i, j in places)
    addresses = ((mW.iterator + mW.layout((strip, 0, job.group))).toint() for strip in strips)
    return [(*place, address) for place, address in zip(places, addresses, strict=True)]


@cute.jit
def produce(
    x: TensorMap, mW: cute.Tensor, epilogue: Epilogue, shared: Shared, queue: Queue
) -> None:
    """Keep every stage loading, from one job into the next. One warp runs this."""
    job, head = pop(queue, consumer_start())
    ring, box = producer_start(), ragged.Box(STEP, True)
    alone = any_height.Share(Int32(0), Int32(1), Int32(1), Int64(0))
    lines = cute.recast_ptr(shared.sX.iterator, dtype=cutlass.Int8)

    while job.rows > 0:
        strips, policy = find_strips(mW, job, epilogue), hopper.cache_policy(job.tile_rows + 1)
        size = 4 * TILE_WORDS * len(strips) + 2 * TILE_K * ragged.round_up(job.rows, STEP)
        for step in cutlass.range(job.k_tiles(TILE_K), unroll=1):
            stage, full = ring.stage, shared.full + ring.stage
            layers = tuple(lines + (2 * stage + i) * TILE_M * LINE_BYTES for i in range(2))
            cute.arch.mbarrier_wait(shared.empty + stage, ring.phase)
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive_and_expect_tx(full, size)
                for i, j, address in strips:
                    source = address + step * 4 * TILE_WORDS
                    lesson_22.load_run(source, shared.sW[None, i, j, stage], full, policy)
                corner = job.first_x, step * TILE_K, 0
                ragged.load_boxes(x, box, alone, corner, job.rows, layers, full)
            ring = advance(ring, STAGES)
        job, head = pop(queue, head)


@cute.jit
def multiply(
    acc: cute.Tensor, shared: Shared, ring: Ring, k_tiles: Int32, height: cutlass.Constexpr[int]
) -> Ring:
    """Lesson 22's main loop, on the first `height` rows of the tile."""
    dtype = shared.sX.element_type
    whole = lesson_22.make_wgmma(dtype, TILE_M)
    mma = cute.make_mma_atom(lesson_22.make_wgmma(dtype, height).op)
    mma.set(warpgroup.Field.ACCUMULATE, True)
    tCrX = whole.make_fragment_B(whole.get_slice(0).partition_B(shared.sX))  # (MMA, 1, 8, STAGES)
    tCrW = cute.make_rmem_tensor(((2, 2, 2), 1, STEPS, STRIPS), dtype)
    first_rows = cute.make_layout(((2, 2, height // 8), 1, 1))
    sums = [cute.make_tensor(acc[None, 0, 0, j].iterator, first_rows) for j in range(STRIPS)]

    for _ in cutlass.range(k_tiles, unroll=1):
        cute.arch.mbarrier_wait(shared.full + ring.stage, ring.phase)
        for j in cutlass.range_constexpr(STRIPS):
            tile = shared.sW[None, cute.arch.warp_idx() // 4, j, ring.stage].iterator
            codes.decode(tile, tCrW[None, 0, None, j], GROUP, MXFP4)
        warpgroup.fence()
        for step in cutlass.range_constexpr(STEPS):
            for j in cutlass.range_constexpr(STRIPS):
                w, x = tCrW[None, None, step, j], tCrX[None, None, step, ring.stage]
                cute.gemm(mma, sums[j], w, x, sums[j])
        warpgroup.commit_group()
        warpgroup.wait_group(0)
        cute.arch.mbarrier_arrive(shared.empty + ring.stage)
        ring = advance(ring, STAGES)
    return ring


def write_tile(acc: cute.Tensor, mD: cute.Tensor, job: Job, epilogue: Epilogue) -> None:
    """To lesson 22's stores, D ends where the job does."""
    above = cute.make_layout((job.first_x + job.rows, *mD.shape[1:]), stride=mD.stride)
    parts = [acc] if epilogue.activation else [acc[None, None, None, j] for j in range(STRIPS)]
    for j, part in enumerate(parts):
        corner = job.first_x, job.column * width_of(epilogue) + j * TILE_N
        sums = cute.append_ones(part, up_to_rank=4)
        lesson_22.write_strip(sums, None, cute.make_tensor(mD.iterator, above), corner, epilogue)


@cute.jit
def consume(mD: cute.Tensor, epilogue: Epilogue, shared: Shared, queue: Queue) -> None:
    job, head = pop(queue, consumer_start())
    ring = consumer_start()
    while job.rows > 0:
        acc = cute.make_rmem_tensor((TILE_M // 2, 1, 1, STRIPS), Float32)
        acc.fill(0.0)
        for height in cutlass.range_constexpr(STEP, TILE_M + 1, STEP):
            if ragged.round_up(job.rows, STEP) == height:
                ring = multiply(acc, shared, ring, job.k_tiles(TILE_K), height)
        write_tile(acc, mD, job, epilogue)
        job, head = pop(queue, head)


@cute.kernel
def kernel(
    x: cutlass.GridConstant[TensorMap], dtype: cutlass.Constexpr[type[cutlass.Numeric]],
    mW: cute.Tensor, mD: cute.Tensor, epilogue: Epilogue, groups: Groups,
) -> None:  # fmt: skip
    warp_idx, shared, queue = cute.arch.warp_idx(), allocate(dtype), job_queue.allocate_queue()
    if cute.arch.thread_idx()[0] == 0:
        primitives.prefetch_tensormap(x.get_ptr())
        hopper.init_stages(shared.full, shared.empty, STAGES, 1, 32 * MMA_WARPS)
        job_queue.init_queue(queue, MMA_WARPS + 1)
    hopper.publish_barriers()
    hopper.wait_for_previous_kernel(DEPENDENT_LAUNCH)  # it may be the one that writes the offsets
    hopper.let_next_kernel_start(DEPENDENT_LAUNCH)

    if warp_idx >= MMA_WARPS:
        if cutlass.const_expr(TALL):
            cute.arch.setmaxregister_decrease(40)
        if warp_idx == MMA_WARPS:
            produce(x, mW, epilogue, shared, queue)
        elif warp_idx == MMA_WARPS + 1:
            job_queue.schedule(groups, queue, False)
    else:
        if cutlass.const_expr(TALL):
            cute.arch.setmaxregister_increase(232)
        hopper.prefetch_elements(groups.mOffsets)  # or the scheduler would wait for each 32
        consume(mD, epilogue, shared, queue)


@cute.jit
def launch(
    mA: cute.Tensor, mB: cute.Tensor, mC: None, mD: cute.Tensor, epilogue: Epilogue,
    stream: CUstream, band: Int32, dynamic: Int32, sms: Int32,
    mCounter: cute.Tensor, mRowEnds: cute.Tensor,
) -> None:  # fmt: skip
    require(STRIPS == 2 or not epilogue.activation, "a gate needs two STRIPS")
    tiling = Tiling(cute.ceil_div(mD.shape[1], width_of(epilogue)), STEP, TILE_M, band)
    groups = Groups(mRowEnds[0, 0, None], tiling, *mA.shape[:2], mCounter, dynamic)
    if dynamic > 0:
        counter.reset(mCounter, sms, stream, DEPENDENT_LAUNCH)
    kernel(any_height.make_descriptor(mA, STEP), mA.element_type, mB, mD, epilogue, groups).launch(
        grid=[1, 1, sms],
        block=[THREADS],
        cluster=[1, 1, 1],
        min_blocks_per_mp=1,  # which setmaxnreg needs
        preferred_smem_carveout=100,
        use_pdl=DEPENDENT_LAUNCH,
        stream=stream,
    )


LESSON = Lesson(
    idea="4-bit weights for a mixture of experts",
    builds_on="22-four-bit",
    targets=HOPPER,
    dtypes=HALF_TYPES,
    access=Access(a=ROW_MAJOR, d=ROW_MAJOR + ANY_STRIDES),
    teaches=("UBLKCP", "HGMMA", "LOP3", "SHFL"),
    run_time=("BAND", "DYNAMIC", "SMS"),
    mnk=(32768, 1536, 2048),
    product="grouped_four_bit",
    roles=Roles(load=[MMA_WARPS], multiply=range(MMA_WARPS), persistent=True),
)
