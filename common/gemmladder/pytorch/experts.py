"""A layer of experts, as transformers' `ExpertsInterface` calls it. This imports transformers."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import activations
from transformers.integrations import moe

from gemmladder.lesson import HALF_TYPES, HOPPER
from gemmladder.operations.arguments import dtype_name
from gemmladder.operations.grouped.api import grouped_gate, grouped_gemm
from gemmladder.operations.grouped.checks import GATED_MULTIPLE
from gemmladder.pytorch import modes
from gemmladder.pytorch.dispatching import Routes, collect, route, spread
from gemmladder.runtime import gpu

_ACTIVATIONS = {
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    nn.SiLU: "silu",
    nn.ReLU: "relu",
}


def forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Each token's experts, summed by their weights. An index past the last expert adds nothing."""
    first = "gate_up_proj" if experts.has_gate else "up_proj"
    up, down = getattr(experts, first), experts.down_proj
    if not _suits_the_kernels(hidden_states, up, down):
        result: Tensor = moe.grouped_mm_experts_forward(
            experts, hidden_states, top_k_index, top_k_weights
        )
        return result
    dtype = modes.cast_type(up)
    up, down = modes.autocast(up, down, None)[:2]
    up, down = (up, down) if experts.is_transposed else (up.mT, down.mT)
    routes = route(top_k_index, len(up))
    weights = top_k_weights.flatten()[routes.order, None]

    x = spread(hidden_states.to(dtype), routes)
    if activation := fused_activation(experts):
        inner = grouped_gate(x, up, routes.offsets, activation)
    else:
        inner = _add_bias(experts, first, grouped_gemm(x, up, routes.offsets), routes)
        inner = _activate(experts, inner)

    # The down projection is linear, so the weights may go on whichever side of it is narrower.
    # But in fp16, small weights could make the projection's input underflow.
    if down.shape[1] < down.shape[2] and not experts.has_bias and dtype == torch.bfloat16:
        y = grouped_gemm((inner * weights).to(dtype), down, routes.offsets)
    else:
        y = grouped_gemm(inner.to(dtype), down, routes.offsets)
        y = _add_bias(experts, "down_proj", y, routes) * weights
    return collect(y, routes).to(hidden_states.dtype)


def _suits_the_kernels(x: Tensor, up: Tensor, down: Tensor) -> bool:
    return (
        all(type(tensor) in modes.PLAIN_TYPES for tensor in (x, up, down))
        and modes.is_on_gpu(x)
        and up.dtype in modes.FLOATS
        and dtype_name(modes.cast_type(up)) in HALF_TYPES
        and _is_hopper(x.device)
    )


@torch.compiler.assume_constant_result
def _is_hopper(device: torch.device) -> bool:
    usable = not gpu.why_torch_is_preferred(device, False)
    return usable and HOPPER.includes(gpu.describe(device.index or 0).arch)


def _has_the_usual_gate(experts: Any) -> bool:
    return getattr(experts._apply_gate, "__func__", None) is moe._default_apply_gate


def fused_activation(experts: Any) -> str | None:
    """The gate's activation, if the first product's kernel can apply all that follows it."""
    plain = experts.has_gate and experts.is_concatenated and not experts.has_bias
    width = experts.down_proj.shape[1 if experts.is_transposed else 2]
    if not (plain and _has_the_usual_gate(experts)) or width % GATED_MULTIPLE:
        return None
    function = experts.act_fn
    return "silu" if function is nn.functional.silu else _ACTIVATIONS.get(type(function))


def _activate(experts: Any, x: Tensor) -> Any:
    if not experts.has_gate:
        return experts.act_fn(x)
    if not experts.is_concatenated and _has_the_usual_gate(experts):
        return experts.act_fn(x[:, 0::2]) * x[:, 1::2]
    return experts._apply_gate(x)


def _add_bias(experts: Any, name: str, x: Tensor, routes: Routes) -> Tensor:
    """Each row gets its expert's bias, and a row that has no expert stays 0."""
    if not experts.has_bias:
        return x
    bias = getattr(experts, f"{name}_bias")
    padded = nn.functional.pad(bias, (0, 0, 0, 1))
    return x.add_(padded[routes.experts.clamp(max=len(bias))])
