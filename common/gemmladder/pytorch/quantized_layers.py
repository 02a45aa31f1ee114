"""A linear layer whose weight is quantised, in any format, and stays so."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from gemmladder.errors import ArgumentError
from gemmladder.pytorch import patterns
from gemmladder.pytorch.layers import Linear
from gemmladder.torch_state import modes, private
from gemmladder.weights.quantized import QuantizedWeight


class KeepsQuantized(nn.Module):
    """A module whose quantised parameters stay so when it is moved or cast."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """torch would cast the weight to an ordinary one, or fail to swap a compiled model's."""
        held: dict[str, Any] = self._parameters
        ours = {name: x for name, x in held.items() if isinstance(x, QuantizedWeight)}
        for name, weight in ours.items():
            new = weight.converted(fn)
            if new.is_meta == weight.is_meta:
                weight.data = new  # whatever is tied to it follows
            else:
                ours[name] = type(weight)(new, weight.requires_grad)
        held.update(dict.fromkeys(ours))
        try:
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call,no-any-return]
        finally:
            held.update(ours)


def keep_quantized(module: nn.Module) -> None:
    """For a module that is no linear layer, such as one of experts. Its forward stays its own."""
    if not isinstance(module, KeepsQuantized):
        stock: Any = type(module)
        module.__class__ = _keeping(stock)


@functools.cache
def _keeping(stock: Any) -> type[KeepsQuantized]:
    """It has the stock class's name, by which some libraries find it. Pickle could not."""

    def reduce(self: Any, protocol: Any) -> tuple[Any, ...]:
        return _unpickled, (stock,), self.__getstate__()

    members = {"__reduce_ex__": reduce, "__module__": stock.__module__}
    return type(stock.__name__, (KeepsQuantized, stock), members)


def _unpickled(stock: Any) -> nn.Module:
    return object.__new__(_keeping(stock))


class QuantizedLinear(KeepsQuantized, Linear):
    format: type[QuantizedWeight]

    def forward(self, input: Tensor) -> Tensor:
        held = self._parameters  # `self.weight` would cost the host most of a microsecond
        if not (isinstance(weight := held.get("weight"), QuantizedWeight) and weight.is_whole):
            return super().forward(input)  # FSDP or `functional_call` has swapped it
        bias = held["bias"] if "bias" in held else self.bias  # noqa: SIM401
        if (watch := patterns.watching(input)) is not None:  # a fused MLP's
            return watch.project(self, multiply, (input, weight, bias, self.activation))
        return multiply(input, weight, bias, self.activation)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """A weight that is assigned is quantised, as one that is written to is."""
        if name == "weight" and param is not None:
            if isinstance(param, QuantizedWeight) or type(param) in modes.PLAIN_TYPES:
                if not (isinstance(param, self.format) and param.is_whole):
                    param = nn.Parameter(self.format.of(param), requires_grad=False)
        super().register_parameter(name, param)
        _watch_for_trained_copies()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _watch_for_trained_copies()


class FourBitLinear(QuantizedLinear):
    """An `nn.Linear` whose frozen `weight` is stored in 4 bits, and reads as its true values."""

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format.__name__}"


def multiply(x: Tensor, weight: QuantizedWeight, bias: Any, activation: str | None) -> Tensor:
    """torch.compile records a tensor's method whole, but reads a function down to the parts.

    `torch.cond` takes only the parts. A strict export would store those apart from the weight.
    """
    if private.may_be_exporting_strictly():
        return frozen(weight.linear(x, bias, activation), weight)
    return frozen(type(weight).linear(weight, x, bias, activation), weight)


def frozen(result: Tensor, weight: Tensor) -> Tensor:
    """The `result` of a product with a quantised weight, which must not be trained through it."""
    return _Untrainable.apply(result, weight) if weight.requires_grad else result


class _Untrainable(torch.autograd.Function):
    """Lets the forward pass run, and stops a backward pass that would train the weight."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, weight: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise ArgumentError(
            "a quantised weight has no gradient, since rounding would lose its updates: freeze it "
            "and train an adapter, or filter its layer out when you convert the model"
        )


@functools.cache
def _watch_for_trained_copies() -> None:
    """peft trains a copy of each of `modules_to_save`, such as a classifier. Make it ordinary."""
    holders = weakref.WeakSet[nn.Module]()

    def dequantize(parent: nn.Module, name: str, module: Any) -> None:
        if name == "modules_to_save" and isinstance(module, nn.ModuleDict):
            holders.add(module)
        elif isinstance(parent, nn.ModuleDict) and parent in holders:
            for layer in module.modules():
                if isinstance(layer, QuantizedLinear):
                    del layer.format
                    layer.__class__ = Linear  # type: ignore[assignment]
                    layer.weight = nn.Parameter(layer.weight.clone(), requires_grad=False)

    nn.modules.module.register_module_module_registration_hook(dequantize)
