"""Products with one weight and any count of tokens, M: what `precompile()` builds kernels for.

Each lists the problems that its calls hand to the planner, using tensors that hold no memory.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gemmladder.activations import ACTIVATIONS
from gemmladder.planning.problem import Problem
from gemmladder.planning.quantization import Block
from gemmladder.products import dense, four_bit, gated, grouped, grouped_quantized, quantize, scaled
from gemmladder.products.packing import Packing

LAYOUTS = ("rc", "rr", "cr", "cc")
"""A and B as r(ow) or c(olumn) major: "rc" is `x @ W.T`."""


@dataclass(frozen=True)
class Dense:
    n: int
    k: int
    dtype: torch.dtype = torch.bfloat16
    layout: str = "rc"
    bias: torch.dtype | None = None
    activation: str | None = None
    batch: int | None = None
    precision: str | None = None

    def problems(self, m: int, training: bool) -> Iterator[Problem]:
        a, b, grad = self._matrices(m)
        bias = self.bias and _empty(self.bias, self.n)
        options = dense.Options(activation=self.activation, precision=self.precision)
        yield dense.GEMM.problem(options, (a, b, bias))
        if training:
            for factors in self._backward(a, b, grad):
                yield dense.GEMM.problem(options._replace(activation=None), (*factors, None))
            if self.activation and ACTIVATIONS[self.activation].needs_input:
                yield dense.GEMM_AND_INPUT.problem(options, (a, b, bias))

    def _matrices(self, m: int) -> tuple[Tensor, Tensor, Tensor]:
        """A, B and the gradient of their product."""
        batch, (a_major, b_major) = (self.batch,) if self.batch else (), tuple(self.layout)
        return (
            _empty(self.dtype, *batch, m, self.k, major=a_major),
            _empty(self.dtype, *batch, self.k, self.n, major=b_major),
            _empty(self.dtype, *batch, m, self.n),
        )

    def _backward(self, a: Tensor, b: Tensor, grad: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The factors of the gradients of A and of B, each of which is laid out as its operand."""
        return [
            (grad, b.mT) if self.layout[0] == "r" else (b, grad.mT),
            (a.mT, grad) if self.layout[1] == "r" else (grad.mT, a),
        ]


@dataclass(frozen=True)
class Gated(Dense):
    """`n` is the width of each weight. It runs as one kernel, or as two dense ones."""

    activation: str = "silu"

    def problems(self, m: int, training: bool) -> Iterator[Problem]:
        x, b, grad = self._matrices(m)
        gate_weight, up_weight = replace(self, n=2 * self.n)._matrices(m)[1].T.chunk(2)
        yield dense.GEMM.problem(gated.GATE_IN_FP32, (x, gate_weight, None))
        for options in {gated.Options(self.activation, keep) for keep in (False, training)}:
            yield gated.GATED.problem(options, (x, gate_weight, up_weight))
            yield gated.UP.problem(options, (x, up_weight, grad.float()))
        if training:
            of_x, of_weight = self._backward(x, b, grad)
            first = x.new_empty(len(of_x[0]), of_x[1].shape[1])  # x's gradient is a sum of two
            for tensors in ((*of_x, None), (*of_x, first), (*of_weight, None)):
                yield dense.GEMM.problem(dense.PLAIN, tensors)
            down = x.new_empty(m, self.k), x.new_empty(self.k, self.n), grad, grad
            yield gated.DOWN_BACKWARD.problem(gated.Options(self.activation), down)


@dataclass(frozen=True)
class Grouped(Dense):
    """With an activation, `n` spans the gate and the up projection."""

    groups: int = 1

    def problems(self, m: int, training: bool) -> Iterator[Problem]:
        a, b, grad = self._matrices(m)
        b = _empty(self.dtype, self.groups, *b.shape, major=self.layout[1])
        offsets = _empty(torch.int32, self.groups)
        for keep in {False, training and self.activation is not None}:
            yield grouped.GROUPED.problem(
                grouped.Options(None, self.activation, keep), (a, b, offsets)
            )
        if training:
            for factors in self._backward(a, b, grad):
                yield grouped.GROUPED.problem(grouped.PLAIN, (*factors, offsets))


