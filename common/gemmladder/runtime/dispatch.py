"""The eager path of `gemm()`: look up what was prepared for arguments like these, and launch it."""

import numbers
import threading
from collections.abc import Hashable

import torch
from torch import Tensor

from gemmladder.catalog import Source
from gemmladder.errors import ArgumentError
from gemmladder.planning import device, planner, problem
from gemmladder.planning.plan import Plan
from gemmladder.runtime.execution import Execution
from gemmladder.runtime.overlap import OverlapCheck

MAX_PREPARED = 4096

Kernel = str | Source | None

# What torch.compile's generated code allocates with: torch.empty on the current GPU, at half the
# host time, since it parses no keywords and skips the dispatcher.
_allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


class Prepared:
    """All that can be worked out from the shapes, strides, types and alignment of the arguments."""

    def __init__(
        self, a: Tensor, b: Tensor, c: Tensor | None, activation: str | None,
        out_dtype: torch.dtype | None, out: Tensor | None, kernel: Kernel,
        reads_c: bool = True, as_linear: bool = False,
    ) -> None:  # fmt: skip
        x = a
        if as_linear:
            a, b = problem.linear_operands(x, b, c)
        shape, self.dtype = problem.result_of(a, b, c, activation, out_dtype, out)
        self.shape = (*x.shape[:-1], shape[-1]) if as_linear else shape
        self.strides = torch.empty(self.shape, device="meta").stride()
        self.gpu = problem.common_gpu(a=a, b=b, c=c, out=out)
        problem.check_memory(a=a, b=b, c=c, out=out)
        posed = problem.describe(a, b, c if reads_c else None, activation, out_dtype, out)
        self.plan: Plan = planner.plan(posed, device.describe(self.gpu), kernel)
        self.check_overlap = OverlapCheck(posed)


_prepared: dict[Hashable, tuple[Prepared, Execution | None]] = {}
_lock = threading.Lock()


def product(
    a: Tensor, b: Tensor, c: Tensor | None = None, alpha: float = 1.0, beta: float = 1.0,
    activation: str | None = None, out_dtype: torch.dtype | None = None,
    out: Tensor | None = None, kernel: Kernel = None, as_linear: bool = False,
) -> Tensor:  # fmt: skip
    """`gemm()` without autograd or autocast. `kernel` may be a lesson with new constants.

    With `as_linear`, `a` is a contiguous (..., K) and `b` a weight of (N, K). That spares
    `linear()` three views, which together cost the host more than this whole function.
    """
    if type(alpha) is not float or type(beta) is not float:
        alpha, beta = scalar("alpha", alpha), scalar("beta", beta)
    try:
        pa, pb = a.data_ptr(), b.data_ptr()
        pc = 0 if c is None else c.data_ptr()
        pd = 0 if out is None else out.data_ptr()
        key: Hashable = (
            a.shape, a.stride(), a.dtype, a.device, a.is_neg(), pa & 15 if pa else None,
            b.shape, b.stride(), b.dtype, b.device, b.is_neg(), pb & 15 if pb else None,
            c is None or (
                c.shape, c.stride(), c.dtype, c.device, c.is_neg(), pc & 15 if pc else None,
                beta == 0,
            ),
            out is None or (
                out.shape, out.stride(), out.dtype, out.device, out.is_neg(),
                pd & 15 if pd else None,
            ),
            activation, out_dtype, kernel, as_linear,
        )  # fmt: skip
        found = _prepared.get(key)
    except (AttributeError, TypeError, RuntimeError):
        key = found = None  # not a dense tensor, or not a name: `Prepared` says which

    if found is None:
        if any(map(is_lazy, (a, b, c))):
            a, b, c = written_out(a), written_out(b), None if c is None else written_out(c)
            return product(a, b, c, alpha, beta, activation, out_dtype, out, kernel, as_linear)
        found = _remember(
            key, Prepared(a, b, c, activation, out_dtype, out, kernel, beta != 0, as_linear)
        )
    call, execution = found

    if torch._C._cuda_getDevice() != call.gpu:
        with torch.cuda.device(call.gpu):
            return product(a, b, c, alpha, beta, activation, out_dtype, out, kernel, as_linear)
    if out is None:
        out = _allocate(call.shape, call.strides, call.dtype)
    else:
        call.check_overlap((pa, pb, pc), pd)
        torch.autograd.graph.increment_version(out)  # so that autograd notices the overwrite
    if execution is not None:
        execution.run(pa, pb, pc, out, alpha, beta, torch._C._cuda_getCurrentRawStream(call.gpu))
    return out


def scalar(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real):
        raise ArgumentError(f"{name} must be a Python number, not {type(value).__name__}")
    return float(value)


def is_lazy(tensor: object) -> bool:
    """Whether a flag, and not the memory alone, gives the values: `z.conj().imag` is negated."""
    return isinstance(tensor, Tensor) and (tensor.is_neg() or tensor._is_zerotensor())


def written_out(tensor: Tensor) -> Tensor:
    """`tensor` with its values in memory."""
    if not is_lazy(tensor):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _remember(key: Hashable, call: Prepared) -> tuple[Prepared, Execution | None]:
    execution = Execution(call.plan) if all(call.shape) else None  # an empty result needs no launch
    with _lock:
        while len(_prepared) >= MAX_PREPARED:
            del _prepared[next(iter(_prepared))]  # the oldest
        if key is not None:
            _prepared[key] = call, execution
    return call, execution
