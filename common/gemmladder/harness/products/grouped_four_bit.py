"""Test products for experts in 4 bits. B is the batch of packed weights."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from gemmladder.catalog import Constants, Source
from gemmladder.errors import ArgumentError
from gemmladder.harness.cases import Case, Draw, Operands, embed
from gemmladder.harness.products.four_bit import FourBitCase
from gemmladder.harness.products.grouped import GroupedCase, GroupedOperands
from gemmladder.planning.planner import Kernel
from gemmladder.products import grouped_quantized
from gemmladder.products.packing import decode


@dataclass(frozen=True)
class QuantizedGroupsCase(GroupedCase):
    """What both formats share. Of `layout`, only the first letter is used."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.form == "k" or self.training:
            raise ArgumentError("quantised weights do not train: the form is rows or gated")

    def suited_to(self, constants: Constants) -> Self:
        return replace(self, form="gated") if constants.get("GATED") else self

    def plain(self, draw: Draw) -> GroupedOperands:
        """A and the offsets, beside a B with no columns."""
        return GroupedCase.operands(replace(self, n=0), draw)

    @classmethod
    def ragged(cls, constants: Constants) -> list[Case]:
        """Groups that are empty, short and tall, rows left over, and a K that wraps the ring."""
        m, n = constants["TILE_M"], constants["TILE_N"]
        deep = 17 * constants.get("TILE_K", 128) + 32
        plain: list[Case] = [
            cls(3 * m + 40, 2 * n - 8, deep, groups=5, skew=2.0, left_over=21),
            replace(cls(70, n + 3, 165, groups=40), **cls.in_fp16()),
        ]
        gated = cls(m + 9, 384, deep, groups=3, form="gated", left_over=5)
        cases = [] if constants.get("GATED") else plain
        cases += [gated] if constants.get("GATED") or constants.get("STRIPS") == 2 else []
        return [case.suited_to(constants) for case in cases]

    @staticmethod
    def in_fp16() -> dict[str, Any]:
        return {"dtype": "float16"}


@dataclass(frozen=True, kw_only=True)
class QuantizedGroups(GroupedOperands):
    """`decoded` holds A and B as lesson 19 would take them, in the result's type."""

    decoded: Sequence[Tensor] = ()

    def lesson_19(self, a: Tensor, b: Tensor) -> GroupedOperands:
        return GroupedOperands(self.case, a, b.mT, None, offsets=self.offsets, bounds=self.bounds)

    def forced(self, kernel: Kernel) -> Kernel:
        if isinstance(kernel, Source) and "GATED" in kernel.constants and self.activation:
            return kernel.with_constants({"GATED": True})
        return kernel

    def public(self) -> Tensor:
        """Only a model's experts call it, so there is no public function."""
        return self.run()

    def baseline(self) -> Tensor:
        """The same product with 16-bit weights."""
        return self.lesson_19(*self.decoded).baseline()

    def rivals(self) -> dict[str, Callable[[Operands], Tensor]]:
        return {}


@dataclass(frozen=True)
class GroupedFourBitCase(QuantizedGroupsCase):
    product: str = field(default="grouped_four_bit", repr=False)
    group: int = 128
    mxfp4: bool = False

    def __str__(self) -> str:
        return f"{super().__str__()}, {'mxfp4' if self.mxfp4 else f'int4 by {self.group}'}"

    @property
    def one(self) -> FourBitCase:
        """The product with a single weight."""
        return FourBitCase(self.m, self.n, self.k, self.dtype, group=self.group, mxfp4=self.mxfp4)

    @property
    def moved_bytes(self) -> int:
        saved = 2 * self.n * self.k - 4 * math.prod(self.one.packing.shape)
        return super().moved_bytes - int(self.sizes.count_nonzero()) * saved

    def suited_to(self, constants: Constants) -> Self:
        it = super().suited_to(constants)
        return replace(it, group=constants["GROUP"], mxfp4=bool(constants["MXFP4"]))

    def operands(self, draw: Draw) -> "GroupedFourBitOperands":
        it, packing = self.plain(draw), self.one.packing
        if draw.device == "meta":
            packed, decoded = it.offsets.new_empty(self.groups, *packing.shape), []
        else:
            packed = torch.stack([self.one.packed(draw) for _ in range(self.groups)])
            decoded = [it.a, decode(packed, packing)]
        return GroupedFourBitOperands(
            self, it.a, packed, None, offsets=it.offsets, bounds=it.bounds, decoded=decoded
        )


@dataclass(frozen=True, kw_only=True)
class GroupedFourBitOperands(QuantizedGroups):
    product = grouped_quantized.FOUR_BIT

    case: GroupedFourBitCase = field(kw_only=False)

    @property
    def inputs(self) -> Any:
        return self.a, self.b, None, self.offsets, None

    def options(self, kernel: Kernel = None) -> Any:
        packing = self.case.one.packing
        return grouped_quantized.Options(packing, self.activation, kernel=self.forced(kernel))

    def check(self, result: Tensor, **how: Any) -> None:
        self.lesson_19(self.a, self.decoded[1]).check(result, **how)

    def guarded(self, aligned: bool) -> GroupedOperands:
        """A packed weight has no pitch to vary. The words around it would decode to NaN."""
        others = GroupedOperands.guarded(replace(self, b=self.a), aligned)
        return replace(others, b=embed(self.b.flatten(), -1)[0].view(self.b.shape))


CASE = GroupedFourBitCase
BENCHMARK: dict[str, list[Case]] = {}  # benchmarks/quantized_experts.py races it with lesson 19
