"""`quantize()`: rounds a tensor to e4m3, with one scale for each block of it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gemmladder.catalog import Source
from gemmladder.errors import ArgumentError
from gemmladder.planning import quantization
from gemmladder.planning.problem import MAX_EXTENT, Matrix, Problem
from gemmladder.planning.quantization import Block, count_blocks
from gemmladder.products import arguments, launching, routing
from gemmladder.products.arguments import Result, dtype_name
from gemmladder.products.operators import register
from gemmladder.products.problems import matrix_of
from gemmladder.products.record import Product, Substitute, Tensors
from gemmladder.torch_state.modes import FLOATS

VALUES = torch.float8_e4m3fn
LARGEST_VALUE = torch.finfo(VALUES).max
SMALLEST_SCALE = 2.0**-126

SPELLINGS: dict[Block, str] = {
    "tensor": "tensor", "row": "row", (1, 128): "1x128", (128, 128): "128x128",
}  # fmt: skip
"""Every kind of block, and its name in the operator's schema, which has no unions."""


class Options(NamedTuple):
    block: Block
    kernel: Source | None = None


def quantize(x: Tensor, block: Block) -> tuple[Tensor, Tensor]:
    """Round `x` to e4m3. Returns the values and their fp32 scales, whose product is about `x`.

    A block's scale is its largest magnitude over 448. Neither result has a gradient.

    Args:
        x: fp16, bf16 or fp32, with any shape and strides.
        block: which elements share a scale: "tensor", "row", (1, 128) or (128, 128).
    """
    values, scales = routing.call(
        QUANTIZE, _ROWS if block == "row" else Options(block_of(block)), x
    )
    return values, scales


_ROWS = Options("row")  # the commonest needs no look-up


def block_of(block: object) -> Block:
    """The kind that `block` names. A list will do, as in a checkpoint's JSON."""
    named = tuple(block) if isinstance(block, list | tuple) else block
    for known in SPELLINGS:
        if isinstance(named, str | tuple) and named == known:
            return known
    raise ArgumentError(f'block must be "tensor", "row", (1, 128) or (128, 128), not {block!r}')


def unspelled(name: str) -> Block:
    for block, spelling in SPELLINGS.items():
        if name == spelling:
            return block
    raise ArgumentError(f"block must be one of {tuple(SPELLINGS.values())}, not {name!r}")


def scales_shape(shape: tuple[int, ...], block: Block) -> tuple[int, ...]:
    if block == "tensor":
        return (1,) * len(shape)
    columns = 1 if block == "row" else count_blocks(shape[-1])
    if block == (128, 128):
        return (*shape[:-2], count_blocks(shape[-2]), columns)
    return (*shape[:-1], columns)


def _check(options: Options, x: Tensor) -> list[Result]:
    """The values and the scales, each in the layout that a product reads fastest."""
    block = options.block
    if x.dtype not in FLOATS:
        raise ArgumentError(f"x must be float16, bfloat16 or float32, not {dtype_name(x.dtype)}")
    rank = 0 if block == "tensor" else 2 if block == (128, 128) else 1
    if x.ndim < rank:
        raise ArgumentError(f"block={block!r} needs {rank} or more dimensions, but x has {x.ndim}")
    dims = tuple(range(x.ndim))
    order = (*dims[:-2], dims[-1], dims[-2]) if _is_transposed(x, block) else None
    by_k_tiles = (dims[-1], *dims[:-1]) if block == (1, 128) else None
    return [
        Result(tuple(x.shape), VALUES, order),
        Result(scales_shape(x.shape, block), torch.float32, order or by_k_tiles),
    ]


def _is_transposed(x: Tensor, block: Block) -> bool:
    """Whether this is some `weight.mT`, in blocks that are the same either way round."""
    return block in ("tensor", (128, 128)) and x.ndim >= 2 and x.stride(-2) == 1 < x.stride(-1)


