"""Checks a kernel, then times it beside cuBLAS."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gemmladder.catalog import Source
from gemmladder.harness import timing
from gemmladder.harness.cases import Case, Operands
from gemmladder.planning.device import Device
from gemmladder.runtime import gpu

_FEWEST_ROUNDS = 3


@dataclass(frozen=True)
class Timing:
    case: Case
    us: float
    cublas_us: float
    rounds: int

    @property
    def ratio(self) -> float:
        """cuBLAS's time over ours: above 1 is faster than cuBLAS."""
        return self.cublas_us / self.us

    def figures(self) -> dict[str, float]:
        return {
            "us": self.us,
            "tflops": tflops(self.case, self.us),
            "cublas_us": self.cublas_us,
            "ratio": self.ratio,
            "rounds": self.rounds,
        }


def current_gpu() -> Device:
    """The facts of torch's current GPU, or a `DeviceError` that says why there is none."""
    return gpu.describe(torch.cuda.current_device() if torch.cuda.is_available() else 0)


def tflops(case: Case, us: float) -> float:
    return case.flops / us / 1e6


def terabytes_per_s(case: Case, us: float) -> float:
    """Counts one read of each input and one write of the result."""
    return case.moved_bytes / us / 1e6


def cublas(operands: Operands) -> Tensor:
    return operands.baseline()


def prepare_gpu(seconds: float = 3.0) -> None:
    """Bring the GPU to its sustained clock, and hold cuBLAS to true fp32 unless a case says not."""
    torch.set_float32_matmul_precision("highest")
    timing.warm_up(seconds)


def check_result(result: Tensor, operands: Operands, precision: str | None = None) -> None:
    operands.check(result, precision=precision)


def call_ms(source: Source, operands: Operands) -> float:
    """A rough time of one call, of a kernel that has run before."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    operands.run(source)
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start)


def affordable(method: timing.Method, source: Source, sets: Sequence[Operands]) -> timing.Method:
    """`method`, with fewer rounds for a kernel that overruns a burst in one lap of the inputs."""
    rounds = int(method.rounds * method.burst_ms / (call_ms(source, sets[0]) * len(sets)))
    return replace(method, rounds=min(method.rounds, max(rounds, _FEWEST_ROUNDS)))


def time_lesson(source: Source, case: Case, method: timing.Method) -> Timing:
    """Check `source` on the very inputs that it is timed on, and race it against cuBLAS."""
    case = replace(case, precision=source.lesson.precision)
    sets = timing.input_sets(case)
    check_result(sets[0].run(source), sets[0], case.precision)
    method = affordable(method, source, sets)
    us = timing.race({"ours": lambda x: x.run(source), "cublas": cublas}, sets, method)
    return Timing(case, us["ours"], us["cublas"], method.rounds)
