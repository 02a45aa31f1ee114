"""torch's own matrix products, computed here wherever that gives torch's answer.

Each function takes an operator's arguments, after `invariant`. It serves the ordinary case and
raises one of REFUSALS, with nothing written, for the rest. torch's kernel then has the last word on
every corner and every error, so none of those is imitated here.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gemmladder.errors import ArgumentError, GemmladderError
from gemmladder.products import dense, launching, replay
from gemmladder.products.arguments import dtype_name, is_lazy
from gemmladder.products.dense import Options
from gemmladder.pytorch import rivalry
from gemmladder.runtime import gpu
from gemmladder.torch_state.modes import FLOATS, allowed_precision
from gemmladder.torch_state.private import has_names, tf32_guard

GEMM = rivalry.contested(dense.GEMM)
_Formula = tuple[float, float, str | None]  # alpha, beta and the activation
INVALID = "the arguments are invalid, overlap or are too large"
# torch converts alpha and beta to a type as narrow as fp16, and refuses what overflows.
_SMALLEST_SCALAR, _LARGEST_SCALAR = torch.finfo(torch.float32).tiny, torch.finfo(torch.float16).max


class Unserved(Exception):
    """The call is left to torch. The message says why."""


OTHER_TYPES = {
    it: f"the type is {dtype_name(it)}" for it in (torch.float64, torch.cfloat, torch.cdouble)
}
"""Whole programs are written in these, so they are turned down sooner than by an exception."""

REFUSALS = (Unserved, GemmladderError, torch.OutOfMemoryError)  # torch may need no scratch memory


def reason_of(refusal: Exception) -> str:
    """A few words for `usage()`, which name no sizes, so that like calls are counted together."""
    if isinstance(refusal, torch.OutOfMemoryError):
        return "out of memory"
    return INVALID if isinstance(refusal, ArgumentError) else str(refusal)


def _mm(
    rank: int, invariant: bool, a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None, *,
    out: Tensor | None = None, c: Tensor | None = None, formula: _Formula = (1.0, 1.0, None),
) -> Tensor:  # fmt: skip
    """`mm` for a rank of 2, and `bmm` for 3, in which no batch broadcasts."""
    dtype = _check(invariant, a, b, c, out, out_dtype)
    a_shape, b_shape = a.shape, b.shape
    if not (len(a_shape) == len(b_shape) == rank and (rank == 2 or a_shape[0] == b_shape[0])):
        raise Unserved(INVALID)
    if out is None:
        if a_shape[-1] == 1 == b_shape[-2] and c is None and not out_dtype and a.device == b.device:
            # There is nothing to add up, as in the angles of a rotary embedding.
            return torch.mul(a, b, out=a.new_empty(*a_shape[:-1], b_shape[-1]))
    elif out is not c and out_dtype is None and not out.numel():
        out.resize_(*a_shape[:-1], b_shape[-1])
    precision = _precision() if dtype is torch.float32 else None
    options = Options(*formula, out_dtype, None, precision, invariant)
    return launching.launch(GEMM, options, (a, b, c), () if out is None else (out,))[0]


def _addmm(
    rank: int, activation: str | None, invariant: bool, c: Tensor, a: Tensor, b: Tensor,
    out_dtype: torch.dtype | None = None, *, out: Tensor | None = None, **scalars: Any,
) -> Tensor:  # fmt: skip
    if out_dtype and rank == 3 and c.shape != (*a.shape[:-1], *b.shape[-1:]):
        raise Unserved("out_dtype with an addend that broadcasts")
    formula = *_as_floats(**scalars), activation
    return _mm(rank, invariant, a, b, out_dtype, out=out, c=c, formula=formula)


def _addmm_activation(*args: Any, use_gelu: bool = False, **rest: Any) -> Tensor:
    return _ACTIVATED[use_gelu](*args, **rest)


def _addmv(
    invariant: bool, c: Tensor, matrix: Tensor, vector: Tensor, *, out: Tensor | None = None,
    **scalars: Any,
) -> Tensor:  # fmt: skip
    """A linear layer on one row. torch's `mv` is made of this operator."""
    _check(invariant, matrix, vector, c, out)
    if vector.ndim != 1 or matrix.ndim != 2:
        raise Unserved(INVALID)
    if out is not None and out is not c and not out.numel():
        out.resize_(len(matrix))
    options = Options(*_as_floats(**scalars), batch_invariant=invariant, as_linear=True)
    return launching.launch(GEMM, options, (vector, matrix, c), () if out is None else (out,))[0]


