"""Test products for `grouped_gemm()`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn import functional

import gemmladder
from gemmladder.activations import gate
from gemmladder.catalog import Constants, Source
from gemmladder.errors import ArgumentError
from gemmladder.harness import reference
from gemmladder.harness.cases import SENTINEL, Case, Draw, Operands, among_nans, embed, torch_dtype
from gemmladder.planning.families.grouped import required_constants
from gemmladder.planning.planner import Kernel
from gemmladder.products import grouped

FORMS = ("rows", "k", "gated")


@dataclass(frozen=True)
class GroupedCase(Case):
    """A is M x K and each B is K x N. The `form` says what the offsets cut, or asks for a gate.

    Each index goes to a group at random, as a token goes to an expert. The logarithms of the
    groups' chances are normal, with a deviation of `skew`.
    """

    product: str = field(default="grouped", repr=False)
    groups: int = 128
    form: str = "rows"
    skew: float = 0.5
    left_over: int = 0  # indices past the last group
    training: bool = False  # whether the products that go into a gate are stored too

    def __post_init__(self) -> None:
        if self.form not in FORMS:
            raise ArgumentError(f"form must be one of {FORMS}, not {self.form!r}")
        if self.groups < 1 or not 0 <= self.left_over <= self.total or not 0 <= self.skew <= 10:
            raise ArgumentError(
                f"groups must be at least 1, left_over 0 to {self.total}, and skew 0 to 10"
            )
        if self.addend or self.batch is not None or (self.activation and self.form != "gated"):
            raise ArgumentError("a grouped product has no addend or batch, and no lone activation")

    def __str__(self) -> str:
        kind = {"rows": "", "k": " along K", "gated": ", gated"}[self.form]
        return f"{super().__str__()} in {self.groups} groups{kind}"

    @property
    def total(self) -> int:
        return self.k if self.form == "k" else self.m

    @property
    def shape(self) -> tuple[int, ...]:
        """The result's."""
        if self.form == "k":
            return self.groups, self.m, self.n
        return self.m, self.n // 2 if self.form == "gated" else self.n

    @property
    def sizes(self) -> Tensor:
        generator = torch.Generator().manual_seed(self.groups + self.total)
        scores = self.skew * torch.randn(self.groups, generator=generator, device="cpu")
        draws = torch.rand(self.total - self.left_over, generator=generator, device="cpu")
        edges = scores.softmax(0).cumsum(0)[:-1]
        return torch.bucketize(draws, edges).bincount(minlength=self.groups)

    @property
    def moved_bytes(self) -> int:
        """An empty group's weight is not read."""
        weights = 1 if self.form == "k" else int(self.sizes.count_nonzero())
        inputs = (self.m + weights * self.n) * self.k * torch_dtype(self.dtype).itemsize
        size = torch_dtype(self.out_dtype or self.dtype).itemsize
        return inputs + torch.Size(self.shape).numel() * size

    def operands(self, draw: Draw) -> "GroupedOperands":
        batch = () if self.form == "k" else (self.groups,)
        a = draw.matrix((self.m, self.k), self.dtype, self.layout[0])
        b = draw.matrix((*batch, self.k, self.n), self.dtype, self.layout[1])
        sizes = torch.empty(self.groups, device="meta") if draw.device == "meta" else self.sizes
        bounds = functional.pad(sizes, (1, 0)).cumsum(0, dtype=torch.int32).to(draw.device)
        return GroupedOperands(self, a, b, None, offsets=bounds[1:].clone(), bounds=bounds)

    @classmethod
    def ragged(cls, constants: Constants) -> list[Case]:
        """Each form, with groups that are empty, short and tall, and with rows left over."""
        m, n, k = constants["TILE_M"], constants["TILE_N"], constants["TILE_K"]
        cases: list[Case] = [
            cls(3 * m - 8, 2 * n - 8, 5 * k + 8, groups=5, skew=2.0, left_over=21),
            cls(70, n + 3, 17 * k, "float16", "rr", out_dtype="float32", groups=40),
            cls(m + 9, n + 16, k + 8, groups=3, form="gated", left_over=5, training=True),
            cls(m + 8, n + 8, 6 * k + 5, layout="cr", groups=6, form="k", skew=2.0, left_over=7),
        ]
        return cases[:2] if n < 128 or k > 64 else cases


