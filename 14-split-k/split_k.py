"""Lesson 14: when there are too few tiles for the SMs, split K among them.

A decoding step multiplies a few rows by a large weight. Its time is that of reading the weight, and
only all the SMs together can read at the memory's speed. So

- the operands trade places: the kernel computes D^T = B A^T, which puts the small M on the side of
  WGMMA that can be as narrow as 16, instead of padding it to 64;
- the SPLIT blocks of a cluster each take a part of K. Every warp then sends its partial sums to one
  block of the cluster, through distributed shared memory, where they are added in a fixed order;
- where a cluster is still too few blocks, SLICES clusters each write a partial result to a
  workspace, and a second kernel adds those, also in a fixed order.

No sum depends on timing, so results repeat bit for bit. It takes fp16 and bf16 in all four layouts,
at any shape, on sm_90a, and writes a result of any strides. A block computes one tile, with no
multicast, so large products belong to lesson 13.
"""

import math
from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync, warp, warpgroup
from cutlass.tensor_utils import LayoutEnum

from gemmladder.blocks import budget
from gemmladder.blocks.cluster import sync_cluster, wait_for_cluster
from gemmladder.blocks.launch import let_next_kernel_start, wait_for_previous_kernel
from gemmladder.blocks.mma import make_warp_mma, make_wgmma, transposed
from gemmladder.blocks.ring import advance, consumer_start, init_stages, producer_start
from gemmladder.blocks.slices import add_slices, no_epilogue
from gemmladder.blocks.tma import (
    cache_policy,
    make_smem_layout,
    make_tma,
    prefetch_descriptors,
    swizzled_view,
    tma_partition,
)
from gemmladder.epilogue import Epilogue, gather, is_row_major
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

TILE_M = 16  # WGMMA's N
TILE_N = 64  # WGMMA's M: one consumer warpgroup for every 64
TILE_K = 128
STAGES = 5
DEPENDENT_LAUNCH = True
PREFETCH_MB = 8  # of B, which the grid brings into L2 while the previous kernel ends
LEAD = 3  # the next kernel may start when this many k-tiles are left to load
SPLIT = 2  # blocks in a cluster
SLICES = 1  # clusters for each tile

