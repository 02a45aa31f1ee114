"""`fused_gemm()`."""

import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemmladder.errors import ArgumentError
from gemmladder.fusion.log import function_of
from gemmladder.products import arguments
from gemmladder.products.fused import capture
from gemmladder.products.fused.product import product
from gemmladder.torch_state.modes import autocast, is_eager
from gemmladder.torch_state.private import is_any_autocast_enabled


def fused_gemm(
    a: Tensor, b: Tensor, fn: Callable[..., Any], *operands: Tensor | float,
    out_dtype: torch.dtype | None = None, kernel: str | None = None, precision: str | None = None,
    batch_invariant: bool = False,
) -> Any:  # fmt: skip
    """Compute `fn(a @ b, *operands)` in the product's own kernel, in fp32, rounded once.

    Args:
        a, b: as for `gemm()`.
        fn: element-wise torch. It returns a tensor, or a tuple of two, and so does this call.
        operands: up to 8 tensors, of fp32 or the input type, that broadcast to the result; and any
            Python numbers.
        out_dtype: the type of every result: fp32 or the input type, which is the default.
        kernel, precision, batch_invariant: as for `gemm()`.
    """
    if not callable(fn):
        raise ArgumentError(f"fn must be a function, not {type(fn).__name__}")
    tensors = [x for x in operands if isinstance(x, Tensor)]
    values = [x if isinstance(x, Tensor) else _number(x) for x in operands]
    arguments.check_tensors({"a": a, "b": b})
    for x in tensors:
        if not x.is_floating_point():  # before `fn`, which sees fp32, can fail on it
            raise ArgumentError(
                f"an operand must be float32 or the input type, not {x.dtype}: "
                "cast it, and test a mask in fn as `mask != 0`"
            )
    arguments.check_options(None, out_dtype, precision)
    arguments.check_flag("batch_invariant", batch_invariant)
    options = out_dtype, kernel, precision, batch_invariant
    if is_any_autocast_enabled():
        a, b, _ = autocast(a, b, None)
        tensors = [x if (cast := autocast(a, b, x)[2]) is None else cast for x in tensors]
    if torch.compiler.is_dynamo_compiling():
        return capture.product(a, b, tensors, fn, values, options)

    if not is_eager(a, b, *tensors):  # a traced program may be trained later
        wanted = (True,) * (1 + len(tensors))
    elif torch.is_grad_enabled():
        wanted = (a.requires_grad or b.requires_grad, *[x.requires_grad for x in tensors])
    else:
        wanted = (False,) * (1 + len(tensors))
    function = function_of(fn, a, values, wanted)
    results = product(a, b, tensors, function, options)
    return results[0] if function.single else tuple(results)


def _number(operand: Any) -> Any:
    if isinstance(operand, int | float):
        return operand
    if isinstance(operand, numbers.Integral | torch.SymInt):
        return int(operand)
    if isinstance(operand, numbers.Real | torch.SymFloat):
        return float(operand)
    raise ArgumentError(
        f"an operand must be a torch.Tensor or a Python number, not {type(operand).__name__}"
    )
