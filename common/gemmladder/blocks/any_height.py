"""Lesson 15's steps for a tile whose height is known only at run time. Lesson 19 takes them too.

The operand whose rows are cut is called X, and the other W. The sections:

1. the stages. Each has a layer for every 64 of K, which holds W's tile and then X's;
2. TMA's loads;
3. the WGMMAs of a k-tile;
4. the epilogue.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import OperandMajorMode, cpasync, warpgroup
from cutlass.experimental import primitives
from cutlass.experimental.cuda import tensor_map
from cutlass.experimental.cuda.tensor_map import TensorMap
from cutlass.tensor_utils import LayoutEnum

from gemmladder.blocks import budget
from gemmladder.blocks.budget import LINE, LINE_BYTES, SLOT_BYTES, UNIT
from gemmladder.blocks.hopper import (
    cache_policy,
    make_fragments,
    make_smem_layout,
    make_tma,
    my_values,
    store_matrices,
    swizzled_view,
    tma_store,
)
from gemmladder.epilogue import Epilogue, gather, is_row_major
from gemmladder.lesson import require

WGMMA_K = 16
DEPTHS = range(WGMMA_K, LINE + 1, WGMMA_K)  # that the WGMMAs of a layer can cover

# 1. The stages


class Shared(NamedTuple):
    """The block's shared memory. Its division into stages depends on the heights."""

    tile: tuple[int, int, int]  # TILE_M, TILE_N and TILE_K
    buffer: cute.Pointer  # the stages
    slots: cute.Pointer  # two for each warpgroup's results
    full: cute.Pointer  # a barrier for each stage: both of its tiles have arrived
    empty: cute.Pointer  # a barrier for each stage: the whole cluster has read its tiles


class Stages(NamedTuple):
    """That division."""

    number: Int32
    layer_kb: Int32  # the compiler then sees that a layer's address ends in zeros, and adds less


def require_tile(tile: tuple[int, int, int], max_stages: int) -> None:
    tile_m, tile_n, tile_k = tile
    require(tile_m in range(64, 257, 64), "TILE_M must be a multiple of 64, up to WGMMA's 256")
    require(tile_n in (64, 128, 192), "TILE_N must be 64, 128 or 192: up to three warpgroups of 64")
    require(tile_k in range(64, 257, 64), "TILE_K must be a multiple of 64, up to 256")
    require(
        2 * budget.stage_bytes(*tile, budget.HALF_BYTES) <= budget.balanced_room(tile_n),
        "two stages must fit in shared memory: use a smaller tile",
    )
    require(2 <= max_stages <= 64, "MAX_STAGES must be 2 to 64: a stage is freed after the next")


def allocate(tile: tuple[int, int, int], max_stages: int) -> Shared:
    allocator = cutlass.memory.SmemAllocator()
    buffer = allocator.allocate(budget.BLOCK_BYTES, byte_alignment=1024)
    full = allocator.allocate_array(Int64, 2 * max_stages)
    return Shared(tile, buffer, buffer + budget.balanced_room(tile[1]), full, full + max_stages)


