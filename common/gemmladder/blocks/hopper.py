"""The steps of lessons 10 to 14 that every later kernel takes, in the order of these sections:

1. the ring of stages between a producer and its consumers (lesson 11);
2. TMA (lesson 10);
3. WGMMA's operands and its accumulator (lesson 10);
4. clusters and dependent launch (lessons 13 and 14);
5. K in slices, and the second kernel that adds them (lesson 14). This part runs on any GPU.
"""

from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync, warp, warpgroup
from cutlass.tensor_utils import LayoutEnum
from cutlass.utils import hopper_helpers

from gemmladder.epilogue import Epilogue, Operands, gather

# 1. The ring. Each stage has two mbarriers: `full`, once its tiles have arrived, and `empty`, once
# they have been read. A barrier's phase flips each time that the ring wraps around.


class Ring(NamedTuple):
    """A warp's place in the ring, which it carries from tile to tile."""

    stage: Int32
    phase: Int32
    previous: Int32  # the stage before


def consumer_start() -> Ring:
    return Ring(Int32(0), Int32(0), Int32(0))


def producer_start() -> Ring:
    """A new barrier counts phase 1 as over, so the first pass over the stages waits for nothing."""
    return Ring(Int32(0), Int32(1), Int32(0))


def advance(ring: Ring, stages: Int32) -> Ring:
    """The next stage."""
    wraps = ring.stage == stages - 1
    stage = Int32(cutlass.select_(wraps, Int32(0), ring.stage + 1))
    return Ring(stage, ring.phase ^ Int32(wraps), previous=ring.stage)


