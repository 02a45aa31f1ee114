"""The test products of `gated_mlp`: a forward and a backward pass."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

import gemmladder
from gemmladder.activations import gate
from gemmladder.harness.cases import Case, Draw, Operands, plain, torch_dtype
from gemmladder.harness.products.gated import GatedCase, compiled
from gemmladder.harness.reference import WrongResult
from gemmladder.planning.device import Device
from gemmladder.planning.plan import Plan
from gemmladder.planning.planner import Kernel
from gemmladder.planning.problem import Problem

_NAMES = ("y", "x's gradient", *(f"the {it} weight's gradient" for it in ("gate", "up", "down")))


@dataclass(frozen=True)
class MlpCase(Case):
    """`m` tokens go from `k` features to `n` and back."""

    activation: str = "silu"
    product: str = field(default="gated_mlp", repr=False)

    def __str__(self) -> str:
        return f"{super().__str__()} gated MLP, forward and backward"

    @property
    def flops(self) -> int:
        return 9 * super().flops

    @property
    def moved_bytes(self) -> int:
        """x, y, the three weights, and the gradient of each."""
        return torch_dtype(self.dtype).itemsize * 2 * (2 * self.m + 3 * self.n) * self.k

    def operands(self, draw: Draw) -> "MlpOperands":
        m, n, k = self.m, self.n, self.k
        x, grad = (draw.values((m, k), self.dtype) for _ in range(2))
        shapes = (n, k), (n, k), (k, n)
        gate, up, down = (draw.values(it, self.dtype) / math.sqrt(max(it[1], 1)) for it in shapes)
        return MlpOperands(self, x, gate, None, up=up, down=down, grad=grad)


@dataclass(frozen=True)
class MlpOperands(Operands):
    """`a` is x and `b` the gate's weight. Each weight is a parameter of its own, as in Llama."""

    case: MlpCase
    _: KW_ONLY
    up: Tensor
    down: Tensor
    grad: Tensor

    @property
    def _gated(self) -> Operands:
        """The first product, which stands for them all in a report."""
        it = self.case
        first = GatedCase(it.m, it.n, it.k, it.dtype, activation=it.activation, training=True)
        return plain(first, "meta")

    @property
    def problem(self) -> Problem:
        return self._gated.problem

    def plan(self, device: Device, kernel: Kernel = None) -> Plan:
        return self._gated.plan(device, kernel)

    def step(self, mlp: Callable[..., Tensor], dtype: torch.dtype | None = None) -> list[Tensor]:
        """The result of `mlp`, and the gradients of x and of the weights."""
        inputs = [
            x.detach().to(dtype).requires_grad_() for x in (self.a, self.b, self.up, self.down)
        ]
        y = mlp(*inputs, activation=self.case.activation)
        return [y.detach(), *torch.autograd.grad(y, inputs, self.grad.to(dtype))]

    def public(self) -> Tensor:
        return self.step(gemmladder.gated_mlp)[0]

    def baseline(self) -> Tensor:
        return self.step(compiled(stock_mlp, self.case))[0]

    def check(self, result: Tensor, **options: Any) -> None:
        """`result` and each gradient may be half as far again from float64 as torch's own are."""
        ours = [result, *self.step(gemmladder.gated_mlp)[1:]]
        found = zip(
            _NAMES, ours, self.step(stock_mlp), self.step(stock_mlp, torch.float64), strict=True
        )
        for name, *results, exact in found:
            error, allowed = (float((x - exact).norm(dim=1).max()) for x in results)
            if not error <= 1.5 * allowed:
                raise WrongResult(
                    f"a row of {name} is off by {error:.3g}, and torch's {allowed:.3g}"
                )


def stock_mlp(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor, *, activation: str
) -> Tensor:
    return linear(gate(activation, linear(x, gate_weight), linear(x, up_weight)), down_weight)


CASE = MlpCase
BENCHMARK = {
    "gated MLP": [MlpCase(4096, 14336, 4096), MlpCase(8192, 3072, 1024), MlpCase(3000, 8960, 1536)]
}
