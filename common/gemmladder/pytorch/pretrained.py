"""`from_pretrained()`: a transformers model whose quantised weights stay so, on these kernels."""

import copy
import os
import sys
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from gemmladder.errors import ArgumentError
from gemmladder.pytorch import quantized_experts, survey
from gemmladder.pytorch.quantized_layers import KeepsQuantized, QuantizedLinear
from gemmladder.pytorch.registration import NAME
from gemmladder.weights import checkpoints

_SAFE = {"trust_remote_code": False, "weights_only": True}
_HUB = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
_SHARDING = ("tp_plan", "tp_size", "device_mesh", "distributed_config")
_BARE_CODES = (".qweight", ".weight_packed", ".weight_scale", "_scale_inv", "_proj_blocks")


def from_pretrained(
    name_or_path: str | os.PathLike[str], *, model_class: Any = None, **kwargs: Any
) -> Any:
    """Load a checkpoint in GPTQ, AWQ, compressed-tensors, block FP8 or MXFP4, or an ordinary one.

    Args:
        name_or_path: a folder, or a model's name on the Hugging Face hub.
        model_class: a class of transformers. By default `AutoModelForCausalLM`.
        kwargs: go to its `from_pretrained`, as `device_map` and `dtype` do.
    """
    import transformers

    for key, safe in _SAFE.items():
        if kwargs.get(key) not in (None, safe):
            raise ArgumentError(f"{key} must be {safe}: no code of a checkpoint's is ever run")
    kwargs |= _SAFE
    wants_info, config = kwargs.pop("output_loading_info", False), kwargs.get("config")
    if not isinstance(config, transformers.PreTrainedConfig):
        hub = {key: kwargs[key] for key in (*_HUB, "trust_remote_code") if key in kwargs}
        config = transformers.AutoConfig.from_pretrained(config or name_or_path, **hub)
    if public := _quantization_of(config):
        kwargs = _for_our_quantizer(config, public, kwargs)
    kind = model_class or transformers.AutoModelForCausalLM
    model, info = kind.from_pretrained(name_or_path, output_loading_info=True, **kwargs)

    if public:
        owners = config.architectures or [type(model).__name__] * (model_class is None)
        remarks = _check_tensors(model, type(model).__name__ in owners, info)
        remarks += _choose_experts(model, kwargs)
        if remarks:
            warnings.warn(f"gemmladder.from_pretrained: {' '.join(remarks)}", stacklevel=2)
    elif codes := [key for key in info["unexpected_keys"] if key.endswith(_BARE_CODES)]:
        raise ArgumentError(
            f"the checkpoint holds {_some(codes)}, but its config.json has no quantization_config"
        )
    return (model, info) if wants_info else model


def save_as_quantized(modules: Iterable[nn.Module]) -> None:
    """Have `save_pretrained` write codes and scales, in each model of transformers among these."""
    if modeling := sys.modules.get("transformers.modeling_utils"):
        for model in modules:
            if isinstance(model, modeling.PreTrainedModel) and not hasattr(model, "hf_quantizer"):
                from gemmladder.pytorch import quantizer

                model.hf_quantizer = quantizer.Quantizer(quantizer.Config({}))


def _quantization_of(config: Any) -> Mapping[str, Any] | None:
    for it in (config, config.get_text_config(decoder=True)):
        if found := getattr(it, "quantization_config", None):
            return found if isinstance(found, Mapping) else found.to_dict()
    return None


def _for_our_quantizer(
    config: Any, public: Mapping[str, Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    from gemmladder.pytorch import quantizer  # noqa: F401  (which registers it)

    checkpoints.format_of(public)  # a refusal should come before the download
    for key in (*_SHARDING, "quantization_config"):
        if kwargs.pop(key, None) is not None:
            raise ArgumentError(f"a quantised checkpoint takes no {key}: leave it out")
    config = copy.deepcopy(config)
    config.quantization_config = {"quant_method": NAME, "public": public}
    # Given a config, transformers no longer takes its settings as keywords.
    for key in kwargs.keys() - {"dtype", "torch_dtype"}:
        if hasattr(config, key):
            setattr(config, key, kwargs.pop(key))
    # A misshapen tensor is refused afterwards, by its name.
    return kwargs | {"config": config, "use_safetensors": True, "ignore_mismatched_sizes": True}


def _check_tensors(model: Any, is_its_own: bool, info: Mapping[str, Any]) -> list[str]:
    """Only a class other than the checkpoint's may have a new head, or do without some tensors."""
    missing, unexpected = info["missing_keys"], info["unexpected_keys"]
    for name, found, wanted in [*info["mismatched_keys"], *model.hf_quantizer.misshapen]:
        raise ArgumentError(f"the checkpoint's {name} is {(*found,)}, but must be {(*wanted,)}")
    body = "" if is_its_own or model.base_model is model else f"{model.base_model_prefix}."
    if lacking := [name for name in missing if name.startswith(body)]:
        raise ArgumentError(f"the checkpoint lacks {_some(lacking)}")
    if unexpected and is_its_own:
        raise ArgumentError(f"the model has no place for the checkpoint's {_some(unexpected)}")
    remarks = {
        "The checkpoint lacks {}, which must be trained.": missing,
        "The model has no place for {}.": unexpected,
        "It does not use {}: inputs are scaled at each call, and the cache is not quantised.": (
            model.hf_quantizer.unused
        ),
    }
    return [remark.format(_some(names)) for remark, names in remarks.items() if names]


def _choose_experts(model: nn.Module, kwargs: Mapping[str, Any]) -> list[str]:
    """Only ours multiply by experts as they are. Names whatever else holds a quantised weight."""
    slow = []
    for name, module in model.named_modules():
        if isinstance(module, KeepsQuantized) and not isinstance(module, QuantizedLinear):
            if not survey.expert_weights(module):
                slow.append((name, f"{type(module).__name__} decodes its weight at each call"))
            elif kwargs.get("experts_implementation") is None:
                quantized_experts.adopt(module)
    return survey.unreached(slow)


def _some(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return first + f" and {len(others)} more" * bool(others)
