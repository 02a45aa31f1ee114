"""Carries out a plan: the copies, the kernel, and the copy back."""

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from gemmladder import catalog
from gemmladder.lesson import Form
from gemmladder.planning.placement import Placement
from gemmladder.planning.plan import Plan
from gemmladder.planning.problem import Matrix
from gemmladder.runtime import cache, variant
from gemmladder.runtime.variant import Variant


@dataclass(frozen=True)
class Step:
    """One launch: a kernel, and the run-time numbers to call it with."""

    variant: Variant
    placements: Sequence[Placement | None]
    run_time: Sequence[int] = ()


def steps(plan: Plan) -> dict[str, Step]:
    """The launches of `plan`: "a" and "b" where they are repacked, and "product"."""
    product = Variant.of(plan)
    operands = (("a", plan.problem.a, plan.a), ("b", plan.problem.b, plan.b))
    found = {
        name: _repack(plan, matrix, placed) for name, matrix, placed in operands if placed.copied
    }
    found["product"] = Step(
        product, plan.placements, [plan.config[name] for name in product.run_time]
    )
    return found


class Launch:
    """A step, compiled and ready."""

    def __init__(self, step: Step) -> None:
        self.function = cache.load(step.variant)
        self._table = variant.table(step.placements, step.run_time)
        self.table = ctypes.addressof(self._table)


class Execution:
    """A plan, compiled and ready. It holds no tensors, so threads and streams can share it."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._launches = {name: Launch(step) for name, step in steps(plan).items()}
        self._product = self._launches["product"]
        self._swapped, self._needs_scratch = plan.swapped, plan.scratch_bytes > 0

    def run(
        self, a: int, b: int, c: int, out: Tensor, alpha: float, beta: float, stream: int
    ) -> None:
        """Launch on `stream` of the current device. `a`, `b` and `c` are addresses."""
        if self._swapped:
            a, b = b, a
        if self._needs_scratch:
            self._run_with_scratch(a, b, c, out, alpha, beta, stream)
        else:
            self._product.function(
                a, b, c, out.data_ptr(), 0, self._product.table, alpha, beta, stream
            )

    def _run_with_scratch(
        self, a: int, b: int, c: int, out: Tensor, alpha: float, beta: float, stream: int
    ) -> None:
        # torch's allocator hands a freed block only to later work on the same stream, or keeps it
        # for the graph being captured, so the scratch may be dropped as soon as it is launched on.
        plan = self.plan
        addresses = {"a": a, "b": b, "c": c, "d": out.data_ptr(), "workspace": 0}
        scratch = {
            name: out.new_empty(placed.scratch_bytes, dtype=torch.uint8)
            for name, placed in zip(addresses, plan.placements, strict=True)
            if placed and placed.copied
        }
        for name, buffer in scratch.items():
            if repack := self._launches.get(name):
                repack.function(
                    addresses[name], 0, 0, buffer.data_ptr(), 0, repack.table, 1.0, 0.0, stream
                )
            addresses[name] = buffer.data_ptr()
        self._product.function(*addresses.values(), self._product.table, alpha, beta, stream)
        if plan.d.copied:
            result = plan.problem.d
            padded = scratch["d"].view(out.dtype).as_strided(result.shape, plan.d.matrix.strides)
            out.detach().as_strided(result.shape, result.strides).copy_(padded)


def _repack(plan: Plan, matrix: Matrix, placed: Placement) -> Step:
    copy = placed.matrix
    if placed.form == Form.COLUMN_MAJOR:
        matrix, copy = matrix.transposed(), copy.transposed()
    if copy.strides[2] == 0:  # the whole batch shares one matrix
        copy = replace(copy, shape=(*copy.shape[:2], 1))
    placements = (
        Placement(matrix, Form.STRIDED),
        None,
        None,
        Placement(copy, Form.ROW_MAJOR),
        None,
    )
    dependent = plan.config.get("DEPENDENT_LAUNCH", False)
    source = _repack_source().with_constants({"DEPENDENT_LAUNCH": dependent})
    return Step(Variant(source, plan.device.arch, variant.slots(placements)), placements)


@functools.cache
def _repack_source() -> catalog.Source:
    return catalog.source_at(Path(__file__).with_name("repack.py"))
