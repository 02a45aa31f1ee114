"""Holds `to_fp8` to a twin in plain torch, on a tiny model of a transformers family.

The tests take a sample. `python tests/weights/families.py [FAMILY]...` takes every family.
"""

import contextlib
import copy
import functools
import inspect
import sys
import tempfile
import warnings
from collections import Counter

import torch
import transformers
from torch.utils._pytree import tree_leaves
from transformers.models.auto import modeling_auto

import gemmladder
from gemmladder.pytorch.quantized_layers import KeepsQuantized

KINDS = (
    modeling_auto.MODEL_MAPPING_NAMES
    | modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    | modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
)
SIZES = {
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers depth "
    "num_decoder_layers num_encoder_layers num_experts_per_tok moe_topk top_k_experts",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "zero_expert_num index_n_heads index_topk linear_num_key_heads linear_num_value_heads",
    16: "head_dim d_kv qk_rope_head_dim qk_nope_head_dim v_head_dim kv_lora_rank q_lora_rank "
    "state_size mamba_d_state chunk_size mamba_chunk_size rotary_dim",
    32: "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size "
    "qk_head_dim index_head_dim",
    64: "hidden_size d_model n_embd embed_dim dim intermediate_size d_ff ffn_dim encoder_ffn_dim "
    "decoder_ffn_dim ffn_hidden_size intermediate_size_mlp projection_size hidden_dim",
    256: "vocab_size vocab_size_per_layer_input",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
OWN = {
    "mamba2": {"num_heads": 8},
    "bamba": {"mamba_n_heads": 8, "mamba_d_head": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
}
LARGEST = 30e6
WAYS = [((), True), ((), False), ((2,), False), ((1, 16, 32, 64), False)]


def shrunk(settings, keeps):
    """What to change in a config's dictionary, for small sizes. Those in `keeps` stay."""
    small = {}
    for name, value in settings.items():
        if isinstance(value, dict) and "model_type" in value:
            small[name] = {"model_type": value["model_type"], **shrunk(value, keeps)}
        elif type(value) is int and name.endswith("token_id"):
            small[name] = min(value, 3)
        elif type(value) is int and name in SIZE_OF and SIZE_OF[name] not in keeps:
            small[name] = min(value, SIZE_OF[name])
        elif value is None and name in ("n_routed_experts", "num_experts_per_tok", "head_dim"):
            small[name] = SIZE_OF[name]
    if small.get("num_key_value_heads") and small.get("num_attention_heads"):
        small["num_key_value_heads"] = small["num_attention_heads"]
    return small


def overlaid(settings, changes):
    """All of the dictionary, with the first and the last of each list of layers."""
    whole = settings | changes
    for name, value in settings.items():
        if isinstance(value, dict) and name in changes:
            whole[name] = overlaid(value, changes[name])
        elif isinstance(value, list) and "layer" in name:
            if len(value) == settings.get("num_hidden_layers") != whole["num_hidden_layers"]:
                whole[name] = [value[0], value[-1]]
    return whole


def tiny(family, keeps=(), whole=True):
    """Some configs derive settings from others, and some need their depth: see `WAYS`."""
    names = KINDS[family]
    kind = getattr(transformers, names if isinstance(names, str) else names[0])
    settings = kind.config_class().to_dict()
    changes = shrunk(settings, keeps) | OWN.get(family, {})
    config = kind.config_class.from_dict(overlaid(settings, changes) if whole else changes)
    with torch.device("meta"):
        if (count := kind(copy.deepcopy(config)).num_parameters()) > LARGEST:
            raise MemoryError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    return kind(config).eval()


def inputs_of(model):
    takes, tokens = inspect.signature(model.forward).parameters, torch.arange(4, 20).view(2, 8)
    inputs = {"input_ids": tokens} if "input_ids" in takes else {}
    if model.config.is_encoder_decoder and "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = tokens
    vision = getattr(model.config, "vision_config", None) or model.config
    if "pixel_values" in takes and (not inputs or "return_loss" in takes):
        side = getattr(vision, "image_size", 64)
        sides = (side, side) if isinstance(side, int) else side
        inputs["pixel_values"] = torch.randn(2, getattr(vision, "num_channels", 3), *sides)
    if "spatial_shapes" in takes:
        inputs["pixel_values"] = torch.randn(2, 4, 3 * vision.patch_size**2)
        inputs["pixel_attention_mask"] = torch.ones(2, 4, dtype=torch.int)
        inputs["spatial_shapes"] = torch.full((2, 2), 2)
    if "input_values" in takes:
        inputs["input_values"] = torch.randn(2, 4000)
    if "input_features" in takes and "input_ids" not in takes:
        bins = getattr(model.config, "num_mel_bins", 80)
        frames = 2 * getattr(model.config, "max_source_positions", 40)
        inputs["input_features"] = torch.randn(1, bins, frames).expand(2, -1, -1)
    return inputs


@torch.no_grad()
def outputs_of(model, inputs):
    torch.manual_seed(0)
    return [x for x in tree_leaves(model(**inputs)) if isinstance(x, torch.Tensor)]


def reloaded(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return gemmladder.from_pretrained(folder, model_class=type(model))


def check(twin, inputs, saves=True):
    """The twin has ordinary layers that hold the true values, and round as the FP8 layers do."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = gemmladder.to_fp8(copy.deepcopy(twin))
    left = [it for it in model.modules() if type(it) is torch.nn.Linear]
    assert not left or "does not reach" in str(caught[-1].message)
    twin.load_state_dict(model.state_dict())
    for name, layer in model.named_modules():
        if isinstance(layer, KeepsQuantized):
            twin.get_submodule(name).forward = layer.forward
    assert_equal = functools.partial(torch.testing.assert_close, equal_nan=True)
    if inputs is not None:
        assert_equal(outputs_of(model, inputs), outputs_of(twin, inputs))
    if saves:
        assert_equal(reloaded(model).state_dict(), model.state_dict(), rtol=0, atol=0)


def verdict(family):
    model, inputs, saves, obstacle = None, None, False, ""
    for way in WAYS:
        try:
            model = copy.deepcopy(tiny(family, *way))
            outputs_of(model, guess := inputs_of(model))
            inputs = guess
            break
        except Exception as fault:
            obstacle = obstacle or repr(fault)
    if model is None:
        return "does not build", obstacle
    with contextlib.suppress(Exception):
        saves = reloaded(model) is not None
    try:
        check(model, inputs, saves)
    except Exception as fault:
        return "WRONG", fault
    return "right" if inputs is not None else "converts and saves, but stock does not run", ""


if __name__ == "__main__":
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    counts = Counter()
    for family in sys.argv[1:] or KINDS:
        outcome, fault = verdict(family)
        counts[outcome] += 1
        print(f"{family}: {outcome} {fault!r:.160}", flush=True)
    print(dict(counts))
    sys.exit("WRONG" in counts)
