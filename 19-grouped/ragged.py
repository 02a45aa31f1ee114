"""Copies that stop where a group does.

TMA drops what a store has past the edge of its tensor, and fills that part of a load with zeros.
But the edge is in the descriptor, which the host makes, and only the GPU knows where a group ends.
So the descriptor is of a view with one more mode, whose coordinate moves the edge. Window `e` of
that view is the few rows that end at row `e` of the matrix:

    the matrix    0  1  2  3  4  5  6  7  8  9
    window 7              [3  4  5  6]           windows of 4 rows
    a box of 4                  [5  6  .  .]     from the window's row 2: the rest is past its edge

The first windows begin before the matrix does, but no copy starts at those rows.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, cute
from cutlass.experimental.cuda.tensor_map import TensorMap

from gemmladder.blocks.budget import LINE, LINE_BYTES
from gemmladder.kernels.boxes import Share, copy


def windows(mX: cute.Tensor, length: int) -> cute.Tensor:
    """A matrix of (contiguous mode, rows, 1), as (contiguous mode, `length` rows, where they end)."""
    (width, rows, _), (step, pitch, _) = mX.shape, mX.stride
    layout = cute.make_layout((width, Int32(length), rows + 1), stride=(step, pitch, pitch))
    start = mX.iterator.toint() - length * pitch * (mX.element_type.width // 8)
    memory, alignment = cutlass.AddressSpace.gmem, mX.iterator.alignment
    return cute.make_tensor(
        cute.make_ptr(mX.element_type, start, memory, assumed_align=alignment), layout
    )


def in_window(first: Int32, rows: Int32, length: int) -> tuple[Int32, Int32]:
    """The last two coordinates of row `first`, in the window that ends `rows` rows after it."""
    return length - rows, first + rows


@dataclass(frozen=True)
class Box:
    """What one copy moves. See boxes.py for how a tile lies in shared memory."""

    lines: cutlass.Constexpr[int]
    k_major: cutlass.Constexpr[bool]

    @property
    def shape(self) -> tuple[int, int]:
        """Along the rows, and along K."""
        return (self.lines, LINE) if self.k_major else (LINE, self.lines)


def count_bytes(box: Box, rows: Int32, depth: Int32) -> Int32:
    """What the copies of a tile bring in: whole boxes, zeros included."""
    return cute.size(cute.ceil_div((rows, depth), box.shape)) * box.lines * LINE_BYTES


@cute.jit
def load_boxes(
    descriptor: TensorMap, box: Box, share: Share, corner: tuple[Int32, Int32, Int32],
    rows: Int32, depth: Int32, layers: tuple[cute.Pointer, ...], full: cute.Pointer | None,
) -> None:  # fmt: skip
    """As many boxes as cover `rows` by `depth`. The blocks that share them take turns."""
    first_row, first_k, batch = corner
    box_rows, box_depth = box.shape
    order = -1 if cutlass.const_expr(box.k_major) else 1  # TMA takes the contiguous mode first
    for row in cutlass.range(share.rank * box_rows, rows, share.blocks * box_rows, unroll=1):
        for k in cutlass.range_constexpr(0, len(layers) * LINE, box_depth):
            if k == 0 or k < depth:
                at = [first_row + row, first_k + k][::order]
                target = layers[k // LINE] + (row + k % LINE) * LINE_BYTES
                copy(descriptor, share, [*at, batch], target, full)
