"""Reads a model without running it: which matrices it multiplies by, and what is in the way."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from gemmladder.errors import ArgumentError
from gemmladder.torch_state import modes
from gemmladder.weights.quantized import QuantizedWeight

_NO_PRODUCT = (
    nn.Embedding,
    nn.EmbeddingBag,
    nn.Conv1d,
    nn.ConvTranspose1d,
    nn.LayerNorm,
    ParametrizationList,
)


def modules_of(model: nn.Module) -> dict[str, nn.Module]:
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    return dict(model.named_modules())


def chosen_modules(
    model: nn.Module, filter: Callable[[nn.Module, str], bool] | None
) -> dict[str, nn.Module]:
    """All but the linear layers that `filter` turns down."""
    if filter is not None and not callable(filter):
        raise ArgumentError(f"filter must be a function of a layer and its name, not {filter!r}")
    return {
        name: module
        for name, module in modules_of(model).items()
        if filter is None or not isinstance(module, nn.Linear) or filter(module, name)
    }


def matrices_of(module: nn.Module) -> list[Tensor]:
    """The module's own parameters that look like a product's weight, or like a batch of them."""
    if isinstance(module, _NO_PRODUCT):
        return []
    return [
        weight
        for weight in module.parameters(recurse=False)
        if not (nn.parameter.is_lazy(weight) or isinstance(weight, QuantizedWeight))
        and (weight.ndim == 2 or (weight.ndim == 3 and len(weight) > 1))
    ]


def multiplies(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or bool(matrices_of(module))


def expert_weights(module: nn.Module) -> tuple[str, ...]:
    """The names of its two projections, or none unless it takes an `experts_implementation`."""
    names = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"
    takes_one = hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")
    return names if takes_one and all(hasattr(module, name) for name in names) else ()


def adapters(modules: Mapping[str, nn.Module]) -> set[nn.Module]:
    """All that peft has added to a model. Each of its wrappers names the children that hold it."""
    return {
        module
        for wrapper in modules.values()
        for name, child in wrapper.named_children()
        if name in getattr(type(wrapper), "adapter_layer_names", ())
        for module in child.modules()
    }


def why_not_plain(layer: nn.Module, name: str = "weight") -> str | None:
    """Why a new class would not put this layer's product on the kernels."""
    if "forward" in vars(layer):
        return "a hook has replaced forward"
    if type(weight := getattr(layer, name)) not in modes.PLAIN_TYPES:
        return f"the weight is a {type(weight).__name__}"
    return None


def unreached(reasons: Iterable[tuple[str, str]], verb: str = "reach") -> list[str]:
    """Turns the names of modules, each with a reason, into a sentence for each reason."""
    missed = defaultdict(list)
    for name, reason in reasons:
        missed[reason].append(name or "the model itself")
    return [
        f"It does not {verb} {names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)} ({why})."
        for why, names in missed.items()
    ]