def _describe(options: Options, results: Sequence[Tensor], x: Tensor) -> Problem:
    """Raises a RuntimeError if the strides of `x` allow no view as a batch of matrices."""
    tensors, kept = [x, *results], 2 if options.block == (128, 128) else 1
    if _is_transposed(x, options.block):
        tensors = [it.mT for it in tensors]
    if options.block == "tensor" and tensors[0].is_contiguous() and x.numel() <= MAX_EXTENT:
        tensors = [it.view(-1) for it in tensors]  # one row has one edge

    def matrix(tensor: Tensor) -> Matrix:
        """The leading dimensions merge into the rows, or into the batch if blocks span rows."""
        merged = tensor.view(math.prod(tensor.shape[:-kept]), *tensor.shape[-kept:])
        batch, rows, columns = (1, *merged.shape)[-3:]
        return matrix_of(merged, (rows, columns, batch), "mk")

    operands = dict(zip(("a", "d", "scales"), map(matrix, tensors), strict=True))
    return Problem(operands, results=("d", "scales"), product="quantize")


def _substitute(options: Options, results: Sequence[Tensor], x: Tensor) -> Substitute | None:
    arguments.common_gpu(x=x)
    if not x.numel():
        return _of_nothing
    try:
        _describe(options, results, x)
    except RuntimeError:
        return _of_a_copy
    return None


def _of_nothing(options: Options, tensors: Tensors, outs: Sequence[Tensor]) -> list[Tensor]:
    values, scales = (result.empty(tensors[0].device) for result in _check(options, *tensors))
    return [values, scales.fill_(SMALLEST_SCALE)]


def _of_a_copy(options: Options, tensors: Tensors, outs: Sequence[Tensor]) -> list[Tensor]:
    (x,) = tensors
    copy = _check(options, x)[0]._replace(dtype=x.dtype).empty(x.device).copy_(x.detach())
    return launching.launch(QUANTIZE, options, (copy,), outs)


# What it means, in plain torch, on any device. The kernel gives the same bits.


def reference(x: Tensor, block: Block) -> tuple[Tensor, Tensor]:
    x = x.detach().float()
    largest = _maxima(x.abs(), block).clamp(min=LARGEST_VALUE * SMALLEST_SCALE)
    scales = largest / largest.new_full((), LARGEST_VALUE)  # a number would be inverted first
    divisors = spread(scales.where(scales.isfinite(), torch.nan), x.shape, block)
    return (x / divisors).to(VALUES), scales


def dequantize(values: Tensor, scales: Tensor, block: Block) -> Tensor:
    """The numbers that `values` stand for, in fp32."""
    return values.float() * spread(scales, values.shape, block)


def _maxima(x: Tensor, block: Block) -> Tensor:
    shape = scales_shape(x.shape, block)
    if not x.numel():
        return x.new_zeros(shape)
    if isinstance(block, str):
        return (x.amax() if block == "tensor" else x.amax(-1)).view(shape)
    for mode, size in _sizes(block):
        x = x.movedim(mode, -1)
        x = functional.pad(x, (0, -x.shape[-1] % size)).unflatten(-1, (-1, size)).amax(-1)
        x = x.movedim(-1, mode)
    return x


def spread(scales: Tensor, shape: torch.Size, block: Block) -> Tensor:
    """Each element's scale, or a tensor that broadcasts to that."""
    for mode, size in _sizes(block):
        scales = scales.repeat_interleave(size, mode).narrow(mode, 0, shape[mode])
    return scales


def _sizes(block: Block) -> list[tuple[int, int]]:
    """The dimensions that are cut into blocks, each with a block's length."""
    sizes = () if isinstance(block, str) else zip((-2, -1), block, strict=True)
    return [(mode, size) for mode, size in sizes if size > 1]


QUANTIZE = register(
    Product(
        name="quantize",
        schema="(Tensor x, str block) -> (Tensor, Tensor)",
        options=lambda block: Options(unspelled(block)),
        spell=lambda options: (SPELLINGS[options.block],),
        operands={"a": 0},
        check=_check,
        describe=_describe,
        plan=lambda it, problem, device: quantization.plan(problem, it.block, device, it.kernel),
        reference=lambda options, x: reference(x, options.block),
        substitute=_substitute,
        flops=None,
        any_strides=False,
    )
)