def _dot(invariant: bool, a: Tensor, b: Tensor) -> Tensor:
    _check(invariant, a, b, None, None)
    if a.ndim != 1 or b.ndim != 1:
        raise Unserved(INVALID)
    if is_lazy(a) or is_lazy(b):
        raise Unserved("a symbolic zero")  # torch returns another
    options = Options(batch_invariant=invariant, as_linear=True)
    return launching.launch(GEMM, options, (a, b[None], None))[0].squeeze_()


def _in_place(operator: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda invariant, c, a, b, **scalars: operator(invariant, c, a, b, out=c, **scalars)


def overloads(name: str, operator: Callable[..., Tensor], *more: str) -> dict[str, Any]:
    return {name + suffix: operator for suffix in ("", ".out", *more)}


def _check(
    invariant: bool, a: Tensor, b: Tensor, c: Tensor | None, out: Tensor | None,
    out_dtype: torch.dtype | None = None,
) -> torch.dtype:  # fmt: skip
    """The input type, unless `gemm()` would be slower than torch, or more lenient."""
    dtype = a.dtype
    if dtype not in FLOATS:
        raise Unserved(f"the type is {dtype_name(dtype)}")
    # Invariance is worth more than speed to a caller who asks for it.
    if reason := gpu.why_torch_is_preferred(a.device, not invariant):
        raise Unserved(reason)
    if b.dtype is not dtype or (out is not None and out.dtype is not (out_dtype or dtype)):
        raise Unserved(INVALID)
    if c is not None and c.dtype is not dtype and c.dtype is not out_dtype:
        raise Unserved(INVALID)
    if not (a.numel() and b.numel()):
        raise Unserved("an operand is empty")
    if has_names(a) or has_names(b) or (c is not None and has_names(c)):
        raise Unserved("a tensor has named dimensions")
    return dtype


def _precision() -> str | None:
    allowed = allowed_precision()
    return None if allowed and tf32_guard()() else allowed


@functools.lru_cache(typed=True)
def _as_floats(alpha: Any = 1, beta: Any = 1) -> tuple[float, float]:
    """cuBLAS does not read the operands if alpha is 0, which `gemm()` would."""
    for scalar in (alpha, beta or 1):
        if isinstance(scalar, complex) or not _SMALLEST_SCALAR <= abs(scalar) <= _LARGEST_SCALAR:
            raise Unserved("alpha is 0, or a scalar is out of range")
    return float(alpha), float(beta.real)


def replayed(operator: Callable[..., Tensor], served: str = "") -> Callable[..., Tensor]:
    """torch has written out any negated view by now."""
    return replay.replayed(operator, has_names, _precision, _as_floats, served)


_ACTIVATED = [replayed(functools.partial(_addmm, 2, it)) for it in ("relu", "gelu_tanh")]
OPERATORS: dict[str, Callable[..., Tensor]] = {
    **overloads("mm", functools.partial(_mm, 2), ".dtype", ".dtype_out"),
    **overloads("bmm", functools.partial(_mm, 3), ".dtype", ".dtype_out"),
    **overloads("addmm", functools.partial(_addmm, 2, None), ".dtype", ".dtype_out"),
    **overloads("baddbmm", functools.partial(_addmm, 3, None), ".dtype", ".dtype_out"),
    **overloads("_addmm_activation", _addmm_activation),
    **overloads("addmv", _addmv),
    "addmm_": _in_place(functools.partial(_addmm, 2, None)),
    "baddbmm_": _in_place(functools.partial(_addmm, 3, None)),
    "addmv_": _in_place(_addmv),
    "dot": _dot,
    "vdot": _dot,  # they differ only for complex numbers
}
REPLAYED = [name for name in OPERATORS if not ("dtype" in name or "activation" in name)]
"""Those that take nothing but tensors, alpha and beta."""
