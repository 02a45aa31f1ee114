"""Remembers what was prepared for each kind of call, so that the next one only has to launch."""

import functools
import threading
from collections.abc import Hashable, Sequence

import torch

from gemmladder.planning.plan import Plan
from gemmladder.planning.problem import Problem
from gemmladder.runtime.execution import Execution
from gemmladder.runtime.overlap import OverlapCheck

MAX_PREPARED = 4096


class Prepared:
    """All that can be worked out from the shapes, strides, types and alignment of the arguments.

    `shape` is that of "d", and `names` is the order in which a call will give its addresses.
    """

    def __init__(
        self, posed: Problem, plan: Plan, gpu: int, shape: tuple[int, ...], names: Sequence[str]
    ) -> None:
        self.plan, self.gpu, self._posed, self._names = plan, gpu, posed, names
        self.shape, self.strides = shape, _contiguous(shape)
        self.dtype: torch.dtype = getattr(torch, posed.d.dtype)
        self.execution = Execution(plan, names) if all(shape) else None  # else nothing to launch

    @functools.cached_property
    def results(self) -> dict[str, tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]:
        """The shape, strides and type of each result, if it is new. Only its width is its own."""
        forms = {}
        for name in self._posed.results:
            result = self._posed.operands[name]
            shape = (*self.shape[:-1], result.shape[1])
            forms[name] = shape, _contiguous(shape), getattr(torch, result.dtype)
        return forms

    @functools.cached_property
    def check_overlap(self) -> OverlapCheck:
        return OverlapCheck(self._posed, self._names)


prepared: dict[Hashable, Prepared] = {}
_lock = threading.Lock()


def remember(key: Hashable, call: Prepared) -> None:
    with _lock:
        while len(prepared) >= MAX_PREPARED:
            del prepared[next(iter(prepared))]  # the oldest
        prepared[key] = call


def _contiguous(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1]
    for extent in shape[:0:-1]:
        strides.append(strides[-1] * max(extent, 1))
    return tuple(strides[::-1])
