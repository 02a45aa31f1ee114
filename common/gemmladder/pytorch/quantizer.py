"""Our side of transformers' quantiser interface, for loading and saving. This imports it."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import conversion_mapping, core_model_loading, quantizers
from transformers.utils.quantization_config import QuantizationConfigMixin

from gemmladder.errors import ArgumentError
from gemmladder.pytorch import loading
from gemmladder.pytorch.registration import NAME
from gemmladder.torch_state import modes
from gemmladder.weights import checkpoints
from gemmladder.weights.checkpoints import matrices
from gemmladder.weights.checkpoints.format import Format
from gemmladder.weights.quantized import QuantizedWeight


@quantizers.register_quantization_config(NAME)
class Config(QuantizationConfigMixin):  # type: ignore[misc]
    """transformers picks a quantiser by `quant_method`. What it saves is the `public` config."""

    def __init__(self, public: Mapping[str, Any], quant_method: str = NAME) -> None:
        self.public, self.quant_method = public, quant_method

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy({**self.public})


@quantizers.register_quantizer(NAME)
class Quantizer(quantizers.HfQuantizer):  # type: ignore[misc]
    is_trainable = is_compileable = True
    quantization_config: Config
    loader: loading.Loader  # only while it loads

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ArgumentError("device_map puts layers on the disk, where none can stay quantised")

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype not in modes.FLOATS:
            raise ArgumentError(f"dtype must be float16, bfloat16 or float32, not {dtype}")
        return dtype

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str], **_: Any
    ) -> None:
        format = checkpoints.format_of(self.quantization_config.public)
        self.loader = loading.Loader(model, format, checkpoint_files, model.config.dtype)

    def update_weight_conversions(self, conversions: list[Any], *_: Any) -> list[Any]:
        return self.loader.plan(conversions)

    def param_element_size(self, model: Any, name: str, parameter: Tensor) -> float:
        return self.loader.bytes_per_element(name) or parameter.element_size()

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        loader = self.loader
        del self.loader
        self.unused = loader.unused
        # Some releases of transformers check no shapes in a quantised model.
        self.misshapen = [
            (name, x.shape, loader.state[name].shape)
            for name, x in model.state_dict().items()
            if name not in loader.sources and x.shape != loader.state.get(name, x).shape
        ]

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, Any]:
        """For `save_pretrained`, which calls this before it writes the config."""
        if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter is saved
            return None, {}
        state = model.state_dict()
        ours = {name: x for name, x in state.items() if isinstance(x, QuantizedWeight)}
        layers: dict[str, list[str]] = {}
        schemes: dict[str, matrices.Scheme] = {}
        usual = conversion_mapping.get_model_conversion_mapping(model)
        for name, weight in ours.items():
            if weight.is_meta:
                raise ArgumentError(
                    f"{name} is offloaded, so it cannot be saved: use no device_map"
                )
            scheme = matrices.scheme_of(weight)
            layers[name] = _layers_of(model, name, weight, scheme, usual)
            schemes |= dict.fromkeys(layers[name], scheme)
        if not schemes:
            vars(model.config).pop("quantization_config", None)
            return None, {}
        modules = model.named_modules(remove_duplicate=False)
        left = [name for name, it in modules if _multiplies(it) and name not in schemes]
        method = self.quantization_config.public.get("quant_method")
        format = checkpoints.format_for(schemes, left, method)

        for name in ours:
            module = model.get_submodule(name.rpartition(".")[0])
            for layer, tensors in _written(module, name, layers[name], format, state).items():
                state |= {layer + suffix: _own_copy(x) for suffix, x in tensors.items()}
        self.quantization_config = model.config.quantization_config = Config(format.config)
        return state, {}


def _written(
    module: nn.Module, name: str, layers: list[str], format: Format, state: dict[str, Any]
) -> dict[str, dict[str, Tensor]]:
    """Each layer's tensors, by suffix. What they replace is taken out of `state`."""
    weight = state.pop(name)
    if layers == [name] and weight.ndim == 3:  # each tensor holds all the experts
        experts = [format.write(name, it) for it in matrices.split(weight)]
        return {name: {it: torch.stack([x[it] for x in experts]) for it in experts[0]}}
    bands = layers[: len(layers) // len(weight)] if weight.ndim == 3 else layers
    plain, biases = matrices.split(weight, len(bands)), state.pop(f"{name}_bias", None)
    if loading.alternates(module, bands):
        plain = (half for it in matrices.split(weight) for half in matrices.deinterleave(it))
        biases = biases if biases is None else biases.unflatten(1, (-1, 2)).mT
    written = {layer: format.write(layer, it) for layer, it in zip(layers, plain, strict=True)}
    if biases is not None:
        for tensors, bias in zip(written.values(), biases.reshape(len(layers), -1), strict=True):
            tensors[".bias"] = bias
    return written


def _own_copy(x: Tensor) -> Tensor:
    """safetensors takes neither views nor tensors that share their memory."""
    return x.to("cpu", copy=True, memory_format=torch.contiguous_format)


def _multiplies(module: nn.Module) -> bool:
    """Whether a reader would quantise it unless told not to. Routers were once linear layers."""
    weight = module._parameters.get("weight")
    is_matrix = weight is not None and weight.ndim == 2 and not isinstance(module, nn.Embedding)
    batches = [it for it in module.parameters(recurse=False) if it.ndim == 3]
    is_experts = hasattr(module, "down_proj") and bool(batches)
    return is_matrix or (is_experts and not isinstance(batches[0], QuantizedWeight))


def _layers_of(
    model: Any, name: str, weight: QuantizedWeight, scheme: matrices.Scheme, usual: list[Any]
) -> list[str]:
    """The names under which a checkpoint holds this parameter. `usual` converts stock ones."""
    if weight.ndim == 3 and scheme.type != "mxfp4":
        path, _, attribute = name.rpartition(".")
        experts, converter = model.get_submodule(path), _converter_of(name, usual)
        bands = converter and loading.bands_of(converter)
        bands = bands or (loading.HALVES if attribute == "gate_up_proj" else [attribute])
        rows = weight.shape[2 if getattr(experts, "is_transposed", False) else 1]
        if scheme.group == (128, 128) and len(bands) > 1:
            if rows % 256 or loading.alternates(experts, bands):  # a block has rows of both halves
                bands = [attribute]
        return [f"{path}.{i}.{band}" for i in range(len(weight)) for band in bands]
    used = getattr(model, "_weight_conversions", None)
    if _converter_of(name, usual if used is None else used):
        raise ArgumentError(
            f"transformers rearranges {name} when it saves it, which needs an ordinary "
            "weight: filter that layer out, or use torch.save(model.state_dict(), ...)"
        )
    return [name.removesuffix(".weight")]


def _converter_of(name: str, conversions: list[Any]) -> Any:
    """The one that makes this parameter, if any."""
    converters = (it for it in conversions if isinstance(it, core_model_loading.WeightConverter))
    return next(
        (it for it in converters if it.reverse_transform().rename_source_key(name)[1]), None
    )
