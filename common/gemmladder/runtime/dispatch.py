"""Remembers what was prepared for each kind of call, so that the next one only has to launch."""

import functools
import threading
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from gemmladder.planning.plan import Plan
from gemmladder.planning.problem import Problem
from gemmladder.runtime import gpu
from gemmladder.runtime.execution import Execution
from gemmladder.runtime.overlap import OverlapCheck

MAX_PREPARED = 8192  # a call that is replayed takes two


class Prepared:
    """All that can be worked out from the shapes, strides, types and alignment of the arguments.

    Those of `results` that are "meta" are for each call to allocate. `names` is the order in which
    it gives its addresses.
    """

    def __init__(
        self, problem: Problem, plan: Plan, gpu: int, results: Sequence[Tensor],
        names: Sequence[str],
    ) -> None:  # fmt: skip
        self.plan, self.gpu, self._problem, self._names = plan, gpu, problem, names
        self.layouts = [(tuple(x.shape), x.stride(), x.dtype) for x in results if x.is_meta]
        self.execution = Execution(plan, names) if results[0].numel() else None

    @functools.cached_property
    def check_overlap(self) -> OverlapCheck:
        return OverlapCheck(self._problem, self._names)


prepared: dict[Hashable, Any] = {}
"""Each is `Prepared`, a function that a product runs in its place, or a launch to replay."""

tuning = 0
"""The blocks of `tune()` that are open, in any thread."""

_lock = threading.Lock()


def forget(more_tuning: int = 0) -> None:
    """Have every kind of call prepared again, as a block of `tune()` opens or closes."""
    global tuning
    with _lock:
        tuning += more_tuning
        prepared.clear()


def remember(key: Hashable, call: Any) -> None:
    if tuning and gpu.is_capturing():
        return  # it could not be tuned, so the next call must try again
    with _lock:
        while len(prepared) >= MAX_PREPARED:
            del prepared[next(iter(prepared))]  # the oldest
        prepared[key] = call
