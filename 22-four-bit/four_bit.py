"""Lesson 22: 4-bit weights, decoded in registers on their way into WGMMA.

A decoding step takes as long as reading the weights, so a quarter of the bytes could take a quarter
of the time. Hopper has no 4-bit WGMMA, but WGMMA can take its first operand from registers. Lesson
14 already makes the weight that operand. So here

- the weight stays 4 bits wide all the way into shared memory;
- each thread loads its own codes from there, and turns them into 16-bit values: see codes.py;
- while one warpgroup decodes a k-tile, the tensor cores multiply another warpgroup's.

As in lesson 14, the SPLIT blocks of a cluster each take a part of K. Given a second weight, the
kernel keeps two accumulators and ends in lesson 17's gate. It takes fp16 and bf16, on sm_90a.
"""

from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import OperandMajorMode, cpasync, warpgroup

from gemmladder.blocks import budget, cluster
from gemmladder.blocks.cluster import Shared
from gemmladder.blocks.direct_store import store_if
from gemmladder.blocks.hopper import (
    advance,
    cache_policy,
    consumer_start,
    k_tiles_of,
    let_next_kernel_start,
    make_tma,
    partition_rows,
    prefetch_descriptors,
    producer_start,
    swizzled_view,
    wait_for_previous_kernel,
)
from gemmladder.epilogue import Epilogue, gather, is_row_major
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

import codes
from codes import ROWS, STEPS, TILE_K

if __name__ == "__main__":  # loads the rest of this file, checks and times it, and exits
    from gemmladder.harness.script import main

    main(__file__)

TILE_M = 16  # WGMMA's N
TILE_N = 128  # WGMMA's M: one consumer warpgroup for every 64
STAGES = 4
GROUP = 128  # the weights along K that share a scale. A longer group is packed as several of 128
MXFP4 = False  # or else int4
DEPENDENT_LAUNCH = True
PREFETCH_MB = 4  # of the weight, which the grid brings into L2 while the previous kernel ends
LEAD = 3  # the next kernel may start when this many k-tiles are left to load
BAND = 8  # tiles of rows that run side by side, and so share L2 with every tile of the weight
SPLIT = 2  # blocks in a cluster

require(TILE_M in range(8, 257, 8), "TILE_M must be a multiple of 8, up to WGMMA's 256")
require(TILE_N in (64, 128, 192, 256), "TILE_N must be one to four warpgroups of 64 columns")
require(GROUP in ((32,) if MXFP4 else (32, 64, 128)), "GROUP must be 32, or for int4 64 or 128")
require(STAGES >= 2, "STAGES must be at least 2: one to multiply and one to fill")
require(1 <= BAND < 2**16, "BAND must be at least 1, and under 65,536")
require(TILE_M <= 128 or TILE_N <= 128, "only two warpgroups have registers for a TILE_M over 128")
require(1 <= SPLIT <= 8, "SPLIT is the size of a cluster: 1 to 8 blocks")
require(0 <= PREFETCH_MB <= 64 and LEAD >= 1, "PREFETCH_MB must be 0 to 64, and LEAD at least 1")

WARPGROUPS, MMA_WARPS = TILE_N // ROWS, TILE_N // 16
TALL = TILE_M > 128  # then the consumers need the producer's registers, as in lesson 13
THREADS = 32 * MMA_WARPS + (128 if TALL else 32)
TILE_WORDS = codes.tile_words(GROUP, MXFP4)
TILE_BYTES, X_BYTES = 4 * TILE_WORDS, 2 * TILE_M * TILE_K

Weights = tuple[cute.Tensor, ...]  # one, or the gate's and up's. Each is (N / 64, words, 1)


class Work(NamedTuple):
    """One block's part of the product."""

    row: Int32  # its first
    tile_n: Int32
    first_k_tile: Int32
    k_tiles: Int32  # with a short K, perhaps none


