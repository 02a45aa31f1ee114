"""Refuses an `out` that shares memory with an input."""

from types import SimpleNamespace

import numpy as np

from gemmladder.errors import ArgumentError
from gemmladder.planning.problem import Matrix, Problem

_SOLVER_STEPS = 10_000  # past this the two count as overlapping


class OverlapCheck:
    """Made once for a problem, and called with each call's addresses."""

    def __init__(self, problem: Problem) -> None:
        self._out, self._out_bytes = problem.d, problem.d.span_bytes
        named = (("a", problem.a), ("b", problem.b), ("c", problem.c))
        # Only c can be absent, and it comes last, so the rest line up with their addresses.
        self._inputs = [(name, matrix, matrix.span_bytes) for name, matrix in named if matrix]

    def __call__(self, addresses: tuple[int, int, int], out: int) -> None:
        for (name, matrix, size), start in zip(self._inputs, addresses, strict=False):
            if start + size <= out or out + self._out_bytes <= start or not size * self._out_bytes:
                continue
            if name == "c" and start == out and matrix == self._out:
                continue  # each element is read before it is written, by the same block
            if _share_memory(_array(matrix, start), _array(self._out, out)):
                but = "; out may be c itself, but no other view of it" if name == "c" else ""
                raise ArgumentError(f"out overlaps {name}: pass a separate tensor{but}")


def _array(matrix: Matrix, address: int) -> np.ndarray:
    """A NumPy view of the addresses. Its elements are never read."""
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": f"<u{matrix.itemsize}",
        "shape": matrix.shape,
        "strides": tuple(step * matrix.itemsize for step in matrix.strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _share_memory(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(np.may_share_memory(first, second, max_work=_SOLVER_STEPS))  # type: ignore[arg-type]
