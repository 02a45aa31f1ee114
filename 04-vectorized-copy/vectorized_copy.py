"""Lesson 04: move 16 bytes at a time, and fetch the next tile while this one is multiplied.

An SM issues one instruction for each warp and cycle, so every load that lesson 03 issues is a
multiply-add that it does not. Here every load is 128 bits wide. A TiledCopy deals a tile's vectors
out to the threads, and each thread's outputs come in runs of four, so that one read of shared
memory feeds four rows or columns. No load is waited for, either: shared memory has two stages, and
each k's fragments are read during the k before it.

It takes fp16, bf16 and fp32 in all four layouts, at any shape, and is what `gemm()` runs for fp32.
The loop is nearly all FFMA, so this is about as far as a kernel goes without tensor cores.
"""

from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from gemmladder.epilogue import Epilogue, gather, is_row_major
from gemmladder.lesson import (
    ALL_TYPES,
    AMPERE_AND_LATER,
    EITHER_MAJOR,
    ROW_MAJOR,
    VECTOR_BYTES,
    Access,
    Lesson,
    require,
)

TILE_M = 128
TILE_N = 128
TILE_K = 16
THREAD_M = 8  # a thread computes THREAD_M x THREAD_N elements of the result
THREAD_N = 8
BLOCKS_PER_SM = 2  # the compiler leaves registers for this many: 128 each, with 256 threads

THREADS_M, THREADS_N = TILE_M // THREAD_M, TILE_N // THREAD_N
THREADS = THREADS_M * THREADS_N
RUN = VECTOR_BYTES // 4  # the fp32 values in one vector

require(
    all(size > 0 and size.bit_count() == 1 for size in (TILE_M, TILE_N, TILE_K, THREAD_M, THREAD_N)),
    "tile sizes must be powers of two, to divide among the threads",
)
require(THREADS <= 1024, "a block has at most 1024 threads: give each more of the tile")
require(min(THREAD_M, THREAD_N) >= RUN, "THREAD_M and THREAD_N must be at least one vector, 4")
require(THREADS_M >= 4 and THREADS_N >= 8, "the tile must hold a warp, which is 4x8 threads")
require(TILE_K >= 8, "TILE_K must be at least 8, one vector of 16-bit elements")
require(
    BLOCKS_PER_SM >= 1 and BLOCKS_PER_SM * (TILE_M * TILE_N + 32 * THREADS) <= 65536,
    "BLOCKS_PER_SM must be at least 1, and that many accumulators must fit an SM's registers",
)


class Loader(NamedTuple):
    """One thread's share of copying A, or B, to shared memory."""

    copy: cute.TiledCopy
    tXgX: cute.Tensor  # (CPY, CPY_M, CPY_K, k_tiles)
    tXcX: cute.Tensor  # the coordinates of those elements
    tXrX: cute.Tensor  # (CPY, CPY_M, CPY_K): a k-tile on its way
    tXsX: cute.Tensor  # (CPY, CPY_M, CPY_K, 2)
    shape: cute.Shape  # of the whole operand


def count_tiles(mD: cute.Tensor) -> cute.Shape:
    """The tiles along M, along N and along the batch."""
    return cute.ceil_div(mD.shape, (TILE_M, TILE_N, 1))


def contiguous_mode(mX: cute.Tensor) -> int:
    """1 for a row-major matrix, 0 for a column-major one."""
    return 1 if is_row_major(mX) else 0


