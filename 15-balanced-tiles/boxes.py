"""Loading a tile whose height is known only at run time.

In shared memory, 64 of K make a list of lines. A K-major tile has a line of 128 bytes for each row.
Any other comes in panels of 64 or 32 rows, with a line for each k. The blocks that need the same
tile each load an equal run of its lines, or of each panel's, and multicast it to the rest. A run
may start on any line, since the swizzle goes by the address in shared memory, not the row in a box.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, cute
from cutlass.experimental.cuda.tensor_map import TensorMap

from gemmladder.blocks.any_height import Share, copy_box, make_descriptor
from gemmladder.blocks.budget import HALF_BYTES, LINE, LINE_BYTES
from gemmladder.epilogue import is_row_major


@dataclass(frozen=True)
class Box:
    """What one copy moves."""

    lines: Int32
    panel: cutlass.Constexpr[int | None]  # the rows in a line; None for a K-major tile
    tile_rows: Int32  # in all the copies of all the blocks


def describe(mX: cute.Tensor, rows: Int32, blocks: Int32, panel: int) -> tuple[TensorMap, Box]:
    """The descriptor with which `blocks` blocks load a tile of `rows` together."""
    if is_row_major(mX):
        return make_descriptor(mX, rows // blocks), Box(rows // blocks, None, rows)
    box = Box(LINE // blocks, panel, (rows + panel - 1) // panel * panel)
    return make_descriptor(mX, box.lines, HALF_BYTES * panel), box


@cute.jit
def load_share(
    descriptor: TensorMap, box: Box, share: Share, corner: tuple[Int32, Int32, Int32],
    layers: tuple[cute.Pointer, ...], full: cute.Pointer | None = None,
) -> None:  # fmt: skip
    """Start this block's copies for the k-tile whose first (row, k, batch) is `corner`.

    Each 64 of K go to one of `layers`. With no barrier they go no further than L2.
    """
    (row, k, batch), line = corner, share.rank * box.lines
    if cutlass.const_expr(box.panel is None):
        for i in cutlass.range_constexpr(len(layers)):
            target = layers[i] + line * LINE_BYTES
            copy_box(descriptor, share, [k + i * LINE, row + line, batch], target, full)
    else:
        for first in cutlass.range(0, box.tile_rows, box.panel, unroll=1):
            for i in cutlass.range_constexpr(len(layers)):
                target = layers[i] + first * LINE_BYTES + line * box.panel * HALF_BYTES
                copy_box(descriptor, share, [row + first, k + i * LINE + line, batch], target, full)