def skip(ring: Ring, stages: Int32, steps: Int32) -> Ring:
    """Past `steps` stages that are somebody else's."""
    ahead = ring.stage + steps
    return Ring(ahead % stages, ring.phase ^ (ahead // stages & 1), ring.previous)


def init_stages(
    full: cute.Pointer, empty: cute.Pointer, stages: int, producers: int, consumers: Int32
) -> None:
    """Say how many arrivals complete each barrier. One thread calls this."""
    for stage in range(stages):
        cute.arch.mbarrier_init(full + stage, producers)
        cute.arch.mbarrier_init(empty + stage, consumers)


@cute.jit
def release(empty: cute.Pointer, stage: Int32) -> None:
    """Tell the producer of each block in the cluster that this warp has read the stage."""
    lane = cute.arch.thread_idx()[0] % 32
    if lane < cute.arch.cluster_size():
        cute.arch.mbarrier_arrive(empty + stage, peer_cta_rank_in_cluster=lane)


@cute.jit
def drain(empty: cute.Pointer, ring: Ring, stages: Int32) -> None:
    """The cluster's other blocks still arrive on our barriers, so stay until they have."""
    if cute.arch.cluster_size() > 1:
        for _ in cutlass.range(stages, unroll=1):
            cute.arch.mbarrier_wait(empty + ring.stage, ring.phase)
            ring = advance(ring, stages)


# 2. TMA


def make_smem_layout(
    dtype: type[cutlass.Numeric], major: LayoutEnum, shape: tuple[int, ...]
) -> cute.ComposedLayout:
    """Tiles of `shape[:2]`, with the widest swizzle that divides them."""
    contiguous = 1 if major == LayoutEnum.ROW_MAJOR else 0
    swizzle = hopper_helpers.get_smem_layout_atom(major, dtype, shape[contiguous])
    order = (1 - contiguous, contiguous, *range(2, len(shape)))
    return cute.tile_to_shape(warpgroup.make_smem_layout_atom(swizzle, dtype), shape, order)


def swizzled_view(
    pointer: cute.Pointer, dtype: type[cutlass.Numeric], layout: cute.ComposedLayout
) -> cute.Tensor:
    """The shared memory at `pointer`, as a tensor with a layout from `make_smem_layout`."""
    return cute.make_tensor(cute.recast_ptr(pointer, layout.inner, dtype), layout.outer)


def allocate_swizzled(dtype: type[cutlass.Numeric], layout: cute.ComposedLayout) -> cute.Tensor:
    """New shared memory with such a layout."""
    return cutlass.memory.SmemAllocator().allocate_tensor(dtype, layout.outer, 1024, layout.inner)


def make_tma(
    op: cute.atom.CopyOp, mX: cute.Tensor, shape: tuple[int, ...], shares: int = 1
) -> cpasync.TmaInfo:
    """Describe `mX` to TMA, in tiles of `shape[:2]` that `shares` blocks load together."""
    layout = make_smem_layout(mX.element_type, LayoutEnum.from_tensor(mX), shape)
    return cpasync.make_tiled_tma_atom(op, mX, layout, shape[:2], shares)


def tma_partition(
    tma: cpasync.TmaInfo, sX: cute.Tensor, gX: cute.Tensor, share: Int32 = 0, shares: int = 1
) -> tuple[cute.Tensor, cute.Tensor]:
    """Fold each tile's two modes into one, of which a single `cute.copy` moves one share."""
    sX, gX = cute.group_modes(sX, 0, 2), cute.group_modes(gX, 0, 2)
    tXsX, tXgX = cpasync.tma_partition(tma.atom, share, cute.make_layout(shares), sX, gX)
    return tXsX, tXgX


def partition_rows(
    tma: cpasync.TmaInfo, sX: cute.Tensor, first: Int32, batch: Int32 = 0,
    share: Int32 = 0, shares: int = 1,
) -> tuple[cute.Tensor, cute.Tensor]:  # fmt: skip
    """The stages as (TMA, stages), and the rows from `first` on as (TMA, k_tiles)."""
    mX = cute.domain_offset((first, 0, 0), tma.tma_tensor)
    gX = cute.local_tile(mX, cute.product_each(sX.shape)[:2], (0, None, batch))
    return tma_partition(tma, sX, gX, share, shares)


def tma_store(tma: cpasync.TmaInfo, sX: cute.Tensor, gX: cute.Tensor) -> None:
    """Start storing a tile. TMA drops whatever lies past the edge."""
    tXsX, tXgX = tma_partition(tma, sX, gX)
    with cute.arch.elect_one():  # unlike a load, a store does not elect a thread by itself
        cute.copy(tma.atom, tXsX, tXgX)


def prefetch_descriptors(*tmas: cpasync.TmaInfo | None) -> None:
    """Descriptors are this launch's own arguments, so they may be read before the wait."""
    for tma in tmas:
        if tma is not None:
            cpasync.prefetch_descriptor(tma.atom)


def prefetch_elements(mVector: cute.Tensor) -> None:
    """Each thread brings one element into L1, for whoever will soon read it."""
    index = cutlass.min(cute.arch.thread_idx()[0], cute.size(mVector) - 1)
    address = (mVector.iterator + mVector.layout(index)).toint()
    cute.arch.inline_ptx("prefetch.global.L1 [{$r0}];", read_only_args=[address])


def cache_policy(readers: Int32) -> Int64:
    """For a tile that the grid loads `readers` times.

    One that is loaded only once or twice is the first to leave L2, so that the rest can stay. Any
    other gets 0, as a copy does that names no policy: even `evict_normal` slows it down.
    """
    ptx = "createpolicy.fractional.L2::evict_first.b64 {$w0}, 1.0;"
    evict_first = cute.arch.inline_ptx(ptx, write_only_types=[Int64])
    return Int64(cutlass.select_(readers <= 2, evict_first, Int64(0)))


# 3. WGMMA


def make_wgmma(mX: cute.Tensor, mY: cute.Tensor, n: int, warpgroups: int) -> cute.TiledMma:
    """X Y^T by warpgroups stacked along X's rows, each with a 64 x `n` WGMMA, 32 bytes deep."""
    majors = (LayoutEnum.from_tensor(it).sm90_mma_major_mode() for it in (mX, mY))
    sources = warpgroup.OperandSource.SMEM, *majors
    if mX.element_type.width == 8:
        op = warpgroup.MmaF8Op(mX.element_type, mY.element_type, Float32, (64, n, 32), *sources)
    else:
        op = warpgroup.MmaF16BF16Op(mX.element_type, Float32, (64, n, 16), *sources)
    return cute.make_tiled_mma(op, (warpgroups, 1, 1))


def make_fragments(
    tiled_mma: cute.TiledMma, sX: cute.Tensor, sY: cute.Tensor, warp_idx: Int32
) -> tuple[cute.Tensor, cute.Tensor]:
    """The operands of X Y^T, each as (MMA, MMA_M or MMA_N, MMA_K, stages).

    WGMMA reads shared memory itself: a "fragment" is a descriptor, the same for a whole warpgroup.
    """
    thr_mma = tiled_mma.get_slice(warp_idx // 4 * 128)
    tCrX = tiled_mma.make_fragment_A(thr_mma.partition_A(sX))
    return tCrX, tiled_mma.make_fragment_B(thr_mma.partition_B(sY))


def make_warp_mma() -> cute.TiledMma:
    """Never issued. A warp holds its 16 rows of WGMMA's result as it would hold `mma.sync`'s."""
    op = warp.MmaF16BF16Op(cutlass.Float16, Float32, (16, 8, 16))
    return cute.make_tiled_mma(op, permutation_mnk=(16, 16, 16))


def my_values(strip: cute.Tensor) -> cute.Tensor:
    """This thread's values of a warp's 16 rows, as (2 columns, 2 rows, each 8 columns)."""
    tCxX = make_warp_mma().get_slice(cute.arch.lane_idx()).partition_C(strip)
    return cute.composition(tCxX, cute.make_layout((2, 2, cute.size(tCxX) // 4)))


def store_matrices(tCrD: cute.Tensor, strip: cute.Tensor, transpose: bool = False) -> None:
    """Those values in 16 bits, from registers to shared memory, with `stmatrix`."""
    op = warp.StMatrix8x8x16bOp(transpose=transpose, num_matrices=4)
    stmatrix = cute.make_copy_atom(op, strip.element_type)
    thr_copy = cute.make_tiled_copy_C(stmatrix, make_warp_mma()).get_slice(cute.arch.lane_idx())
    by_eight = cute.make_layout((8, cute.size(tCrD) // 8))
    tCsD = cute.composition(thr_copy.partition_D(strip), by_eight)
    cute.copy(stmatrix, cute.composition(tCrD, by_eight), tCsD)


def transposed(mX: cute.Tensor | None) -> cute.Tensor | None:
    """A matrix, or a batch of them, with its rows as columns: C or D as (N, M, L)."""
    if mX is None:
        return None
    if isinstance(mX, Operands):
        return Operands(*(tuple(map(transposed, matrices)) for matrices in mX))
    return cute.make_tensor(mX.iterator, cute.select(mX.layout, [1, 0, 2][: cute.rank(mX)]))


# 4. Clusters and dependent launch


def wait_for_previous_kernel(dependent_launch: bool) -> None:
    """Comes before any access to global memory, which the previous kernel may still be using."""
    if dependent_launch:
        cute.arch.griddepcontrol_wait()


def let_next_kernel_start(dependent_launch: bool) -> None:
    """Its blocks start as soon as there is room for them, and run up to their own wait."""
    if dependent_launch:
        cute.arch.griddepcontrol_launch_dependents()


@cute.jit
def publish_barriers() -> None:
    """Nobody may use an mbarrier before it exists, in this block or in another of the cluster."""
    cute.arch.mbarrier_init_fence()  # which is all the release that the relaxed arrival needs
    cute.arch.sync_threads()
    if cute.arch.cluster_size() > 1:
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()


def announce_barriers() -> None:
    """The first half of `publish_barriers`. It does not wait, so other set-up can follow it."""
    cute.arch.mbarrier_init_fence()
    cute.arch.cluster_arrive_relaxed()  # a plain block counts as a cluster of one


def wait_for_barriers() -> None:
    """The second half. Every thread calls it once, before its first use of an mbarrier."""
    cute.arch.cluster_wait()


@cute.jit
def wait_for_cluster(barrier: cute.Pointer, phase: Int32) -> None:
    """`mbarrier_wait` for bytes from other blocks, which are released at cluster scope.

    A plain acquire at that scope would empty L1. The `sync_restrict` fence orders shared memory.
    """
    ptx = "mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 {$w0}, [{$r0}], {$r1};"
    arguments = [barrier.toint(), Int32(phase)]
    while not cute.arch.inline_ptx(ptx, write_only_types=[Boolean], read_only_args=arguments):
        pass
    cute.arch.inline_ptx("fence.acquire.sync_restrict::shared::cluster.cluster;")


# 5. K in slices, for blocks that cannot reach one another. Each slice writes its sums to an fp32
# workspace of (M, N, L * slices). A second kernel then adds those in a fixed order, so results
# repeat bit for bit, and applies the epilogue.

_THREADS = 128
_RUN = 4  # columns in 16 bytes. The workspace's rows are padded to whole runs.
_IN_FLIGHT = 8  # loads of one thread
_MAX_FOLDS = 5  # up to 2^5 lanes share the slices of a run


def no_epilogue() -> Epilogue:
    return Epilogue(alpha=Float32(1), beta=Float32(0), activation=None)


def unless_sliced(
    mWorkspace: cute.Tensor | None, mC: cute.Tensor | None, mD: cute.Tensor, epilogue: Epilogue
) -> tuple[cute.Tensor | None, cute.Tensor, Epilogue]:
    """The first kernel's C, D and epilogue. Given a workspace, it writes its plain sums there."""
    return (mC, mD, epilogue) if mWorkspace is None else (None, mWorkspace, no_epilogue())


def k_tiles_of(slice_: Int32, slices: Int32, k_tiles: Int32) -> tuple[Int32, Int32]:
    """The first k-tile of a slice, and how many it has. The first slices may have one more."""
    each, spare = k_tiles // slices, k_tiles % slices
    return slice_ * each + cutlass.min(slice_, spare), each + Int32(slice_ < spare)


def count_runs(mD: cute.Tensor) -> cute.Shape:
    """The runs along N, along M and along the batch."""
    rows, columns, batches = mD.shape
    return cute.ceil_div(columns, _RUN), rows, batches


@cute.jit
def add_up(gRuns: cute.Tensor, begin: Int32, end: Int32, step: Int32) -> cute.Tensor:
    """The sum of some of the runs in a tensor of (run, slices)."""
    acc = cute.make_rmem_tensor(_RUN, Float32)
    acc.fill(0.0)
    for first in cutlass.range(begin, end, _IN_FLIGHT * step, unroll=1):
        loaded = cute.make_rmem_tensor((_RUN, _IN_FLIGHT), Float32)
        loaded.fill(0.0)
        for i in cutlass.range_constexpr(_IN_FLIGHT):
            if first + i * step < end:
                cute.autovec_copy(gRuns[None, first + i * step], loaded[None, i])
        for i in cutlass.range_constexpr(_IN_FLIGHT):
            acc.store(acc.load() + loaded[None, i].load())
    return acc


@cute.kernel
def add_slices_kernel(
    mWorkspace: cute.Tensor, mC: cute.Tensor | None, mD: cute.Tensor, epilogue: Epilogue,
    slices: Int32, folds: Int32, dependent_launch: cutlass.Constexpr[bool],
) -> None:  # fmt: skip
    """For each run of D, 2^folds neighbouring lanes add its slices, and the first finishes it."""
    thread, runs = cute.arch.thread_idx()[0], count_runs(mD)
    index = cute.arch.block_idx()[0] * (_THREADS >> folds) + (thread >> folds)
    run, m, batch = cute.idx2crd(cutlass.min(index, cute.size(runs) - 1), runs)
    lanes = 1 << folds
    turn = thread & (lanes - 1)
    gRuns = cute.local_tile(mWorkspace[m, None, None], (_RUN,), (run, None))  # (run, L * slices)
    wait_for_previous_kernel(dependent_launch)
    let_next_kernel_start(dependent_launch)

    acc = add_up(gRuns, batch * slices + turn, (batch + 1) * slices, lanes)
    for fold in cutlass.range(folds, unroll=1):
        for i in cutlass.range_constexpr(_RUN):
            acc[i] += cute.arch.shuffle_sync_bfly(acc[i], 1 << fold)

    if turn == 0 and index < cute.size(runs):
        cD = cute.local_tile(cute.make_identity_tensor(mD.shape)[m, None, batch], (_RUN,), (run,))
        acc.store(epilogue(acc.load(), gather(mC, cD)))
        for i in cutlass.range_constexpr(_RUN):
            if cD[i][1] < mD.shape[1]:
                mD[cD[i]] = acc[i].to(mD.element_type)


def add_slices(
    mWorkspace: cute.Tensor | None, mC: cute.Tensor | None, mD: cute.Tensor,
    epilogue: Epilogue, stream: CUstream, slices: Int32, dependent_launch: bool,
) -> None:  # fmt: skip
    """Launch the second kernel, if K is in slices. `dependent_launch` needs sm_90 or later."""
    if mWorkspace is None:
        return
    # As few lanes as have all the slices in flight at once
    folds = sum(Int32(slices > _IN_FLIGHT << fold) for fold in range(_MAX_FOLDS))
    add_slices_kernel(mWorkspace, mC, mD, epilogue, slices, folds, dependent_launch).launch(
        grid=[cute.ceil_div(cute.size(count_runs(mD)), _THREADS >> folds)],
        block=[_THREADS],
        preferred_smem_carveout=100,
        use_pdl=dependent_launch,
        stream=stream,
    )
