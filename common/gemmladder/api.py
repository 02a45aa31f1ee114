"""`gemm()` and `explain()`."""

import torch
from torch import Tensor

from gemmladder.planning.plan import Plan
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
        out: where to write the result. It may be `c`.
        kernel: a lesson's folder name, such as "09-pipelining", to force that lesson.
    """
    return dispatch.product(a, b, c, alpha, beta, activation, out_dtype, out, kernel)


def explain(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float = 1.0, beta: float = 1.0,
    activation: str | None = None, out_dtype: torch.dtype | None = None,
    out: Tensor | None = None, kernel: str | None = None,
) -> Plan:  # fmt: skip
    """What `gemm()` would do with these arguments. Compiles and launches nothing."""
    dispatch.scalar("alpha", alpha)
    c = c if dispatch.scalar("beta", beta) else None
    return dispatch.Prepared(a, b, c, activation, out_dtype, out, kernel).plan
