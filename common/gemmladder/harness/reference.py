"""Compares a result with float64, element by element. docs/accuracy.md derives the bound."""

import math

import torch
from torch import Tensor

from gemmladder.activations import ACTIVATIONS
from gemmladder.lesson import FAST_ACCUM

PROMOTED = "promoted"

_FP32_ULP = 2.0**-23
_FP8_SUM_ULP = 2.0**-13  # Hopper's tensor cores keep 14 bits of an FP8 sum
_STEEPEST_SLOPE = 1.13  # of any activation; it is GELU's


class WrongResult(AssertionError):
    """A kernel computed a wrong element, or wrote outside its result."""


def check(
    result: Tensor, a: Tensor, b: Tensor, c: Tensor | None = None, *,
    alpha: float = 1.0, beta: float = 1.0, activation: str | None = None,
    exact: bool = False, tile: tuple[int, int] | None = None, precision: str | None = None,
) -> None:  # fmt: skip
    """Raise `WrongResult` unless `result` is `activation(alpha * a @ b + beta * c)`.

    `exact` says that fp32 holds every partial sum, so only the final rounding may differ.
    `precision` is the plan's: with "tf32", it is the rounded inputs that are multiplied. With
    FAST_ACCUM or PROMOTED, `a` and `b` are FP8 values times their scales.
    """
    if precision == "tf32":
        a, b = to_tf32(a), to_tf32(b)
    a, b = a.double(), b.double()
    addend = beta * c.double() if c is not None and beta else a.new_zeros(())
    linear = alpha * (a @ b) + addend
    reference = ACTIVATIONS[activation].forward(linear) if activation else linear
    error = None
    if not exact or (activation and ACTIVATIONS[activation].smooth):
        error = abs(alpha) * summing_error(a, b, precision) + 2 * _FP32_ULP * addend.abs()
        if activation:
            error = activation_error(linear, error)
    compare(result, reference, error, tile)


def summing_error(a: Tensor, b: Tensor, precision: str | None = None) -> Tensor:
    """How far a sum in fp32 may be from each element of `a @ b`, which are in float64."""
    k = a.shape[-1]
    relative = _FP32_ULP * (2 * math.sqrt(k) + 4)
    if precision in (FAST_ACCUM, PROMOTED):
        in_tensor_cores = k if precision == FAST_ACCUM else min(k, 128)
        relative += _FP8_SUM_ULP * (2 * math.sqrt(in_tensor_cores) + 4)
    return relative * (a.abs() @ b.abs())


def activation_error(x: Tensor, error: Tensor) -> Tensor:
    """The same for any activation of an `x` that has this error."""
    return _STEEPEST_SLOPE * error + 8 * _FP32_ULP * x.abs()


def compare(
    result: Tensor, reference: Tensor, error: Tensor | None, tile: tuple[int, int] | None = None
) -> None:
    """Raise `WrongResult` unless `result` is `reference` rounded once, after at most `error`."""
    if result.shape != reference.shape:
        raise WrongResult(f"the result is {tuple(result.shape)}, not {tuple(reference.shape)}")
    rounded = reference.to(result.dtype)
    right = (result == rounded) | (result.isnan() & rounded.isnan())
    bound = torch.zeros_like(reference)
    if error is not None:
        stored = torch.finfo(result.dtype)
        bound = error + stored.eps / 2 * (reference.abs() + error + stored.smallest_normal)
        right |= ((result.double() - reference).abs() <= bound) & reference.isfinite()
    if not right.all():
        raise WrongResult(_report(~right, result, reference, bound, tile))


def to_tf32(x: Tensor) -> Tensor:
    """fp32 values rounded to 10 bits of mantissa: to nearest, and a tie to the even one."""
    bits = x.view(torch.int32)
    rounded = (bits + 0xFFF + (bits >> 13 & 1)) & ~0x1FFF
    return torch.where(x.isnan(), x, rounded.view(torch.float32))


def _report(
    wrong: Tensor, result: Tensor, reference: Tensor, bound: Tensor, tile: tuple[int, int] | None
) -> str:
    first = tuple(wrong.nonzero()[0].tolist())
    place = (
        f" in tile {first[-2] // tile[0], first[-1] // tile[1]} of {tile[0]}x{tile[1]}"
        if tile
        else ""
    )
    return (
        f"{int(wrong.sum()):,} of {wrong.numel():,} elements are wrong. The first is "
        f"{first}{place}: {result[first].item():.9g}, not {reference[first].item():.9g} "
        f"within {bound[first].item():.3g}"
    )
