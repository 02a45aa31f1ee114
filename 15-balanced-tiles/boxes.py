"""Loading a tile whose height is known only at run time.

CuTe's TMA atoms fix the size of their box when the kernel is compiled. The hardware does not: it
reads the size from a descriptor, which the host fills in at every launch. So this file goes one
level below the atoms, to the descriptor and the instruction themselves.

In shared memory, 64 of K make a list of 128-byte lines. A K-major tile has one line for each row.
Any other comes in panels of 64 rows, with one line for each k. The blocks that need the same tile
each load an equal run of its lines, or of each panel's, and multicast it to the rest.
"""

from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.experimental import primitives
from cutlass.experimental.cuda import tensor_map
from cutlass.experimental.cuda.tensor_map import TensorMap

from gemmladder.blocks.budget import LINE, LINE_BYTES, count_lines
from gemmladder.epilogue import is_row_major


class Box(NamedTuple):
    """What one copy moves."""

    lines: Int32
    panels: Int32  # a copy for each; None for a K-major tile
    tile_bytes: Int32  # all the copies of all the blocks, for 64 of K


class Share(NamedTuple):
    """A block's place among those that need the same tile."""

    rank: Int32
    blocks: Int32
    mask: Int32  # a bit for each of them, at its rank in the cluster
    policy: Int64  # for L2


def describe(mX: cute.Tensor, rows: Int32, blocks: Int32) -> tuple[TensorMap, Box]:
    """The descriptor with which `blocks` blocks load a tile of `rows` together."""
    k_major = is_row_major(mX)
    lines = Int32(count_lines(rows, blocks, k_major))
    box = Box(
        (lines if k_major else LINE) // blocks,
        None if k_major else lines // LINE,
        lines * LINE_BYTES,
    )
    return make_descriptor(mX, box.lines), box


def make_descriptor(mX: cute.Tensor, lines: Int32) -> TensorMap:
    """For copies of this many lines."""
    order = [1, 0, 2] if is_row_major(mX) else [0, 1, 2]  # TMA takes the contiguous mode first
    return tensor_map.create_tensor_map_tiled(
        mX.iterator.toint(),
        mX.element_type,
        global_dims=[mX.shape[mode] for mode in order],
        global_strides=[mX.stride[mode] // 8 for mode in order[1:]],  # in units of 16 bytes
        box_dims=[LINE, lines, 1],
        swizzle=tensor_map.TensorMapSwizzle.s128b,
        l2_promotion=tensor_map.TensorMapL2Promotion.l2_128b,
    )


@cute.jit
def copy(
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


@cute.jit
def load_share(
    descriptor: TensorMap, box: Box, share: Share, corner: tuple[Int32, Int32, Int32],
    layers: tuple[cute.Pointer, ...], full: cute.Pointer | None = None,
) -> None:  # fmt: skip
    """Start this block's copies for the k-tile whose first (row, k, batch) is `corner`.

    Each 64 of K go to one of `layers`. With no barrier they go no further than L2.
    """
    (row, first_k, batch), line = corner, share.rank * box.lines
    for i in cutlass.range_constexpr(len(layers)):
        k, target = first_k + i * LINE, layers[i] + line * LINE_BYTES
        if cutlass.const_expr(box.panels is None):
            copy(descriptor, share, [k, row + line, batch], target, full)
        else:
            for first in cutlass.range(0, box.panels * LINE, LINE, unroll=1):
                panel = target + first * LINE_BYTES
                copy(descriptor, share, [row + first, k + line, batch], panel, full)