MMA_WARPS = TILE_N // 16  # each holds a strip of D^T: 16 x TILE_M
THREADS = 32 * MMA_WARPS + 32
INPUT_BYTES = budget.HALF_BYTES  # lesson 18 borrows these steps for FP8
ROW_BYTES = INPUT_BYTES * TILE_K
STAGE_BYTES = budget.stage_bytes(TILE_M, TILE_N, TILE_K, INPUT_BYTES)
BOX_M = TILE_M // 4 if TILE_M % 32 == 0 else 8  # the rows of a box: see `load_boxes`
BOX_K = math.gcd(TILE_K, 128 // INPUT_BYTES)  # as wide as the swizzle
STRIP_BYTES = 4 * 16 * TILE_M
MAX_SPLIT = 8  # the largest portable cluster
INBOX_STRIPS = max(-(-MMA_WARPS // split) * split for split in range(1, MAX_SPLIT + 1))
BUFFER_BYTES = max(STAGES * STAGE_BYTES, INBOX_STRIPS * STRIP_BYTES)
LAG = 1 if TILE_M >= 128 else 0  # a narrow WGMMA is soon over, so wait for it and free its stage

require(TILE_M in range(16, 257, 16), "TILE_M must be a multiple of 16, up to WGMMA's 256")
require(TILE_N in (64, 128), "TILE_N must be 64 or 128: one or two warpgroups of 64 columns")
require(TILE_K in range(16, 257, 16), "TILE_K must be a multiple of WGMMA's 16, up to TMA's 256")
require(STAGES >= 2, "STAGES must be at least 2: one to multiply and one to fill")
require(BUFFER_BYTES <= budget.BLOCK_BYTES, "the stages overflow shared memory: use fewer")
require(1 <= SPLIT <= MAX_SPLIT, f"SPLIT is the size of a cluster: 1 to {MAX_SPLIT} blocks")
require(0 <= PREFETCH_MB <= 64 and LEAD >= 1, "PREFETCH_MB must be 0 to 64, and LEAD at least 1")
require(1 <= SLICES <= 256, "SLICES must be 1 to 256")


class Shared(NamedTuple):
    """The block's shared memory."""

    sA: cute.Tensor  # (TILE_M, TILE_K, STAGES)
    sB: cute.Tensor  # (TILE_N, TILE_K, STAGES)
    inbox: cute.Tensor  # (4, 32 lanes, TILE_M / 8, INBOX_STRIPS), over the drained stages
    full: cute.Pointer  # a barrier for each stage: its tiles have arrived
    empty: cute.Pointer  # a barrier for each stage: its tiles have been read
    inbox_full: cute.Pointer  # a barrier for each warp: the other blocks' sums have arrived


class Inputs(NamedTuple):
    """What the producer loads."""

    a: cpasync.TmaInfo
    b: cpasync.TmaInfo
    box_a: cpasync.TmaInfo | None  # a K-major A again, in boxes of a few rows


class Work(NamedTuple):
    """One block's part of the product."""

    tile_m: Int32
    tile_n: Int32
    strips_back: Int32  # see `step_back`
    batch: Int32
    out_batch: Int32  # each slice has a result of its own
    part: Int32  # it takes the k-tiles part, part + parts, and so on
    parts: Int32
    steps: Int32  # how many those are: with a short K, perhaps none


def count_tiles(shape: cute.Shape) -> cute.Shape:
    """The tiles along M, along N and along the batch."""
    return cute.ceil_div(shape, (TILE_M, TILE_N, 1))


def step_back(tile_n: Int32, n: Int32) -> Int32:
    """By how many strips to move a tile of B back, so that it ends at the edge.

    TMA takes several times as long to fill a row past the edge with zeros as to load a real one.
    So the last tile loads some of its neighbour's strips instead, and drops them.
    """
    start = tile_n * MMA_WARPS
    return cutlass.max(cutlass.min(start + MMA_WARPS - cute.ceil_div(n, 16), start), 0)


def find_work(shape: cute.Shape, k: Int32, split: Int32, slices: Int32) -> Work:
    """A tile's blocks take its k-tiles in turn, so together they read long runs of each row."""
    tile_m, tile_n, out_batch = cute.idx2crd(cute.arch.cluster_idx()[0], count_tiles(shape))
    part, parts = out_batch % slices * split + cute.arch.block_idx_in_cluster(), slices * split
    steps = (cute.ceil_div(k, TILE_K) - part + parts - 1) // parts
    strips_back = step_back(tile_n, shape[1])
    return Work(tile_m, tile_n, strips_back, out_batch // slices, out_batch, part, parts, steps)


def allocate(a: cpasync.TmaInfo, b: cpasync.TmaInfo) -> Shared:
    """One buffer holds A's and B's stages during the main loop, and the inbox after it."""
    allocator = cutlass.memory.SmemAllocator()
    buffer = allocator.allocate(BUFFER_BYTES, byte_alignment=1024)
    barriers = allocator.allocate_array(Int64, 2 * STAGES + MMA_WARPS)
    sA = swizzled_view(buffer, a.atom.value_type, a.smem_layout)
    sB = swizzled_view(buffer + TILE_M * ROW_BYTES * STAGES, b.atom.value_type, b.smem_layout)
    # Sums travel in the order of the registers, 16 bytes a lane, so no access has a bank conflict.
    inbox = cute.make_tensor(
        cute.recast_ptr(buffer, dtype=Float32), (4, 32, TILE_M // 8, INBOX_STRIPS)
    )
    return Shared(sA, sB, inbox, barriers, barriers + STAGES, barriers + 2 * STAGES)


@cute.jit
def init_barriers(shared: Shared) -> None:
    if cute.arch.thread_idx()[0] == 0:
        init_stages(shared.full, shared.empty, STAGES, 1, MMA_WARPS)
        for warp_idx in cutlass.range_constexpr(MMA_WARPS):
            cute.arch.mbarrier_init(shared.inbox_full + warp_idx, 1)
        cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()  # nobody may use a barrier before it exists


@cute.jit
def load_boxes(
    box_a: cpasync.TmaInfo, sA: cute.Tensor, tile: cute.Coord, boxes: Int32, full: cute.Pointer
) -> None:
    """Load only the first `boxes` of a tile of A, which is often too short to step back.

    The rows left out keep whatever they held, which reaches only results that are never stored.
    """
    gA = cute.local_tile(box_a.tma_tensor, (TILE_M, TILE_K), tile)
    tAsA, tAgA = tma_partition(box_a, *(cute.flat_divide(xA, (BOX_M, BOX_K)) for xA in (sA, gA)))
    for box in cutlass.range_constexpr(TILE_M // BOX_M - 1):  # (TMA, boxes along M, boxes along K)
        if box < boxes:
            cute.copy(box_a.atom, tAgA[None, box, None], tAsA[None, box, None], tma_bar_ptr=full)


@cute.jit
def produce(inputs: Inputs, shared: Shared, work: Work) -> None:
    """Keep every stage loading. One warp runs this."""
    a, b, box_a = inputs
    m, n = a.tma_tensor.shape[0], b.tma_tensor.shape[0]
    tiles_m, tiles_n, _ = count_tiles((m, n, 1))
    gA = cute.local_tile(a.tma_tensor, (TILE_M, TILE_K), (work.tile_m, None, work.batch))
    mB = cute.domain_offset((-work.strips_back * 16, 0, 0), b.tma_tensor)
    gB = cute.local_tile(mB, (TILE_N, TILE_K), (work.tile_n, None, work.batch))
    tAsA, tAgA = tma_partition(a, shared.sA, gA)  # (TMA, STAGES), (TMA, k_tiles)
    tBsB, tBgB = tma_partition(b, shared.sB, gB)
    boxes = Int32(TILE_M // BOX_M)
    if cutlass.const_expr(box_a is not None):
        boxes = cutlass.min(boxes, cute.ceil_div(m - work.tile_m * TILE_M, BOX_M))
    stage_bytes = (boxes * BOX_M + TILE_N) * ROW_BYTES
    policy_a, policy_b = cache_policy(readers=tiles_n), cache_policy(readers=tiles_m)
    ring = producer_start()

    early_blocks = cutlass.min(cute.arch.grid_dim()[0], 256)  # any more start too late to gain
    prefetches = (PREFETCH_MB * 2**20 // (TILE_N * ROW_BYTES) + early_blocks // 2) // early_blocks
    # L2 stays coherent with the previous kernel's writes, so filling it reads nothing too early.
    for step in cutlass.range(cutlass.min(prefetches, work.steps), unroll=1):
        cute.prefetch(b.atom, tBgB[None, work.part + step * work.parts])

    for step in cutlass.range(work.steps, unroll=1):
        k_tile, stage, full = work.part + step * work.parts, ring.stage, shared.full + ring.stage
        cute.arch.mbarrier_wait(shared.empty + stage, ring.phase)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(full, stage_bytes)
        if step == 0:  # as late as can be: everything above overlaps the previous kernel
            wait_for_previous_kernel(DEPENDENT_LAUNCH)
        cute.copy(
            b.atom, tBgB[None, k_tile], tBsB[None, stage], tma_bar_ptr=full, cache_policy=policy_b
        )
        if boxes == TILE_M // BOX_M:
            cute.copy(
                a.atom,
                tAgA[None, k_tile],
                tAsA[None, stage],
                tma_bar_ptr=full,
                cache_policy=policy_a,
            )
        elif cutlass.const_expr(box_a is not None):
            tile = (work.tile_m, k_tile, work.batch)
            load_boxes(box_a, shared.sA[None, None, stage], tile, boxes, full)
        ring = advance(ring, STAGES)
        if step == cutlass.max(work.steps - LEAD, 0):  # so that its prefetch follows our last loads
            let_next_kernel_start(DEPENDENT_LAUNCH)


@cute.jit
def multiply(tiled_mma: cute.TiledMma, shared: Shared, steps: Int32) -> cute.Tensor:
    """The main loop. Returns this thread's part of B A^T, over the block's part of K."""
    thr_mma = tiled_mma.get_slice(cute.arch.warp_idx() // 4 * 128)
    tCrB = tiled_mma.make_fragment_A(thr_mma.partition_A(shared.sB))  # (MMA, MMA_N, MMA_K, STAGES)
    tCrA = tiled_mma.make_fragment_B(thr_mma.partition_B(shared.sA))  # (MMA, MMA_M, MMA_K, STAGES)
    acc = cute.make_rmem_tensor(tiled_mma.partition_shape_C((TILE_N, TILE_M)), Float32)
    acc.fill(0.0)
    mma = cute.make_mma_atom(tiled_mma.op)
    mma.set(warpgroup.Field.ACCUMULATE, True)
    ring = consumer_start()

    for step in cutlass.range(steps, unroll=1):
        cute.arch.mbarrier_wait(shared.full + ring.stage, ring.phase)
        warpgroup.fence()  # WGMMA must see the writes to its accumulator
        stage = (None, None, None, ring.stage)
        cute.gemm(mma, acc, tCrB[stage], tCrA[stage], acc)
        warpgroup.commit_group()
        warpgroup.wait_group(LAG)
        if LAG == 0 or step > 0:
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive(shared.empty + (ring.previous if LAG else ring.stage))
        ring = advance(ring, STAGES)
    warpgroup.wait_group(0)
    return acc


def mailbox(shared: Shared, sender: Int32, lane: Int32, split: Int32) -> cute.Tensor:
    """Where the block of rank `sender` puts a lane's sums for this warp, as (4, TILE_M / 8)."""
    return shared.inbox[None, lane, None, cute.arch.warp_idx() // split * split + sender]


def send_sums(acc: cute.Tensor, shared: Shared, owner: Int32, split: Int32) -> None:
    """Store this warp's strip in the inbox of the block that owns it, which counts the bytes."""
    target = mailbox(shared, cute.arch.block_idx_in_cluster(), cute.arch.lane_idx(), split)
    arrived = shared.inbox_full + cute.arch.warp_idx()
    words = cute.recast_tensor(acc, Int32)
    for group in range(TILE_M // 8):
        four = tuple(words[4 * group + i] for i in range(4))
        cute.arch.store_async_dsmem(target[None, group].iterator, four, arrived, owner)


@cute.jit
def add_sums(acc: cute.Tensor, shared: Shared, split: Int32) -> None:
    """Add the other blocks' strips to this warp's, in the order of their ranks."""
    arrived = shared.inbox_full + cute.arch.warp_idx()
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive_and_expect_tx(arrived, (split - 1) * STRIP_BYTES)
    wait_for_cluster(arrived, 0)

    for sender in cutlass.range(split, unroll=1):
        if sender != cute.arch.block_idx_in_cluster():
            theirs = cute.make_rmem_tensor((4, TILE_M // 8), Float32)
            cute.autovec_copy(mailbox(shared, sender, cute.arch.lane_idx(), split), theirs)
            acc.store(acc.load() + theirs.load().reshape(acc.shape))


def my_values(strip: cute.Tensor) -> cute.Tensor:
    """This thread's values of a strip, as (2, 2, TILE_M / 8): neighbours along M come first."""
    tCxX = make_warp_mma().get_slice(cute.arch.lane_idx()).partition_C(strip)
    return cute.composition(tCxX, cute.make_layout((2, 2, TILE_M // 8)))


def strip_of(mXt: cute.Tensor, work: Work) -> cute.Tensor:
    """This warp's strip of an (N, M, L) tensor. A neighbour's wraps around, to past the edge."""
    strip = (cute.arch.warp_idx() + MMA_WARPS - work.strips_back) % MMA_WARPS
    row = work.tile_n * MMA_WARPS + strip
    return cute.local_tile(mXt, (16, TILE_M), (row, work.tile_m, work.out_batch))


def stage_result(result: cute.TensorSSA, sDt: cute.Tensor) -> None:
    """A strip, from registers to shared memory, where it lies as D's rows do."""
    lane, dtype = cute.arch.lane_idx(), sDt.element_type
    tCrD = cute.make_rmem_tensor((2, 2, TILE_M // 8), dtype)
    tCrD.store(result.to(dtype).reshape(tCrD.shape))
    if dtype.width == 32:
        # A warp stores to four even rows of D, or four odd ones, and those share half of the banks.
        # So the odd lanes take their two rows in the opposite order.
        first, second = tCrD[0, None, None].load(), tCrD[1, None, None].load()
        odd = cute.full_like(first, lane % 2 == 1, cutlass.Boolean)
        my_values(sDt)[lane % 2, None, None].store(cute.where(odd, second, first))
        my_values(sDt)[1 - lane % 2, None, None].store(cute.where(odd, first, second))
    else:
        op = warp.StMatrix8x8x16bOp(transpose=True, num_matrices=4)
        stmatrix = cute.make_copy_atom(op, dtype)
        tCsD = cute.make_tiled_copy_C(stmatrix, make_warp_mma()).get_slice(lane).partition_D(sDt)
        by_eight = cute.make_layout((8, TILE_M // 16))
        cute.copy(stmatrix, cute.composition(tCrD, by_eight), cute.composition(tCsD, by_eight))


@cute.jit
def store_by_rows(sDt: cute.Tensor, mDt: cute.Tensor, corner: cute.Coord) -> None:
    """Write a strip that TMA cannot: each half-warp takes a row of D, so its stores coalesce."""
    first_n, first_m, batch = corner
    n = cute.arch.lane_idx() % 16
    if first_n + n < mDt.shape[0]:
        for m in range(cute.arch.lane_idx() // 16, cutlass.min(TILE_M, mDt.shape[1] - first_m), 2):
            mDt[first_n + n, first_m + m, batch] = sDt[n, m]


def write_strip(
    acc: cute.Tensor, mCt: cute.Tensor | None, mDt: cute.Tensor, d: cpasync.TmaInfo | None,
    shared: Shared, work: Work, split: Int32, epilogue: Epilogue,
) -> None:  # fmt: skip
    """The epilogue of a warp that owns its strip."""
    cDt = strip_of(cute.make_identity_tensor(mDt.shape), work)
    addend = gather(mCt, my_values(cDt))  # in flight while the sums arrive
    add_sums(acc, shared, split)

    # Nobody sends to a block's own mailbox, so the result can go there.
    layout = make_smem_layout(mDt.element_type, LayoutEnum.COL_MAJOR, (16, TILE_M))
    spare = mailbox(shared, cute.arch.block_idx_in_cluster(), 0, split).iterator
    sDt = swizzled_view(spare, mDt.element_type, layout)
    stage_result(epilogue(acc.load(), addend), sDt)
    cute.arch.fence_proxy("async.shared", space="cta")  # TMA must see this thread's writes
    cute.arch.sync_warp()  # and the other lanes'

    if d is not None:
        tDsD, tDgD = tma_partition(d, sDt, strip_of(d.tma_tensor, work))
        with cute.arch.elect_one():  # unlike a load, a store does not elect a thread by itself
            cute.copy(d.atom, tDsD, tDgD)  # drops whatever lies past the edge
            cute.arch.cp_async_bulk_commit_group()
            cute.arch.cp_async_bulk_wait_group(0, read=True)  # shared memory must outlive the read
    else:
        store_by_rows(sDt, mDt, cDt[0])


@cute.kernel
def kernel(
    inputs: Inputs, d: cpasync.TmaInfo | None,
    mCt: cute.Tensor | None, mDt: cute.Tensor, tiled_mma: cute.TiledMma, epilogue: Epilogue,
    split: Int32, slices: Int32,
) -> None:  # fmt: skip
    warp_idx = cute.arch.warp_idx()
    if warp_idx == MMA_WARPS:
        prefetch_descriptors(*inputs, d)
    n, m, batches = mDt.shape
    work = find_work((m, n, batches), inputs.a.tma_tensor.shape[1], split, slices)
    shared = allocate(inputs.a, inputs.b)
    init_barriers(shared)

    if warp_idx == MMA_WARPS:
        produce(inputs, shared, work)
        sync_cluster()
    else:
        wait_for_previous_kernel(DEPENDENT_LAUNCH)
        acc = multiply(tiled_mma, shared, work.steps)
        sync_cluster()  # every block's stages have drained, so its inbox may be written
        owner = warp_idx % split
        if owner == cute.arch.block_idx_in_cluster():
            write_strip(acc, mCt, mDt, d, shared, work, split, epilogue)
        else:
            send_sums(acc, shared, owner, split)


def describe(
    mA: cute.Tensor, mB: cute.Tensor, mD: cute.Tensor
) -> tuple[Inputs, cpasync.TmaInfo | None]:
    """The inputs for TMA, and D^T if its rows are aligned."""
    load, store = cpasync.CopyBulkTensorTileG2SOp(), cpasync.CopyBulkTensorTileS2GOp()
    a = make_tma(load, mA, (TILE_M, TILE_K, STAGES))
    b = make_tma(load, mB, (TILE_N, TILE_K, STAGES))
    box_a = make_tma(load, mA, (BOX_M, BOX_K)) if is_row_major(mA) else None
    d = make_tma(store, transposed(mD), (16, TILE_M)) if is_row_major(mD) else None
    return Inputs(a, b, box_a), d


@cute.jit
def launch_product(
    mA: cute.Tensor, mB: cute.Tensor, mC: cute.Tensor | None, mD: cute.Tensor,
    epilogue: Epilogue, stream: CUstream, split: Int32, slices: Int32,
) -> None:  # fmt: skip
    inputs, d = describe(mA, mB, mD)
    tiled_mma = make_wgmma(mB, mA, TILE_M, warpgroups=TILE_N // 64)
    kernel(inputs, d, transposed(mC), transposed(mD), tiled_mma, epilogue, split, slices).launch(
        grid=[cute.size(count_tiles(mD.shape)) * split],
        block=[THREADS],
        cluster=[split, 1, 1],
        preferred_smem_carveout=100,  # room for the next kernel to start beside this one
        use_pdl=DEPENDENT_LAUNCH,
        stream=stream,
    )


@cute.jit
def launch(
    mA: cute.Tensor, mB: cute.Tensor, mC: cute.Tensor | None, mD: cute.Tensor,
    epilogue: Epilogue, stream: CUstream, split: Int32, slices: Int32,
    mWorkspace: cute.Tensor | None = None,  # (M, N, L * SLICES) in fp32, if SLICES > 1
) -> None:  # fmt: skip
    if cutlass.const_expr(mWorkspace is None):
        launch_product(mA, mB, mC, mD, epilogue, stream, split, slices)
    else:
        launch_product(mA, mB, None, mWorkspace, no_epilogue(), stream, split, slices)
        add_slices(mWorkspace, mC, mD, epilogue, stream, slices, DEPENDENT_LAUNCH)


LESSON = Lesson(
    idea="few tiles, long K: cluster split-K, swapped operands",
    builds_on="11-warp-specialization",
    targets=HOPPER,
    dtypes=HALF_TYPES,
    access=Access(a=EITHER_MAJOR, b=EITHER_MAJOR, d=ROW_MAJOR + ANY_STRIDES),
    teaches=("UTMALDG", "HGMMA", "UCGABAR_WAIT", "STAS", "ACQBULK", "STSM", "UTMASTG"),
    run_time=("SPLIT", "SLICES"),
    mnk=(16, 4096, 4096),
    roles=Roles(load=[MMA_WARPS], multiply=range(MMA_WARPS), split=SPLIT),
)

if __name__ == "__main__":
    from gemmladder.harness.script import main

    main(__file__)
