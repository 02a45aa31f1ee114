"""`gemm()` and `explain()`, and the functions that take a weight, of any format."""

from typing import cast

import torch
from torch import Tensor

from gemmladder.errors import ArgumentError
from gemmladder.planning.plan import Plan
from gemmladder.products import arguments, dense, gated, launching
from gemmladder.products.dense import GEMM, Options
from gemmladder.torch_state import modes
from gemmladder.weights import four_bit
from gemmladder.weights.four_bit import FourBitWeight


def gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float = 1.0, beta: float = 1.0,
    activation: str | None = None, out_dtype: torch.dtype | None = None,
    out: Tensor | None = None, kernel: str | None = None, precision: str | None = None,
    batch_invariant: bool = False,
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
        precision: "tf32" lets fp32 inputs be rounded to TF32; "ieee" keeps them to FFMA.
        batch_invariant: makes a row's bits independent of the other rows and of their count.
    """
    if type(alpha) is not float or type(beta) is not float:
        alpha, beta = arguments.scalar("alpha", alpha), arguments.scalar("beta", beta)
    dtype = out_dtype if out is None else _type_of(out, out_dtype)
    fields = alpha, beta, activation, dtype, kernel, precision, batch_invariant, False
    options = tuple.__new__(Options, fields)  # in a third of the time
    return dense.product(options, a, b, c) if out is None else _into(out, options, a, b, c)


def explain(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float = 1.0, beta: float = 1.0,
    activation: str | None = None, out_dtype: torch.dtype | None = None,
    out: Tensor | None = None, kernel: str | None = None, precision: str | None = None,
    batch_invariant: bool = False,
) -> Plan:  # fmt: skip
    """What `gemm()` would do with these arguments. Compiles nothing, and runs no product."""
    alpha, beta = arguments.scalar("alpha", alpha), arguments.scalar("beta", beta)
    arguments.check_tensors({"a": a, "b": b, "c": c}, ("c",))
    if out is None:
        a, b, c = modes.autocast(a, b, c)
    dtype = out_dtype if out is None else _type_of(out, out_dtype)
    options = Options(alpha, beta, activation, dtype, kernel, precision, batch_invariant)
    return launching.explain(GEMM, options, (a, b, c), () if out is None else (out,))


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *,
    activation: str | None = None, precision: str | None = None, batch_invariant: bool = False,
) -> Tensor:  # fmt: skip
    """Compute `activation(x @ weight.T + bias)`, as `torch.nn.functional.linear` does.

    Args:
        x: (..., in_features), with any number of leading dimensions.
        weight: (out_features, in_features), of the same type. It may be one of `pack_4bit()`.
        bias: (out_features,), in fp32 or that type.
        activation: None, "relu", "gelu", "gelu_tanh" or "silu".
        precision: "tf32" lets fp32 inputs be rounded to TF32; "ieee" keeps them to FFMA.
        batch_invariant: makes a row's bits independent of the other rows and of their count.
    """
    if isinstance(weight, FourBitWeight) and four_bit.fits(weight):
        if precision is not None:
            arguments.check_options(None, precision=precision)
        return weight.linear(x, bias, activation, batch_invariant)
    options = dense.LINEAR
    if activation is not None or precision is not None or batch_invariant is not False:
        options = dense.Options(1.0, 1.0, activation, None, None, precision, batch_invariant, True)
    return dense.linear(options, x, weight, bias)


def gated_linear(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, *, activation: str = "silu"
) -> Tensor:
    """Compute `activation(x @ gate_weight.T) * (x @ up_weight.T)`, in fp32 and rounded once.

    Args:
        x: (..., in_features), in fp16, bf16 or fp32.
        gate_weight, up_weight: (width, in_features), of the same type. They are read where they
            lie, whether they are two parameters or the halves of one. They may be 4-bit weights.
        activation: "silu" gives SwiGLU, "gelu" and "gelu_tanh" GeGLU, and "relu" ReGLU.
    """
    return _mlp(activation, x, gate_weight, up_weight)


def gated_mlp(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor, *,
    activation: str = "silu",
) -> Tensor:  # fmt: skip
    """Compute `gated_linear(x, gate_weight, up_weight) @ down_weight.T`, the MLP of Llama.

    `down_weight` is (out_features, width). In the backward pass, the product with it also applies
    the gate's derivative.
    """
    return _mlp(activation, x, gate_weight, up_weight, down_weight)


def _mlp(activation: str, *given: Tensor) -> Tensor:
    if gated.is_direct(*given):
        return gated.directly(activation, *given)
    tensors = dict(zip(("x", "gate_weight", "up_weight", "down_weight"), given, strict=False))
    arguments.check_tensors(tensors)
    x, gate_weight, up_weight, *down = given
    if not any(four_bit.fits(it) for it in (gate_weight, up_weight, *down)):
        return gated.mlp(activation, tensors)
    gated.check_shapes(activation, tensors)
    if four_bit.are_alike(gate_weight, up_weight):
        pair = cast(list[FourBitWeight], [gate_weight, up_weight])
        x = pair[0].linear(x, None, activation, up=pair[1])
    else:
        x = linear(x, gate_weight, activation=activation) * linear(x, up_weight)
    return linear(x, down[0]) if down else x


def _type_of(out: Tensor, out_dtype: torch.dtype | None) -> torch.dtype:
    if out_dtype is not None or not isinstance(out, Tensor):
        arguments.check_tensors({"out": out})
        arguments.check_options(None, out_dtype)
    return out.dtype


def _into(out: Tensor, options: Options, a: Tensor, b: Tensor, c: Tensor | None) -> Tensor:
    """As in torch, a product with `out` has neither gradients nor autocast."""
    direct = modes.is_eager(a, b, c, out)
    if not direct:
        GEMM.checked(options, (a, b, c), (out,))
    if modes.needs_gradient(a, b, c, out):
        raise ArgumentError(
            "out= does not support gradients, but an argument requires one: "
            "leave out= off, or call under torch.no_grad()"
        )
    if not direct:
        return out.copy_(dense.matmul(options, a, b, c))
    dense.launch(options[2:], a, b, c, out, options.alpha, options.beta)
    torch.autograd.graph.increment_version(out)  # so that autograd notices the overwrite
    return out
