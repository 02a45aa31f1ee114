"""The `Linear` layer."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gemmladder.activations import ACTIVATIONS
from gemmladder.api import linear
from gemmladder.errors import ArgumentError, DeviceError
from gemmladder.products.arguments import check_options
from gemmladder.pytorch import patterns
from gemmladder.torch_state import modes, usage


class Linear(nn.Linear):
    """An `nn.Linear` that runs `linear()`, and leaves to torch what that does not take."""

    # For layers that were converted or unpickled, and so never ran this __init__
    activation: str | None = None
    precision: str | None = None

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True,
        device: Any = None, dtype: torch.dtype | None = None, *,
        activation: str | None = None, precision: str | None = None,
    ) -> None:  # fmt: skip
        check_options(activation, precision=precision)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation, self.precision = activation, precision
        if activation:
            _watch_for_adapters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Linear.__setstate__(self, state)
        if self.activation:
            _watch_for_adapters()

    def forward(self, input: Tensor) -> Tensor:
        held = self._parameters  # `self.weight` would cost the host most of a microsecond
        weight: Any = held["weight"] if "weight" in held else self.weight  # noqa: SIM401
        bias = held["bias"] if "bias" in held else self.bias  # noqa: SIM401
        arguments = input, weight, bias, self.activation, self.precision
        if (watch := patterns.watching(input)) is not None:  # a fused MLP's
            result: Tensor = watch.project(self, linear_or_torch, arguments)
            return result
        return linear_or_torch(*arguments)

    def extra_repr(self) -> str:
        options = {"activation": self.activation, "precision": self.precision}
        return super().extra_repr() + "".join(f", {k}={v!r}" for k, v in options.items() if v)


def linear_or_torch(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, precision: str | None
) -> Tensor:
    if modes.suits_the_kernels(x, weight, bias):
        try:
            return linear(x, weight, bias, activation=activation, precision=precision)
        except DeviceError as refusal:
            usage.left_to_torch("Linear", str(refusal))
    elif not modes.batch_invariant:  # or else torch's operators are ours
        usage.left_to_torch("Linear", _why_not(x, weight, bias))
    result = functional.linear(x, weight, bias)
    return ACTIVATIONS[activation].forward(result) if activation else result


def _why_not(x: Tensor, weight: Tensor, bias: Tensor | None) -> str:
    if not modes.are_plain(x, weight, bias):
        return "a tensor subclass"
    if not modes.is_on_gpu(x):
        return "not on a GPU"
    if x.dtype not in modes.FLOATS:
        return "not float16, bfloat16 or float32"
    return "a sparse or nested tensor, an unusual shape, or a forward-mode derivative"


@functools.cache
def _watch_for_adapters() -> None:
    """peft takes any `nn.Linear` to be linear, and keeps the one that it wraps as `base_layer`."""

    def refuse(parent: nn.Module, name: str, layer: nn.Module | None) -> None:
        if name == "base_layer" and isinstance(layer, Linear) and layer.activation:
            raise ArgumentError(
                f"an adapter would add its update after this layer's fused {layer.activation}, "
                "and merge it before: make the activation a module of its own"
            )

    nn.modules.module.register_module_module_registration_hook(refuse)
