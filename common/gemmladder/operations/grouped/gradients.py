"""The derivatives of a grouped product. Each is a grouped product of one form or the other."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemmladder.operations.gated.gate import gate_gradients

Product = Callable[[Tensor, Tensor, Tensor], Tensor]
"""It is itself differentiable, which gives higher derivatives."""


def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    """Keep what `differentiate` needs and no more: a frozen weight's input is not saved."""
    (a, b, offsets, option, *_), (wants_a, wants_b) = inputs, ctx.needs_input_grad[:2]
    products = None if isinstance(output, Tensor) else output[1]
    ctx.save_for_backward(a if wants_b else None, b if wants_a else None, offsets, products)
    ctx.set_materialize_grads(False)  # nothing but a second derivative has one for the products
    ctx.activation = None if products is None else option
    ctx.dtype, ctx.along_k = a.dtype, b.ndim == 2
    ctx.column_major = b.stride(-2) == 1 and b.stride(-1) != 1


def differentiate(
    product: Product, ctx: Any, grad: Tensor | None, products_grad: Tensor | None = None
) -> tuple[Tensor | None, ...]:
    """The gradients of a and b, and None for each further argument."""
    (a, b, offsets, products), (wants_a, wants_b, *others) = ctx.saved_tensors, ctx.needs_input_grad
    if ctx.activation and grad is not None:
        grad = torch.cat(gate_gradients(ctx.activation, grad, *products.chunk(2, 1)), 1)
    if products_grad is not None:
        grad = products_grad if grad is None else grad + products_grad
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)

    grad, grad_a, grad_b = grad.to(ctx.dtype), None, None
    if wants_a:
        grad_a = product(b, grad.mT, offsets).T if ctx.along_k else product(grad, b.mT, offsets)
    if wants_b and ctx.column_major and not ctx.along_k:
        # A gradient that is laid out as its parameter becomes `.grad` without a copy.
        grad_b = product(grad.T, a, offsets).mT
    elif wants_b:
        grad_b = product(a.T, grad, offsets)
    return grad_a, grad_b, *[None] * len(others)
