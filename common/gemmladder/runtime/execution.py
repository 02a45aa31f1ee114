"""Carries out a plan: the copies, the kernel, and the copy back."""

import ctypes
import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmladder import catalog
from gemmladder.lesson import Layout
from gemmladder.planning.placement import Placement
from gemmladder.planning.plan import Plan
from gemmladder.planning.problem import Matrix
from gemmladder.runtime import cache, gpu, variant
from gemmladder.runtime.variant import Variant
from gemmladder.torch_state import private


class Step(NamedTuple):
    """One launch: a kernel, and the run-time numbers to call it with."""

    variant: Variant
    placed: Mapping[str, Placement]
    settings: Iterable[int] = ()


def steps(plan: Plan) -> dict[str, Step]:
    """The launches of `plan`: one for each input that is repacked, by name, and "product"."""
    repacks = {
        name: _repack(plan, matrix, plan.placed[name])
        for name, matrix in plan.problem.operands.items()
        if plan.placed[name].copied and name not in plan.problem.results
    }
    constants = plan.problem.expression.constants if plan.problem.expression else ()
    settings = (*plan.settings.values(), *constants)
    return repacks | {"product": Step(Variant.of(plan), plan.placed, settings)}


class Launch:
    """A step, compiled and ready."""

    def __init__(self, step: Step) -> None:
        self.function = cache.load(step.variant)
        self.numbers = variant.table(step.placed, step.settings)
        self.table = ctypes.addressof(self.numbers)


class Execution:
    """A plan, compiled and ready. It holds no tensors, so threads and streams can share it."""

    def __init__(self, plan: Plan, names: Sequence[str]) -> None:
        """`run` will be given an address for each of `names`, whether it is an operand or not."""
        self.plan, self._names = plan, names
        self._launches = {name: Launch(step) for name, step in steps(plan).items()}
        self._product = self._launches["product"]
        placed, operands = sorted(plan.placed), plan.problem.operands
        # A workspace has no address until it is allocated, so any other stands in for it.
        given = (names.index(plan.given_name(x)) if x in operands else 0 for x in placed)
        self._pick = operator.itemgetter(*given)
        self._scratch = [
            (name, i, (plan.placed[name].scratch_bytes,), self._launches.get(name))
            for i, name in enumerate(placed)
            if plan.placed[name].copied
        ]
        self._copied_back = [
            (i, name) for i, name in enumerate(plan.problem.results) if plan.placed[name].copied
        ]

    @functools.cached_property
    def _fallback(self) -> "Execution | None":
        return self.plan.fallback and Execution(self.plan.fallback(), self._names)

    def alone(self, order: Sequence[int]) -> tuple[cache.Function | None, int, Any]:
        """What `run` would call, unless it needs scratch; its table; and what picks its addresses.

        It picks them from a list in which those of `run` would lie at the places in `order`.
        """
        function = None if self._scratch else self._product.function
        return function, self._product.table, operator.itemgetter(*self._pick(order))

    def run(
        self, addresses: Sequence[int], results: Sequence[Tensor],
        alpha: float, beta: float, stream: int, constants: Sequence[int] = (),
    ) -> None:  # fmt: skip
        """Launch on `stream` of the current device. `constants` replace the expression's."""
        if not gpu.thread.has_context:
            gpu.need_context()
        product, table = self._product, self._product.table
        if constants:  # in a copy, since other threads share the table
            numbers = type(product.numbers).from_buffer_copy(product.numbers)
            numbers[-len(constants) :] = list(constants)
            table = ctypes.addressof(numbers)
        if not self._scratch:
            product.function(table, alpha, beta, stream, *self._pick(addresses))
            return

        # torch's allocator hands a freed block only to later work on the same stream, or keeps it
        # for the graph being captured, so the scratch may be dropped as soon as it is launched on.
        at, scratch = list(self._pick(addresses)), {}
        try:
            for name, i, size, repack in self._scratch:
                scratch[name] = private.allocate(size, (1,), torch.uint8)
                given, at[i] = at[i], scratch[name].data_ptr()
                if repack:
                    repack.function(repack.table, 1.0, 0.0, stream, given, at[i])
        except torch.OutOfMemoryError:
            if not self._fallback:
                raise
            scratch.clear()
            self._fallback.run(addresses, results, alpha, beta, stream, constants)
            return
        product.function(table, alpha, beta, stream, *at)
        for i, name in self._copied_back:
            result, copy = self.plan.problem.operands[name], self.plan.placed[name].matrix
            padded = scratch[name].view(results[i].dtype).as_strided(result.shape, copy.strides)
            results[i].detach().as_strided(result.shape, result.strides).copy_(padded)


def _repack(plan: Plan, matrix: Matrix, target: Placement) -> Step:
    copy = target.matrix
    if target.layout == Layout.COLUMN_MAJOR:
        matrix, copy = matrix.transposed(), copy.transposed()
    if copy.strides[2] == 0:  # the whole batch shares one matrix
        copy = copy._replace(shape=(*copy.shape[:2], 1))
    placed = {"a": Placement(matrix, Layout.STRIDED), "d": Placement(copy, Layout.ROW_MAJOR)}
    # Four lanes for a transposition, so that a warp reads whole sectors too; or else a row's worth
    vectors = 0 if matrix.strides[0] == 1 < matrix.strides[1] else copy.shape[1] / copy.vector
    lanes = next((count for count in (4, 8, 16) if vectors <= count), 32)
    source = _repack_source(plan.config.get("DEPENDENT_LAUNCH", False), lanes)
    return Step(Variant(source, plan.device.arch, variant.slots(placed)), placed)


@functools.cache
def _repack_source(dependent_launch: bool, lanes: int) -> catalog.Source:
    source = catalog.source_at(Path(__file__).with_name("repack.py"))
    return source.with_constants({"DEPENDENT_LAUNCH": dependent_launch, "LANES": lanes})
