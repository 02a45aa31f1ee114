"""Random operands that are laid out as a call's own, for `tune()` to time in their place."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gemmladder.lesson import VECTOR_BYTES
from gemmladder.planning.placement import round_up
from gemmladder.planning.problem import Problem
from gemmladder.runtime.timing import ROTATED_BYTES

_MOST_SETS = 256
_MOST_BYTES = 2**29  # for all sets, unless one alone takes more. Strides may leave large gaps
_BLOCK_BYTES = 512  # torch's allocator starts every tensor on so many


class Samples:
    """Enough sets of inputs that none is still in L2 when its turn comes again, and one result."""

    def __init__(self, problem: Problem, given: Mapping[str, Tensor]) -> None:
        """`given` are the call's tensors, by the names of the operands."""
        inputs = [x for name, x in problem.operands.items() if name not in problem.results]
        wanted = math.ceil(ROTATED_BYTES / sum(x.distinct_bytes for x in inputs))
        room = _MOST_BYTES // sum(x.span_bytes for x in inputs)
        self.count = max(min(wanted, room, _MOST_SETS), 1)
        self._device = given["a"].device
        self._generator = torch.Generator(self._device).manual_seed(0)

        self.operands: dict[str, Tensor] = {}
        """Each as (set, the elements from its first to its last)."""
        for name, x in problem.operands.items():
            dtype, length = getattr(torch, x.dtype), x.span_bytes // x.itemsize
            sets = 1 if name in problem.results else self.count
            self.operands[name] = self._drawn(dtype, length, x.aligned, sets)
            if not dtype.is_floating_point:  # packed weights and offsets cannot be just any bits
                self.operands[name].copy_(given[name].as_strided((length,), (1,)))
        self._twins = {id(x): self.operands[name] for name, x in given.items()}

    def like(self, argument: Any, index: int) -> Any:
        """An argument of the call, with each tensor replaced by its twin in this set."""
        if isinstance(argument, list | tuple):
            return [self.like(it, index) for it in argument]
        if not isinstance(x := argument, Tensor):
            return argument
        if id(x) not in self._twins:  # the product was given a view of it, or does not read it
            length = 1 + sum(
                (size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True)
            )
            aligned = x.data_ptr() % VECTOR_BYTES == 0
            self._twins[id(x)] = self._drawn(x.dtype, length, aligned, self.count)
        return self._twins[id(x)][index].as_strided(x.shape, x.stride())

    def _drawn(self, dtype: torch.dtype, length: int, aligned: bool, sets: int) -> Tensor:
        """Normal values, since zeros would draw less power and so keep the clock higher."""
        start = 0 if aligned else 1
        shape = sets, round_up(start + length, _BLOCK_BYTES // dtype.itemsize)
        drawn = dtype if dtype.is_floating_point and dtype.itemsize > 1 else torch.bfloat16
        values = torch.randn(shape, generator=self._generator, dtype=drawn, device=self._device)
        return values.to(dtype)[:, start : start + length].expand(self.count, length)
