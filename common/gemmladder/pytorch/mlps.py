"""Puts `gated_mlp()` into the MLPs of a model that already exists."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from gemmladder.api import gated_mlp
from gemmladder.errors import ArgumentError, DeviceError
from gemmladder.pytorch import survey
from gemmladder.pytorch.fp8_layers import Fp8Linear
from gemmladder.pytorch.layers import Linear, linear_or_torch
from gemmladder.pytorch.patterns import CompiledWatch, LazyWatch, Recipe, RunAgain, Watch, untagged
from gemmladder.pytorch.quantized_layers import FourBitLinear, multiply
from gemmladder.torch_state import modes, private, usage
from gemmladder.weights import four_bit
from gemmladder.weights.fp8 import Fp8Weight
from gemmladder.weights.quantized import QuantizedWeight

_FUSABLE = (Linear, FourBitLinear, Fp8Linear)

_NOT_GATED = (
    "its forward is not down(act(gate(x)) * up(x)) alone, with torch's silu, gelu or relu as act"
)


class FusedMlp(nn.Module):
    """Comes before an MLP's own class, whose forward still runs at every call."""

    stock_class: type[nn.Module]
    gated_fusion: Recipe | None = None  # what it computed when it last ran
    cannot_be_watched = False
    warned_of: str | None = None

    def extra_repr(self) -> str:
        fused = self.gated_fusion is not None and not _obstacle(self)
        return ", ".join(filter(None, (super().extra_repr(), f"fused={fused}")))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """The class is made at run time, so pickle cannot find it by its name."""
        return _unpickled, (self.stock_class,), self.__getstate__()  # type: ignore[no-untyped-call]


class Fusion:
    """In the pickles of version 0.2, this held the recipe and the attributes that it relied on."""

    def __new__(cls, recipe: Recipe, *others: Any) -> Any:
        return recipe._replace(half=None)


def looks_gated(module: nn.Module) -> bool:
    """Whether its layers have the sizes of a gated MLP's. Nothing else is worth running."""
    sizes: list[tuple[Any, Any]] = [(it.in_features, it.out_features) for it in _layers(module)]
    return any(
        sorted(sizes) in (sorted([(k, n), (k, n), (n, k)]), sorted([(k, 2 * n), (n, k)]))
        for n, k in sizes
    )


def examine(module: nn.Module) -> Recipe | str:
    """What a copy of `module` computes from a "meta" tensor, or else why it cannot be fused."""
    if reason := "a hook has replaced forward" if "forward" in vars(module) else _obstacle(module):
        return reason
    stock = module.stock_class if isinstance(module, FusedMlp) else type(module)
    first = _layers(module)[0]
    with contextlib.suppress(Exception, RunAgain):  # it takes other arguments, perhaps
        twin = copy.deepcopy(module, {id(it): it for it in module.parameters()})
        x = torch.empty(1, 1, first.in_features, dtype=first.weight.dtype, device="meta")
        with LazyWatch(twin) as watch:
            result = stock.forward(twin, x)
        return watch.recipe_of(result) or _NOT_GATED
    return _NOT_GATED


def fuse(module: nn.Module, recipe: Recipe) -> None:
    unfuse(module)
    module.__class__ = _fused_class(type(module))
    vars(module)["gated_fusion"] = recipe


def unfuse(module: nn.Module) -> None:
    if isinstance(module, FusedMlp):
        for name in ("gated_fusion", "cannot_be_watched", "warned_of"):
            vars(module).pop(name, None)
        if type(module) is _fused_class(module.stock_class):  # FSDP puts a class of its own on top
            module.__class__ = module.stock_class  # type: ignore[assignment]


def _layers(module: nn.Module) -> list[Any]:
    return [
        it for it in module.children() if hasattr(it, "in_features") and hasattr(it, "out_features")
    ]


def _obstacle(module: nn.Module) -> str | None:
    """Hooks and adapters may be added at any time. A hook may free the weight that it loaded."""
    for name, layer in module.named_children():
        if private.has_hooks(layer) or "forward" in vars(layer):
            return f"{name} has a hook"
        if type(layer) in _FUSABLE:
            if layer.bias is not None or layer.activation:
                return f"{name} has {'an activation' if layer.bias is None else 'a bias'}"
            is_ours = four_bit.fits(layer.weight) or isinstance(layer.weight, Fp8Weight)
            if not is_ours and (reason := survey.why_not_plain(layer)):
                return reason
        elif "in_features" in vars(layer):
            adapted = hasattr(layer, "base_layer")
            return f"{name} has an adapter" if adapted else f"{name} is a {type(layer).__name__}"
    return None


