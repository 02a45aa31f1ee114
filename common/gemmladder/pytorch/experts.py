"""A layer of experts, as transformers' `ExpertsInterface` calls it. This imports transformers."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint
from transformers import activations
from transformers.integrations import moe

from gemmladder.lesson import HALF_TYPES, HOPPER
from gemmladder.products import grouped, grouped_quantized
from gemmladder.products.arguments import dtype_name
from gemmladder.pytorch.dispatching import Routes, collect, route, spread
from gemmladder.pytorch.quantized_layers import frozen
from gemmladder.pytorch.survey import expert_weights
from gemmladder.runtime import gpu
from gemmladder.torch_state import modes, private, usage
from gemmladder.weights.quantized import QuantizedWeight

_ACTIVATIONS = {
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    nn.SiLU: "silu",
    nn.ReLU: "relu",
}


class Flags(NamedTuple):
    """What transformers says of a kind of experts. An early release lacks the later flags."""

    has_gate: bool = True
    has_bias: bool = False
    is_transposed: bool = False  # whether a weight is (inputs, outputs)
    is_concatenated: bool = True  # or else the gate's outputs and up's alternate
    has_post_expert_norm: bool = False


_DEFAULTS: dict[str, bool] = Flags()._asdict()
# A later release may add a flag, and with it a step that would be left out here.
_UNKNOWN_FLAGS = {
    name: parameter.default
    for name, parameter in inspect.signature(moe.use_experts_implementation).parameters.items()
    if name not in _DEFAULTS and name not in ("experts_class", "experts_interface")
}


def _flags_of(experts: Any) -> Flags:
    return Flags(*[getattr(experts, name, default) for name, default in _DEFAULTS.items()])


def forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Each token's experts, summed by their weights. An index that is no expert's adds nothing."""
    first, second = expert_weights(experts)
    up, down = getattr(experts, first), getattr(experts, second)
    plain = [it for it in (up, down) if not _is_quantized(it)]
    if _has_an_unknown_flag(experts) or (plain and not _suits_the_kernels(hidden_states, *plain)):
        return stock_forward(
            moe.ALL_EXPERTS_FUNCTIONS, experts, hidden_states, top_k_index, top_k_weights
        )
    routes = route(top_k_index, up.shape[0])
    x, activation = hidden_states.to(modes.cast_type(up)), fused_activation(experts)
    if plain or modes.may_be_differentiated(x, up):
        inner = _project(experts, first, spread(x, routes), routes, activation)
    else:  # FP8 may round each token once, before it is spread
        inner = up.grouped(x, routes.offsets, activation, routes.tokens)
    if not activation:
        usage.left_to_torch("experts", "a bias, or a gate that no kernel applies")
        inner = _activate(experts, _add_bias(experts, first, inner, routes))
    y = _project_down(experts, inner, top_k_weights.flatten()[routes.order, None], routes)
    return collect(y, routes).to(hidden_states.dtype)


def _is_quantized(weight: object) -> bool:
    return isinstance(weight, QuantizedWeight) and weight.is_whole


def _project(
    experts: Any, name: str, x: Tensor, routes: Routes, activation: str | None = None
) -> Tensor:
    weight = getattr(experts, name)
    x = x.to(modes.cast_type(weight))
    if _is_quantized(weight):
        return frozen(weight.grouped(x, routes.offsets, activation), weight)

    def product(x: Tensor, weight: Tensor) -> Tensor:
        b = weight if _flags_of(experts).is_transposed else weight.mT
        if activation:
            return grouped.grouped_gate(x, b, routes.offsets, activation)
        return grouped.grouped_gemm(x, b, routes.offsets)

    # peft adds an adapter of experts to their weights. Each layer's sum would be kept in 16 bits
    # until the backward pass, so that computes it again.
    if parametrize.is_parametrized(experts, name) and modes.needs_gradient(x, weight):
        steps = experts.parametrizations[name]
        if _is_quantized(original := getattr(steps, "original", None)):
            whole = nn.Sequential(*steps)
            again: Tensor = checkpoint(
                lambda x: product(x, whole(original)), x, use_reentrant=False
            )
            return again
    return product(x, weight)


