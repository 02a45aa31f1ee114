"""Test products for experts in FP8, whose inputs have been rounded."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from gemmladder.catalog import Constants
from gemmladder.errors import ArgumentError
from gemmladder.harness import reference
from gemmladder.harness.cases import Case, Draw, among_nans
from gemmladder.harness.products.grouped import GroupedOperands
from gemmladder.harness.products.grouped_four_bit import QuantizedGroups, QuantizedGroupsCase
from gemmladder.harness.products.scaled import E4M3, RECIPES
from gemmladder.planning.planner import Kernel
from gemmladder.planning.quantization import BLOCK, Block
from gemmladder.products import grouped_quantized, quantize


@dataclass(frozen=True)
class GroupedFp8Case(QuantizedGroupsCase):
    dtype: str = E4M3
    out_dtype: str | None = "bfloat16"
    product: str = field(default="grouped_fp8", repr=False)
    scales: str = "row"  # B's, one of RECIPES

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scales not in RECIPES:
            raise ArgumentError(f"scales must be one of {RECIPES}, not {self.scales!r}")

    def __str__(self) -> str:
        return f"{super().__str__()}, {self.scales} scales".replace(" ->bfloat16", "")

    @property
    def block(self) -> Block:
        return (BLOCK, BLOCK) if self.scales == "block" else self.scales

    def operands(self, draw: Draw) -> "GroupedFp8Operands":
        """With integers, the scales are powers of two. Otherwise B's keep a gate's input near 1."""

        def scales(x: Tensor, block: Block, size: float) -> Tensor:
            exponents = draw.values(quantize.scales_shape(x.shape, block), "float32", limit=1)
            return torch.exp2(exponents - 1) if draw.integers else size * torch.exp2(exponents / 2)

        it, b = self.plain(draw), draw.values((self.groups, self.n, self.k), E4M3)
        scale_a = scales(it.a, "row", 1.0)
        operands = GroupedFp8Operands(
            self, it.a, b, None, offsets=it.offsets, bounds=it.bounds,
            scale_a=scale_a, scale_b=scales(b, self.block, max(self.k, 1) ** -0.5),
        )  # fmt: skip
        if draw.device == "meta":
            return operands
        return replace(operands, decoded=operands.values(operands.out_dtype))

    @classmethod
    def ragged(cls, constants: Constants) -> list[Case]:
        cases: list[Any] = super().ragged(constants)
        return [replace(case, scales=it) for case in cases for it in ("row", "block")]

    @staticmethod
    def in_fp16() -> dict[str, Any]:
        return {"out_dtype": "float16"}


@dataclass(frozen=True, kw_only=True)
class GroupedFp8Operands(QuantizedGroups):
    product = grouped_quantized.ROUNDED

    case: GroupedFp8Case = field(kw_only=False)
    scale_a: Tensor
    scale_b: Tensor

    @property
    def inputs(self) -> Any:
        return self.a, self.b, self.scale_a, self.scale_b, self.offsets

    def options(self, kernel: Kernel = None) -> Any:
        block, kernel = self.case.block, self.forced(kernel)
        return grouped_quantized.Rounded(block, self.activation, self.out_dtype, kernel)

    def values(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """A and B, with their scales applied."""
        scaled, block = grouped_quantized.scaled, self.case.block
        a = scaled(self.a, self.scale_a, "row", dtype)
        return a, scaled(self.b, self.scale_b, block, dtype)

    def check(self, result: Tensor, *, precision: str | None = None, **how: Any) -> None:
        exact = self.lesson_19(*self.values(torch.float32))
        exact.check(result, precision=precision or reference.PROMOTED, **how)

    def guarded(self, aligned: bool) -> Self:
        """The scales lie among NaNs too, and those of the rows left over are NaN."""
        case, major = self.case, "r" if aligned else "c"
        scale_a, scale_b = (among_nans(x, aligned, major) for x in (self.scale_a, self.scale_b))
        scale_a[case.m - case.left_over :] = torch.nan
        others: Any = GroupedOperands.guarded(replace(self, b=self.a), aligned)
        return replace(others, b=among_nans(self.b, aligned), scale_a=scale_a, scale_b=scale_b)  # type: ignore[no-any-return]


CASE = GroupedFp8Case
BENCHMARK: dict[str, list[Case]] = {}  # benchmarks/quantized_experts.py races it with lesson 19
