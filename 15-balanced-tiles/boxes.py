"""Loading a tile whose height is known only at run time.

In shared memory, 64 of K make a list of 128-byte lines. A K-major tile has one line for each row.
Any other comes in panels of 64 rows, with one line for each k. The blocks that need the same tile
each load an equal run of its lines, or of each panel's, and multicast it to the rest. A run may
start on any line, since the swizzle goes by the address in shared memory, not by the row in a box.
"""

from typing import NamedTuple

import cutlass
from cutlass import Int32, cute
from cutlass.experimental.cuda.tensor_map import TensorMap

from gemmladder.blocks.any_height import Share, copy_box, make_descriptor
from gemmladder.blocks.budget import LINE, LINE_BYTES, count_lines
from gemmladder.epilogue import is_row_major


class Box(NamedTuple):
    """What one copy moves."""

    lines: Int32
    panels: Int32  # a copy for each; None for a K-major tile
    tile_bytes: Int32  # all the copies of all the blocks, for 64 of K


def describe(mX: cute.Tensor, rows: Int32, blocks: Int32) -> tuple[TensorMap, Box]:
    """The descriptor with which `blocks` blocks load a tile of `rows` together."""
    k_major = is_row_major(mX)
    lines = Int32(count_lines(rows, k_major))
    box = Box(
        (lines if k_major else LINE) // blocks,
        None if k_major else lines // LINE,
        lines * LINE_BYTES,
    )
    return make_descriptor(mX, box.lines), box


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
            copy_box(descriptor, share, [k, row + line, batch], target, full)
        else:
            for first in cutlass.range(0, box.panels * LINE, LINE, unroll=1):
                panel = target + first * LINE_BYTES
                copy_box(descriptor, share, [row + first, k + line, batch], panel, full)
