"""Gives a product's `Gradient` to autograd: in eager calls, under `torch.func`, and as an operator.

All three `remember` and `differentiate` alike. They differ in how torch wants to be told.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmladder.errors import ArgumentError
from gemmladder.products import launching
from gemmladder.products.record import Product, Tensors


def remember(
    ctx: Any, product: Product, options: Any, tensors: Tensors, wanted: Sequence[bool],
    results: Sequence[Tensor],
) -> None:  # fmt: skip
    """Make `ctx` the `Call` that the product's gradient is given."""
    ctx.product, ctx.options, ctx.wanted = product, options, wanted
    ctx.layouts = [x if x is None else (x.shape, x.stride(), x.dtype) for x in tensors]
    ctx.set_materialize_grads(False)
    if product.gradient:
        ctx.save_for_backward(*product.gradient.keep(ctx, results, *tensors))


def differentiate(ctx: Any, grads: Tensors) -> Tensors:
    """A gradient or None for each tensor."""
    product: Product = ctx.product
    for grad in grads:
        if grad is None:
            continue
        if product.gradient:
            return product.gradient.backward(ctx, grads, *ctx.saved_tensors)
        return [
            _missing_gradient(grad, layout[0], layout[2], product.name) if wanted else None
            for layout, wanted in zip(ctx.layouts, ctx.wanted, strict=True)
        ]
    return [None] * len(ctx.wanted)


class EagerProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, product: Product, options: Any, *tensors: Any) -> tuple[Tensor, ...]:
        results = launching.launch(product, options, tensors)
        remember(ctx, product, options, tensors, ctx.needs_input_grad[2:], results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *differentiate(ctx, grads)


class TransformedProduct(torch.autograd.Function):
    """`torch.func` needs a separate `setup_context`, which would slow each eager call down."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        run, product, options, *tensors = inputs
        return tuple(run(product, options, tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        _, product, options, *tensors = inputs
        remember(ctx, product, options, tensors, ctx.needs_input_grad[3:], output)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *differentiate(ctx, grads)


def applier(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the Python in which older releases prepare for `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]


eagerly: Callable[..., Sequence[Tensor]] = applier(EagerProduct)


def transformed(*inputs: Any) -> Sequence[Tensor]:
    apply: Callable[..., Sequence[Tensor]] = TransformedProduct.apply
    return apply(*inputs)


# The refusal of a product with no gradient is an operator. Otherwise torch.compile, which traces
# the backward pass ahead of time, would refuse a model that is only ever run forward.
@torch.library.custom_op("gemmladder::missing_gradient", mutates_args=())
def _missing_gradient(grad: Tensor, shape: list[int], dtype: torch.dtype, of: str) -> Tensor:
    raise ArgumentError(
        f"{of} has no gradient, but a backward pass has reached it: "
        "detach its inputs, or call it under torch.no_grad()"
    )


_missing_gradient.register_fake(lambda grad, shape, dtype, of: grad.new_empty(shape, dtype=dtype))
