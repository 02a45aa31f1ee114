"""What the converter does with each kind of module."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from gemmladder.pytorch import mlps, pretrained, quantized_experts, survey
from gemmladder.pytorch.layers import Linear
from gemmladder.pytorch.quantized_layers import QuantizedLinear
from gemmladder.pytorch.registration import NAME
from gemmladder.pytorch.survey import expert_weights
from gemmladder.runtime import gpu
from gemmladder.torch_state import modes
from gemmladder.weights.quantized import QuantizedWeight

Modules = Mapping[str, nn.Module]
Verdicts = Mapping[str, str | None]
"""The modules of a handler's kind, by name, each with the reason to leave it or else None."""


class Handler(Protocol):
    verb: str  # as in "It does not reach ..."

    def judge(self, every: Modules, chosen: Modules) -> Verdicts:
        """Changes nothing. `chosen` lacks the layers that the user's filter turned down."""

    def change(self, module: Any) -> None: ...

    def finish(self, every: Modules, verdicts: Verdicts) -> list[str]:
        """A sentence for each further thing that would disappoint the user."""


class UseKernels:
    """An `nn.Linear` becomes a `Linear`."""

    verb = "reach"

    def __init__(self, precision: str | None) -> None:
        self.precision = precision

    def judge(self, every: Modules, chosen: Modules) -> Verdicts:
        verdicts: dict[str, str | None] = {}
        for name, module in chosen.items():
            if isinstance(module, nn.TransformerEncoderLayer):
                verdicts[name] = "in eval, TransformerEncoderLayer may bypass its layers"
            elif expert_weights(module) and survey.multiplies(module):
                if module.config._experts_implementation != NAME:  # type: ignore[union-attr]
                    verdicts[name] = f'experts need experts_implementation="{NAME}"'
            elif survey.multiplies(module) and not isinstance(module, QuantizedLinear):
                plain = type(module) is nn.Linear or isinstance(module, Linear)
                verdicts[name] = survey.why_not_plain(module) if plain else _own_forward(module)
        return verdicts

    def change(self, module: Any) -> None:
        if type(module) is nn.Linear:
            module.__class__ = Linear
        if self.precision:
            module.precision = self.precision

    def finish(self, every: Modules, verdicts: Verdicts) -> list[str]:
        found = []
        if any(verdicts.values()):
            found.append("gemmladder.enable() serves products wherever they are called.")
        layers = _changed(every, verdicts)
        exact = any(it.weight.dtype == torch.float32 and not it.precision for it in layers)
        if exact and modes.allowed_precision():
            found.append(
                'torch allows TF32, but these fp32 layers will not use it: pass precision="tf32".'
            )
        return found + [f"On this GPU, prefer torch: {why}." for why in _against_the_gpus(layers)]


