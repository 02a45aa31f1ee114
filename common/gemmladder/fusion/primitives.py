"""The operations that an `Expression` is made of, each as torch computes it and as a kernel does.

Every value is fp32. A truth value is 1 or 0, which the compiler turns back into a predicate.
"""

import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmladder import activations
from gemmladder.activations import ACTIVATIONS, Values

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# Each has a long branch for large arguments, and compiling takes the square of their count.
PERIODIC = ("sin", "cos", "tan")


class Primitive(NamedTuple):
    in_torch: Callable[..., Tensor]
    in_kernel: Callable[..., Values]  # its last argument is `cute`, which is slow to import
    instructions: int  # for one element, roughly


def _arithmetic(function: Callable[..., Any]) -> Primitive:
    return Primitive(function, lambda *arguments: function(*arguments[:-1]), 1)


def _divide(x: Values, y: Values, cute: ModuleType) -> Values:
    """The hardware's estimate and a step of Newton's method, which makes an exact quotient exact.

    CUDA's own division branches for the rare operands, and so takes one element at a time.
    """
    size, one = cute.math.absf(y), cute.ones_like(y)
    scale = cute.where(size < 2.0**-126, one * 2.0**24, cute.where(size > 2.0**126, one / 4, one))
    x, y = x * scale, y * scale  # so that neither y nor its reciprocal is subnormal
    reciprocal = cute.math.rcp(y, approx=True, ftz=True)
    estimate = x * reciprocal
    better = cute.math.fma(cute.math.fma(-estimate, y, x), reciprocal, estimate)
    # The step turns an infinity into NaN, and loses the sign of a zero.
    return cute.where(cute.math.absf(better) > 0.0, better, estimate)


def _square_root(x: Values, cute: ModuleType) -> Values:
    """In the same way, and for the same reason. It is correctly rounded."""
    is_tiny = x < 2.0**-64
    scaled = cute.where(is_tiny, x * 2.0**96, x)
    reciprocal = cute.math.rsqrt(scaled, fastmath=True)
    estimate = scaled * reciprocal
    better = cute.math.fma(cute.math.fma(-estimate, estimate, scaled), reciprocal * 0.5, estimate)
    is_own_root = x * 2.0 == cute.math.absf(x)  # a zero, or infinity
    return cute.where(is_own_root, x, cute.where(is_tiny, better * 2.0**-48, better))


def _comparison(compare: Callable[[Any, Any], Any]) -> Primitive:
    def in_kernel(x: Values, y: Values, cute: ModuleType) -> Values:
        return cute.where(compare(x, y), cute.ones_like(x), cute.zeros_like(x))

    return Primitive(lambda x, y: compare(x, y).to(x.dtype), in_kernel, 1)


def _library(name: str, instructions: int, called: str | None = None, **options: bool) -> Primitive:
    """A function of CUDA's maths library, which torch's own kernels call too."""

    def in_kernel(*arguments: Any) -> Values:
        return getattr(arguments[-1].math, called or name)(*arguments[:-1], **options)

    return Primitive(getattr(torch, name), in_kernel, instructions)


def _rounding(dtype: torch.dtype, called: str) -> Primitive:
    def in_kernel(x: Values, cute: ModuleType) -> Values:
        return x.to(getattr(cute.typing, called)).to(x.dtype)

    return Primitive(lambda x: x.to(dtype).to(x.dtype), in_kernel, 2)


def _activation(name: str, instructions: int) -> Primitive:
    return Primitive(ACTIVATIONS[name].forward, ACTIVATIONS[name].fused, instructions)


PRIMITIVES: dict[str, Primitive] = {
    **{name: _arithmetic(getattr(operator, name)) for name in ("add", "sub", "mul", "neg")},
    "div": Primitive(operator.truediv, _divide, 12),
    "sqrt": Primitive(torch.sqrt, _square_root, 12),
    **{name: _comparison(getattr(operator, name)) for name in COMPARISONS},
    "where": Primitive(
        lambda test, x, y: torch.where(test != 0, x, y),
        lambda test, x, y, cute: cute.where(test != 0.0, x, y),
        1,
    ),
    "maximum": _library("maximum", 3, "max", propagate_nan=True),
    "minimum": _library("minimum", 3, "min", propagate_nan=True),
    "round": _library("round", 2, "roundeven"),
    "fmod": _library("fmod", 60, "rem"),
    **{name: _library(name, 2) for name in ("abs", "copysign", "floor", "ceil", "trunc")},
    **{name: _library(name, 8) for name in ("exp", "exp2", "rsqrt")},
    **{name: _library(name, 16) for name in ("tanh", "cosh", "atan")},
    **{name: _library(name, 24) for name in ("log", "log2", "log10", "log1p")},
    **{name: _library(name, 22) for name in ("expm1", "erf", "sinh", "asin", "acos")},
    **{name: _library(name, 40) for name in ("erfc", "asinh", "acosh", "atanh", "atan2")},
    **{name: _library(name, 48) for name in PERIODIC},
    "pow": _library("pow", 70),
    "bfloat16": _rounding(torch.bfloat16, "BFloat16"),
    "float16": _rounding(torch.float16, "Float16"),
    "sigmoid": Primitive(torch.sigmoid, activations.sigmoid, 6),
    "normal_cdf": Primitive(torch.special.ndtr, activations.normal_cdf, 13),
    "relu": _activation("relu", 2),
    "gelu": _activation("gelu", 14),
    "gelu_tanh": _activation("gelu_tanh", 9),
    "silu": _activation("silu", 7),
}  # fmt: skip