def make_smem_layout(
    dtype: type[cutlass.Numeric], shape: tuple[int, int], contiguous: int = 1
) -> cute.Layout:
    """A tile of `dtype`, widened to fp32. M or N is contiguous, whichever way the operand lies.

    So a vector along K is scattered, one element at a time. Threads that hold different vectors of
    one row would then store to the same bank; a gap after each vector's columns moves them apart.
    """
    rows, columns = shape
    vector = 8 * VECTOR_BYTES // dtype.width
    vectors = columns // vector
    gap = max(32 // vectors, RUN) if contiguous else 0  # the rows that a warp stores at once
    return cute.make_layout((rows, (vector, vectors)), stride=(1, (rows, rows * vector + gap)))


def make_tiled_copy(
    dtype: type[cutlass.Numeric], shape: tuple[int, int], contiguous: int = 1
) -> cute.TiledCopy:
    """Each thread moves 16 bytes, and its neighbour the next 16."""
    op = cute.nvgpu.CopyUniversalOp()
    atom = cute.make_copy_atom(op, dtype, num_bits_per_copy=8 * VECTOR_BYTES)
    vector = 8 * VECTOR_BYTES // dtype.width
    require(
        shape[0] * shape[1] >= vector * THREADS,
        "each thread must copy at least 16 bytes of A's tile and of B's: raise TILE_K",
    )
    along = min(shape[contiguous] // vector, THREADS)
    if contiguous:
        threads, values = cute.make_ordered_layout((THREADS // along, along), (1, 0)), (1, vector)
    else:
        threads, values = cute.make_ordered_layout((along, THREADS // along), (0, 1)), (vector, 1)
    return cute.make_tiled_copy_tv(atom, threads, cute.make_layout(values))


def make_tiled_mma(dtype: type[cutlass.Numeric]) -> cute.TiledMma:
    """A grid of threads, each with runs of four rows and four columns. Any `dtype` is widened.

    A warp is a 4x8 patch of the grid, so it reads only 4 vectors of A and 8 of B at once. Its lanes
    go in 2x2 squares: shared memory broadcasts a vector fastest to lanes that are 1 or 2 apart.
    """
    threads = cute.make_layout(
        ((2, 2, THREADS_M // 4), (8, THREADS_N // 8), 1),
        stride=((1, 16, 4 * THREADS_N), (2, 32), 0),
    )
    runs_m, runs_n = (cute.make_layout((n, RUN), stride=(RUN, 1)) for n in (THREADS_M, THREADS_N))
    return cute.make_tiled_mma(cute.nvgpu.MmaUniversalOp(Float32), threads, (runs_m, runs_n, None))


def allocate(mA: cute.Tensor, mB: cute.Tensor) -> tuple[cute.Tensor, cute.Tensor]:
    """sA and sB, as (TILE_M, TILE_K, 2) and (TILE_N, TILE_K, 2)."""
    allocator = cutlass.memory.SmemAllocator()

    def two_stages(mX: cute.Tensor, rows: int) -> cute.Tensor:
        stage = make_smem_layout(mX.element_type, (rows, TILE_K), contiguous_mode(mX))
        layout = cute.append(stage, cute.make_layout(2, stride=cute.cosize(stage)))
        return allocator.allocate_tensor(Float32, layout, VECTOR_BYTES)

    return two_stages(mA, TILE_M), two_stages(mB, TILE_N)


def coordinates(mX: cute.Tensor, shape: tuple[int, int], tile: cute.Coord) -> cute.Tensor:
    """A tile that holds, in place of each element of `mX`, its coordinate."""
    return cute.local_tile(cute.make_identity_tensor(mX.shape), shape, tile)


def make_loader(mX: cute.Tensor, sX: cute.Tensor, tile_x: Int32, batch: Int32) -> Loader:
    shape = (cute.size(sX, [0]), TILE_K)
    copy = make_tiled_copy(mX.element_type, shape, contiguous_mode(mX))
    thr_copy = copy.get_slice(cute.arch.thread_idx()[0])
    tXgX = thr_copy.partition_S(cute.local_tile(mX, shape, (tile_x, None, batch)))
    tXcX = thr_copy.partition_S(coordinates(mX, shape, (tile_x, None, batch)))
    tXrX = cute.make_rmem_tensor(tXgX.shape[:3], mX.element_type)
    return Loader(copy, tXgX, tXcX, tXrX, thr_copy.partition_D(sX), mX.shape)


def in_bounds(tXcX: cute.Tensor, shape: cute.Shape) -> cute.Tensor:
    """A predicate for each of a thread's vectors: whether it exists.

    A vector is copied whole or not at all, so the library pads an extent that ends inside one.
    """
    _, down, across = (cute.size(mode) for mode in tXcX.shape)
    inside = cute.make_rmem_tensor((1, down, across), cutlass.Boolean)
    for i in range(down):
        for j in range(across):
            inside[0, i, j] = cute.elem_less(tXcX[0, i, j][:2], shape[:2])
    return inside


def fetch_k_tile(a: Loader, b: Loader, k_tile: Int32) -> None:
    """Global memory to registers, with zeros past the edges. Nothing waits until they are used."""
    for x in (a, b):
        x.tXrX.fill(0)
        inside = in_bounds(x.tXcX[None, None, None, k_tile], x.shape)
        cute.copy(x.copy, x.tXgX[None, None, None, k_tile], x.tXrX, pred=inside)


def store_k_tile(a: Loader, b: Loader, stage: Int32) -> None:
    """Registers to shared memory."""
    for x in (a, b):
        widened = cute.make_rmem_tensor_like(x.tXrX, Float32)
        widened.store(x.tXrX.load().to(Float32))
        cute.autovec_copy(widened, x.tXsX[None, None, None, stage])
    cute.arch.sync_threads()  # this stage is complete, and everyone has read the other one


@cute.jit
def multiply(
    tiled_mma: cute.TiledMma, mA: cute.Tensor, mB: cute.Tensor, tile: cute.Coord
) -> cute.Tensor:
    """The main loop. Returns this thread's part of the tile's product."""
    tile_m, tile_n, batch = tile
    sA, sB = allocate(mA, mB)
    a, b = make_loader(mA, sA, tile_m, batch), make_loader(mB, sB, tile_n, batch)
    thr_mma = tiled_mma.get_slice(cute.arch.thread_idx()[0])
    tCsA = thr_mma.partition_A(sA)  # (1, THREAD_M, TILE_K, 2)
    tCsB = thr_mma.partition_B(sB)  # (1, THREAD_N, TILE_K, 2)
    tCrA = cute.make_rmem_tensor(tCsA.shape[:3], Float32)  # only two k's are live at a time
    tCrB = cute.make_rmem_tensor(tCsB.shape[:3], Float32)
    acc = cute.make_rmem_tensor(tiled_mma.partition_shape_C((TILE_M, TILE_N)), Float32)
    acc.fill(0.0)

    fetch_k_tile(a, b, 0)
    store_k_tile(a, b, 0)
    cute.autovec_copy(tCsA[None, None, 0, 0], tCrA[None, None, 0])
    cute.autovec_copy(tCsB[None, None, 0, 0], tCrB[None, None, 0])

    for k_tile in cutlass.range(cute.ceil_div(mA.shape[1], TILE_K), unroll=1):
        stage = k_tile % 2
        fetch_k_tile(a, b, k_tile + 1)  # past the end, this reads nothing
        for k in cutlass.range_constexpr(TILE_K):
            if cutlass.const_expr(k == TILE_K - 1):  # the next fragments are in the next k-tile
                stage = 1 - stage
                store_k_tile(a, b, stage)
            ahead = (k + 1) % TILE_K
            cute.autovec_copy(tCsA[None, None, ahead, stage], tCrA[None, None, ahead])
            cute.autovec_copy(tCsB[None, None, ahead, stage], tCrB[None, None, ahead])
            cute.gemm(tiled_mma, acc, tCrA[None, None, k], tCrB[None, None, k], acc)
    return acc


@cute.jit
def store_result(
    tiled_mma: cute.TiledMma, acc: cute.Tensor, mC: cute.Tensor | None, mD: cute.Tensor,
    tile: cute.Coord, epilogue: Epilogue,
) -> None:  # fmt: skip
    """Apply the epilogue, and store each run of four columns at once."""
    thr_mma = tiled_mma.get_slice(cute.arch.thread_idx()[0])
    tCgD = thr_mma.partition_C(cute.local_tile(mD, (TILE_M, TILE_N), tile))
    tCcD = thr_mma.partition_C(coordinates(mD, (TILE_M, TILE_N), tile))  # (1, THREAD_M, THREAD_N)
    tCrD = cute.make_rmem_tensor(THREAD_N, mD.element_type)
    for i in cutlass.range_constexpr(THREAD_M):
        result = epilogue(acc[0, i, None].load(), gather(mC, tCcD[0, i, None]))
        tCrD.store(result.to(mD.element_type).reshape(tCrD.shape))
        for run in cutlass.range_constexpr(THREAD_N // RUN):
            if cute.elem_less(tCcD[0, i, RUN * run], mD.shape):
                cute.autovec_copy(
                    cute.local_tile(tCrD, (RUN,), (run,)), cute.local_tile(tCgD[0, i, None], (RUN,), (run,))
                )


@cute.kernel
def kernel(
    mA: cute.Tensor,  # (M, K, L)
    mB: cute.Tensor,  # (N, K, L)
    mC: cute.Tensor | None,  # (M, N, L)
    mD: cute.Tensor,  # (M, N, L)
    epilogue: Epilogue,
) -> None:
    tile = cute.idx2crd(cute.arch.block_idx()[0], count_tiles(mD))
    tiled_mma = make_tiled_mma(mA.element_type)

    acc = multiply(tiled_mma, mA, mB, tile)
    store_result(tiled_mma, acc, mC, mD, tile, epilogue)


@cute.jit
def launch(
    mA: cute.Tensor, mB: cute.Tensor, mC: cute.Tensor | None, mD: cute.Tensor,
    epilogue: Epilogue, stream: CUstream,
) -> None:  # fmt: skip
    kernel(mA, mB, mC, mD, epilogue).launch(
        grid=[cute.size(count_tiles(mD))],
        block=[THREADS],
        min_blocks_per_mp=BLOCKS_PER_SM,
        preferred_smem_carveout=70,  # percent of L1: the blocks need room there too
        stream=stream,
    )


LESSON = Lesson(
    idea="TiledCopy, 128-bit accesses, double buffering",
    builds_on="03-register-tiling",
    targets=AMPERE_AND_LATER,
    dtypes=ALL_TYPES,
    access=Access(a=EITHER_MAJOR, b=EITHER_MAJOR, d=ROW_MAJOR, whole_vectors=True),
    teaches=("LDG", "STS", "LDS", "FFMA"),
)

if __name__ == "__main__":
    from gemmladder.harness.script import main

    main(__file__)
