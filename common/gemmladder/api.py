"""`gemm()` and `explain()`."""

import torch
from torch import Tensor

from gemmladder.planning import problem
from gemmladder.planning.plan import Plan
from gemmladder.pytorch import routing
from gemmladder.runtime import dispatch


def gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float = 1.0, beta: float = 1.0,
    activation: str | None = None, out_dtype: torch.dtype | None = None,
    out: Tensor | None = None, kernel: str | None = None,
) -> Tensor:  # fmt: skip
    """Compute `activation(alpha * a @ b + beta * c)`, summed in fp32 and rounded once.

    Args:
        a: (M, K) or (L, M, K), in fp16, bf16 or fp32, with any strides.
        b: (K, N) or (L, K, N), of the same type.
        c: fp32 or the input type; broadcasts to the result. Not read if `beta` is 0.
        activation: None, "relu", "gelu", "gelu_tanh" or "silu".
        out_dtype: fp32 or the input type, which is the default. `out`'s type overrides it.
        out: where to write the result. It may be `c`, and rules out gradients.
        kernel: a lesson's folder name, such as "09-pipelining", to force that lesson.
    """
    if out is not None:
        return routing.product_into(a, b, c, alpha, beta, activation, out_dtype, out, kernel)
    if routing.is_direct(a, b, c):
        return dispatch.product(a, b, c, alpha, beta, activation, out_dtype, None, kernel)
    problem.check_tensors({"a": a, "b": b}, {"c": c})
    return routing.product(a, b, c, alpha, beta, activation, out_dtype, kernel)


def explain(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float = 1.0, beta: float = 1.0,
    activation: str | None = None, out_dtype: torch.dtype | None = None,
    out: Tensor | None = None, kernel: str | None = None,
) -> Plan:  # fmt: skip
    """What `gemm()` would do with these arguments. Compiles nothing, and runs no product."""
    dispatch.scalar("alpha", alpha)
    reads_c = dispatch.scalar("beta", beta) != 0
    problem.check_tensors({"a": a, "b": b}, {"c": c, "out": out})
    if out is None:
        a, b, c = routing.autocast(a, b, c)
    return dispatch.Prepared(a, b, c, activation, out_dtype, out, kernel, reads_c).plan
