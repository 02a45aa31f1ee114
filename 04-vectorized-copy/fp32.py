"""Lesson 04 as `gemm()` runs it for fp32: in tiles of any size, and with K in slices.

The steps are the lesson's own. Where the tiles are too few for the SMs, or one running sum would
grow too long, each block multiplies only a slice of K, and a second kernel adds the slices in a
fixed order, as in lesson 14. It writes a result of any strides.

The lesson's vectors need aligned operands, so the library copies any other first. Where that would
take longer than it saves, BY_ELEMENTS reads them in place, with the steps of elements.py.
"""

from dataclasses import replace
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from gemmladder.blocks.direct_store import apply_epilogue, store_runs
from gemmladder.blocks.launch import let_next_kernel_start
from gemmladder.blocks.slices import add_slices, k_tiles_of, no_epilogue
from gemmladder.epilogue import Epilogue, is_row_major
from gemmladder.kernels import elements, vectorized_copy
from gemmladder.lesson import (
    AMPERE_AND_LATER,
    ANY_STRIDES,
    ROW_MAJOR,
    Access,
    Lesson,
    require_counts,
)
from gemmladder.loader import with_constants

TILE_M = 128
TILE_N = 128
TILE_K = 16
THREAD_M = 8
THREAD_N = 16
BLOCKS_PER_SM = 2
DEPENDENT_LAUNCH = False  # of the second kernel; needs sm_90 or later
BY_ELEMENTS = False
A_ALONG_K = True  # with BY_ELEMENTS, whether A's neighbours in memory lie along K
B_ALONG_K = True
SLICES = 1  # blocks for each tile

require_counts(SLICES)

lesson = with_constants(
    vectorized_copy, TILE_M=TILE_M, TILE_N=TILE_N, TILE_K=TILE_K,
    THREAD_M=THREAD_M, THREAD_N=THREAD_N, BLOCKS_PER_SM=BLOCKS_PER_SM,
)  # fmt: skip


def resized(mX: cute.Tensor, shape: cute.Shape) -> cute.Tensor:
    return cute.make_tensor(mX.iterator, cute.make_layout(shape, stride=mX.stride))


def slice_of(mX: cute.Tensor, first: Int32, k_tiles: Int32) -> cute.Tensor:
    """Some of the k-tiles of A or B, as a matrix of their own."""
    rows, k, batches = mX.shape
    start = cute.assume(first * TILE_K, divby=TILE_K)  # so the vectors stay aligned
    length = cutlass.min(k_tiles * TILE_K, k - start)
    return resized(cute.domain_offset((0, start, 0), mX), (rows, length, batches))


def make_loaders(
    mA: cute.Tensor, mB: cute.Tensor, tile: cute.Coord, last: Int32
) -> tuple[Any, ...]:
    """The stages of A and of B, and a loader for each that stands at the `last` k-tile."""
    tile_m, tile_n, batch = tile
    if not BY_ELEMENTS:
        sA, sB = lesson.allocate(mA, mB)
        a = lesson.make_loader(mA, sA, (tile_m, last, batch))
        return sA, sB, a, lesson.make_loader(mB, sB, (tile_n, last, batch))

    def of(mX: cute.Tensor, rows: int, tile_x: Int32, along_k: bool) -> tuple[Any, ...]:
        layout = elements.make_smem_layout((rows, TILE_K))
        sX = cutlass.memory.SmemAllocator().allocate_tensor(Float32, layout, byte_alignment=128)
        copy = elements.make_tiled_copy(rows, lesson.THREADS, along_k)
        return sX, lesson.make_loader(mX, sX, (tile_x, last, batch), copy)

    (sA, a), (sB, b) = of(mA, TILE_M, tile_m, A_ALONG_K), of(mB, TILE_N, tile_n, B_ALONG_K)
    return sA, sB, a, b


