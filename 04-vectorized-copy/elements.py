"""For fp32.py: moving matrices whose rows do not start on 16 bytes, one element at a time.

Neighbouring lanes still take neighbouring addresses, so every access of a warp coalesces.
"""

import cutlass
from cutlass import Boolean, Float32, cute

RUN = 4  # a thread's sums come in runs of so many rows, and of so many columns


def make_smem_layout(shape: tuple[int, int]) -> cute.Layout:
    """Two stages. The gap spreads a warp's stores over all banks, if they are 4 rows by 8 of K."""
    rows, columns = shape
    return cute.make_layout((*shape, 2), stride=(1, rows + RUN, (rows + RUN) * columns))


def make_tiled_copy(rows: int, threads: int, along_k: bool) -> cute.TiledCopy:
    """`along_k` says which way the operand's neighbours lie. A wrong guess is only slow."""
    atom = cute.make_copy_atom(cute.nvgpu.CopyUniversalOp(), Float32, num_bits_per_copy=32)
    down = min(rows, threads // 8 if along_k else threads)
    lanes = cute.make_ordered_layout((down, threads // down), (1, 0) if along_k else (0, 1))
    return cute.make_tiled_copy_tv(atom, lanes, cute.make_layout((1, 1)))


@cute.jit
def store_by_lines(
    acc: cute.Tensor, tCcD: cute.Tensor, mD: cute.Tensor, threads: cutlass.Constexpr[int]
) -> None:
    """Pass the result through shared memory, so that a warp stores 32 neighbours at a time.

    A warp is 4x8 threads. So when each takes one run of columns, they hold 32 columns of 4 rows.
    """
    (_, rows, columns), lane = map(cute.size, acc.shape), cute.arch.lane_idx()
    layout = cute.make_layout((32, 4, columns // RUN, threads // 32))
    lines = cutlass.memory.SmemAllocator().allocate_tensor(Float32, layout, byte_alignment=16)
    lines = lines[None, None, None, cute.arch.warp_idx()]
    m, n, batch = tCcD[0]
    my_row, my_run = m // RUN % 4, n // RUN % 8
    mine = cute.local_tile(lines[None, my_row, None], (RUN,), (my_run, None))  # (RUN, runs)

    for i in cutlass.range_constexpr(rows):
        cute.autovec_copy(cute.composition(acc[0, i, None], cute.make_layout(mine.shape)), mine)
        cute.arch.sync_warp()
        for line in cutlass.range_constexpr(4):
            row = tCcD[0, i, 0][0] + RUN * (line - my_row)
            for j in cutlass.range_constexpr(columns // RUN):
                column = tCcD[0, 0, RUN * j][1] - RUN * my_run + lane
                target = mD.iterator + mD.layout((row, column, batch))
                store_if((row < mD.shape[0]) & (column < mD.shape[1]), lines[lane, line, j], target)
        cute.arch.sync_warp()  # all have read the lines before any overwrites them


def store_if(inside: Boolean, value: Float32, target: cute.Pointer) -> None:
    """A predicated store. Behind a branch, each would work out its address from the start."""
    ptx = "@{$r0} st.global.f32 [{$r1}], {$r2};"
    cute.arch.inline_ptx(ptx, read_only_args=[inside, target.toint(), value])
