"""Puts `gated_mlp()` into the MLPs of a model that already exists."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gemmladder.errors import DeviceError
from gemmladder.operations.gated.api import gated_mlp
from gemmladder.pytorch import modes, patterns, private, survey
from gemmladder.pytorch.patterns import Recipe


class Fusion(NamedTuple):
    """What one MLP computes, for as long as its parts stay what they were."""

    recipe: Recipe
    activation: str
    parts: dict[str, tuple[Any, type]]  # the attributes that its forward reads


class FusedMlp(nn.Module):
    """Comes before an MLP's own class, whose forward still runs whenever `gated_mlp` cannot."""

    stock_class: type[nn.Module]
    gated_fusion: Fusion | None = None

    def extra_repr(self) -> str:
        return ", ".join(filter(None, (super().extra_repr(), "fused=True")))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """The class is made at run time, so pickle cannot find it by its name."""
        return _unpickled, (self.stock_class,), self.__getstate__()  # type: ignore[no-untyped-call]


def fuse(modules: Mapping[str, nn.Module], ours: type[nn.Linear]) -> list[str]:
    """Fuse the gated MLPs among `modules`. Returns a sentence for each kind that is left alone."""
    found = {name: it for name, it in modules.items() if patterns.looks_gated(it)}
    if not found:
        return ["fuse=True found no MLP with a gate, an up and a down projection."]
    chosen, left = set(modules.values()), []
    for name, module in found.items():
        unfuse(module)
        if any(isinstance(it, nn.Linear) and it not in chosen for it in module.children()):
            continue  # the filter has turned down a projection
        if (recipe := patterns.recipe_of(module)) is None:
            left.append((name, "its forward is not down(act(gate(x)) * up(x)) alone"))
        elif reason := next(_obstacles(module, recipe, ours), None):
            left.append((name, reason))
        else:
            fusion = Fusion(recipe, str(recipe.activation), _parts_of(module, recipe))
            module.__class__ = _fused_class(type(module))
            vars(module)["gated_fusion"] = fusion
    return survey.unreached(left, "fuse")


def unfuse(module: nn.Module) -> None:
    if isinstance(module, FusedMlp):
        vars(module).pop("gated_fusion", None)
        if type(module) is _fused_class(module.stock_class):  # FSDP puts a class of its own on top
            module.__class__ = module.stock_class  # type: ignore[assignment]


def _obstacles(module: nn.Module, recipe: Recipe, ours: type[nn.Linear]) -> Iterator[str]:
    """What `gated_mlp` would skip."""
    if "forward" in vars(module):
        yield "a hook has replaced forward"
    if recipe.activation is None:
        yield "the kernels do not have its activation"
    for name in recipe.layers:
        layer = getattr(module, name)
        if name in recipe.projections and type(layer) not in (ours, nn.Linear):
            adapted = hasattr(layer, "base_layer")
            yield f"{name} has an adapter" if adapted else f"{name} is a {type(layer).__name__}"
        elif private.has_hooks(layer) or "forward" in vars(layer):
            yield f"{name} has a hook"
        elif name in recipe.projections:
            if reason := survey.why_not_plain(layer):
                yield reason
            if layer.bias is not None or getattr(layer, "activation", None):
                yield f"{name} has {'an activation' if layer.bias is None else 'a bias'}"


def _parts_of(module: nn.Module, recipe: Recipe) -> dict[str, tuple[Any, type]]:
    read = getattr(getattr(type(module).forward, "__code__", None), "co_names", ())
    names = [*recipe.layers, *(it for it in read if it in vars(module) and it != "training")]
    return {name: (part := getattr(module, name), type(part)) for name in names}


def _weights_for(x: Any, module: nn.Module, fusion: Fusion) -> tuple[Tensor, Tensor, Tensor] | None:
    """None if this call needs the stock forward. Hooks and adapters may be added at any time."""
    for name, (part, kind) in fusion.parts.items():
        now = getattr(module, name)
        same = now == part if isinstance(part, (int, float, str)) else now is part
        if kind is not now.__class__ or not same:
            return None
        if name in fusion.recipe.layers and (private.has_hooks(now) or "forward" in vars(now)):
            return None
    gate, up, down = layers = [fusion.parts[name][0] for name in fusion.recipe.projections]
    for layer in layers:
        plain = layer.bias is None and not layer.activation
        if not (plain and modes.suits_the_kernels(x, layer.weight, None)):
            return None
        if layer.precision and modes.cast_type(x) == torch.float32:  # the layers have TF32
            return None
    if private.has_global_hooks():
        return None
    halves = gate.weight.chunk(2) if gate is up else (gate.weight, up.weight)
    return halves[0], halves[1], down.weight


@functools.cache
def _fused_class(stock: Any) -> Any:
    """It keeps the stock class's name, by which some libraries find the modules to wrap."""
    if issubclass(stock, FusedMlp):
        return stock

    @functools.wraps(stock.forward)  # tracers read the signature
    def forward(self: FusedMlp, *args: Any, **kwargs: Any) -> Any:
        fusion, inputs = self.gated_fusion, (*args, *kwargs.values())
        if fusion is not None and len(inputs) == 1:
            if weights := _weights_for(inputs[0], self, fusion):
                try:
                    return gated_mlp(inputs[0], *weights, activation=fusion.activation)
                except DeviceError:
                    pass  # `convert` has warned of it
        return stock.forward(self, *args, **kwargs)

    members = {"forward": forward, "stock_class": stock, "__module__": __name__}
    return type(stock.__name__, (FusedMlp, stock), members)


def _unpickled(stock: type[nn.Module]) -> nn.Module:
    return object.__new__(_fused_class(stock))
