"""`convert()`, `to_fp8()`, `to_int4()` and `revert()`: each changes modules' classes, in place."""

import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import nn

from gemmladder.planning.quantization import Block
from gemmladder.products.arguments import check_flag, check_options
from gemmladder.pytorch import fp8_layers, layers, mlps, survey
from gemmladder.pytorch.fp8_layers import Fp8Linear
from gemmladder.pytorch.handlers import Fuse, Handler, Quantize, UseKernels
from gemmladder.pytorch.layers import Linear
from gemmladder.pytorch.quantized_layers import FourBitLinear
from gemmladder.weights import four_bit, fp8

Model = TypeVar("Model", bound=nn.Module)
Filter = Callable[[nn.Module, str], bool] | None


def convert(
    model: Model, *, filter: Filter = None, precision: str | None = None, fuse: bool = False
) -> Model:
    """Turn every `nn.Linear` in `model` into a `Linear`, in place, and return `model`.

    Only each layer's class changes, so parameters, tied weights, hooks, optimisers and the
    `state_dict` stay as they are. One warning names whatever would keep the model from gaining.

    Args:
        filter: is given each layer and its qualified name, and says whether to convert it.
        precision: as for `linear()`. The layers that were converted earlier get it too.
        fuse: whether each Llama-style MLP is to run as one `gated_mlp()`.
    """
    check_options(None, precision=precision)
    check_flag("fuse", fuse)
    return _run("convert", model, filter, [UseKernels(precision), *[Fuse()] * fuse])


def to_fp8(model: Model, *, block: Block = "row", filter: Filter = None) -> Model:
    """Round every `nn.Linear` and layer of experts in `model` to FP8, in place, and return it.

    The weights are then frozen. One warning names the layers that are left as they were.

    Args:
        block: what shares a scale: "row", "tensor", or (128, 128) of a weight with (1, 128) of an
            input. Either pair names that last recipe.
        filter: is given each layer and its qualified name, and says whether to convert it.
    """
    return _run("to_fp8", model, filter, [Quantize(Fp8Linear, fp8.format_of(block), filter)])


def to_int4(model: Model, *, group: int | str = 128, filter: Filter = None) -> Model:
    """Round every `nn.Linear` and layer of experts in `model` to int4, in place, and return it.

    The weights are then frozen. One warning names the layers that are left as they were.

    Args:
        group: the weights along a row that share a scale and a zero: 32, 64, 128 or "row". It must
            divide the inputs of each layer, or nothing is changed.
        filter: is given each layer and its qualified name, and says whether to convert it.
    """
    format = four_bit.int4_format(group)
    return _run("to_int4", model, filter, [Quantize(FourBitLinear, format, filter)])


def revert(model: Model) -> Model:
    """Undo `convert`, in place. A layer with a fused activation is no `nn.Linear`, so it stays."""
    for module in survey.modules_of(model).values():
        mlps.unfuse(module)
        if type(module) is Linear and not module.activation:
            for option in ("activation", "precision"):
                vars(module).pop(option, None)
            module.__class__ = nn.Linear  # type: ignore[assignment]
    return model


def _run(caller: str, model: Model, filter: Filter, handlers: Sequence[Handler]) -> Model:
    every, chosen = survey.modules_of(model), survey.chosen_modules(model, filter)
    remarks = []
    for handler in handlers:
        verdicts = handler.judge(every, chosen)
        for name, obstacle in verdicts.items():
            if obstacle is None:
                handler.change(every[name])
        left = [(name, obstacle) for name, obstacle in verdicts.items() if obstacle]
        remarks += survey.unreached(left, handler.verb) + handler.finish(every, verdicts)
    if remarks:
        warnings.warn(f"gemmladder.{caller}: {' '.join(remarks)}", stacklevel=3)
    return model


# A pickle names a function by its module, and released ones name these.
vars(layers).update(convert=convert, revert=revert)
vars(fp8_layers).update(to_fp8=to_fp8)
