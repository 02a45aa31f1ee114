"""torch's scaled product, in the recipes that `scaled_gemm` has. See aten.py for the rules.

`scaled_gemm` takes more than torch does: any strides, any sizes. Only what both take is served.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import ScalingType

from gemmladder.planning.placement import round_up
from gemmladder.planning.quantization import count_blocks
from gemmladder.products import launching, scaled
from gemmladder.pytorch import aten, rivalry
from gemmladder.pytorch.aten import INVALID, Unserved
from gemmladder.runtime import gpu
from gemmladder.torch_state.modes import FLOATS
from gemmladder.torch_state.private import has_names

_SCALED = rivalry.contested(scaled.SCALED)
_E4M3, _E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
_PAIRS = ((_E4M3, _E4M3), (_E4M3, _E5M2), (_E5M2, _E4M3))
_RECIPES: dict[tuple[int, ...], str] = {
    (ScalingType.TensorWise.value, ScalingType.TensorWise.value): "tensor",
    (ScalingType.RowWise.value, ScalingType.RowWise.value): "row",
    (ScalingType.BlockWise1x128.value, ScalingType.BlockWise128x128.value): "block",
}
_OTHER_RECIPE = "the scales are of another recipe or layout"


def _scaled_mm(
    invariant: bool, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor,
    bias: Tensor | None = None, scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None, use_fast_accum: bool = False, *,
    out: Tensor | None = None, named: str | None = None,
) -> Tensor:  # fmt: skip
    if reason := gpu.why_torch_is_preferred(a.device):
        raise Unserved(reason)
    if invariant:
        raise Unserved("the FP8 kernels are not batch invariant")
    dtype = out_dtype or (a.dtype if out is None else out.dtype)
    if dtype not in FLOATS or scale_result is not None:
        raise Unserved("the result is FP8, or has a scale")
    _check_operands(a, b, bias, dtype, out)
    recipe = _recipe(a, b, scale_a, scale_b, padded=named == "block")
    if named not in (None, recipe):
        raise Unserved(_OTHER_RECIPE)
    if recipe == "block" and (use_fast_accum or len(a) % 4):
        raise Unserved("torch refuses block scales with fast accumulation, or with this M")
    if out is not None and not out.numel():
        out.resize_(len(a), b.shape[1])
    options, outs = scaled.Options(None, dtype, use_fast_accum), () if out is None else (out,)
    return launching.launch(_SCALED, options, (a, b, scale_a, scale_b, bias), outs)[0]


def _scaled_mm_v2(
    invariant: bool, a: Tensor, b: Tensor,
    scales_a: Sequence[Tensor], recipes_a: Sequence[int], swizzles_a: Sequence[int],
    scales_b: Sequence[Tensor], recipes_b: Sequence[int], swizzles_b: Sequence[int],
    bias: Tensor | None, out_dtype: torch.dtype | None, contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False, *, out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`torch.nn.functional.scaled_mm`, whose caller names the recipe."""
    named = _RECIPES.get((*recipes_a, *recipes_b))
    single = len(scales_a) == len(scales_b) == len(recipes_a) == 1
    if not (named and single) or any(swizzles_a) or any(swizzles_b) or contraction_dim:
        raise Unserved(_OTHER_RECIPE)
    scale_b = _unpadded(scales_b[0], a, b) if named == "block" else scales_b[0]
    return _scaled_mm(
        invariant, a, b, scales_a[0], scale_b, bias, None, out_dtype, use_fast_accum,
        out=out, named=named,
    )  # fmt: skip


OPERATORS: dict[str, Callable[..., Tensor]] = {
    **aten.overloads("_scaled_mm", _scaled_mm),
    **aten.overloads("_scaled_mm_v2", _scaled_mm_v2),
}


def _unpadded(scale_b: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`scaled_mm` wants the block scales of `b` in whole fours along K, and no e5m2."""
    if not (a.dtype == b.dtype == _E4M3 and b.ndim == scale_b.ndim == 2):
        raise Unserved(_OTHER_RECIPE)
    blocks = count_blocks(len(b))
    if len(scale_b) != round_up(blocks, 4) or not scale_b.T.is_contiguous():
        raise Unserved(_OTHER_RECIPE)
    return scale_b[:blocks]


def _check_operands(
    a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype, out: Tensor | None
) -> None:
    if (a.dtype, b.dtype) not in _PAIRS:
        raise Unserved("the types are not e4m3 with e4m3 or e5m2")
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != len(b) or has_names(a) or has_names(b):
        raise Unserved(INVALID)
    if not (a.numel() and b.numel()):
        raise Unserved("an operand is empty")
    k, n = b.shape
    sizes = (k, n, a.stride(0), b.stride(1), a.data_ptr(), b.data_ptr())
    if not a.stride(1) == b.stride(0) == 1 or any(size % 16 for size in sizes):
        raise Unserved("an operand is not K-major, or not aligned")
    if bias is not None and not (bias.dtype == dtype != torch.float32 and bias.shape == (n,)):
        raise Unserved("the bias is not a row in the result's 16-bit type")
    if out is not None and not (out.dtype == dtype and out.is_contiguous()):
        raise Unserved(INVALID)


def _recipe(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, padded: bool) -> str:
    """The first that fits, in torch's order."""
    m, (k, n) = len(a), b.shape
    shapes = scale_a.shape, scale_b.shape
    if scale_a.numel() == scale_b.numel() == 1:
        return "tensor"
    if shapes == ((m, 1), (1, n)) and scale_a.is_contiguous() and scale_b.is_contiguous():
        return "row"
    if shapes == ((m, count_blocks(k)), (count_blocks(k), count_blocks(n))):
        if scale_a.T.is_contiguous() and (padded or scale_b.T.is_contiguous()):
            return "block"
    raise Unserved(_OTHER_RECIPE)