def _forward(self: FusedMlp, args: Any, kwargs: Any) -> Any:
    stock, inputs = self.stock_class.forward, (*args, *kwargs.values()) if kwargs else args
    is_plain = inputs and type(inputs[0]) in modes.PLAIN_TYPES and "gated_fusion" in vars(self)
    if not is_plain or private.has_global_hooks() or private.are_func_transforms_active():
        return stock(self, *args, **kwargs)
    if not torch.compiler.is_dynamo_compiling():
        watch = LazyWatch(self)
        # While it is fused, the watch itself notices any other obstacle.
        is_clear = self.gated_fusion is not None and not _may_hide_a_call(watch.children.values())
        if is_clear or not (reason := _NOT_GATED if self.cannot_be_watched else _obstacle(self)):
            return _watched(self, watch, args, kwargs)
        _warn(self, reason)
        return stock(self, *args, **kwargs)

    reason = _NOT_GATED if self.cannot_be_watched else _obstacle(self)
    if self.gated_fusion is None or len(inputs) != 1 or reason:
        usage.left_to_torch("fused MLP", reason or _NOT_GATED)
    elif not private.is_exporting():  # a strict export would keep the unfused steps too
        tagging = CompiledWatch(self)
        x = tagging.tag(inputs[0])
        result = stock(self, x) if args else stock(self, **dict.fromkeys(kwargs, x))
        recipe = tagging.recipe_of(result)
        return untagged(result if recipe is None else _fused(self, tagging, recipe, result))
    return stock(self, *args, **kwargs)


def _may_hide_a_call(children: Iterable[nn.Module | None]) -> bool:
    """Whether code that is not ours may run inside a layer's call."""
    for layer in children:
        if layer is not None:
            is_foreign = type(layer) not in _FUSABLE and "in_features" in layer.__dict__
            if is_foreign or "forward" in layer.__dict__ or private.has_hooks(layer):
                return True
    return False


def _watched(module: FusedMlp, watch: LazyWatch, args: Any, kwargs: Any) -> Any:
    forward = module.stock_class.forward
    try:
        with watch:
            result = forward(module, *args, **kwargs)
        if (recipe := watch.recipe_of(result)) is None:
            watch.stop()
    except (Exception, RunAgain):
        if not watch.steps:  # so no empty tensor is to blame
            raise
        result, recipe = forward(module, *args, **kwargs), None
        vars(module)["cannot_be_watched"] = True
    vars(module)["gated_fusion"] = recipe
    if recipe is not None:
        return _fused(module, watch, recipe, result)
    _warn(module, _obstacle(module) or _NOT_GATED)
    return result


def _fused(module: nn.Module, watch: Watch, recipe: Recipe, unfused: Tensor) -> Tensor:
    x, found = untagged(watch.x), watch.weights
    gate, up, down = found[recipe.gate], found[recipe.up], found[recipe.down]
    are_plain = modes.are_plain(gate, up, down)
    if not are_plain and any(isinstance(it, Fp8Weight) for it in (gate, up, down)):
        # No kernel takes two FP8 weights, but the gate's applies the activation. Its gradient
        # would take another product.
        if recipe.gate != recipe.up and not modes.needs_gradient(x, gate, up, down):
            hidden = _times(module, recipe.gate, x, gate, recipe.activation)
            return _times(module, recipe.down, hidden * _times(module, recipe.up, x, up), down)
        usage.left_to_torch("fused MLP", "an FP8 gate that has a gradient, or is merged with up")
    else:
        if recipe.gate == recipe.up:
            gate, up = gate.chunk(2)
        if are_plain:  # `gated_mlp` refuses whatever else is wrong with the other two
            suits = modes.suits_the_kernels(x, gate, None)
        else:
            others = (it for it in (gate, up, down) if not four_bit.fits(it))
            suits = all(modes.suits_the_kernels(x, it, None) for it in others)
        if suits and not (watch.rounds and modes.cast_type(x) == torch.float32):  # it has no TF32
            try:
                return gated_mlp(x, gate, up, down, activation=recipe.activation)
            except (ArgumentError, DeviceError):
                pass  # the layers take it, or say why not
        usage.left_to_torch("fused MLP", "gated_mlp does not take these tensors or this precision")
    watch.stop()
    return unfused


def _times(
    module: nn.Module, name: str, x: Tensor, weight: Tensor, activation: str | None = None
) -> Tensor:
    if isinstance(weight, QuantizedWeight):
        return multiply(x, weight, None, activation)
    return linear_or_torch(x, weight, None, activation, getattr(module, name).precision)


def _warn(module: FusedMlp, reason: str) -> None:
    usage.left_to_torch("fused MLP", reason)
    if module.warned_of != reason:
        vars(module)["warned_of"] = reason
        name = type(module).__name__
        warnings.warn(f"gemmladder: a {name} now runs unfused, since {reason}.", stacklevel=1)


def _fused_class(stock: Any) -> type[FusedMlp]:
    return stock if issubclass(stock, FusedMlp) else _subclass_of(stock)


@functools.cache
def _subclass_of(stock: Any) -> type[FusedMlp]:
    """It keeps the stock class's name, by which some libraries find the modules to wrap."""

    @functools.wraps(stock.forward)  # tracers read the signature
    def forward(self: FusedMlp, *args: Any, **kwargs: Any) -> Any:
        return _forward(self, args, kwargs)

    members = {"forward": forward, "stock_class": stock, "__module__": __name__}
    return type(stock.__name__, (FusedMlp, stock), members)


def _unpickled(stock: type[nn.Module]) -> nn.Module:
    return object.__new__(_fused_class(stock))