def divide_into_stages(tile: tuple[int, int, int], max_stages: int, rows: Int32) -> Stages:
    """For so many rows of W and X together. Short tiles leave room for more."""
    fitting = budget.balanced_room(tile[1]) // (rows * tile[2] * budget.HALF_BYTES)
    return Stages(cutlass.min(fitting, max_stages), rows * LINE_BYTES // 1024)


def layers_of(
    shared: Shared, stages: Stages, stage: Int32, offset: int
) -> tuple[cute.Pointer, ...]:
    """The address of `offset` in each layer of a stage."""
    layers = shared.tile[2] // LINE
    starts = ((stage * layers + layer) * stages.layer_kb * 1024 for layer in range(layers))
    return tuple(shared.buffer + cute.assume(start, divby=1024) + offset for start in starts)


# 2. Loads. CuTe's TMA atoms fix the size of their box when the kernel is compiled. The hardware
# reads it from a descriptor, which the host fills in at every launch. So these steps go one level
# below the atoms, to the descriptor and the instruction themselves.


class Share(NamedTuple):
    """A block's place among those that need the same tile."""

    rank: Int32
    blocks: Int32
    mask: Int32  # a bit for each of them, at its rank in the cluster
    policy: Int64  # for L2


def my_share(of_x: bool, readers: Int32) -> Share:
    """Who shares this block's tile of X, or its tile of W. Ranks count along N first."""
    (rank_n, rank_m, _), (cluster_n, cluster_m, _) = cute.arch.block_idx(), cute.arch.grid_dim()
    if of_x:
        mask = ((Int32(1) << cluster_n) - 1) << rank_m * cluster_n  # 0b0011 or 0b1100, of 2x2
        return Share(rank_n, cluster_n, mask, cache_policy(readers))
    mask = sum(Int32(i < cluster_m) << (i * cluster_n & 7) for i in range(8)) << rank_n  # 0b0101
    return Share(rank_m, cluster_m, mask, cache_policy(readers))


def make_descriptor(mX: cute.Tensor, lines: Int32, line_bytes: int = LINE_BYTES) -> TensorMap:
    """For copies of this many lines, each as wide as the swizzle."""
    order = [1, 0, 2] if is_row_major(mX) else [0, 1, 2]  # TMA takes the contiguous mode first
    vector = 128 // mX.element_type.width  # and counts strides in units of 16 bytes
    return tensor_map.create_tensor_map_tiled(
        mX.iterator.toint(),
        mX.element_type,
        global_dims=[mX.shape[mode] for mode in order],
        global_strides=[mX.stride[mode] // vector for mode in order[1:]],
        box_dims=[line_bytes // 16 * vector, lines, 1],
        swizzle=tensor_map.TensorMapSwizzle[f"s{line_bytes}b"],
        l2_promotion=tensor_map.TensorMapL2Promotion.l2_128b,
    )


@cute.jit
def copy_box(
    descriptor: TensorMap, share: Share, corner: list[Int32],
    target: cute.Pointer, full: cute.Pointer | None,
) -> None:  # fmt: skip
    """One box. A multicast is much slower than a plain copy, even if it goes to one block."""
    arguments = (target, descriptor.get_ptr(), corner, full)
    if cutlass.const_expr(full is None):
        primitives.cp_async_bulk_tensor_prefetch(descriptor.get_ptr(), corner, [])
    elif share.blocks == 1:
        primitives.cp_async_bulk_tensor_shared_cta_global(*arguments, l2_cache_hint=share.policy)
    else:
        primitives.cp_async_bulk_tensor_shared_cluster_global(
            *arguments, [], multicast_mask=cutlass.Int16(share.mask), l2_cache_hint=share.policy
        )


# 3. WGMMA


def issue_wgmmas(
    wgmma: cute.TiledMma, registers: cute.Tensor, shared: Shared, stages: Stages, stage: Int32,
    accumulate: cutlass.Boolean, height: int, panel: int = LINE, depth: int = LINE,
) -> None:  # fmt: skip
    """One k-tile of `height` rows, and `depth` of each layer's K, as one group.

    A descriptor says where X's rows lie, and the instruction how many there are. An X that is not
    K-major lies in panels of `panel` rows.
    """
    warpgroup.fence()  # WGMMA must not overtake the epilogue's reads of its accumulator
    op, (tile_m, tile_n, _), warp_idx = wgmma.op, shared.tile, cute.arch.warp_idx()
    majors, shape = (op.a_major_mode, op.b_major_mode), (64, height, WGMMA_K)
    mma = cute.make_mma_atom(warpgroup.MmaF16BF16Op(op.a_dtype, Float32, shape, op.a_src, *majors))
    mma.set(warpgroup.Field.ACCUMULATE, accumulate)
    acc = cute.make_tensor(registers.iterator, cute.make_layout(((2, 2, height // 8), 1, 1)))

    def view(start: cute.Pointer, rows: int, mode: OperandMajorMode, panel: int) -> cute.Tensor:
        major = LayoutEnum.ROW_MAJOR if mode == mode.K else LayoutEnum.COL_MAJOR
        one = make_smem_layout(op.a_dtype, major, (panel, LINE))
        return swizzled_view(start, op.a_dtype, cute.tile_to_shape(one, (rows, LINE), (0, 1)))

    for w in layers_of(shared, stages, stage, 0):
        sW = view(w, tile_n, majors[0], LINE)
        sX = view(w + tile_n * LINE_BYTES, tile_m, majors[1], panel)
        tCrW, tCrX = make_fragments(wgmma, sW, sX, warp_idx)  # (MMA, 1, MMA_K)
        for k_block in range(depth // WGMMA_K):
            cute.gemm(mma, acc, tCrW[None, None, k_block], tCrX[None, None, k_block], acc)
            mma.set(warpgroup.Field.ACCUMULATE, True)
    warpgroup.commit_group()


@cute.jit
def issue_shallow_wgmmas(
    k_tile: cutlass.Constexpr[tuple[Any, ...]],  # the first six arguments of `issue_wgmmas`
    height: Int32, heights: cutlass.Constexpr[range], depth: Int32,
    depths: cutlass.Constexpr[range] = DEPTHS,
) -> None:  # fmt: skip
    """The same, for a k-tile that may be shallower than the rest: a WGMMA for each 16 that it has.

    A run-time loop over them will not do: the compiler would commit each one separately, and the
    main loop's `wait_group(1)` would then drain the tensor cores. So each size has code of its own.
    The search starts from the largest, which is the commonest, so that it seldom has to jump.
    """
    if cutlass.const_expr(len(heights) > 1):
        if height == heights[-1]:
            issue_shallow_wgmmas(k_tile, height, heights[-1:], depth, depths)
        else:
            issue_shallow_wgmmas(k_tile, height, heights[:-1], depth, depths)
    elif cutlass.const_expr(len(depths) > 1):
        if depth >= depths[-1]:
            issue_shallow_wgmmas(k_tile, height, heights, depth, depths[-1:])
        else:
            issue_shallow_wgmmas(k_tile, height, heights, depth, depths[:-1])
    else:
        issue_wgmmas(*k_tile, heights[0], LINE, depths[0])  # type: ignore[call-arg]


# 4. The epilogue. A tile may end after any unit of 16 rows of X, so a TMA store moves one unit,
# across a warpgroup's 64 rows of W. A piece is the few units that fill a slot, and each warpgroup
# has two slots:
#
#     accumulator --epilogue--> registers --stmatrix--> a slot --TMA--> D
#
# C and D are seen as WGMMA sees them, with W's rows first and X's second.


class Tile(NamedTuple):
    """A block's tile. At W's edge it has stepped back, and its first rows are a neighbour's."""

    first_w: Int32
    own_w: Int32  # the first that it stores; whole warpgroups lie before it
    first_x: Int32
    height: Int32
    batch: Int32


class Output(NamedTuple):
    """What the epilogue works on."""

    mC: cute.Tensor | None  # (W's rows, X's rows, L)
    mD: cute.Tensor
    d: cpasync.TmaInfo | None  # None where TMA cannot describe D
    epilogue: Epilogue


def make_output(
    mC: cute.Tensor | None, mD: cute.Tensor, aligned: bool, epilogue: Epilogue
) -> Output:
    d = make_tma(cpasync.CopyBulkTensorTileS2GOp(), mD, (64, UNIT)) if aligned else None
    return Output(mC, mD, d, epilogue)


def make_slots(
    memory: cute.Pointer, mD: cute.Tensor, along_x: bool, warpgroup: int | None = None
) -> cute.Tensor:
    """This or another warpgroup's slots, as (64, UNIT, units, 2), contiguous as D is."""
    dtype, major = mD.element_type, LayoutEnum.ROW_MAJOR if along_x else LayoutEnum.COL_MAJOR
    layout = make_smem_layout(
        dtype, major, (64, UNIT, 8 * SLOT_BYTES // (64 * UNIT * dtype.width), 2)
    )
    owner = cute.arch.warp_idx() // 4 if warpgroup is None else Int32(warpgroup)
    offset = cute.assume(owner * 2 * SLOT_BYTES, divby=SLOT_BYTES)
    return swizzled_view(memory + offset, dtype, layout)


def make_result(acc: cute.Tensor, slots: cute.Tensor) -> cute.Tensor:
    """Registers for a thread's part of a tile of D, as (8, units, pieces). In fp32, `acc`'s."""
    dtype, units = slots.element_type, cute.size(slots, mode=[2])
    shape = (8, units, cute.size(acc) // (8 * units))
    in_place = dtype == acc.element_type
    return (
        cute.make_tensor(acc.iterator, shape) if in_place else cute.make_rmem_tensor(shape, dtype)
    )


def read_addend(output: Output, tile: Tile, unit: int) -> cute.TensorSSA | None:
    cD = cute.make_identity_tensor(output.mD.shape)[None, None, tile.batch]
    cD = cute.domain_offset((tile.first_w, tile.first_x), cD)
    square = cute.local_tile(cD, (16, UNIT), (cute.arch.warp_idx(), unit))
    return gather(output.mC, my_values(square))


def prefetch_bias(output: Output, tile: Tile) -> cute.TensorSSA | None:
    """A bias that every row of X shares is two values for each thread. The main loop hides them."""
    step = None if output.mC is None else output.mC.stride[1]
    return read_addend(output, tile, 0) if isinstance(step, int) and step == 0 else None


@cute.jit
def apply_epilogue(
    output: Output, acc: cute.Tensor, tCrD: cute.Tensor, bias: cute.TensorSSA | None, tile: Tile
) -> None:
    """Turn the product into the result, in `tCrD`."""
    _, units, pieces = tCrD.shape
    tCrAcc = cute.make_tensor(acc.iterator, tCrD.layout)
    own_rows = tile.first_w + cute.arch.warp_idx() // 4 * 64 >= tile.own_w
    for piece in cutlass.range_constexpr(pieces):
        if piece == 0 or piece * units * UNIT < tile.height:
            for i in cutlass.range_constexpr(units):
                addend, unit = bias, piece * units + i
                if cutlass.const_expr(bias is None):
                    addend = read_addend(output, tile, unit)
                mine = own_rows & (unit * UNIT < tile.height)
                result = output.epilogue(tCrAcc[None, i, piece].load(), addend, mine)
                tCrD[None, i, piece].store(result.to(tCrD.element_type))


def stage_piece(tCrD: cute.Tensor, slot: cute.Tensor, along_x: bool) -> None:
    """A piece, from registers to its slot."""
    for unit in range(cute.size(tCrD, mode=[1])):
        square = cute.local_tile(slot[None, None, unit], (16, UNIT), (cute.arch.warp_idx() % 4, 0))
        if slot.element_type.width == 32:
            cute.autovec_copy(
                cute.composition(tCrD[None, unit], cute.make_layout((2, 2, 2))), my_values(square)
            )
        else:
            store_matrices(tCrD[None, unit], square, transpose=not along_x)


@cute.jit
def store_by_elements(
    sD: cute.Tensor, mD: cute.Tensor, corner: cute.Coord, along_x: cutlass.Constexpr[bool]
) -> None:
    """Write a unit that TMA cannot. Neighbouring lanes take neighbours in D, so stores coalesce."""
    first_w, first_x, batch = corner
    order = cute.make_ordered_layout((64, UNIT), (1, 0) if cutlass.const_expr(along_x) else (0, 1))
    for i in cutlass.range(64 * UNIT // 32, unroll=8):
        w, x = order.get_hier_coord(32 * i + cute.arch.lane_idx())
        value = sD[w, x]
        if first_w + w < mD.shape[0] and first_x + x < mD.shape[1]:
            mD[first_w + w, first_x + x, batch] = value


def store_unit(output: Output, sD: cute.Tensor, corner: cute.Coord, along_x: bool) -> None:
    if output.d is None:
        store_by_elements(sD, output.mD, corner, along_x)
        return
    gD = cute.local_tile(cute.domain_offset(corner, output.d.tma_tensor), (64, UNIT), (0, 0, 0))
    tma_store(output.d, sD, gD)
    cute.arch.cp_async_bulk_commit_group()


def finish_stores() -> None:
    """Wait until the warpgroup's stores have read their slot, and all its warps have got here."""
    cute.arch.cp_async_bulk_wait_group(0, read=True)
    cute.arch.barrier(barrier_id=1 + cute.arch.warp_idx() // 4, number_of_threads=128)


@cute.jit
def store_piece(
    output: Output, tCrD: cute.Tensor, slots: cute.Tensor, tile: Tile, piece: Int32,
    along_x: cutlass.Constexpr[bool],
) -> None:  # fmt: skip
    """A piece, from registers to a slot and on to global memory, if it is the tile's to store."""
    (_, units, pieces), slot = tCrD.shape, slots[None, None, None, piece & 1]
    first_w, unit = tile.first_w + cute.arch.warp_idx() // 4 * 64, cute.arch.warp_idx() % 4
    if piece * units * UNIT < tile.height and first_w >= tile.own_w:
        if piece == 0:
            finish_stores()  # the tile before may have ended in either slot
        for i in cutlass.range_constexpr(pieces):
            if piece == i:  # registers cannot be indexed at run time
                stage_piece(tCrD[None, None, i], slots[None, None, None, i % 2], along_x)
        if cutlass.const_expr(output.d is not None):
            cute.arch.fence_proxy("async.shared", space="cta")  # TMA must see this thread's writes
        finish_stores()  # this slot is complete, and the other is free for the next piece

        row = (piece * units + unit) * UNIT  # each warp sends one unit
        if unit < units and row < tile.height:
            corner = first_w, tile.first_x + row, tile.batch
            store_unit(output, slot[None, None, unit], corner, along_x)
