"""`torch.ops.gemmladder.gemm`: the product as torch.compile, modes and tensor subclasses see it."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gemmladder.errors import ArgumentError
from gemmladder.planning import problem
from gemmladder.pytorch import gradients
from gemmladder.runtime import dispatch

_NAME = "gemmladder::gemm"

torch.library.define(
    _NAME,
    "(Tensor a, Tensor b, Tensor? c, float alpha, float beta, str? activation, "
    "ScalarType? out_dtype, str? kernel) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
gemm = torch.ops.gemmladder.gemm.default


def refuse_forward_mode() -> None:
    """torch would drop a custom operator's tangents without a word."""
    if forward_ad._current_level >= 0:
        raise ArgumentError(
            "gemmladder has no forward-mode derivative (jvp, jacfwd, hessian): "
            "use reverse mode, or torch.matmul"
        )


@torch.library.impl(_NAME, "default")
def _run(
    a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float,
    activation: str | None, out_dtype: torch.dtype | None, kernel: str | None,
) -> Tensor:  # fmt: skip
    refuse_forward_mode()
    return dispatch.product(a, b, c, alpha, beta, activation, out_dtype, None, kernel)


@torch.library.register_fake(_NAME)
def _describe(
    a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float,
    activation: str | None, out_dtype: torch.dtype | None, kernel: str | None,
) -> Tensor:  # fmt: skip
    refuse_forward_mode()
    shape, dtype = problem.result_of(a, b, c, activation, out_dtype)
    problem.check_one_device(a=a, b=b, c=c)
    return a.new_empty(shape, dtype=dtype)


def _map(
    info: Any, modes: tuple[int | None, ...], a: Tensor, b: Tensor, c: Tensor | None, *options: Any
) -> tuple[Tensor, int]:
    """`torch.vmap`: the mapped mode joins the batch, so that one launch does it all."""
    stacks = [
        x if x is None else x.expand(info.batch_size, *x.shape) if at is None else x.movedim(at, 0)
        for x, at in zip((a, b, c), modes, strict=False)
    ]
    samples: list[Any] = [x if x is None else x.new_empty(()).expand(x.shape[1:]) for x in stacks]
    shape, _ = problem.result_of(samples[0], samples[1], samples[2], None, None)
    batch = shape[0] if len(shape) == 3 else 1

    def merged(stack: Tensor) -> Tensor:
        padded = stack[:, *[None] * (4 - stack.ndim)]
        return padded.expand(-1, batch, -1, -1).flatten(0, 1)

    result = gemm(*(x if x is None else merged(x) for x in stacks), *options)
    return result.view(info.batch_size, *shape), 0


torch.library.register_vmap(_NAME, _map)
torch.library.register_autograd(
    _NAME, functools.partial(gradients.differentiate, gemm), setup_context=gradients.remember
)
