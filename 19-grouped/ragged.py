"""Keeping a tile out of the next group's way.

**Stores.** TMA drops whatever lies past the edge of its tensor. But the edge is in the descriptor,
which the host makes, and only the GPU knows where a group ends. So D is described with one more
mode, whose coordinate moves the edge. Window `e` is the few rows that end at row `e` of the matrix:

    the matrix    0  1  2  3  4  5  6  7  8  9
    window 7              [3  4  5  6]           windows of 4 rows
    a box of 4                  [5  6  .  .]     from the window's row 2: the rest is past its edge

The first windows begin before the matrix does, but no store starts at those rows. That will not do
for a load, which faults if its descriptor starts outside an allocation.

**Loads** take whole boxes, and so some rows of the next group. If the offsets cut the rows of X,
those only reach results that are dropped. If they cut K, they would be added in, so they are
cleared in shared memory. Clearing one operand is not enough, since 0 times NaN is NaN.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, cute
from cutlass.experimental.cuda.tensor_map import TensorMap

from gemmladder.blocks.budget import LINE, LINE_BYTES
from gemmladder.kernels.boxes import Share, copy
from gemmladder.lesson import VECTOR_BYTES

PANEL_BYTES = LINE * LINE_BYTES  # 64 rows that are not K-major, in a line for each of 64 k


def windows(mX: cute.Tensor, length: int) -> cute.Tensor:
    """A matrix of (columns, rows, 1), seen as (columns, `length` rows, where those end)."""
    (width, rows, _), (step, pitch, _) = mX.shape, mX.stride
    layout = cute.make_layout((width, Int32(length), rows + 1), stride=(step, pitch, pitch))
    start = mX.iterator.toint() - length * pitch * (mX.element_type.width // 8)
    memory, alignment = cutlass.AddressSpace.gmem, mX.iterator.alignment
    pointer = cute.make_ptr(mX.element_type, start, memory, assumed_align=alignment)
    return cute.make_tensor(pointer, layout)


def in_window(first: Int32, rows: Int32, length: int) -> tuple[Int32, Int32]:
    """The last two coordinates of row `first`, in the window that ends `rows` rows after it."""
    return length - rows, first + rows


@dataclass(frozen=True)
class Box:
    """What one copy moves: 64 of K. See boxes.py for how a tile lies in shared memory."""

    rows: cutlass.Constexpr[int]  # a whole panel, unless they are K-major
    k_major: cutlass.Constexpr[bool]


@cute.jit
def load_boxes(
    descriptor: TensorMap, box: Box, share: Share, corner: tuple[Int32, Int32, Int32], rows: Int32,
    layers: tuple[cute.Pointer, ...], full: cute.Pointer,
) -> None:  # fmt: skip
    """As many boxes as cover `rows`, for each layer. The blocks that share them take turns."""
    first_row, first_k, batch = corner
    order = -1 if cutlass.const_expr(box.k_major) else 1  # TMA takes the contiguous mode first
    for row in cutlass.range(share.rank * box.rows, rows, share.blocks * box.rows, unroll=1):
        for i in cutlass.range_constexpr(len(layers)):
            at = [first_row + row, first_k + i * LINE][::order]
            copy(descriptor, share, [*at, batch], layers[i] + row * LINE_BYTES, full)


@cute.jit
def clear_lines(
    stage: cute.Pointer, size: Int32, begin: Int32, end: Int32, threads: cutlass.Constexpr[int]
) -> None:
    """Zero up to 16 lines of each panel in a stage of `size` bytes. Every consumer calls this.

    The swizzle only moves vectors within their line, so it can be ignored.
    """
    zeros = cute.make_rmem_tensor(4, Int32)
    zeros.fill(0)
    offset = begin * LINE_BYTES + cute.arch.thread_idx()[0] % 128 * VECTOR_BYTES
    first, step = cute.arch.warp_idx() // 4 * PANEL_BYTES, threads // 128 * PANEL_BYTES
    if offset < end * LINE_BYTES:
        for panel in cutlass.range(first, size, step, unroll=1):  # the warpgroups take turns
            vector = stage + cute.assume(panel + offset, divby=VECTOR_BYTES)
            cute.autovec_copy(zeros, cute.make_tensor(cute.recast_ptr(vector, dtype=Int32), 4))
    cute.arch.fence_proxy("async.shared", space="cta")  # WGMMA must see this thread's writes
    cute.arch.barrier(barrier_id=3, number_of_threads=threads)
