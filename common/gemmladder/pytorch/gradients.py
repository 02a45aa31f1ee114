"""The derivatives of act(alpha * a @ b + beta * c) with respect to a, b and c."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemmladder.pytorch.activations import ACTIVATIONS

Product = Callable[..., Tensor]
"""Takes the operator's arguments and is itself differentiable, which gives higher derivatives."""


def remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None = None) -> None:
    """Keep what `differentiate` needs and no more: a frozen weight's input is not saved."""
    a, b, c, ctx.alpha, ctx.beta, ctx.activation, _, ctx.kernel = inputs
    wants_a, wants_b = ctx.needs_input_grad[:2]
    if ctx.activation:
        ctx.save_for_backward(a, b, c)
    else:
        ctx.save_for_backward(a if wants_b else None, b if wants_a else None, None)
    ctx.dtype = a.dtype
    ctx.a_layout, ctx.b_layout = (a.shape, a.stride()), (b.shape, b.stride())
    ctx.c_kind = None if c is None else (c.shape, c.dtype)


def differentiate(product: Product, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """A gradient for each of the operator's arguments."""
    a, b, c = ctx.saved_tensors
    wants_a, wants_b = ctx.needs_input_grad[:2]
    if ctx.activation:  # it was fused, so its input was never stored: compute that again
        inner = product(a, b, c, ctx.alpha, ctx.beta, None, torch.float32, ctx.kernel)
        grad = ACTIVATIONS[ctx.activation].backward(grad.float(), inner)

    def gradient(left: Tensor, right: Tensor, shape: torch.Size, steps: tuple[int, ...]) -> Tensor:
        """alpha * left @ right, for an operand of this shape and these strides."""
        shared = grad.ndim == 3 and (len(shape) == 2 or shape[0] != grad.shape[0])
        if shared:  # the sum over the batch becomes part of the sum over K
            left, right = left.mT.flatten(0, 1).mT, right.flatten(0, 1)
        # A gradient that is laid out as its parameter becomes `.grad` without a copy.
        column_major = steps[-2] == 1 and steps[-1] != 1
        if column_major:
            left, right = right.mT, left.mT
        result = product(left, right, None, ctx.alpha, 1.0, None, None, ctx.kernel)
        result = result.mT if column_major else result
        return result if result.ndim == len(shape) else result.unsqueeze(0)

    grad_a = grad_b = grad_c = None
    if wants_a or wants_b:
        narrow = grad if grad.dtype == ctx.dtype else grad.to(ctx.dtype)
        grad_a = gradient(narrow, b.mT, *ctx.a_layout) if wants_a else None
        grad_b = gradient(a.mT, narrow, *ctx.b_layout) if wants_b else None
    if ctx.c_kind and ctx.needs_input_grad[2]:
        grad_c = _addend_gradient(grad, ctx.beta, *ctx.c_kind)
    return grad_a, grad_b, grad_c, None, None, None, None, None


def remember_linear(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    wants_x, wants_weight, _ = ctx.needs_input_grad
    ctx.save_for_backward(x if wants_weight else None, weight if wants_x else None)
    ctx.x_shape = x.shape
    ctx.c_kind = None if bias is None else (bias.shape, bias.dtype)


def differentiate_linear(product: Product, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """`differentiate` for x @ weight.T + bias, in less host time."""
    (x, weight), (wants_x, wants_weight, wants_bias) = ctx.saved_tensors, ctx.needs_input_grad
    *leading, k = ctx.x_shape
    m, options = math.prod(leading), (None, 1.0, 1.0, None, None, None)
    rows = grad.reshape(m, grad.shape[-1])
    return (
        product(rows, weight, *options).view(*leading, k) if wants_x else None,
        product(rows.t(), x.view(m, k), *options) if wants_weight else None,
        _addend_gradient(rows, 1.0, *ctx.c_kind) if wants_bias else None,
    )


def _addend_gradient(grad: Tensor, beta: float, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """beta * grad, summed in fp32 over the modes along which the addend was broadcast."""
    padded = (1,) * (grad.ndim - len(shape)) + tuple(shape)
    if modes := [i for i, extent in enumerate(padded) if extent != grad.shape[i]]:
        grad = grad.sum(modes, dtype=torch.promote_types(grad.dtype, dtype))
    grad = grad.reshape(shape)
    if beta != 1:
        grad = grad.to(torch.promote_types(grad.dtype, dtype)) * beta
    return grad.to(dtype)
