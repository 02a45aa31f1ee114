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


class Prepared:
    """All that can be worked out from the shapes, strides, types and alignment of the arguments."""

    def __init__(
        self, a: Tensor, b: Tensor, c: Tensor | None, activation: str | None,
        out_dtype: torch.dtype | None, out: Tensor | None, kernel: Kernel,
    ) -> None:  # fmt: skip
        self.shape, self.dtype = problem.result_of(a, b, c, activation, out_dtype, out)
        self.gpu = problem.common_gpu(a=a, b=b, c=c, out=out)
        posed = problem.describe(a, b, c, activation, out_dtype, out)
        self.plan: Plan = planner.plan(posed, device.describe(self.gpu), kernel)
        self.check_overlap = OverlapCheck(posed)
        self.device = a.device


_prepared: dict[Hashable, tuple[Prepared, Execution | None]] = {}
_lock = threading.Lock()


def product(
    a: Tensor, b: Tensor, c: Tensor | None = None, alpha: float = 1.0, beta: float = 1.0,
    activation: str | None = None, out_dtype: torch.dtype | None = None,
    out: Tensor | None = None, kernel: Kernel = None,
) -> Tensor:  # fmt: skip
    """`gemm()` without autograd or autocast. `kernel` may be a lesson with new constants."""
    if type(alpha) is not float or type(beta) is not float:
        alpha, beta = scalar("alpha", alpha), scalar("beta", beta)
    if c is not None and beta == 0:
        problem.result_of(a, b, c, activation, out_dtype, out)  # still checked, but never read
        c = None
    try:
        pa, pb, pc = a.data_ptr(), b.data_ptr(), 0 if c is None else c.data_ptr()
        key = (
            a.shape, a.stride(), a.dtype, a.device, pa & 15,
            b.shape, b.stride(), b.dtype, b.device, pb & 15,
            c is None or (c.shape, c.stride(), c.dtype, c.device, pc & 15),
            out is None or (out.shape, out.stride(), out.dtype, out.device, out.data_ptr() & 15),
            activation, out_dtype, kernel,
        )  # fmt: skip
        found = _prepared.get(key)
    except (AttributeError, TypeError, RuntimeError):
        Prepared(
            a, b, c, activation, out_dtype, out, kernel
        )  # raises an error that names the cause
        raise
    call, execution = found or _remember(key, Prepared(a, b, c, activation, out_dtype, out, kernel))

    if out is None:
        out = torch.empty(call.shape, dtype=call.dtype, device=call.device)
    else:
        call.check_overlap((pa, pb, pc), out.data_ptr())
        torch.autograd.graph.increment_version(out)
    if execution is not None:
        stream = torch._C._cuda_getCurrentRawStream(call.gpu)
        if torch._C._cuda_getDevice() == call.gpu:
            execution.run(pa, pb, pc, out, alpha, beta, stream)
        else:
            with torch.cuda.device(call.gpu):
                execution.run(pa, pb, pc, out, alpha, beta, stream)
    return out


def scalar(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real):
        raise ArgumentError(f"{name} must be a Python number, not {type(value).__name__}")
    return float(value)


def _remember(key: Hashable, call: Prepared) -> tuple[Prepared, Execution | None]:
    entry = (
        call,
        Execution(call.plan) if all(call.shape) else None,
    )  # an empty result needs no launch
    with _lock:
        if len(_prepared) >= MAX_PREPARED:
            del _prepared[next(iter(_prepared))]  # the oldest
        _prepared[key] = entry
    return entry
