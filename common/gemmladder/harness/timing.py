"""What a race of test products needs: a warm GPU, and more inputs than its cache holds."""

import math
import time
from collections.abc import Callable

import torch

from gemmladder.harness.cases import Case, Operands, plain
from gemmladder.runtime.timing import ROTATED_BYTES
from gemmladder.runtime.timing import Method as Method
from gemmladder.runtime.timing import race as race

Contender = Callable[[Operands], object]


def warm_up(seconds: float = 3.0) -> None:
    """Load the GPU until its clock and temperature are those of sustained work."""
    x = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        for _ in range(50):
            x @ x
        torch.cuda.synchronize()


def input_sets(case: Case) -> list[Operands]:
    """2 to 64 sets of normal random inputs, of about 200 MB together."""
    first = plain(case)
    size = sum(tensor.nbytes for tensor in first.tensors.values())
    count = min(max(math.ceil(ROTATED_BYTES / max(size, 1)), 2), 64)
    return [first, *(plain(case, seed=seed) for seed in range(1, count))]