class Quantize:
    """An `nn.Linear` or a `Linear` becomes a `layer`. Its weight, or experts', take `format`."""

    verb = "reach"

    def __init__(
        self, layer: type[QuantizedLinear], format: type[QuantizedWeight],
        filter: Callable[[nn.Module, str], bool] | None,
    ) -> None:  # fmt: skip
        self.layer, self.format, self.filter = layer, format, filter
        self.made: dict[int, nn.Parameter] = {}  # by the old weight, so that tied layers stay so

    def judge(self, every: Modules, chosen: Modules) -> Verdicts:
        adapters = survey.adapters(every)  # they are what trains
        encoders = (it for it in every.values() if isinstance(it, nn.TransformerEncoderLayer))
        bypassed = {layer for it in encoders for layer in (it.linear1, it.linear2)}
        verdicts: dict[str, str | None] = {}
        for name, module in chosen.items():
            if module in adapters or self._is_done(module):
                continue
            if expert_weights(module):
                try:
                    if self.filter is None or self.filter(module, name):
                        verdicts[name] = self._obstacle(module)
                except AttributeError as fault:  # it was written for linear layers
                    verdicts[name] = f"filter raised an error: {fault}"
            elif survey.multiplies(module):
                verdicts[name] = _BYPASSED if module in bypassed else self._obstacle(module)

        free = [name for name, obstacle in verdicts.items() if obstacle is None]
        others = every.keys() - free
        keepers = {id(x): name for name in others for x in every[name].parameters(recurse=False)}
        for name in free:
            weights = _weights(every[name])
            if tied := [keepers[id(it)] for it in weights if id(it) in keepers]:
                verdicts[name] = f"its weight is tied to {tied[0] or 'the model itself'}"
                continue
            for weight in weights:
                self._format_for(every[name]).check_shape(weight.shape, name or "the model")
        return verdicts

    def _format_for(self, module: nn.Module) -> type[QuantizedWeight]:
        is_experts = expert_weights(module)
        return quantized_experts.format_for(module, self.format) if is_experts else self.format

    def _is_done(self, module: nn.Module) -> bool:
        if expert_weights(module):
            return all(type(it) is self._format_for(module) for it in _weights(module))
        return isinstance(module, QuantizedLinear) and module.format is self.format

    def _obstacle(self, module: Any) -> str | None:
        if isinstance(module, QuantizedLinear):
            return f"it is quantised already, as {module.format.__name__}"
        if type(module) not in (nn.Linear, Linear) and not expert_weights(module):
            return _own_forward(module)
        for name in expert_weights(module) or ["weight"]:
            if isinstance(weight := getattr(module, name), QuantizedWeight) and name != "weight":
                return f"it is quantised already, as {type(weight).__name__}"
            if reason := survey.why_not_plain(module, name):
                return reason
            if not isinstance(weight, nn.Parameter):
                return "a hook computes the weight"
            if weight.dtype not in modes.FLOATS or weight.layout is not torch.strided:
                return "the weight is not a dense one in float16, bfloat16 or float32"
        return None

    def change(self, module: Any) -> None:
        names, format = expert_weights(module), self._format_for(module)
        trains = any(it.requires_grad for it in _weights(module))
        for name in names or ["weight"]:
            old = getattr(module, name)
            if id(old) not in self.made:
                new = quantized_experts.rounded(old, format) if names else format.of(old)
                self.made[id(old)] = nn.Parameter(new, requires_grad=False)
            if names:
                quantized_experts.adopt(module)
            else:
                module.__class__, module.format = self.layer, format
                module.out_features, module.in_features = old.shape
            setattr(module, name, self.made[id(old)])
        if trains:  # or else the user has chosen what trains
            module.requires_grad_(False)

    def finish(self, every: Modules, verdicts: Verdicts) -> list[str]:
        if layers := _changed(every, verdicts):
            pretrained.save_as_quantized(every.values())
        slow = "Its kernels need Hopper, so on this GPU torch imitates them, slowly."
        return [slow] if _against_the_gpus(layers) else []


class Fuse:
    """A gated MLP runs as one `gated_mlp()`."""

    verb = "fuse"

    def judge(self, every: Modules, chosen: Modules) -> Verdicts:
        found = {name: module for name, module in every.items() if mlps.looks_gated(module)}
        wanted, self.found_any = set(chosen.values()), bool(found)
        examined = {
            name: mlps.examine(module)
            for name, module in found.items()
            if wanted.issuperset(it for it in module.children() if isinstance(it, nn.Linear))
        }
        self.recipes = {every[name]: it for name, it in examined.items() if not isinstance(it, str)}
        return {name: it if isinstance(it, str) else None for name, it in examined.items()}

    def change(self, module: Any) -> None:
        mlps.fuse(module, self.recipes[module])

    def finish(self, every: Modules, verdicts: Verdicts) -> list[str]:
        return [] if self.found_any else [_NO_MLP]


_BYPASSED = "in eval, TransformerEncoderLayer reads its layers' weights itself"
_NO_MLP = "fuse=True found no MLP with a gate, an up and a down projection."


def _own_forward(module: nn.Module) -> str:
    return f"{type(module).__name__} has a forward of its own"


def _weights(module: nn.Module) -> list[Tensor]:
    return [getattr(module, name) for name in expert_weights(module) or ["weight"]]


def _changed(every: Modules, verdicts: Verdicts) -> list[Any]:
    return [every[name] for name, obstacle in verdicts.items() if obstacle is None]


def _against_the_gpus(layers: list[Any]) -> set[str]:
    devices = {it.device for layer in layers for it in _weights(layer) if modes.is_on_gpu(it)}
    return set(filter(None, map(gpu.why_torch_is_preferred, devices)))