@dataclass(frozen=True)
class Scaled(Dense):
    """An FP8 product whose result has `dtype`. `block` is the weight's."""

    block: Block = "row"

    def problems(self, m: int, training: bool) -> Iterator[Problem]:
        a, b, _ = replace(self, dtype=quantize.VALUES)._matrices(m)
        weight_scales = quantize.scales_shape((self.n, self.k), self.block)
        scale_a = _empty(torch.float32, 1 if self.block == "tensor" else m, weight_scales[1])
        scale_b = _empty(torch.float32, *weight_scales).T
        bias = self.bias and _empty(self.bias, self.n)
        options = scaled.Options(self.activation, self.dtype)
        yield scaled.SCALED.problem(options, (a, b, scale_a, scale_b, bias))
        if training:  # the input's gradient is a product with the decoded weight
            yield from Dense(self.k, self.n, self.dtype, "rr").problems(m, training=False)


@dataclass(frozen=True)
class FourBit(Dense):
    """A product with a 4-bit weight, or if `gated` with two."""

    group: int = 128
    mxfp4: bool = False
    gated: bool = False

    def problems(self, m: int, training: bool) -> Iterator[Problem]:
        packing = Packing(self.n, self.k, self.group, self.mxfp4, self.dtype)
        x, packed = _empty(self.dtype, m, self.k), _empty(torch.int32, *packing.shape)
        bare, options = four_bit.Options(packing), four_bit.Options(packing, self.activation)
        bias, up = self.bias and _empty(self.bias, self.n), packed if self.gated else None
        yield four_bit.FOUR_BIT.problem(options, (x, packed, up, bias))
        if self.gated:
            yield from four_bit.apart(options, x, packed, packed)
        if training:
            yield four_bit.FOUR_BIT.problem(bare, (x, packed, None, bias))
            yield four_bit.UNPACK.problem(bare, (packed,))
            _, b, grad = self._matrices(m)
            for first in (None, x)[: 1 + self.gated]:
                yield dense.GEMM.problem(dense.PLAIN, (grad, b.T, first))


@dataclass(frozen=True)
class QuantizedGroups(Grouped):
    """Experts in 4 bits, or in FP8 once the input has been rounded."""

    format: Packing | Block = "row"

    def problems(self, m: int, training: bool) -> Iterator[Problem]:
        it, offsets = self.format, _empty(torch.int32, self.groups)
        x, b, grad = self._matrices(m)
        weights = _empty(self.dtype, self.groups, *b.T.shape)
        if not isinstance(it, Packing):
            (a, scale_a), (codes, scales) = (
                quantize.QUANTIZE.results(quantize.Options(block), (matrix,))
                for matrix, block in ((x, "row"), (weights, it))
            )
            rounded = grouped_quantized.Rounded(it, self.activation, self.dtype)
            yield grouped_quantized.ROUNDED.problem(rounded, (a, codes, scale_a, scales, offsets))
        else:
            packed, decodes = _empty(torch.int32, self.groups, *it.shape), it.dtype != self.dtype
            if decodes or training:
                yield four_bit.UNPACK.problem(four_bit.Options(it), (packed,))
            if decodes:
                yield from super().problems(m, training=False)
            else:
                options = grouped_quantized.Options(it, self.activation)
                yield grouped_quantized.FOUR_BIT.problem(options, (x, packed, None, offsets, None))
        if training:
            yield grouped.GROUPED.problem(grouped.PLAIN, (grad, weights, offsets))


@dataclass(frozen=True)
class Quantized:
    """`quantize()` of an input with `k` columns."""

    k: int
    dtype: torch.dtype
    block: Block

    def problems(self, m: int, training: bool) -> Iterator[Problem]:
        x = _empty(self.dtype, m, self.k)
        yield quantize.QUANTIZE.problem(quantize.Options(self.block), (x,))


Workload = Dense | Quantized


def _empty(dtype: torch.dtype, *shape: int, major: str = "r") -> Tensor:
    if major == "c":
        return _empty(dtype, *shape[:-2], shape[-1], shape[-2]).mT
    return torch.empty(shape, dtype=dtype, device="meta")