@dataclass(frozen=True, kw_only=True)
class GroupedOperands(Operands):
    product = grouped.GROUPED

    case: GroupedCase = field(kw_only=False)
    offsets: Tensor
    bounds: Tensor  # the same after a 0, as quack takes them

    @property
    def activation(self) -> str | None:
        return (self.case.activation or "silu") if self.case.form == "gated" else None

    @property
    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.a, self.b, self.offsets

    def options(self, kernel: Kernel = None) -> grouped.Options:
        """A lesson's file gets the constant that this form needs."""
        if isinstance(kernel, Source) and self.case.form != "rows":
            kernel = kernel.with_constants(required_constants(self.problem))
        keep = self.case.training and self.case.form == "gated"
        return grouped.Options(self.out_dtype, self.activation, keep, kernel)

    def public(self) -> Tensor:
        if self.activation:
            return grouped.grouped_gate(self.a, self.b, self.offsets, self.activation)
        return gemmladder.grouped_gemm(self.a, self.b, self.offsets, out_dtype=self.out_dtype)

    def baseline(self) -> Tensor:
        """torch's grouped product, which is built on CUTLASS and has no fp32 result."""
        result = functional.grouped_mm(self.a, self.b, offs=self.offsets)
        if self.activation:
            return gate(self.activation, *result.chunk(2, 1))
        return result.to(self.out_dtype)

    def rivals(self) -> dict[str, Callable[[Operands], Tensor]]:
        return {} if self.activation else {"quack": _quack}

    def dense_parts(self) -> Iterator[tuple[Tensor, Tensor]]:
        """A and B for each run of the result's rows. Those left over are a product with no K."""
        a, b, height = self.a, self.b, self.band_height
        ends = self.offsets.clamp(0, self.case.total).cummax(0).values.tolist()
        for group, cut in enumerate(map(slice, [0, *ends], ends)):
            left, right = (a[:, cut], b[cut]) if b.ndim == 2 else (a[cut], b[group])
            yield from ((band, right) for band in left.split(height) if len(band))
        if b.ndim == 3:
            yield from ((band, b[0, :0]) for band in a[ends[-1] :, :0].split(height))

    def check(
        self, result: Tensor, *,
        exact: bool = False, tile: tuple[int, int] | None = None, precision: str | None = None,
    ) -> None:  # fmt: skip
        self.check_kind(result, self.case.shape)
        rows, first, end, sums, errors = result.flatten(0, -2), 0, 0, [], []
        for a, b in self.dense_parts():
            a, b = a.double(), b.double()
            sums.append(a @ b)
            errors.append(reference.summing_error(a, b, precision) * (not exact))
            end += len(a)
            if end > first and (end - first >= self.band_height or end == len(rows)):
                try:  # each comparison waits for the GPU, so small groups share one
                    self._compare(rows[first:end], torch.cat(sums), torch.cat(errors), exact)
                except reference.WrongResult as error:
                    raise reference.WrongResult(f"from row {first} on, {error}") from None
                first, sums, errors = end, [], []

    def _compare(self, result: Tensor, sums: Tensor, errors: Tensor, exact: bool) -> None:
        if not self.activation:
            return reference.compare(result, sums, None if exact else errors)
        # Both products are rounded to the result's type before the gate, as torch's would be.
        stored = torch.finfo(result.dtype)
        errors = errors + stored.eps / 2 * (sums.abs() + errors + stored.smallest_normal)
        (g, u), (g_error, u_error) = sums.chunk(2, 1), errors.chunk(2, 1)
        error = reference.activation_error(g, g_error) * (u.abs() + u_error)
        error += gate(self.activation, g, u_error).abs()
        reference.compare(result, gate(self.activation, g, u), error)

    def guarded(self, aligned: bool) -> "GroupedOperands":
        """What lies past the last group is NaN too."""
        case, end = self.case, self.case.total - self.case.left_over
        a, b = (
            among_nans(x, aligned, major)
            for x, major in zip((self.a, self.b), case.layout, strict=True)
        )
        for x in (a.T, b) if case.form == "k" else (a,):
            x[end:] = torch.nan
        unwritten = a.new_full(case.shape, torch.nan, dtype=self.out_dtype)
        out, out_buffer = embed(unwritten, SENTINEL, aligned)
        return replace(self, a=a, b=b, out=out, out_buffer=out_buffer)


def _quack(operands: Operands) -> Tensor:
    from quack import gemm_interface

    assert isinstance(operands, GroupedOperands)
    cut = {"cu_seqlens_k" if operands.b.ndim == 2 else "cu_seqlens_m": operands.bounds}
    result: Tensor = gemm_interface.gemm(operands.a, operands.b, **cut, tuned=False)
    return result


CASE = GroupedCase

_PROJECTIONS = (  # experts, rows, outputs, inputs
    (128, 32768, 1536, 2048),  # Qwen3-30B-A3B's first, for 4,096 tokens
    (8, 8192, 14336, 4096),  # half of Mixtral-8x7B's first
    (64, 49152, 2048, 1408),  # DeepSeek-V2-Lite's second, for 8,192 tokens
    (32, 16384, 5760, 2880),  # gpt-oss-20b's first
    (16, 12000, 4096, 6400),  # Phi-3.5-MoE's second, for 6,000 tokens
)
BENCHMARK = {
    "grouped": [
        case
        for e, t, n, k in _PROJECTIONS
        for case in (GroupedCase(t, n, k, groups=e), GroupedCase(t, k, n, layout="rr", groups=e))
    ],
    "grouped along K": [
        GroupedCase(n, k, t, layout="cr", groups=e, form="k") for e, t, n, k in _PROJECTIONS
    ],
    "grouped decode": [
        GroupedCase(256, 1536, 2048, skew=0.0),
        GroupedCase(256, 2048, 768, skew=0.0),
        GroupedCase(64, 5760, 2880, groups=32),
    ],
}
