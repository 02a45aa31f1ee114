"""Sends a call down the cheapest path that is right for it.

| The call | Its path |
|---|---|
| ordinary tensors, no gradient | straight to the launch |
| ordinary tensors, a gradient | an `autograd.Function` around the launch |
| under `torch.func` | an `autograd.Function` around the operator |
| traced or intercepted; subclasses; meta tensors | the operator |

The operator would serve the first two as well, but passing through torch's dispatcher into Python
costs the host more than the launch does.
"""

from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from gemmladder.errors import ArgumentError
from gemmladder.planning import problem
from gemmladder.pytorch import gradients, op
from gemmladder.pytorch.activations import ACTIVATIONS
from gemmladder.runtime import dispatch

_ORDINARY = frozenset((Tensor, torch.nn.Parameter))
_CASTABLE = (torch.float16, torch.bfloat16, torch.float32)


def is_direct(a: Tensor, b: Tensor, c: Tensor | None) -> bool:
    """Whether torch has nothing to add to this call: no gradient, no cast and no tracing."""
    return _is_eager(a, b, c) and not _is_any_autocast_enabled() and not _needs_gradient(a, b, c)


def product(
    a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float,
    activation: str | None, out_dtype: torch.dtype | None, kernel: str | None,
) -> Tensor:  # fmt: skip
    """`gemm()` without `out`, for dense tensors."""
    problem.check_options(activation, out_dtype)
    if type(alpha) is not float or type(beta) is not float:
        alpha, beta = dispatch.scalar("alpha", alpha), dispatch.scalar("beta", beta)
    a, b, c = autocast(a, b, c)
    if activation and (_needs_gradient(a, b, c) or _are_functorch_transforms_active()):
        # The activation's derivative needs its input, which a fused kernel never stores.
        return ACTIVATIONS[activation].forward(
            _route(a, b, c, alpha, beta, None, out_dtype, kernel)
        )
    return _route(a, b, c, alpha, beta, activation, out_dtype, kernel)


def product_into(
    a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float,
    activation: str | None, out_dtype: torch.dtype | None, out: Tensor, kernel: str | None,
) -> Tensor:  # fmt: skip
    """`gemm()` with `out`, which as in torch has neither gradients nor autocast."""
    if _is_eager(a, b, c) and type(out) in _ORDINARY:
        _refuse_gradient(a, b, c, out)
        return dispatch.product(a, b, c, alpha, beta, activation, out_dtype, out, kernel)
    problem.result_of(a, b, c, activation, out_dtype, out)
    problem.check_one_device(a=a, out=out)
    _refuse_gradient(a, b, c, out)
    alpha, beta = dispatch.scalar("alpha", alpha), dispatch.scalar("beta", beta)
    return out.copy_(_route(a, b, c, alpha, beta, activation, out.dtype, kernel))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    """`linear()`. An eager call on a contiguous `x` is spared every view."""
    if _is_eager(x, weight, bias) and x.layout is torch.strided and x.is_contiguous():
        x, weight, bias = autocast(x, weight, bias)
        if not _needs_gradient(x, weight, bias):
            return dispatch.product(x, weight, bias, 1.0, 1.0, activation, None, None, None, True)
        problem.check_options(activation)
        result: Tensor = _EagerLinear.apply(x, weight, bias)  # type: ignore[no-untyped-call]
        return ACTIVATIONS[activation].forward(result) if activation else result
    a, b = problem.linear_operands(x, weight, bias)
    result = product(a, b, bias, 1.0, 1.0, activation, None, None)
    return result if x.ndim == 2 else result.view(*x.shape[:-1], weight.shape[0])


def autocast(a: Tensor, b: Tensor, c: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """The operands in autocast's type, if it is on. The addend is never narrowed."""
    if not _is_any_autocast_enabled() or a.is_meta or not torch.is_autocast_enabled(a.device.type):
        return a, b, c
    dtype = torch.get_autocast_dtype(a.device.type)
    a, b = (x.to(dtype) if x.dtype in _CASTABLE else x for x in (a, b))
    if c is not None and c.dtype != dtype and c.dtype in _CASTABLE:
        c = c.float()
    return a, b, c


def _is_eager(a: Tensor, b: Tensor, c: Tensor | None) -> bool:
    """Whether these are ordinary tensors, and nothing is watching the operators that run."""
    return (
        not is_compiling()  # first, so that torch.compile reads no further
        and type(a) in _ORDINARY
        and type(b) in _ORDINARY
        and (c is None or type(c) in _ORDINARY)
        and not a.is_meta
        and not _len_torch_dispatch_stack()
        and not _are_functorch_transforms_active()
        and not _is_tracing()
        and forward_ad._current_level < 0
    )


def _needs_gradient(a: Tensor, b: Tensor, c: Tensor | None) -> bool:
    return torch.is_grad_enabled() and (
        a.requires_grad or b.requires_grad or (c is not None and c.requires_grad)
    )


def _refuse_gradient(a: Tensor, b: Tensor, c: Tensor | None, out: Tensor) -> None:
    if _needs_gradient(a, b, c) or (out.requires_grad and torch.is_grad_enabled()):
        raise ArgumentError(
            "out= does not support gradients, but an argument requires one: "
            "leave out= off, or call under torch.no_grad()"
        )


def _route(
    a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float,
    activation: str | None, out_dtype: torch.dtype | None, kernel: str | None,
) -> Tensor:  # fmt: skip
    run: Any
    if _is_eager(a, b, c):
        if not _needs_gradient(a, b, c):
            return dispatch.product(a, b, c, alpha, beta, activation, out_dtype, None, kernel)
        run = _EagerProduct.apply
    else:
        op.refuse_forward_mode()
        if kernel is not None and not isinstance(kernel, str):
            raise ArgumentError(f"kernel must be a lesson's folder name, not {kernel!r}")
        run = _TransformedProduct.apply if _are_functorch_transforms_active() else op.gemm
    result: Tensor = run(a, b, c, alpha, beta, activation, out_dtype, kernel)
    return result


class _EagerProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        a, b, c, alpha, beta, activation, out_dtype, kernel = inputs
        result = dispatch.product(a, b, c, alpha, beta, activation, out_dtype, None, kernel)
        gradients.remember(ctx, inputs)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return gradients.differentiate(_route, ctx, grad)


class _EagerLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        result = dispatch.product(x, weight, bias, 1.0, 1.0, None, None, None, None, True)
        gradients.remember_linear(ctx, x, weight, bias)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return gradients.differentiate_linear(_route, ctx, grad)


class _TransformedProduct(torch.autograd.Function):
    """`torch.func` needs a separate `setup_context`, which makes each call much dearer."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float,
        activation: str | None, out_dtype: torch.dtype | None, kernel: str | None,
    ) -> Tensor:  # fmt: skip
        result: Tensor = op.gemm(a, b, c, alpha, beta, activation, out_dtype, kernel)
        return result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        gradients.remember(ctx, inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return gradients.differentiate(_route, ctx, grad)