@cute.jit
def multiply(
    tiled_mma: cute.TiledMma, mA: cute.Tensor, mB: cute.Tensor, tile: cute.Coord
) -> cute.Tensor:
    """The lesson's main loop, but for the fetch, which here stands before the barrier.

    Behind it, the compiler starts the fetch only after most of the multiply. Other blocks hide
    that, but with few tiles a block has its SM to itself, and would wait for every load.
    """
    last = cute.ceil_div(mA.shape[1], TILE_K) - 1
    sA, sB, a, b = make_loaders(mA, mB, tile, last)
    thr_mma = tiled_mma.get_slice(cute.arch.thread_idx()[0])
    tCsA, tCsB = thr_mma.partition_A(sA), thr_mma.partition_B(sB)
    tCrA, tCrB = (cute.make_rmem_tensor((1, size), Float32) for size in (THREAD_M, THREAD_N))
    acc = cute.make_rmem_tensor(tiled_mma.partition_shape_C((TILE_M, TILE_N)), Float32)
    acc.fill(0.0)

    lesson.fetch(a, a.in_rows_and_k)
    lesson.fetch(b, b.in_rows_and_k)
    stage = Int32(0)
    for k_tile in cutlass.range(last, -1, -1, unroll=1):
        lesson.store(a, stage)
        lesson.store(b, stage)
        if k_tile >= 1:
            a, b = lesson.step_back(a), lesson.step_back(b)
            lesson.fetch(a, a.in_rows)
            lesson.fetch(b, b.in_rows)
        cute.arch.sync_threads()
        for k in cutlass.range_constexpr(TILE_K):
            cute.autovec_copy(tCsA[None, None, k, stage], tCrA)
            cute.autovec_copy(tCsB[None, None, k, stage], tCrB)
            cute.gemm(tiled_mma, acc, tCrA, tCrB, acc)
        stage ^= 1
    return acc


@cute.kernel
def kernel(
    mA: cute.Tensor,  # (M, K, L)
    mB: cute.Tensor,  # (N, K, L)
    mC: cute.Tensor | None,  # (M, N, L)
    mD: cute.Tensor,  # (M, N, L * slices)
    epilogue: Epilogue,
    slices: Int32 | None,
) -> None:
    tile = tile_m, tile_n, batch = cute.idx2crd(cute.arch.block_idx()[0], lesson.count_tiles(mD))
    if cutlass.const_expr(slices is not None):
        mine = k_tiles_of(batch % slices, slices, cute.ceil_div(mA.shape[1], TILE_K))
        mA, mB, batch = slice_of(mA, *mine), slice_of(mB, *mine), batch // slices
    tiled_mma = lesson.make_tiled_mma(mA.element_type)
    acc = multiply(tiled_mma, mA, mB, (tile_m, tile_n, batch))
    let_next_kernel_start(DEPENDENT_LAUNCH)

    thr_mma = tiled_mma.get_slice(cute.arch.thread_idx()[0])
    tCcD = thr_mma.partition_C(lesson.coordinates(mD, (TILE_M, TILE_N), tile))
    apply_epilogue(acc, tCcD, mC, epilogue)
    if cutlass.const_expr(is_row_major(mD)):
        tCgD = thr_mma.partition_C(cute.local_tile(mD, (TILE_M, TILE_N), tile))
        run = cute.make_layout(lesson.RUN, stride=THREAD_M)
        store_runs(acc, tCcD, tCgD, run, (0, 0), mD.shape)
    else:
        elements.store_by_lines(acc, tCcD, mD, lesson.THREADS)


def launch_product(
    mA: cute.Tensor, mB: cute.Tensor, mC: cute.Tensor | None, mD: cute.Tensor,
    epilogue: Epilogue, stream: CUstream, slices: Int32 | None,
) -> None:  # fmt: skip
    """Not a dependent launch: those blocks crowd onto the first SMs that have room for them."""
    kernel(mA, mB, mC, mD, epilogue, slices).launch(
        grid=[cute.size(lesson.count_tiles(mD))],
        block=[lesson.THREADS],
        min_blocks_per_mp=BLOCKS_PER_SM,
        preferred_smem_carveout=70,
        stream=stream,
    )


@cute.jit
def launch(
    mA: cute.Tensor, mB: cute.Tensor, mC: cute.Tensor | None, mD: cute.Tensor,
    epilogue: Epilogue, stream: CUstream, slices: Int32,
    mWorkspace: cute.Tensor | None = None,  # (M, N, L * SLICES), if SLICES > 1
) -> None:  # fmt: skip
    if cutlass.const_expr(mWorkspace is None):
        launch_product(mA, mB, mC, mD, epilogue, stream, None)
    else:
        # The lesson's main loop needs at least one k-tile.
        slices = cutlass.min(slices, cute.ceil_div(mA.shape[1], TILE_K))
        mWorkspace = resized(mWorkspace, (*mD.shape[:2], mD.shape[2] * slices))
        launch_product(mA, mB, None, mWorkspace, no_epilogue(), stream, slices)
        add_slices(mWorkspace, mC, mD, epilogue, stream, slices, DEPENDENT_LAUNCH)


LESSON = Lesson(
    idea="lesson 04 with K in slices",
    builds_on="04-vectorized-copy",
    targets=AMPERE_AND_LATER,
    dtypes=("float32",),
    access=replace(Access() if BY_ELEMENTS else lesson.LESSON.access, d=ROW_MAJOR + ANY_STRIDES),
    teaches=lesson.LESSON.teaches,
    run_time=("SLICES",),
)

if __name__ == "__main__":
    from gemmladder.harness.script import main

    main(__file__)
