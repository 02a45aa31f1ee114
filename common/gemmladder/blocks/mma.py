"""WGMMA's operands and its accumulator: see lesson 10."""

import cutlass
from cutlass import Float32, cute
from cutlass.cute.nvgpu import warp, warpgroup
from cutlass.tensor_utils import LayoutEnum

from gemmladder.epilogue import Operands


def make_wgmma(mX: cute.Tensor, mY: cute.Tensor, n: int, warpgroups: int) -> cute.TiledMma:
    """X Y^T by warpgroups stacked along X's rows, each with a 64 x `n` WGMMA, 32 bytes deep."""
    majors = (LayoutEnum.from_tensor(it).sm90_mma_major_mode() for it in (mX, mY))
    sources = warpgroup.OperandSource.SMEM, *majors
    if mX.element_type.width == 8:
        op = warpgroup.MmaF8Op(mX.element_type, mY.element_type, Float32, (64, n, 32), *sources)
    else:
        op = warpgroup.MmaF16BF16Op(mX.element_type, Float32, (64, n, 16), *sources)
    return cute.make_tiled_mma(op, (warpgroups, 1, 1))


def make_warp_mma() -> cute.TiledMma:
    """Never issued. A warp holds its 16 rows of WGMMA's result as it would hold `mma.sync`'s."""
    op = warp.MmaF16BF16Op(cutlass.Float16, Float32, (16, 8, 16))
    return cute.make_tiled_mma(op, permutation_mnk=(16, 16, 16))


def transposed(mX: cute.Tensor | None) -> cute.Tensor | None:
    """A matrix, or a batch of them, with its rows as columns: C or D as (N, M, L)."""
    if mX is None:
        return None
    if isinstance(mX, Operands):
        return Operands(*(tuple(map(transposed, matrices)) for matrices in mX))
    return cute.make_tensor(mX.iterator, cute.select(mX.layout, [1, 0, 2][: cute.rank(mX)]))