def stock_forward(
    interface: Any, experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """transformers' default among the implementations in `interface`, with `forward`'s indices."""
    usage.left_to_torch("experts", "not plain 16-bit weights on Hopper, or an unknown flag")
    count = len(experts.down_proj)
    absent = (top_k_index < 0) | (top_k_index >= count)
    skipped = count if getattr(experts, "_is_expert_parallel", False) else 0
    choices, weights = (
        top_k_index.masked_fill(absent, skipped),
        top_k_weights.masked_fill(absent, 0),
    )
    if "auto" in interface:
        name = "auto"
    elif hidden_states.is_cuda and torch.cuda.is_current_stream_capturing():
        name = "batched_mm"  # the other may wait for the GPU
    else:
        name = "grouped_mm"
    result: Tensor = interface[name](experts, hidden_states, choices, weights)
    return result


def _project_down(experts: Any, inner: Tensor, weights: Tensor, routes: Routes) -> Tensor:
    """Each row's result, times the router's weight for it."""
    flags, down = _flags_of(experts), experts.down_proj
    count, outputs = down.shape[0], down.shape[2 if flags.is_transposed else 1]
    # If all that is left is linear, the weights may go on whichever side of it is narrower.
    # But in fp16, small weights could make the projection's input underflow.
    linear = not (flags.has_bias or flags.has_post_expert_norm)
    if linear and inner.shape[1] < outputs and modes.cast_type(down) == torch.bfloat16:
        return _project(experts, "down_proj", inner * weights, routes)

    y = _add_bias(experts, "down_proj", _project(experts, "down_proj", inner, routes), routes)
    if flags.has_post_expert_norm:  # which need not leave a row of zeros as it is
        y = experts._apply_post_expert_norm(y, routes.experts.clamp(max=count - 1))
        y = y.masked_fill(routes.experts[:, None] >= count, 0)
    return y * weights


def _has_an_unknown_flag(experts: Any) -> bool:
    return any(getattr(experts, name, usual) != usual for name, usual in _UNKNOWN_FLAGS.items())


def _suits_the_kernels(x: Tensor, first: Tensor, *others: Tensor) -> bool:
    """For the weights that are not quantised. The quantised ones' product runs anywhere."""
    return (
        modes.are_plain(x, first, *others)
        and modes.is_on_gpu(x)
        and first.dtype in modes.FLOATS
        and all(it.dtype == first.dtype for it in others)
        and dtype_name(modes.cast_type(first)) in HALF_TYPES
        and _is_hopper(x.device)
    )


@torch.compiler.assume_constant_result
def _is_hopper(device: torch.device) -> bool:
    usable = not gpu.why_torch_is_preferred(device, False)
    return usable and HOPPER.includes(gpu.describe(device.index or 0).arch)


def _has_the_usual_gate(experts: Any) -> bool:
    """It asks the class, since torch.compile would misread a bound method's `__func__`."""
    is_usual = type(experts)._apply_gate is moe._default_apply_gate
    return is_usual and "_apply_gate" not in vars(experts)


def fused_activation(experts: Any) -> str | None:
    """The gate's activation, if the first product's kernel can apply all that follows it."""
    flags = _flags_of(experts)
    plain = flags.has_gate and flags.is_concatenated and not flags.has_bias
    width = experts.down_proj.shape[1 if flags.is_transposed else 2]
    if not (plain and _has_the_usual_gate(experts)):
        return None
    if (
        width
        % (grouped_quantized if _is_quantized(experts.gate_up_proj) else grouped).GATED_MULTIPLE
    ):
        return None
    function = experts.act_fn
    if isinstance(function, nn.Module):
        # torch.compile notices a later change of `forward` only if that has been read.
        is_replaced = callable(function.forward) and "forward" in vars(function)
        if is_replaced or private.has_hooks(function) or private.has_global_hooks():
            return None
    return "silu" if function is nn.functional.silu else _ACTIVATIONS.get(type(function))


def _activate(experts: Any, x: Tensor) -> Any:
    flags = _flags_of(experts)
    if not flags.has_gate:
        return experts.act_fn(x)
    if not flags.is_concatenated and _has_the_usual_gate(experts):
        return experts.act_fn(x[:, 0::2]) * x[:, 1::2]
    return experts._apply_gate(x)


def _add_bias(experts: Any, name: str, x: Tensor, routes: Routes) -> Tensor:
    """Each row gets its expert's bias, and a row that has no expert stays 0."""
    if not _flags_of(experts).has_bias:
        return x
    bias = getattr(experts, f"{name}_bias")
    padded = nn.functional.pad(bias, (0, 0, 0, 1))
    return x.add_(padded[routes.experts.clamp(max=len(bias))])
