"""What torch.compile sees of an FP8 layer: plain operators that round the input, and the product.

Inductor fuses those operators into the kernel that computes the input, such as a norm. They take
the place of `fp8_linear` only as the graph is recorded, below autograd, so its gradient holds.
"""

import itertools
import math
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode

from gemmladder.planning.quantization import BLOCK, Block
from gemmladder.products import fp8_linear, quantize
from gemmladder.torch_state import private

# Up to here our own kernel is better, since the product can fetch its weight while that runs.
_FEW_ROWS = 128

# For each graph, by input and block: the input, the count of nodes then, its values and its scales
_rounded = weakref.WeakKeyDictionary[torch.fx.Graph, dict[tuple[int, Block], tuple[Any, ...]]]()


def rounded(x: Tensor, block: Block) -> tuple[Tensor, Tensor]:
    """`quantize(x, block)`, of a matrix with whole blocks.

    Triton's fp32 division is approximate, and would break ties that the kernel breaks the other
    way. A float64 product with the reciprocal rounds to the exact fp32 quotient.
    """
    width = x.numel() if block == "tensor" else x.shape[1] if block == "row" else BLOCK
    blocks = x.reshape(-1, width)  # not widened, since Inductor may store what has two readers
    largest = blocks.abs().amax(1, keepdim=True).double()
    scales = (largest / quantize.LARGEST_VALUE).clamp(min=quantize.SMALLEST_SCALE).float()
    reciprocals = scales.where(scales.isfinite(), torch.nan).double().reciprocal()
    values = (blocks.double() * reciprocals).float().to(quantize.VALUES)
    scales = scales.view(quantize.scales_shape(x.shape, block))
    return values.view(x.shape), scales.T.contiguous().T


def _rounded_once(graph: torch.fx.Graph, x: Tensor, block: Block) -> tuple[Tensor, ...]:
    """Layers that read one input share its rounding. In inference, Inductor would repeat it."""
    known, key = _rounded.setdefault(graph, {}), (id(x), block)
    if key in known:
        since = itertools.islice(graph.nodes, known[key][1], None)
        if not any(node.is_impure() for node in since):  # which might have written to x
            return known[key][2:]
    known[key] = x, len(graph.nodes), *rounded(x.reshape(-1, x.shape[-1]), block)
    return known[key][2:]


def _is_worth_it(x: Tensor, weight: Tensor, block: Block) -> bool:
    """It adds no guard, so a graph with dynamic shapes still serves every size."""
    from torch.fx.experimental import symbolic_shapes as shapes  # it is slow to import

    if not private.is_inside_compile():
        return False  # this graph may be stored, or differentiated later
    if not (shapes.guard_or_false(x.numel() > 0) and weight.numel() and fp8_linear.is_on_hopper(x)):
        return False
    is_few = shapes.statically_known_true(math.prod(x.shape[:-1]) <= _FEW_ROWS)
    if is_few or shapes.statically_known_true(x.shape[-2] == 1):  # or decoding, at any batch
        return False
    return isinstance(block, str) or x.shape[-1] % BLOCK == 0


@torch.library.register_torch_dispatch("gemmladder::fp8_linear", ProxyTorchDispatchMode)
def _record(mode: Any, operator: Any, types: Any, args: Any, kwargs: Any) -> Any:
    x, weight, weight_scales, bias, spelling, activation, dtype = args
    block = fp8_linear.input_block(quantize.unspelled(spelling))
    if not _is_worth_it(x, weight, block):
        return mode.__torch_dispatch__(operator, types, args, kwargs)
    with mode:
        values, scales = _rounded_once(mode.tracer.graph, x, block)
        result = torch.ops.gemmladder.scaled_gemm(
            values, weight.T, scales, weight_scales.T, bias, activation, dtype, False
        )
        return result.view(*x.shape[:-1], weight.shape[0])
