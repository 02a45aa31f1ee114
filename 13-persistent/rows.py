"""Writing a piece that TMA cannot, since the rows of D do not start on 16 bytes.

The warp takes a row at a time, so its stores coalesce.
"""

import cutlass
from cutlass import Int32, cute


@cute.jit
def store_by_rows(sD: cute.Tensor, mD: cute.Tensor, corner: cute.Coord) -> None:
    """L2 takes about as long for any store to one line, so each lane takes a word if it can."""
    if cutlass.const_expr(sD.element_type.width == 16 and cute.size(sD, mode=[1]) == 64):
        (_, columns, _), (pitch, step, deep) = mD.shape, mD.stride
        if (step == 1) & ((mD.iterator.toint() >> 1 | columns | pitch | deep) & 1 == 0):
            row, column, batch = corner
            store_elements(cute.recast_tensor(sD, Int32), in_pairs(mD), (row, column >> 1, batch))
        else:
            store_elements(sD, mD, corner)
    else:
        store_elements(sD, mD, corner)


def in_pairs(mD: cute.Tensor) -> cute.Tensor:
    """A 16-bit matrix whose rows start and end on 4 bytes, as one of words."""
    (rows, columns, batches), (pitch, _, deep) = mD.shape, mD.stride
    words = cute.make_ptr(Int32, mD.iterator.toint(), mD.memspace, assumed_align=4)
    layout = cute.make_layout((rows, columns >> 1, batches), stride=(pitch >> 1, 1, deep >> 1))
    return cute.make_tensor(words, layout)


@cute.jit
def store_elements(sD: cute.Tensor, mD: cute.Tensor, corner: cute.Coord) -> None:
    first_row, first_column, batch = corner
    rows = cutlass.min(16, mD.shape[0] - first_row)
    for chunk in cutlass.range_constexpr(cute.size(sD, mode=[1]) // 32):
        column = 32 * chunk + cute.arch.lane_idx()
        gD = cute.domain_offset((first_row,), mD[None, first_column + column, batch])
        values = cute.make_rmem_tensor(16, sD.element_type)
        cute.basic_copy(sD[None, column], values)
        if first_column + column < mD.shape[1]:
            for row in cutlass.range_constexpr(16):
                if row < rows:
                    gD[row] = values[row]