def count_tiles(mD: cute.Tensor) -> cute.Shape:
    """The tiles down a band, the tiles along N, and the bands."""
    tiles_m, tiles_n = cute.ceil_div(mD.shape[:2], (TILE_M, TILE_N))
    bands = cute.ceil_div(tiles_m, BAND)
    return cute.ceil_div(tiles_m, bands), tiles_n, bands


def find_work(tiles: cute.Shape, m: Int32, k: Int32, split: Int32) -> Work:
    """The last band may end in tiles that lie past the edge, and have nothing to do."""
    down, tile_n, band = cute.idx2crd(cute.arch.cluster_idx()[0], tiles)
    row = (band * tiles[0] + down) * TILE_M
    k_tiles = cute.ceil_div(k, TILE_K) * Int32(row < m)
    return Work(row, tile_n, *k_tiles_of(cute.arch.block_idx_in_cluster(), split, k_tiles))


def allocate(x: cpasync.TmaInfo, weights: int) -> Shared:
    """Lesson 14's shared memory, with packed tiles as B: (words, WARPGROUPS, weights, STAGES)."""
    sums = cluster.Tile(weights * TILE_M, TILE_N, TILE_K, STAGES, input_bytes=2)
    stages = cute.make_layout((TILE_WORDS, WARPGROUPS, weights, STAGES))
    inbox = cute.make_layout((4, 32, sums.m // 8, sums.inbox_strips))
    size = max(STAGES * X_BYTES + 4 * cute.size(stages), 4 * cute.size(inbox))
    require(size <= budget.BLOCK_BYTES, "the tiles overflow shared memory: use fewer STAGES")
    allocator = cutlass.memory.SmemAllocator()
    buffer = allocator.allocate(size, byte_alignment=1024)
    barriers = allocator.allocate_array(Int64, 2 * STAGES + MMA_WARPS)
    return Shared(
        sums,
        swizzled_view(buffer, x.atom.value_type, x.smem_layout),
        cute.make_tensor(cute.recast_ptr(buffer + STAGES * X_BYTES, dtype=Int32), stages),
        cute.make_tensor(cute.recast_ptr(buffer, dtype=Float32), inbox),
        barriers, barriers + STAGES, barriers + 2 * STAGES,
    )  # fmt: skip


def address_of(mW: cute.Tensor, work: Work, warpgroup_idx: int, step: Int32) -> Int64:
    """Of a packed tile. A warpgroup past the edge repeats the last rows, and stores nothing."""
    rows = cutlass.min(work.tile_n * WARPGROUPS + warpgroup_idx, mW.shape[0] - 1)
    return (mW.iterator + mW.layout((rows, 0, 0)) + (work.first_k_tile + step) * TILE_WORDS).toint()


def prefetch_run(address: Int64, size: Int32) -> None:
    ptx = "cp.async.bulk.prefetch.L2.global [{$r0}], {$r1};"
    cute.arch.inline_ptx(ptx, read_only_args=[address, size])


def load_run(address: Int64, sW: cute.Tensor, full: cute.Pointer, policy: Int64) -> None:
    """A packed tile is one run of bytes, so TMA needs no descriptor to copy it."""
    size = Int32(4 * cute.size(sW))
    cute.arch.inline_ptx(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[{$r0}], [{$r1}], {$r2}, [{$r3}], {$r4};",
        read_only_args=[sW.iterator.toint(), address, size, full.toint(), policy],
    )


@cute.jit
def produce(x: cpasync.TmaInfo, weights: Weights, shared: Shared, work: Work) -> None:
    """Keep every stage loading. One warp runs this."""
    tXsX, tXgX = partition_rows(x, shared.sA, work.row)  # (TMA, STAGES), (TMA, k_tiles)
    tiles = [(i, j) for j in range(len(weights)) for i in range(WARPGROUPS)]
    weight_bytes = len(tiles) * TILE_BYTES
    policy, ring = cache_policy(cute.ceil_div(x.tma_tensor.shape[0], TILE_M)), producer_start()

    early_blocks = cutlass.min(cute.arch.grid_dim()[0], 256)  # any more start too late to gain
    share = (PREFETCH_MB * 2**20 // weight_bytes + early_blocks // 2) // early_blocks
    prefetches = cutlass.min(share, work.k_tiles)
    if prefetches > 0:
        with cute.arch.elect_one():
            for i, j in tiles:
                prefetch_run(address_of(weights[j], work, i, 0), prefetches * TILE_BYTES)
    wait_for_previous_kernel(DEPENDENT_LAUNCH)

    for step in cutlass.range(work.k_tiles, unroll=1):
        stage, full = ring.stage, shared.full + ring.stage
        cute.arch.mbarrier_wait(shared.empty + stage, ring.phase)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(full, X_BYTES + weight_bytes)
            for i, j in tiles:
                source = address_of(weights[j], work, i, step)
                load_run(source, shared.sB[None, i, j, stage], full, policy)
        cute.copy(x.atom, tXgX[None, work.first_k_tile + step], tXsX[None, stage], tma_bar_ptr=full)
        ring = advance(ring, STAGES)
        if step == cutlass.max(work.k_tiles - LEAD, 0):
            let_next_kernel_start(DEPENDENT_LAUNCH)


@cute.jit
def multiply(wgmma: cute.TiledMma, shared: Shared, k_tiles: Int32) -> cute.Tensor:
    """The main loop. Returns this thread's part of W X^T for each weight, over the block's K."""
    weights, dtype = shared.sB.shape[2], shared.sA.element_type
    warpgroup_idx = cute.arch.warp_idx() // 4
    tCrX = wgmma.make_fragment_B(wgmma.get_slice(0).partition_B(shared.sA))  # (MMA, 1, 8, STAGES)
    tCrW = cute.make_rmem_tensor(((2, 2, 2), 1, STEPS, weights), dtype)
    acc = cute.make_rmem_tensor((*wgmma.partition_shape_C((ROWS, TILE_M)), weights), Float32)
    acc.fill(0.0)
    mma = cute.make_mma_atom(wgmma.op)
    mma.set(warpgroup.Field.ACCUMULATE, True)
    ring = consumer_start()

    for _ in cutlass.range(k_tiles, unroll=1):
        cute.arch.mbarrier_wait(shared.full + ring.stage, ring.phase)
        for j in cutlass.range_constexpr(weights):
            tile = shared.sB[None, warpgroup_idx, j, ring.stage].iterator
            codes.decode(tile, tCrW[None, 0, None, j], GROUP, MXFP4)
        warpgroup.fence()  # WGMMA must see the writes to its registers
        for step in cutlass.range_constexpr(STEPS):
            for j in cutlass.range_constexpr(weights):
                sums, w = acc[None, None, None, j], tCrW[None, None, step, j]
                cute.gemm(mma, sums, w, tCrX[None, None, step, ring.stage], sums)
        warpgroup.commit_group()
        warpgroup.wait_group(0)  # the next k-tile goes to the same registers
        cute.arch.mbarrier_arrive(shared.empty + ring.stage)  # every lane has read codes from it
        ring = advance(ring, STAGES)
    return acc


def write_strip(
    acc: cute.Tensor, mC: cute.Tensor | None, mD: cute.Tensor, corner: tuple[Int32, Int32],
    epilogue: Epilogue,
) -> None:  # fmt: skip
    """The packing gives a thread two neighbouring rows of W, so it stores two columns at once."""
    lane, (rows, columns, _) = cute.arch.lane_idx(), mD.shape
    pair, height = corner[1] // 2 + 8 * cute.arch.warp_idx() + lane // 4, 2 * cute.size(acc, [0])
    run = 2 if is_row_major(mD) else 1
    sums = cute.make_tensor(acc.iterator, (2, 2, height // 8, acc.shape[3]))  # (m, n, m, weight)
    for i in range(height // 4):
        row = corner[0] + 8 * (i // 2) + 2 * (lane % 4) + i % 2
        first, *up = (sums[i % 2, None, i // 2, j].load() for j in range(acc.shape[3]))
        cD = cute.local_tile(cute.make_identity_tensor(mD.shape)[row, None, 0], (2,), (pair,))
        result = epilogue(first, gather(mC, cD))
        values = cute.make_rmem_tensor((run, 2 // run), mD.element_type)
        values.store((result * up[0] if up else result).to(mD.element_type).reshape(values.shape))
        for j in range(2 // run):
            gD = cute.local_tile(mD[row, None, 0], (run,), (2 // run * pair + j,))
            store_if((row < rows) & (2 * pair + j < columns), values[None, j], gD)


@cute.kernel
def kernel(
    x: cpasync.TmaInfo, weights: Weights, mC: cute.Tensor | None, mD: cute.Tensor,
    wgmma: cute.TiledMma, epilogue: Epilogue, tiles: cute.Shape, split: Int32,
) -> None:  # fmt: skip
    warp_idx, rank = cute.arch.warp_idx(), cute.arch.block_idx_in_cluster()
    if warp_idx == MMA_WARPS:
        prefetch_descriptors(x)
    work = find_work(tiles, *x.tma_tensor.shape[:2], split)  # type: ignore[call-arg]
    shared = allocate(x, len(weights))
    cluster.init_barriers(shared, lanes=32)

    if warp_idx >= MMA_WARPS:
        if cutlass.const_expr(TALL):
            cute.arch.setmaxregister_decrease(40)
        if warp_idx == MMA_WARPS:
            produce(x, weights, shared, work)
        cluster.sync_cluster()
    else:
        if cutlass.const_expr(TALL):
            cute.arch.setmaxregister_increase(232)
        wait_for_previous_kernel(DEPENDENT_LAUNCH)
        acc = multiply(wgmma, shared, work.k_tiles)
        cluster.sync_cluster()  # every block's stages have drained, so its inbox may be written
        owner = warp_idx % split
        if owner == rank:
            cluster.add_sums(acc, shared, split)
            write_strip(acc, mC, mD, (work.row, work.tile_n * TILE_N), epilogue)
        else:
            cluster.send_sums(acc, shared, owner, split)


def make_wgmma(dtype: type[cutlass.Numeric], height: int) -> cute.TiledMma:
    """With the weight in registers."""
    sources = warpgroup.OperandSource.RMEM, OperandMajorMode.K, OperandMajorMode.K
    return cute.make_tiled_mma(warpgroup.MmaF16BF16Op(dtype, Float32, (ROWS, height, 16), *sources))


@cute.jit
def launch(
    mA: cute.Tensor, mB: cute.Tensor, mC: cute.Tensor | None, mD: cute.Tensor,
    epilogue: Epilogue, stream: CUstream, split: Int32, mUpWeight: cute.Tensor | None = None,
) -> None:  # fmt: skip
    weights = (mB,) if cutlass.const_expr(mUpWeight is None) else (mB, mUpWeight)
    x = make_tma(cpasync.CopyBulkTensorTileG2SOp(), mA, (TILE_M, TILE_K, STAGES))
    wgmma, tiles = make_wgmma(mA.element_type, TILE_M), count_tiles(mD)
    kernel(x, weights, mC, mD, wgmma, epilogue, tiles, split).launch(
        grid=[cute.size(tiles) * split],
        block=[THREADS],
        min_blocks_per_mp=int(TALL),  # which setmaxnreg needs
        cluster=[split, 1, 1],
        preferred_smem_carveout=100,  # room for the next kernel to start beside this one
        use_pdl=DEPENDENT_LAUNCH,
        stream=stream,
    )


LESSON = Lesson(
    idea="4-bit weights, decoded in registers on their way into WGMMA",
    builds_on="14-split-k",
    targets=HOPPER,
    dtypes=HALF_TYPES,
    access=Access(a=ROW_MAJOR, d=ROW_MAJOR + ANY_STRIDES),
    teaches=("UBLKCP", "HGMMA", "LOP3", "STAS"),
    run_time=("SPLIT",),
    mnk=(16, 8192, 8192),
    product="four_bit",
    roles=Roles(load=[MMA_WARPS], multiply=range(MMA_WARPS), split=SPLIT),
)
